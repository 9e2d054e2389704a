// Q5_0 with a value to add. The zero point, which keeps sums short, comes out of the minimum.
#include "block.h"

#define TYPE Q5_1
#define LAYOUT                                                                                     \
    .weights = 32, .fields_at = 0, .fields = 2, .field_bytes = 2, .words_at = 4, .words = 5
#define ARITHMETIC .zero_point = 16, .parts = 1
#define HAS_MINIMUM true

INLINE bytes four_quants(struct block b, int group, int step) {
    return nibbles(b, 1, step) | (spread_bits(word(b, 0), step) & 16);
}

INLINE floats scale(struct block b, int group, int part) { return half(b, 0); }

INLINE floats offset(struct block b, int group, int part) {
    return -multiply_add(half(b, 0), splat(16), half(b, 1));
}

#include "tiles.h"
