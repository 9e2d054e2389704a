// A factor, an index for each 4 weights, a ninth bit of each, 256 signs, and 4-bit scales.
#include "codebook.h"

#define TYPE IQ3_S
#define LAYOUT                                                                                     \
    .weights = 256, .fields_at = 0, .fields = 1, .field_bytes = 2, .words_at = 2, .words = 27
#define ARITHMETIC .zero_point = 16, .parts = 1, .is_shuffled = true
#define CODEBOOK codebooks.iq3_s
#define ENTRY_WEIGHTS 4

NIBBLE_TABLE(values, 16, 1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15);

INLINE words indices(struct block b, int group, int side, int which) {
    return each_short(word(b, 2 * group + side) >> 8 * which, 255) |
           each_short(upper_bits(b, 16, group, side) >> which, 0x100);
}

INLINE struct signs signs(struct block b, int group, int side) {
    return eight_signs(word(b, 18 + group), side);
}

INLINE floats scale(struct block b, int group, int part) {
    return half(b, 0) * odd_scale(word(b, 26), 4 * group);
}

#include "tiles.h"
