// A scale, a word of fifth bits, and 32 nibbles.
#include "block.h"

#define TYPE Q5_0
#define LAYOUT                                                                                     \
    .weights = 32, .fields_at = 0, .fields = 1, .field_bytes = 2, .words_at = 2, .words = 5
#define ARITHMETIC .zero_point = 16, .parts = 1

INLINE bytes four_quants(struct block b, int group, int step) {
    return nibbles(b, 1, step) | (spread_bits(word(b, 0), step) & 16);
}

INLINE floats scale(struct block b, int group, int part) { return half(b, 0); }

#include "tiles.h"
