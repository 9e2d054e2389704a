// A factor, an index for each 8 weights, 256 signs, two more bits of each index, and a 4-bit scale
// for each 16 weights.
#include "codebook.h"

#define TYPE IQ2_S
#define LAYOUT                                                                                     \
    .weights = 256, .fields_at = 0, .fields = 1, .field_bytes = 2, .words_at = 2, .words = 20
#define ARITHMETIC .zero_point = 64, .parts = 2, .is_shuffled = true
#define CODEBOOK codebooks.iq2_s
#define ENTRY_WEIGHTS 8

NIBBLE_TABLE(values, 64, IQ2_VALUES);

INLINE words indices(struct block b, int group, int side, int which) {
    return widen_pair(word(b, group), side) | each_short(upper_bits(b, 16, group, side), 0x300);
}

INLINE struct signs signs(struct block b, int group, int side) {
    return eight_signs(word(b, 8 + group), side);
}

INLINE floats scale(struct block b, int group, int part) {
    return half(b, 0) * 0.125f * odd_scale(word(b, 18 + (group >> 2)), (group & 3) * 8 + part * 4);
}

#include "tiles.h"
