// 256 third bits, 256 pairs of bits, a 6-bit scale for each 16 weights, and a factor.
#include "block.h"

#define TYPE Q3_K
#define LAYOUT                                                                                     \
    .weights = 256, .fields_at = 108, .fields = 1, .field_bytes = 2, .words_at = 0, .words = 27
#define ARITHMETIC .zero_point = 4, .parts = 2

INLINE bytes four_quants(struct block b, int group, int step) {
    words low = word(skip_words(b, (group >> 2) * 8), 8 + step);
    return moved_bits(low, (group & 3) * 2, 3, 0) | moved_bits(word(b, step), group, 1, 2);
}

INLINE floats scale(struct block b, int group, int part) {
    bytes low = each_byte(shift_down(word(b, 24 + (group >> 1 & 1)), group & 4), 15);
    bytes high = each_byte(shift_down(word(b, 26), group & 6) << 4, 48);
    return half(b, 0) * signed_scale((words)((low | high) - 32), group, part);
}

#include "tiles.h"
