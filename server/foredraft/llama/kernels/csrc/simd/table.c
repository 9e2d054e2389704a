#include "vector.h"

const struct variant VARIANT(variant) = {
    .quantize = VARIANT(quantize),
    .multiply_panel = VARIANT(multiply_panel),
    .attend = VARIANT(attend),
    .rowwise_step = VARIANT(rowwise_step),
};
