// A byte for each 16 weights, with their scale and minimum; 256 pairs of bits; two factors.
#include "block.h"

#define TYPE Q2_K
#define LAYOUT                                                                                     \
    .weights = 256, .fields_at = 80, .fields = 2, .field_bytes = 2, .words_at = 0, .words = 20
#define ARITHMETIC .zero_point = 0, .parts = 2
#define HAS_MINIMUM true

INLINE bytes four_quants(struct block b, int group, int step) {
    return bits_in_place(word(skip_words(b, (group >> 2) * 8), 4 + step), (group & 3) * 2, 3);
}

INLINE floats scale(struct block b, int group, int part) {
    return half(b, 0) * unshifting((group & 3) * 2) *
           bit_field(word(b, group >> 1), (group & 1) * 16 + part * 8, 15);
}

INLINE floats offset(struct block b, int group, int part) {
    return half(b, 1) * bit_field(word(b, group >> 1), (group & 1) * 16 + part * 8 + 4, 15);
}

#include "tiles.h"
