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
                       const float *q, float *scores) {
    const int count = LANES / height;
    floats dots[LANES] = {0};
    NOT_UNROLLED for (int64_t at = 0; at < cells->width; at += HEAD_UNIT)
        UNROLLED for (int i = 0; i < HEAD_UNIT; i += LANES) {
            floats parts[2];
            UNROLLED for (int r = 0; r < height; r++) parts[r] =
                load(q + r * cells->width + at + i);
            UNROLLED for (int c = 0; c < count; c++) {
                if (fetches && c % (HEAD_UNIT / LANES) == i / LANES)
                    fetch_unit(GGML_TYPE_F16, cells, first + c, 2 * at);
                floats key = load_halves(cells->in[first + c] + 2 * (at + i));
                UNROLLED for (int r = 0; r < height; r++) {
                    dots[r * count + c] = multiply_add(parts[r], key, dots[r * count + c]);
                    KEEP_IN_ORDER(dots[r * count + c]);
                }
            }
        }
    floats sums = fold_each(SUM, dots);
    UNROLLED for (int r = 0; r < height; r++)
        memcpy(scores + r * CELL_BLOCK + first, (float *)&sums + r * count, count * sizeof(float));
}

// Writes the dot products of LANES cells with each query, CELL_BLOCK apart.
INLINE void score_in_floats(const struct head *head, const int32_t *list, struct ahead ahead,
                            const float *q, int queries, float *scores) {
    struct cells cells = {.width = head->cache->ne[0], .ahead = ahead};
    UNROLLED for (int i = 0; i < LANES; i++) cells.in[i] =
        head->start + list[i] * head->cache->nb[1];
    const int odd = queries % 2;
    if (odd) score_tile(1, true, &cells, 0, q, scores);
    UNROLLED for (int first = 0; first < LANES; first += LANES / 2) {
        if (!odd) score_tile(2, true, &cells, first, q, scores);
        for (int query = 2 - odd; query < queries; query += 2)
            score_tile(2, false, &cells, first, q + query * cells.width,
                       scores + query * CELL_BLOCK);
    }
}
