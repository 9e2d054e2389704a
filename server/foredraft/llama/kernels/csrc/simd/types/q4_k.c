// Two factors, a 6-bit scale and minimum for each group, and 256 nibbles.
#include "block.h"

#define TYPE Q4_K
#define LAYOUT                                                                                     \
    .weights = 256, .fields_at = 0, .fields = 2, .field_bytes = 2, .words_at = 4, .words = 35
#define ARITHMETIC .zero_point = 0, .parts = 1
#define HAS_MINIMUM true

INLINE bytes four_quants(struct block b, int group, int step) {
    return bits_in_place(word(skip_words(b, (group >> 1) * 8), 3 + step), (group & 1) * 4, 15);
}

INLINE floats scale(struct block b, int group, int part) {
    return six_bit_factor(b, group, 0) * unshifting((group & 1) * 4);
}

INLINE floats offset(struct block b, int group, int part) { return six_bit_factor(b, group, 1); }

#include "tiles.h"
