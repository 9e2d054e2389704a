// A factor. For each group: an index for each 8 weights, and a word of signs and scale.
#include "codebook.h"

#define TYPE IQ2_XXS
#define LAYOUT                                                                                     \
    .weights = 256, .fields_at = 0, .fields = 1, .field_bytes = 2, .words_at = 2, .words = 16
#define ARITHMETIC .zero_point = 64, .parts = 1, .is_shuffled = true
#define CODEBOOK codebooks.iq2_xxs
#define ENTRY_WEIGHTS 8
#define HAS_BYTE_INDICES

NIBBLE_TABLE(values, 64, IQ2_VALUES);

INLINE words indices(struct block b, int group, int side, int which) {
    return widen_pair(word(b, 2 * group), side);
}

__attribute__((unused)) INLINE const uint8_t *index_bytes(struct block b, int group, int side) {
    return word_at(b.layout, skip_words(b, 2 * group).at, 0, 0) + 2 * side;
}

INLINE struct signs signs(struct block b, int group, int side) {
    return packed_signs(word(skip_words(b, 2 * group), 1), side);
}

INLINE floats scale(struct block b, int group, int part) {
    return half(b, 0) * 0.125f * odd_scale(word(b, 2 * group + 1), 28);
}

#include "tiles.h"
