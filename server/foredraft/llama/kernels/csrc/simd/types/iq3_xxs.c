// A factor, an index into the codebook for each 4 weights, and a word of signs and scale a group.
#include "block.h"

#define TYPE IQ3_XXS
#define LAYOUT                                                                                     \
    .weights = 256, .fields_at = 0, .fields = 1, .field_bytes = 2, .words_at = 2, .words = 24
#define ARITHMETIC .zero_point = 128, .parts = 1

// Each 8 weights have seven sign bits, and the eighth makes their number even.
INLINE words signs(words x) {
    x = (x & 0x7F) | (x << 1 & 0x7F00) | (x << 2 & 0x7F0000) | (x << 3 & 0x7F000000);
    words parity = x ^ (x << 4 & 0xF0F0F0F0);
    parity ^= parity << 2;
    return x | ((parity ^ parity << 1) & 0x80808080);
}

INLINE bytes four_quants(struct block b, int group, int step) {
    words indices = word(b, 2 * group + step / 4) >> step % 4 * 8 & 255;
    bytes negative = spread_bits(signs(word(b, 16 + group)), step);
    return (((bytes)gather(iq3_codebook, indices) ^ negative) - negative) ^ 0x80;
}

INLINE floats scale(struct block b, int group, int part) {
    return half(b, 0) * (0.5f + to_floats((ints)(word(b, 16 + group) >> 28))) * 0.5f;
}

#include "tiles.h"
