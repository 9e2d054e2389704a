// A thread's piece of an attention, and its working memory.
#pragma once

#include "float_scores.h"
#include "kept_sizes.h"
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
    // How many cells a sweep takes at a time.
    int stretch;

    // What the sweep in hand reads: its first head, as which type, and how wide with padding.
    const struct ggml_tensor *cache;
    const char *heads;
    int type, width;
    // The first head's kept sizes, or NULL, and how far it is to the next head's.
    char *kept_sizes;
    size_t kept_apart;
    // The stretch in hand, and where its cells are in a head of the cache, or in `rows`.
    const int32_t *list;
    int64_t offsets[CELL_BLOCK], row_offsets[SPAN];
    struct ahead ahead;
    struct pieces pieces;

    float *rows; // [cell][element], for a cache that cannot be read in place
    float *factors;
    uint16_t *unit_scales;
    words *staged;
    struct query_state *states;
    double *sums;      // [query][value_width]
    int32_t *partials; // [head of the cache][span of elements][query][SPAN], not yet in the sums
    int32_t *q;        // [head of the cache][span of elements][query][pair], or floats
    int32_t *bounds;   // [head of the cache][span of elements][pair]
    int32_t *excesses; // [query]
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

// A cache's own type if it is read in place, and else F32, that of a copy.
static int type_read_as(const struct ggml_tensor *cache) {
    const bool is_in_place = cache->type == GGML_TYPE_Q8_0 ||
                             (cache->type == GGML_TYPE_F16 && cache->ne[0] % HEAD_UNIT == 0);
    return is_in_place ? cache->type : GGML_TYPE_F32;
}

// Calls a function with that type as a constant, and then the task.
#define WITH_TYPE(function, task, ...)                                                             \
    (task->type == GGML_TYPE_F16    ? function(GGML_TYPE_F16, task, __VA_ARGS__)                   \
     : task->type == GGML_TYPE_Q8_0 ? function(GGML_TYPE_Q8_0, task, __VA_ARGS__)                  \
                                    : function(GGML_TYPE_F32, task, __VA_ARGS__))

// SPAN of the stretch's cells, from `first` on.
INLINE struct cells cells_of(int type, const struct task *task, int head, int first) {
    const int units = task->width / HEAD_UNIT;
    struct cells cells = {task->heads + head * task->cache->nb[2], task->offsets + first, units,
                          task->factors + first * units, task->unit_scales};
    if (type == GGML_TYPE_F32) {
        cells.start = (const char *)(task->rows + first * task->width);
        cells.offsets = task->row_offsets;
    }
    return cells;
}

// Makes a visit's cells ready for staging, and writes each key's scale or each value's size.
INLINE void size_up(int type, struct task *task, enum role role, struct visit visit, float *sizes) {
    const enum fold how = role == KEYS ? SUM : MAXIMUM;
    for (int i = 0; type == GGML_TYPE_F32 && i < visit.count; i++)
        convert_row(task->cache, task->heads + visit.head * task->cache->nb[2] + task->offsets[i],
                    task->rows + i * task->width);
    const bool keeps = type == GGML_TYPE_F16 && task->kept_sizes;
    char *kept = keeps ? task->kept_sizes + visit.head * task->kept_apart : NULL;
    NOT_UNROLLED for (int at = 0; at < visit.count; at += SPAN, sizes += SPAN) {
        const struct cells cells = cells_of(type, task, visit.head, at);
        if (!keeps || !recall_sizes(role, kept, task->list + at, sizes)) {
            struct ahead ahead = task->ahead;
            measure(type, how, &cells, &ahead, sizes);
            task->ahead.place = ahead.place;
            if (keeps) keep_sizes(role, kept, task->list + at, sizes);
        }
        find_factors(type, how, &cells, sizes);
    }
}

// Scores are in units of log 2, here and below.
static float sink_of(const struct task *task, int query) {
    const struct ggml_tensor *sinks = task->node->src[4];
    int head = task->first_head + query / task->tile->rows;
    return sinks ? ((const float *)sinks->data)[head] * LOG2_E : -INFINITY;
}
