// The packed layout of quantized weights.
//
// A panel holds 32 rows of a weight matrix, which are 32 output columns. It is a run of blocks,
// and each block is the 32 matching ggml blocks transposed: first their 16-bit scales, then their
// other bytes as 32-bit words. A vector load therefore gives every lane four bytes of a column of
// its own, so sums never cross lanes. No bit changes, and the size grows only by padding.
#pragma once

#include "tensor.h"

enum { PANEL_COLUMNS = 32 };

// Where a ggml block keeps its fields, in bytes, and how many of each it has.
struct block_format {
    int weights;
    int halves_at, halves;
    int words_at, words;
};

// `weights` is 0 for a type that is not packed.
static inline struct block_format block_format(int type) {
    switch (type) {
    case GGML_TYPE_Q4_0: return (struct block_format){32, 0, 1, 2, 4};
    case GGML_TYPE_Q8_0: return (struct block_format){32, 0, 1, 2, 8};
    case GGML_TYPE_Q4_K: return (struct block_format){256, 0, 2, 4, 35};
    case GGML_TYPE_Q5_K: return (struct block_format){256, 0, 2, 4, 43};
    case GGML_TYPE_Q6_K: return (struct block_format){256, 208, 1, 0, 52};
    default: return (struct block_format){0};
    }
}

static inline int block_bytes(struct block_format format) {
    return 2 * format.halves + 4 * format.words;
}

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
void pack_tensor(struct ggml_tensor *weights, const void *plain);
void unpack_rows(const struct ggml_tensor *weights, int64_t first, int64_t count, void *plain);
void dequantize_packed_row(const struct ggml_tensor *weights, int64_t matrix, int64_t row,
                           float *out);
