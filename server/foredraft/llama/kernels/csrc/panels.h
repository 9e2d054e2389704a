// The packed layout of quantized weights.
//
// A panel holds 32 rows of a weight matrix, which are 32 output columns. It is a run of blocks,
// and each block is the 32 matching ggml blocks transposed: first their short fields, then their
// other bytes as 32-bit words. A vector load therefore gives every lane four bytes of a column of
// its own, so sums never cross lanes. No bit changes, and the size grows only by padding.
#pragma once

#include "weight_type.h"

enum { PANEL_COLUMNS = 32 };

static inline size_t panel_bytes(const struct ggml_tensor *weights) {
    return PANEL_COLUMNS * weights->nb[1];
}

static inline int64_t panels_per_matrix(const struct ggml_tensor *weights) {
    return divide_up(weights->ne[1], PANEL_COLUMNS);
}

static inline uint8_t *panel_at(const struct ggml_tensor *weights, int64_t matrix, int64_t panel) {
    int64_t index = matrix * panels_per_matrix(weights) + panel;
    return (uint8_t *)weights->data + index * panel_bytes(weights);
}

size_t packed_bytes(const struct ggml_tensor *weights);
// Packs some blocks of each of `columns` rows, which lie `stride` bytes apart.
void pack_panel(struct block_layout layout, const uint8_t *plain, size_t stride, int columns,
                int64_t blocks, uint8_t *packed);
void pack_tensor(struct ggml_tensor *weights, const void *plain);
void unpack_rows(const struct ggml_tensor *weights, int64_t first, int64_t count, void *plain);
void dequantize_packed_row(const struct ggml_tensor *weights, int64_t matrix, int64_t row,
                           float *out);
