// A factor, a 9-bit index and seven signs for each 8 weights, and a 4-bit scale for each 16.
#include "codebook.h"

#define TYPE IQ2_XS
#define LAYOUT                                                                                     \
    .weights = 256, .fields_at = 0, .fields = 1, .field_bytes = 2, .words_at = 2, .words = 18
#define ARITHMETIC .zero_point = 64, .parts = 2, .is_shuffled = true
#define CODEBOOK codebooks.iq2_xs
#define ENTRY_WEIGHTS 8

NIBBLE_TABLE(values, 64, IQ2_VALUES);

INLINE words indices(struct block b, int group, int side, int which) {
    return each_short(word(b, 2 * group + side), 511);
}

INLINE struct signs signs(struct block b, int group, int side) {
    return seven_signs(word(b, 2 * group + side));
}

INLINE floats scale(struct block b, int group, int part) {
    return half(b, 0) * 0.125f * odd_scale(word(b, 16 + (group >> 2)), (group & 3) * 8 + part * 4);
}

#include "tiles.h"
