// A scale, a value to add, and 32 nibbles.
#include "block.h"

#define TYPE Q4_1
#define LAYOUT                                                                                     \
    .weights = 32, .fields_at = 0, .fields = 2, .field_bytes = 2, .words_at = 4, .words = 4
#define ARITHMETIC .zero_point = 0, .parts = 1
#define HAS_MINIMUM true

INLINE bytes four_quants(struct block b, int group, int step) { return nibbles(b, 0, step); }

INLINE floats scale(struct block b, int group, int part) { return half(b, 0); }

INLINE floats offset(struct block b, int group, int part) { return -half(b, 1); }

#include "tiles.h"
