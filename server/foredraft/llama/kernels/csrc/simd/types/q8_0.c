// A scale, and 32 signed bytes.
#include "block.h"

#define TYPE Q8_0
#define LAYOUT                                                                                     \
    .weights = 32, .fields_at = 0, .fields = 1, .field_bytes = 2, .words_at = 2, .words = 8
#define ARITHMETIC .zero_point = 128, .parts = 1

INLINE bytes four_quants(struct block b, int group, int step) {
    return (bytes)word(b, step) ^ 0x80;
}

INLINE floats scale(struct block b, int group, int part) { return half(b, 0); }

#include "tiles.h"
