// Multiplies a panel of quantized weights by rows of activations.
//
// The panel is taken a slice at a time. The first band of rows decodes a slice as it multiplies,
// and the other bands find it decoded in the L1 cache.
#include "tile.h"

enum { DECODED_BYTES = SLICE_GROUPS * (STEPS + MOST_FACTORS) * 4 * PANEL_COLUMNS };

void VARIANT(multiply_panel)(const struct panel_job *job) {
    const struct weight_type *type = type_of(job->weights);
    const struct block_layout layout = type->layout;
    const int groups = job->weights->ne[0] / GROUP;
    const int later_bands = job->count <= TALL_ROWS ? 0 : (job->count - 1) / TILE_ROWS;
    const unsigned groups_per_block = layout.weights / GROUP;
    const unsigned fetches = (STREAMS + later_bands) * fetches_per_group(layout) *
                             (PANEL_COLUMNS / TILE_COLUMNS) * groups_per_block;
    // Packing fetches the other half.
    const unsigned fetched = stream_bytes(layout) / (job->data ? 2 : 1);
    struct tile tile = {.decoded = later_bands ? job->scratch : NULL,
                        .ahead_step = (fetched + fetches - 1) / fetches};
    memset(job->results, 0, job->count * sizeof *job->results);
    for (int first = 0, block = 0; first < groups; first += SLICE_GROUPS) {
        tile.first_group = first;
        tile.groups = smaller(SLICE_GROUPS, groups - first);
        tile.rows = job->rows;
        tile.results = job->results;
        const int blocks = tile.groups / groups_per_block;
        if (job->data) {
            // A slice of ggml's layout is 32 short runs, so the whole next panel is fetched.
            tile.blocks = blocks_in(layout, (char *)job->scratch + DECODED_BYTES, blocks);
            tile.ahead = skip_blocks(layout, job->next, block);
            pack_panel(type, job->data + block * block_bytes(layout), job->weights->nb[1],
                       job->columns, blocks, tile.blocks, tile.ahead.words);
            tile.ahead.words.first += blocks * fetched;
        } else {
            tile.blocks = skip_blocks(layout, job->packed, block);
            bool is_last = first + tile.groups == groups;
            tile.ahead = is_last ? job->next : skip_blocks(layout, tile.blocks, blocks);
        }
        block += blocks;
        type->first_tile[job->count - later_bands * TILE_ROWS](&tile);
        for (int band = 0; band < later_bands; band++) type->decoded_tile(&tile);
    }
}

void VARIANT(apply_gate)(float *gate, const float *up, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) store(gate + i, silu(load(gate + i)) * load(up + i));
}
