// The last phases: the weighted sum of the values, and the result.
#pragma once

#include "task.h"

static void add_widened(double *restrict sums, const int32_t *restrict terms, int64_t count) {
    for (int64_t i = 0; i < count; i++) sums[i] += terms[i];
}

static void flush(const struct task *task, int query) {
    double *restrict sums = task->sums + query * task->value_width;
    int32_t *restrict partials = task->partials + query * task->value_width;
    add_widened(sums, partials, task->value_width);
    memset(partials, 0, task->value_width * sizeof *partials);
}

// Adds the cells whose weights are too large for the tiles, and leaves them none.
static void add_heavy_cells(const struct task *task, int query, float *weights, const float *sizes,
                            int cells) {
    const float factor = task->states[query].weight_factor;
    for (int at = 0; at < cells; at += LANES) {
        floats steps = load(weights + at) * load(sizes + at) * factor;
        ints is_heavy = ~(steps < (float)HEAVY);
        if (!any(is_heavy)) continue;
        store(weights + at, choose(is_heavy, splat(0), load(weights + at)));
        for (int i = 0; i < LANES; i++) {
            if (!is_heavy[i]) continue;
            const double weight = truncf(steps[i] + 0.5f);
            const int shift = i % 2 ? 0 : 16;
            const words *pairs = task->staged + at + i / 2 * 2;
            double *restrict sums = task->sums + query * task->value_width;
            for (double *end = sums + task->value_width; sums < end; pairs += CELL_BLOCK)
                UNROLLED for (int v = 0; v < 2; v++, sums += LANES)
                    add_scaled(sums, (ints)(pairs[v] << shift) >> 16, weight);
        }
    }
}

// Rounds some weights for one query. Returns their sums by lane, and marks any heavy lanes.
INLINE ints round_weights(const float *weights, const float *sizes, float factor, int cells,
                          int32_t *out, ints *has_heavy) {
    floats most = {0};
    words total = {0};
    for (int at = 0; at < cells; at += SPAN) {
        floats first = load(weights + at) * load(sizes + at) * factor;
        floats second = load(weights + at + LANES) * load(sizes + at + LANES) * factor;
        words low = (words)round_to_ints(first), high = (words)round_to_ints(second);
        most = maximum(most, maximum(first, second));
        store_words(out + at / 2, narrow((ints)low, (ints)high));
        total += low + high;
    }
    *has_heavy = ~(most < (float)HEAVY);
    return (ints)total;
}

static void sum_cells(struct task *task, struct visit visit) {
    const int head = visit.head, cells = visit.count;
    const struct head values = head_of(task, task->node->src[2], head);
    const int first_query = head * task->queries_per_head;
    float sizes[CELL_BLOCK];
    for (int at = 0; at < cells; at += SPAN)
        stage(false, &values, cells_of(task, visit) + at, ahead_of_staging(task, head, at),
              task->staged + at, sizes + at);
    for (int i = 0, query = first_query; i < task->queries_per_head; i++, query++) {
        struct query_state *state = &task->states[query];
        float *weights = scores_of(task, visit.block, query) + visit.first;
        int32_t *out = task->weights + i * CELL_BLOCK / 2;
        ints has_heavy;
        ints added = round_weights(weights, sizes, state->weight_factor, cells, out, &has_heavy);
        if (any(has_heavy)) {
            add_heavy_cells(task, query, weights, sizes, cells);
            added = round_weights(weights, sizes, state->weight_factor, cells, out, &has_heavy);
        }
        ints unflushed = (ints)(load_words(state->unflushed) + (words)added);
        if (any(unflushed > MOST_UNFLUSHED)) {
            flush(task, query);
            unflushed = added;
        }
        store_words(state->unflushed, (words)unflushed);
    }
    int32_t *partials = task->partials + first_query * task->value_width;
    for (int span = 0, spans = task->value_width / SPAN, fetched = 0; span < spans; span++) {
        int fetches = fetches_of_multiplying(task, (cells - fetched) / (spans - span));
        multiply_pairs((struct pair_job){task->staged + span * CELL_BLOCK, task->weights,
                                         partials + span * SPAN, cells / 2, CELL_BLOCK / 2,
                                         task->value_width, true, ahead_of(task, head, fetched),
                                         fetches, task->ahead_bytes},
                       task->queries_per_head);
        fetched += fetches;
    }
}

static void write_results(const struct task *task) {
    const struct attention_tile *tile = task->tile;
    const int64_t width = task->node->ne[0];
    struct range share = share_of(task->queries, task->sharer, task->sharer_count);
    for (int query = share.begin; query < share.end; query++) {
        double *sums = task->sums + query * task->value_width;
        for (int sharer = 0; sharer < task->sharer_count; sharer++) {
            const double *other = of_sharer(task, sharer, sums);
            const int32_t *partials =
                of_sharer(task, sharer, task->partials + query * task->value_width);
            add_widened(sums, partials, width);
            if (other != sums)
                for (int64_t i = 0; i < width; i++) sums[i] += other[i];
        }
        float *out = row_at(task->node, task->first_head + query / tile->rows,
                            tile->first_row + query % tile->rows, tile->slice);
        const double factor = task->states[query].result_factor;
        for (int64_t i = 0; i < width; i++) out[i] = sums[i] * factor;
    }
}
