// Conversion between ggml's layout and panels.
#include "panels.h"

enum { LARGEST_BLOCK_BYTES = 210 };

static inline void move(uint8_t *packed, uint8_t *plain, size_t bytes, bool pack) {
    memcpy(pack ? packed : plain, pack ? plain : packed, bytes);
}

static inline void move_block(struct block_format format, uint8_t *block, int column,
                              uint8_t *plain, bool pack) {
    uint8_t *words = block + format.halves * 2 * PANEL_COLUMNS;
    for (int i = 0; i < format.halves; i++)
        move(block + (i * PANEL_COLUMNS + column) * 2, plain + format.halves_at + i * 2, 2, pack);
    for (int i = 0; i < format.words; i++)
        move(words + (i * PANEL_COLUMNS + column) * 4, plain + format.words_at + i * 4, 4, pack);
}

static inline void move_rows(const struct ggml_tensor *weights, int64_t first, int64_t count,
                             uint8_t *plain, bool pack) {
    struct block_format format = block_format(weights->type);
    size_t row_bytes = weights->nb[1];
    for (int64_t row = first; row < first + count; row++, plain += row_bytes) {
        int64_t column = row % weights->ne[1];
        uint8_t *panel = panel_at(weights, row / weights->ne[1], column / PANEL_COLUMNS);
        for (size_t at = 0; at < row_bytes; at += block_bytes(format))
            move_block(format, panel + at * PANEL_COLUMNS, column % PANEL_COLUMNS, plain + at,
                       pack);
    }
}

size_t packed_bytes(const struct ggml_tensor *weights) {
    return weights->ne[2] * weights->ne[3] * panels_per_matrix(weights) * panel_bytes(weights);
}

void pack_tensor(struct ggml_tensor *weights, const void *plain) {
    // The spare columns of a matrix's last panel are multiplied too, so they must hold numbers.
    for (int64_t matrix = 0; matrix < weights->ne[2] * weights->ne[3]; matrix++)
        memset(panel_at(weights, matrix, panels_per_matrix(weights) - 1), 0, panel_bytes(weights));
    move_rows(weights, 0, row_count(weights), (uint8_t *)plain, true);
}

void unpack_rows(const struct ggml_tensor *weights, int64_t first, int64_t count, void *plain) {
    move_rows(weights, first, count, plain, false);
}

void dequantize_packed_row(const struct ggml_tensor *weights, int64_t matrix, int64_t row,
                           float *out) {
    struct block_format format = block_format(weights->type);
    const struct ggml_type_traits *traits = ggml_get_type_traits(weights->type);
    uint8_t *panel = panel_at(weights, matrix, row / PANEL_COLUMNS);
    _Alignas(4) uint8_t plain[LARGEST_BLOCK_BYTES];
    for (size_t at = 0; at < weights->nb[1]; at += block_bytes(format), out += format.weights) {
        move_block(format, panel + at * PANEL_COLUMNS, row % PANEL_COLUMNS, plain, false);
        traits->to_float(plain, out, format.weights);
    }
}
