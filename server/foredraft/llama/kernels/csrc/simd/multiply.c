// Multiplies a panel of quantized weights by rows of activations.
//
// The panel is taken a slice at a time. The first band of rows decodes a slice as it multiplies,
// and the other bands find it decoded in the L1 cache.
#include "tile.h"

enum {
    // A whole number of blocks of every type.
    SLICE_GROUPS = 16,
    DECODED_BYTES = SLICE_GROUPS * (STEPS + 4) * 4 * PANEL_COLUMNS,
};

INLINE void pack_fields(struct block_layout layout, const uint8_t *plain, size_t stride,
                        uint8_t *packed) {
    for (int i = 0; i < layout.fields; i++, plain += 2, packed += 2 * PANEL_COLUMNS) {
        if (layout.field_bytes == 1)
            for (int c = 0; c < PANEL_COLUMNS; c++) packed[c] = plain[c * stride];
        else
            for (int c = 0; c < PANEL_COLUMNS; c++) memcpy(packed + 2 * c, plain + c * stride, 2);
    }
}

void VARIANT(pack_blocks)(struct block_layout layout, const uint8_t *plain, size_t stride,
                          int64_t blocks, uint8_t *packed) {
    const int size = block_bytes(layout), words_at = (size - 4 * layout.words) * PANEL_COLUMNS;
    for (int64_t block = 0; block < blocks; block++)
        pack_fields(layout, plain + block * size + layout.fields_at, stride,
                    packed + block * size * PANEL_COLUMNS);
    for (int column = 0; column < PANEL_COLUMNS; column += LANES)
        for (int64_t block = 0; block < blocks; block++) {
            const uint8_t *in = plain + column * stride + block * size + layout.words_at;
            uint8_t *out = packed + block * size * PANEL_COLUMNS + words_at + 4 * column;
            for (int next = 0; next < layout.words; next += 4) {
                int first = smaller(next, layout.words - 4);
                words x[4];
                UNROLLED for (int i = 0; i < 4; i++)
                    x[i] = load_parts(in + i * stride + 4 * first, 4 * stride);
                transpose_parts(x);
                UNROLLED for (int i = 0; i < 4; i++)
                    store_words(out + (first + i) * 4 * PANEL_COLUMNS, x[i]);
            }
        }
}

void VARIANT(multiply_panel)(const struct panel_job *job) {
    const struct weight_type *type = type_of(job->weights);
    const struct block_layout layout = type->layout;
    const int groups = job->weights->ne[0] / GROUP, later_bands = (job->count - 1) / TILE_ROWS;
    const unsigned group_bytes = block_bytes(layout) * PANEL_COLUMNS * GROUP / layout.weights;
    const unsigned fetches =
        (fetches_per_group(layout, false) + later_bands * fetches_per_group(layout, true)) *
        (PANEL_COLUMNS / TILE_COLUMNS);
    struct tile tile = {.decoded = later_bands ? job->scratch : NULL,
                        .ahead_step = (group_bytes + fetches - 1) / fetches};
    memset(job->results, 0, job->count * sizeof *job->results);
    for (int first = 0; first < groups; first += SLICE_GROUPS) {
        size_t at = (size_t)first * group_bytes;
        tile.first_group = first;
        tile.groups = smaller(SLICE_GROUPS, groups - first);
        tile.rows = job->rows;
        tile.results = job->results;
        if (job->is_packed) {
            tile.blocks = job->data + at;
            bool is_last = first + tile.groups == groups;
            tile.ahead = (uintptr_t)(is_last ? job->next : tile.blocks + tile.groups * group_bytes);
        } else {
            // A slice of ggml's layout is 32 short runs, so the whole next panel is fetched.
            uint8_t *packed = (uint8_t *)job->scratch + DECODED_BYTES;
            pack_panel(layout, job->data + at / PANEL_COLUMNS, job->weights->nb[1], job->columns,
                       tile.groups * GROUP / layout.weights, packed);
            tile.blocks = packed;
            tile.ahead = (uintptr_t)job->next + at;
        }
        type->first_tile[job->count - later_bands * TILE_ROWS](&tile);
        for (int band = 0; band < later_bands; band++) type->decoded_tile(&tile);
    }
}

void VARIANT(apply_gate)(float *gate, const float *up, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) store(gate + i, silu(load(gate + i)) * load(up + i));
}
