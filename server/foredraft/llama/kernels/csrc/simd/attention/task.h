// A thread's piece of an attention, and its working memory.
#pragma once

#include "float_scores.h"
#include "products.h"

#define LOG2_E 1.44269504f
#define SMALLEST_REFERENCE 0x1p-10f

enum {
    // The highest score's weight, in the total.
    TOP_WEIGHT_BITS = 27,
    // The mean weight is this many steps, and more in a short context.
    STEPS_PER_CELL = 512,
    SPARE_CELLS = 256,
    HEAVY = 1 << 14,
    // A sweep takes as many cells at a time as have about this many bytes, and fetches as many.
    VISIT_BYTES = 64 << 10,
    // A lane's share of the weight that 32-bit sums can take. A block never has more.
    MOST_UNFLUSHED = CELL_BLOCK / LANES * HEAVY,
};

// Some blocks of one tile, for some heads of the cache. Query i is head i / rows of row i % rows.
struct task {
    const struct ggml_tensor *node;
    const struct attention_tile *tile;
    int first_kv_head, kv_heads, first_head, queries, queries_per_head;
    int first_block, end_block;
    int64_t key_width, value_width;
    bool in_floats;
    // The threads that share the task. Their memory is laid out alike.
    const struct thread_state *sharers;
    int sharer, sharer_count;
    // How many cells a sweep takes at a time, and where those are in a head of the cache.
    int stretch;
    int64_t offsets[CELL_BLOCK];
    struct ahead ahead;

    float *rows; // [cell][element], for a cache that cannot be read in place
    float *factors;
    uint16_t *unit_scales;
    words *staged;
    struct query_state *states;
    double *sums;      // [query][value_width]
    int32_t *partials; // the same, for what has not been flushed to the sums
    int32_t *q;        // [head of the cache][span of elements][query][pair], or floats
    int32_t *weights;  // [span of a block's cells][query][pair]
    float *scores;     // [block][query][CELL_BLOCK], later the weights
};

INLINE const void *of_sharer(const struct task *task, int sharer, const void *own) {
    return task->sharers[sharer].scratch +
           ((const char *)own - task->sharers[task->sharer].scratch);
}

INLINE float *scores_of(const struct task *task, int block, int query) {
    return task->scores +
           ((size_t)(block - task->first_block) * task->queries + query) * CELL_BLOCK;
}

// How many of a block's cells are worked on.
INLINE int cells_in(const struct task *task, int block) {
    return smaller(CELL_BLOCK, round_up(task->tile->count - block * CELL_BLOCK, SPAN));
}

// Some cells of a block, for one of the task's heads.
struct visit {
    int block, first, count, head;
};

INLINE const char *head_of(const struct task *task, const struct ggml_tensor *cache, int head) {
    int64_t slices = task->node->src[0]->ne[3];
    int64_t stream = cache->ne[3] == 1 ? 0 : task->tile->slice * cache->ne[3] / slices;
    return row_at(cache, 0, task->first_kv_head + head, stream);
}

INLINE struct cells cells_of(const struct task *task, const struct ggml_tensor *cache, int head,
                             int first) {
    return (struct cells){head_of(task, cache, head), task->offsets + first,
                          padded_width(cache) / HEAD_UNIT, task->factors, task->unit_scales};
}

INLINE void stage_as(int type, bool are_keys, struct task *task, int head, int first,
                     float *sizes) {
    const struct ggml_tensor *cache = task->node->src[are_keys ? 1 : 2];
    struct cells cells = cells_of(task, cache, head, first);
    int64_t offsets[SPAN];
    if (type == GGML_TYPE_F32) {
        for (int i = 0; i < SPAN; i++) {
            offsets[i] = i * padded_width(cache) * sizeof(float);
            convert_row(cache, cells.start + cells.offsets[i], task->rows + offsets[i] / 4);
        }
        cells.start = (const char *)task->rows;
        cells.offsets = offsets;
    }
    struct ahead ahead = task->ahead;
    measure(type, are_keys ? SUM : MAXIMUM, &cells, &ahead, sizes);
    if (are_keys)
        stage_keys(type, &cells, &ahead, task->staged);
    else
        stage_values(type, &cells, &ahead, task->staged + first);
    hand_on(&task->ahead, &ahead);
}

// Stages SPAN of a visit's cells, and writes the scale of each key or the size of each value.
INLINE void stage(bool are_keys, struct task *task, int head, int first, float *sizes) {
    const struct ggml_tensor *cache = task->node->src[are_keys ? 1 : 2];
    if (cache->type == GGML_TYPE_Q8_0)
        stage_as(GGML_TYPE_Q8_0, are_keys, task, head, first, sizes);
    else if (cache->type == GGML_TYPE_F16 && cache->ne[0] % HEAD_UNIT == 0)
        stage_as(GGML_TYPE_F16, are_keys, task, head, first, sizes);
    else
        stage_as(GGML_TYPE_F32, are_keys, task, head, first, sizes);
}

// Scores are in units of log 2, here and below.
static float sink_of(const struct task *task, int query) {
    const struct ggml_tensor *sinks = task->node->src[4];
    int head = task->first_head + query / task->tile->rows;
    return sinks ? ((const float *)sinks->data)[head] * LOG2_E : -INFINITY;
}
