// A scale, and 32 nibbles.
#include "block.h"

#define TYPE Q4_0
#define LAYOUT                                                                                     \
    .weights = 32, .fields_at = 0, .fields = 1, .field_bytes = 2, .words_at = 2, .words = 4
#define ARITHMETIC .zero_point = 8, .parts = 1

INLINE bytes four_quants(struct block b, int group, int step) { return nibbles(b, 0, step); }

INLINE floats scale(struct block b, int group, int part) { return half(b, 0); }

#include "tiles.h"
