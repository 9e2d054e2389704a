// FLASH_ATTN_EXT: what its planning (attention.c) hands to its arithmetic (simd/attend.c).
#pragma once

#include "step.h"

enum {
    CELL_BLOCK = 16,
    // Heads are padded with zeros to a multiple of this.
    HEAD_UNIT = 32,
    // A task takes as many heads as keep its scores in the L2 cache.
    TASK_BYTES = 512 << 10,
};

// Neighbouring rows that see much the same cells, and so read them together.
struct attention_tile {
    int slice, first_row, rows;
    int blocks;
    // The cells that some row sees. The last block is filled up with a masked repeat.
    const int32_t *cells;
    // The mask at those cells, in half precision: [block][row][cell].
    const uint16_t *mask;
};

struct attention_tiles {
    int count;
    // The largest working memory that a tile needs for one query head.
    size_t head_bytes;
    struct attention_tile tile[];
};

// Working memory for one head of one row: query, scores, running maximum, totals and sums.
static inline size_t query_bytes(const struct ggml_tensor *node, int64_t blocks) {
    return round_up(node->src[1]->ne[0], HEAD_UNIT) * sizeof(float) +
           (blocks + 1) * CELL_BLOCK * sizeof(float) +
           (round_up(node->src[2]->ne[0], HEAD_UNIT) + CELL_BLOCK) * sizeof(double);
}

// Working memory for one block of keys or values as floats, and one more row to convert in.
static inline size_t stage_bytes(const struct ggml_tensor *node) {
    int64_t widest = larger(node->src[1]->ne[0], node->src[2]->ne[0]);
    return (CELL_BLOCK + 1) * round_up(widest, HEAD_UNIT) * sizeof(float);
}

bool attention_is_supported(const struct ggml_tensor *node);
size_t attention_prepared_bytes(const struct ggml_tensor *node);
size_t attention_scratch_bytes(const struct ggml_tensor *node);
// Whether the tiles found for one node also serve the other, as they do from layer to layer.
bool attentions_share_tiles(const struct ggml_tensor *a, const struct ggml_tensor *b);

// How many query heads a task takes: a multiple or a divisor of those that share a key.
int heads_per_task(const struct ggml_tensor *node, const struct attention_tiles *tiles,
                   int threads);

step_function find_attention_tiles;
