// A factor, an index for each 4 weights, and a word of signs and scale for each group.
#include "codebook.h"

#define TYPE IQ3_XXS
#define LAYOUT                                                                                     \
    .weights = 256, .fields_at = 0, .fields = 1, .field_bytes = 2, .words_at = 2, .words = 24
#define ARITHMETIC .zero_point = 64, .parts = 1, .is_shuffled = true
#define CODEBOOK codebooks.iq3_xxs
#define ENTRY_WEIGHTS 4
#define HAS_BYTE_INDICES

NIBBLE_TABLE(values, 64, 4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62);

INLINE words indices(struct block b, int group, int side, int which) {
    return each_short(word(b, 2 * group + side) >> 8 * which, 255);
}

__attribute__((unused)) INLINE const uint8_t *index_bytes(struct block b, int group, int side) {
    return word_at(b.layout, skip_words(b, 2 * group).at, side, 0);
}

INLINE struct signs signs(struct block b, int group, int side) {
    return packed_signs(word(b, 16 + group), side);
}

INLINE floats scale(struct block b, int group, int part) {
    return half(b, 0) * 0.25f * odd_scale(word(b, 16 + group), 28);
}

#include "tiles.h"
