// A byte for each 16 weights, with their scale and minimum; 256 pairs of bits; two factors.
#include "block.h"

#define TYPE Q2_K
#define LAYOUT                                                                                     \
    .weights = 256, .fields_at = 80, .fields = 2, .field_bytes = 2, .words_at = 0, .words = 20
#define ARITHMETIC .zero_point = 0, .parts = 2
#define HAS_MINIMUM true

INLINE bytes four_quants(struct block b, int group, int step) {
    return bits_in_place(word(skip_words(b, (group >> 2) * 8), 4 + step), (group & 3) * 2, 3);
}

INLINE floats times_nibble(floats factor, struct block b, int group, int part, int which) {
    const words x = word(b, group >> 1);
    const int from = (group & 1) * 16 + part * 8 + which * 4;
    if (!__builtin_constant_p(from) || from == 28) return factor * bit_field(x, from, 15);
    // A block's groups share these few multiples of the factor, and need no shift.
    return factor * (1.0f / (1 << from)) * to_floats((ints)(x & 15u << from));
}

INLINE floats scale(struct block b, int group, int part) {
    return times_nibble(half(b, 0) * unshifting((group & 3) * 2), b, group, part, 0);
}

INLINE floats offset(struct block b, int group, int part) {
    return times_nibble(half(b, 1), b, group, part, 1);
}

#include "tiles.h"
