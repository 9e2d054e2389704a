#include "vector.h"

#define DECLARE(TYPE) extern const struct weight_type VARIANT(type_##TYPE);
#define LIST(TYPE) [GGML_TYPE_##TYPE] = &VARIANT(type_##TYPE),

EACH_WEIGHT_TYPE(DECLARE)

const struct variant VARIANT(variant) = {
    .types = {EACH_WEIGHT_TYPE(LIST)},
    .quantize = VARIANT(quantize),
    .multiply_panel = VARIANT(multiply_panel),
    .multiply_floats = VARIANT(multiply_floats),
    .apply_gate = VARIANT(apply_gate),
    .attend = VARIANT(attend),
    .delta_net = VARIANT(delta_net),
    .convolve = VARIANT(convolve),
    .sum_experts = VARIANT(sum_experts),
    .rowwise_step = VARIANT(rowwise_step),
};
