#include "codebooks.h"

enum { BLOCK_WEIGHTS = 256, MOST_BLOCK_BYTES = 128 };

struct codebooks codebooks;
_Alignas(CACHE_LINE) __typeof__(spaced_codebooks) spaced_codebooks;

// ggml keeps its tables to itself, so this decodes a block that begins with each entry in turn.
// `upper_at` is the byte that has the upper bits of that first index.
static void read_codebook(int type, uint16_t *codebook, int entries, int width, int upper_at) {
    float weights[BLOCK_WEIGHTS], spacing = 0;
    for (int index = 0; index < entries; index++) {
        // A factor of one, and no signs.
        _Alignas(4) uint8_t block[MOST_BLOCK_BYTES] = {0x00, 0x3C, index & 255};
        block[upper_at] = index >> 8;
        ggml_get_type_traits(type)->to_float(block, weights, BLOCK_WEIGHTS);
        // The magnitudes are near odd multiples of the least, which the first entry has.
        if (!index) spacing = 2 * weights[0];
        uint16_t entry = 0;
        for (int i = 0; i < width; i++)
            entry |= (int)(weights[i] / spacing) << (12 - i % 4 * 4 + i / 4 * 2);
        codebook[index] = entry;
    }
}

void read_codebooks(void) {
    read_codebook(GGML_TYPE_IQ2_XXS, codebooks.iq2_xxs, 256, 8, 3);
    read_codebook(GGML_TYPE_IQ2_XS, codebooks.iq2_xs, 512, 8, 3);
    read_codebook(GGML_TYPE_IQ2_S, codebooks.iq2_s, 1024, 8, 66);
    read_codebook(GGML_TYPE_IQ3_XXS, codebooks.iq3_xxs, 256, 4, 3);
    read_codebook(GGML_TYPE_IQ3_S, codebooks.iq3_s, 512, 4, 66);
    for (size_t i = 0; i < sizeof codebooks / sizeof(uint16_t); i++)
        spaced_codebooks[4 * (1 + i)] = ((const uint16_t *)&codebooks)[i];
}
