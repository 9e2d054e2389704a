// A factor, a 6-bit scale for each group (the high bits first), and 256 nibbles as IQ4_NL's.
#include "block.h"

#define TYPE IQ4_XS
#define LAYOUT                                                                                     \
    .weights = 256, .fields_at = 0, .fields = 2, .field_bytes = 2, .words_at = 4, .words = 33
#define ARITHMETIC .zero_point = 128, .parts = 1

NIBBLE_TABLE(values, 128, IQ4_VALUES);

INLINE bytes four_quants(struct block b, int group, int step) {
    return translate(values, nibbles(skip_words(b, 4 * group), 1, step));
}

INLINE floats scale(struct block b, int group, int part) {
    words low = shift_down(word(b, 0), 4 * group) & 15;
    words high = shift_down(load_shorts(field(b, 1)), 2 * group) & 3;
    return half(b, 0) * to_floats((ints)(low | high << 4) - 32);
}

#include "tiles.h"
