// An exponent, and 32 floats of four bits, which are read doubled so as to be integers.
#include "block.h"

#define TYPE MXFP4
#define LAYOUT                                                                                     \
    .weights = 32, .fields_at = 0, .fields = 1, .field_bytes = 1, .words_at = 1, .words = 4
#define ARITHMETIC .zero_point = 12, .parts = 1

NIBBLE_TABLE(values, 12, 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);

INLINE bytes four_quants(struct block b, int group, int step) {
    return translate(values, nibbles(b, 0, step));
}

INLINE floats scale(struct block b, int group, int part) {
    ints exponent = load_signed_bytes(field(b, 0)) & 255;
    return choose(exponent == 0, splat(0x1p-127f), (floats)(exponent << 23)) * 0.5f;
}

#include "tiles.h"
