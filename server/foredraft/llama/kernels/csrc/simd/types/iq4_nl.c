// A scale, and 32 nibbles that stand for unevenly spaced values.
#include "block.h"

#define TYPE IQ4_NL
#define LAYOUT                                                                                     \
    .weights = 32, .fields_at = 0, .fields = 1, .field_bytes = 2, .words_at = 2, .words = 4
#define ARITHMETIC .zero_point = 128, .parts = 1

NIBBLE_TABLE(values, 128, IQ4_VALUES);

INLINE bytes four_quants(struct block b, int group, int step) {
    return translate(values, nibbles(b, 0, step));
}

INLINE floats scale(struct block b, int group, int part) { return half(b, 0); }

#include "tiles.h"
