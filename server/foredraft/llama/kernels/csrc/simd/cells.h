// Reads a block of cells for one head: straight from a half-precision cache, or from a copy staged
// as floats. The copy is laid out [vector of the head][cell], so that offsets are constants.
#pragma once

#include "../attention.h"
#include "vector.h"

struct cells {
    const char *head;
    const size_t *offsets;
    // Each read also fetches as much of a later one: fetches that come in bursts are dropped.
    const char *const *ahead;
    float *stage;
};

INLINE bool is_readable_in_place(const struct ggml_tensor *cache) {
    return cache->type == GGML_TYPE_F16 && cache->ne[0] % HEAD_UNIT == 0;
}

INLINE const uint16_t *halves_of(const struct cells *cells, int cell) {
    return (const uint16_t *)(cells->head + cells->offsets[cell]);
}

// `i` is a multiple of LANES, here and below.
INLINE float *staged_at(const struct cells *cells, int64_t cell, int64_t i) {
    return cells->stage + i * CELL_BLOCK + cell * LANES;
}

INLINE floats read_floats(bool staged, const struct cells *cells, int cell, int64_t i) {
    if (staged) return load(staged_at(cells, cell, i));
    _mm_prefetch(cells->ahead[cell] + i * sizeof(uint16_t), _MM_HINT_T0);
    return load_halves(halves_of(cells, cell) + i);
}

// The v-th vector of doubles from element i on.
INLINE doubles read_doubles(bool staged, const struct cells *cells, int cell, int64_t i, int v) {
    if (staged)
        return load_widened(staged_at(cells, cell, i + v / 2 * LANES) + v % 2 * DOUBLE_LANES);
    if (v == 0) _mm_prefetch(cells->ahead[cell] + i * sizeof(uint16_t), _MM_HINT_T0);
    return load_widened_halves(halves_of(cells, cell) + i + v * DOUBLE_LANES);
}

// Staged reads fetch nothing, so their loops do it: all that is due once `done` of `all` is done.
INLINE void fetch_share(const struct cells *cells, int width, int *fetched, int done, int all) {
    for (; *fetched * all < done * CELL_BLOCK; ++*fetched)
        for (int i = 0; i < width; i += HEAD_UNIT)
            _mm_prefetch(cells->ahead[*fetched] + i * sizeof(uint16_t), _MM_HINT_T1);
}

static void stage(const struct ggml_tensor *cache, const struct cells *block) {
    const struct cells cells = *block;
    const int64_t size = cache->ne[0], width = round_up(size, HEAD_UNIT);
    if (is_readable_in_place(cache)) {
        for (int cell = 0; cell < CELL_BLOCK; cell++) {
            const uint16_t *in = halves_of(&cells, cell);
            for (int64_t unit = 0; unit < width; unit += HEAD_UNIT)
                UNROLLED for (int64_t i = 0; i < HEAD_UNIT; i += LANES)
                    store(staged_at(&cells, cell, unit + i), load_halves(in + unit + i));
        }
        return;
    }
    float *row = cells.stage + CELL_BLOCK * width;
    memset(row + size, 0, (width - size) * sizeof *row);
    for (int cell = 0; cell < CELL_BLOCK; cell++) {
        const void *in = cells.head + cells.offsets[cell];
        if (cache->type == GGML_TYPE_F16)
            ggml_cpu_fp16_to_fp32(in, row, size);
        else if (cache->type == GGML_TYPE_F32)
            memcpy(row, in, size * sizeof *row);
        else
            ggml_get_type_traits(cache->type)->to_float(in, row, size);
        for (int64_t i = 0; i < width; i += LANES) store(staged_at(&cells, cell, i), load(row + i));
    }
}
