// Q4_K with 256 fifth bits. The zero point, which keeps sums short, comes out of the minimum.
#include "block.h"

#define TYPE Q5_K
#define LAYOUT                                                                                     \
    .weights = 256, .fields_at = 0, .fields = 2, .field_bytes = 2, .words_at = 4, .words = 43
#define ARITHMETIC .zero_point = 16, .parts = 1
#define HAS_MINIMUM true

INLINE bytes four_quants(struct block b, int group, int step) {
    return moved_bits(word(skip_words(b, (group >> 1) * 8), 11 + step), (group & 1) * 4, 15, 0) |
           moved_bits(word(b, 3 + step), group, 1, 4);
}

INLINE floats scale(struct block b, int group, int part) { return six_bit_factor(b, group, 0); }

INLINE floats offset(struct block b, int group, int part) {
    return multiply_add(scale(b, group, part), splat(-16), six_bit_factor(b, group, 1));
}

#include "tiles.h"
