// FLASH_ATTN_EXT: what its planning (attention.c) hands to its arithmetic (simd/attention/).
#pragma once

#include "step.h"

enum {
    CELL_BLOCK = 64,
    // Heads are padded with zeros to a multiple of this.
    HEAD_UNIT = 32,
    WIDEST_VECTOR = 16,
    MOST_TILE_ROWS = 32,
};

// Neighbouring rows that see much the same cells, and so read them together.
struct attention_tile {
    int slice, first_row, rows;
    // The cells that some row sees. The last block is filled up with a masked repeat.
    int count, blocks;
    const int32_t *cells;
    // The mask at those cells, in half precision: [block][row][cell].
    const uint16_t *mask;
    // For each block, whether that mask is all zeros.
    const bool *is_clear;
    int visible[MOST_TILE_ROWS];
};

struct attention_tiles {
    int count;
    // The most that any tile has of each.
    int rows, blocks;
    struct attention_tile tile[];
};

// What is known of one head of one row. The vectors are folded once all cells have been seen.
struct query_state {
    _Alignas(CACHE_LINE) float highest[WIDEST_VECTOR], lowest[WIDEST_VECTOR];
    int32_t unflushed[WIDEST_VECTOR];
    // By how much the partial sums of values are too large: see products.h.
    uint32_t value_excess[WIDEST_VECTOR];
    // Over this thread's cells. The total is of the low and of the high 16 bits of its terms.
    uint32_t total[2][WIDEST_VECTOR];
    float reference;
    // The cells of the visit in hand that are added one by one, and the next query that has some.
    uint64_t heavy_cells;
    int next_heavy;
    // Over all cells.
    float top, bottom, scale, weight_factor;
    double result_factor;
};

static inline int64_t padded_width(const struct ggml_tensor *cache) {
    return round_up(cache->ne[0], HEAD_UNIT);
}

// Working memory for one head of one row, in the order of struct task.
static inline size_t query_bytes(const struct ggml_tensor *node, int64_t blocks) {
    return sizeof(struct query_state) +
           padded_width(node->src[2]) * (sizeof(double) + sizeof(int32_t)) +
           (padded_width(node->src[1]) + WIDEST_VECTOR) * sizeof(float) +
           CELL_BLOCK * sizeof(int16_t) + blocks * CELL_BLOCK * sizeof(float);
}

// Working memory for a block of cells as floats and as integers, and for their factors and the
// halves that those come from.
static inline size_t stage_bytes(const struct ggml_tensor *node) {
    int64_t widest = larger(padded_width(node->src[1]), padded_width(node->src[2]));
    return CELL_BLOCK * (widest * (sizeof(float) + sizeof(int16_t)) +
                         widest / HEAD_UNIT * (sizeof(float) + sizeof(uint16_t)));
}

// Whether this CPU can add its widest vectors on units that cannot multiply them.
extern bool has_spare_adders;

// What stops the kernels from computing the node, or NULL.
const char *attention_obstacle(const struct ggml_tensor *node);
size_t attention_prepared_bytes(const struct ggml_tensor *node);
size_t attention_scratch_bytes(const struct ggml_tensor *node);
// Whether the tiles found for one node also serve the other, as they do from layer to layer.
bool attentions_share_tiles(const struct ggml_tensor *a, const struct ggml_tensor *b);

// A task is a tile by some heads of the cache. When tasks are too few, threads share their cells.
struct attention_split {
    int kv_heads, sharers;
};

struct attention_split split_attention(const struct ggml_tensor *node,
                                       const struct attention_tiles *tiles, int threads);

step_function find_attention_tiles;
