// A thread's piece of an attention, and its working memory.
#pragma once

#include "float_scores.h"

#define LOG2_E 1.44269504f
#define SMALLEST_REFERENCE 0x1p-10f

enum {
    // The highest score's weight, in the total.
    TOP_WEIGHT_BITS = 27,
    // The mean weight is this many steps, and more in a short context.
    STEPS_PER_CELL = 512,
    SPARE_CELLS = 256,
    HEAVY = 1 << 14,
    MANY_QUERIES = 12,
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
    // How many cells a sweep takes at a time, and the next so many: each head of each, in a few
    // streams that take turns, since memory is read faster so.
    int stretch;
    const char *ahead;
    int32_t *offsets;
    int ahead_bytes;

    float *rows;
    words *staged;
    struct query_state *states;
    double *sums;      // [query][value_width]
    int32_t *partials; // the same, for what has not been flushed to the sums
    int32_t *q;        // [query][pair of elements], or floats
    int32_t *weights;  // [query][pair of a block's cells]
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

INLINE const int32_t *cells_of(const struct task *task, struct visit visit) {
    return task->tile->cells + visit.block * CELL_BLOCK + visit.first;
}

static struct head head_of(struct task *task, const struct ggml_tensor *cache, int head) {
    int64_t slices = task->node->src[0]->ne[3];
    int64_t stream = cache->ne[3] == 1 ? 0 : task->tile->slice * cache->ne[3] / slices;
    return (struct head){cache, row_at(cache, 0, task->first_kv_head + head, stream), task->rows};
}

// Scores are in units of log 2, here and below.
static float sink_of(const struct task *task, int query) {
    const struct ggml_tensor *sinks = task->node->src[4];
    int head = task->first_head + query / task->tile->rows;
    return sinks ? ((const float *)sinks->data)[head] * LOG2_E : -INFINITY;
}

// A head's share of what is fetched, from its cell `at` on. Staging fetches it when queries are
// few, and otherwise the multiplying does, as that takes longer.
INLINE struct ahead ahead_of(const struct task *task, int head, int at) {
    return (struct ahead){task->ahead, task->offsets + head * task->stretch + at};
}

INLINE struct ahead ahead_of_staging(const struct task *task, int head, int at) {
    static const int32_t none[SPAN];
    if (task->queries_per_head < MANY_QUERIES) return ahead_of(task, head, at);
    return (struct ahead){(const char *)task->rows, none};
}

INLINE int fetches_of_multiplying(const struct task *task, int share) {
    return task->queries_per_head < MANY_QUERIES ? 0 : share;
}
