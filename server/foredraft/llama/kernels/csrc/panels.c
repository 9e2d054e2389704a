// Conversion between ggml's layout and panels.
#include "panels.h"

#include "variant.h"

enum { LARGEST_BLOCK_BYTES = 256 };

static inline void move(uint8_t *packed, uint8_t *plain, size_t bytes, bool pack) {
    memcpy(pack ? packed : plain, pack ? plain : packed, bytes);
}

// Moves some blocks of one column.
static inline void move_blocks(struct block_layout layout, uint8_t *packed, int column,
                               uint8_t *plain, int64_t blocks, bool pack) {
    const int size = block_bytes(layout), field_bytes = layout.field_bytes;
    for (; blocks; blocks--, plain += size, packed += size * PANEL_COLUMNS) {
        uint8_t *words = packed + layout.fields * field_bytes * PANEL_COLUMNS;
        for (int i = 0; i < layout.fields; i++)
            move(packed + (i * PANEL_COLUMNS + column) * field_bytes,
                 plain + layout.fields_at + i * field_bytes, field_bytes, pack);
        for (int i = 0; i < layout.words; i++)
            move(words + (i * PANEL_COLUMNS + column) * 4, plain + layout.words_at + i * 4, 4,
                 pack);
    }
}

size_t packed_bytes(const struct ggml_tensor *weights) {
    return matrix_count(weights) * panels_per_matrix(weights) * panel_bytes(weights);
}

void pack_panel(struct block_layout layout, const uint8_t *plain, size_t stride, int columns,
                int64_t blocks, uint8_t *packed) {
    if (columns == PANEL_COLUMNS) {
        variant->pack_blocks(layout, plain, stride, blocks, packed);
        return;
    }
    // The spare columns are multiplied too, so they must hold numbers.
    memset(packed, 0, blocks * block_bytes(layout) * PANEL_COLUMNS);
    for (int column = 0; column < columns; column++)
        move_blocks(layout, packed, column, (uint8_t *)plain + column * stride, blocks, true);
}

void pack_tensor(struct ggml_tensor *weights, const void *plain) {
    struct block_layout layout = type_of(weights)->layout;
    const int64_t columns = weights->ne[1];
    for (int64_t matrix = 0; matrix < matrix_count(weights); matrix++)
        for (int64_t first = 0; first < columns; first += PANEL_COLUMNS)
            pack_panel(layout, (const uint8_t *)plain + (matrix * columns + first) * weights->nb[1],
                       weights->nb[1], smaller(PANEL_COLUMNS, columns - first),
                       weights->ne[0] / layout.weights,
                       panel_at(weights, matrix, first / PANEL_COLUMNS));
}

void unpack_rows(const struct ggml_tensor *weights, int64_t first, int64_t count, void *plain) {
    struct block_layout layout = type_of(weights)->layout;
    for (int64_t row = first; row < first + count; row++) {
        int64_t column = row % weights->ne[1];
        move_blocks(layout, panel_at(weights, row / weights->ne[1], column / PANEL_COLUMNS),
                    column % PANEL_COLUMNS, (uint8_t *)plain + (row - first) * weights->nb[1],
                    weights->ne[0] / layout.weights, false);
    }
}

void dequantize_packed_row(const struct ggml_tensor *weights, int64_t matrix, int64_t row,
                           float *out) {
    struct block_layout layout = type_of(weights)->layout;
    const struct ggml_type_traits *traits = ggml_get_type_traits(weights->type);
    uint8_t *panel = panel_at(weights, matrix, row / PANEL_COLUMNS);
    _Alignas(4) uint8_t plain[LARGEST_BLOCK_BYTES];
    for (size_t at = 0; at < weights->nb[1]; at += block_bytes(layout), out += layout.weights) {
        move_blocks(layout, panel + at * PANEL_COLUMNS, row % PANEL_COLUMNS, plain, 1, false);
        traits->to_float(plain, out, layout.weights);
    }
}
