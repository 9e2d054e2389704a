// Scores straight from half-precision keys, for models whose heads do not share keys: rounding one
// to integers would cost more than it saves. A score is one fixed chain of operations.
#pragma once

#include "cells.h"

INLINE bool scores_in_floats(const struct ggml_tensor *node) {
    const struct ggml_tensor *keys = node->src[1];
    return keys->type == GGML_TYPE_F16 && keys->ne[0] % HEAD_UNIT == 0 &&
           node->src[0]->ne[2] == keys->ne[2];
}

// One or two queries, by as many of the cells from `first` on as make LANES scores.
INLINE void score_tile(int height, bool fetches, const struct cells *cells, int first,
                       const float *q, float *scores, struct ahead *ahead) {
    const int count = LANES / height, width = cells->units * HEAD_UNIT;
    floats dots[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) dots[i] = splat(0);
    int at = 0;
    NOT_UNROLLED do {
        const int64_t *offsets = reloaded(cells->offsets + first);
        const char *in = reloaded(cells->start + 2 * at);
        UNROLLED for (int i = 0; i < HEAD_UNIT; i += LANES) {
            floats parts[2];
            UNROLLED for (int r = 0; r < height; r++) parts[r] = load(q + r * width + at + i);
            UNROLLED for (int c = 0; c < count; c++) {
                if (fetches && (i / LANES * count + c) % (128 / LANES) == 0) fetch_ahead(ahead);
                floats key = load_halves(in + offsets[c] + 2 * i);
                UNROLLED for (int r = 0; r < height; r++) {
                    dots[r * count + c] = multiply_add(parts[r], key, dots[r * count + c]);
                    KEEP_IN_ORDER(dots[r * count + c]);
                }
            }
        }
    } while ((at += HEAD_UNIT) < width);
    floats sums = fold_each(SUM, dots);
    UNROLLED for (int r = 0; r < height; r++)
        memcpy(scores + r * CELL_BLOCK + first, (float *)&sums + r * count, count * sizeof(float));
}

// Writes the dot products of the cells with each query, CELL_BLOCK apart.
NOT_INLINE void score_in_floats(struct cells cells, int count, const float *q, int queries,
                                float *scores, struct ahead *shared) {
    struct ahead ahead = *shared;
    const int odd = queries % 2;
    for (int first = 0; first < count; first += LANES / 2) {
        if (odd && first % LANES == 0) score_tile(1, true, &cells, first, q, scores, &ahead);
        if (!odd) score_tile(2, true, &cells, first, q, scores, &ahead);
        for (int query = 2 - odd; query < queries; query += 2)
            score_tile(2, false, &cells, first, q + query * cells.units * HEAD_UNIT,
                       scores + query * CELL_BLOCK, &ahead);
    }
    shared->place = ahead.place;
}
