// 256 nibbles, 256 pairs of high bits, a signed scale for each 16 weights, and a factor.
#include "block.h"

#define TYPE Q6_K
#define LAYOUT                                                                                     \
    .weights = 256, .fields_at = 208, .fields = 1, .field_bytes = 2, .words_at = 0, .words = 52
#define ARITHMETIC .zero_point = 32, .parts = 2

INLINE bytes four_quants(struct block b, int group, int step) {
    words low = word(skip_words(b, (group >> 2) * 16 + (group & 1) * 8), step);
    words high = word(skip_words(b, (group >> 2) * 8), 32 + step);
    return moved_bits(low, (group & 2) * 2, 15, 0) | moved_bits(high, (group & 3) * 2, 3, 4);
}

INLINE floats scale(struct block b, int group, int part) {
    return half(b, 0) * signed_scale(word(b, 48 + (group >> 1)), group, part);
}

#include "tiles.h"
