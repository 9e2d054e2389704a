// The last phases: the weighted sum of the values, and the result.
#pragma once

#include "task.h"

// Adds a query's partial sums, less the excess that they all have.
static void add_partials(double *restrict sums, const int32_t *restrict partials, int64_t count,
                         const struct query_state *state) {
    const uint32_t excess = sum_of_lanes(load_words(state->value_excess));
    for (int64_t i = 0; i < count; i++) sums[i] += (int32_t)(partials[i] - excess);
}

static void flush(const struct task *task, int query) {
    int32_t *partials = task->partials + query * task->value_width;
    struct query_state *state = &task->states[query];
    add_partials(task->sums + query * task->value_width, partials, task->value_width, state);
    memset(partials, 0, task->value_width * sizeof *partials);
    store_words(state->value_excess, (words){0});
}

// Adds the cells whose weights are too large for the bands, and leaves them none.
NOT_INLINE void add_heavy_cells(const struct task *task, int query, float *weights,
                                const float *sizes, int cells) {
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

// What rounding some of a query's weights has found, by lane.
struct rounded {
    words total;
    ints excess;
    floats most;
};

INLINE struct rounded round_weights(const float *weights, const float *sizes, float factor,
                                    int cells, int32_t *out, int64_t stride) {
    struct rounded found = {{0}};
    UNROLLED for (int at = 0; at < CELL_BLOCK; at += SPAN, out += stride) {
        if (at == cells) break;
        floats first = load(weights + at) * load(sizes + at) * factor;
        floats second = load(weights + at + LANES) * load(sizes + at + LANES) * factor;
        ints low = round_to_ints(first), high = round_to_ints(second);
        words pairs = narrow(low, high);
        store_words(out, pairs);
        found.most = maximum(found.most, maximum(first, second));
        found.total += (words)low + (words)high;
        found.excess = add_excess(found.excess, pairs);
    }
    return found;
}

INLINE void round_all_weights(const struct task *task, struct visit visit, int cells,
                              const float *sizes) {
    const int queries = task->queries_per_head, first_query = visit.head * queries;
    const int64_t stride = queries * LANES;
    const bool is_coupled = couples();
    struct query_state *state = task->states + first_query;
    float *weights = scores_of(task, visit.block, first_query) + visit.first;
    int32_t *out = task->weights;
    for (int i = 0; i < queries; i++, state++, weights += CELL_BLOCK, out += LANES) {
        const float factor = state->weight_factor;
        struct rounded found = round_weights(weights, sizes, factor, cells, out, stride);
        if (__builtin_expect(any(~(found.most < (float)HEAVY)), 0)) {
            add_heavy_cells(task, first_query + i, weights, sizes, cells);
            found = round_weights(weights, sizes, factor, cells, out, stride);
        }
        words unflushed = load_words(state->unflushed) + found.total;
        if (__builtin_expect(any((ints)unflushed > MOST_UNFLUSHED), 0)) {
            flush(task, first_query + i);
            unflushed = found.total;
        }
        store_words(state->unflushed, unflushed);
        if (is_coupled)
            store_words(state->value_excess, load_words(state->value_excess) + (words)found.excess);
    }
}

NOT_INLINE void sum_cells(struct task *task, struct visit visit) {
    float sizes[CELL_BLOCK];
    NOT_UNROLLED for (int at = 0; at < visit.count; at += SPAN)
        stage(false, task, visit.head, at, sizes + at);
    if (visit.count == CELL_BLOCK)
        round_all_weights(task, visit, CELL_BLOCK, sizes);
    else
        round_all_weights(task, visit, visit.count, sizes);
    const int queries = task->queries_per_head;
    struct product job = {.staged = task->staged,
                          .own = task->weights,
                          .sums = task->partials + visit.head * queries * task->value_width,
                          .queries = queries,
                          .spans = visit.count / SPAN,
                          .own_stride = queries * LANES,
                          .sum_stride = task->value_width,
                          .adds = true};
    for (int at = 0; at < task->value_width; at += SPAN, job.staged += CELL_BLOCK, job.sums += SPAN)
        (couples() ? multiply_coupled : multiply_plainly)(&job, &task->ahead);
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
            add_partials(sums, partials, width, of_sharer(task, sharer, &task->states[query]));
            if (other != sums)
                for (int64_t i = 0; i < width; i++) sums[i] += other[i];
        }
        float *out = row_at(task->node, task->first_head + query / tile->rows,
                            tile->first_row + query % tile->rows, tile->slice);
        const double factor = task->states[query].result_factor;
        for (int64_t i = 0; i < width; i++) out[i] = sums[i] * factor;
    }
}
