// The last phases: the weighted sum of the values, and the result.
#pragma once

#include "task.h"

// A query's first span of partial sums. The others follow those of its head's other queries.
INLINE int32_t *partials_of(const struct task *task, int query) {
    const int own = query % task->queries_per_head;
    return task->partials + (query - own) * task->value_width + own * SPAN;
}

// Moves a query's partial sums to its sums, less the excess that they all have.
NOT_INLINE void flush(const struct task *task, int query) {
    struct query_state *state = &task->states[query];
    const uint32_t excess = sum_of_lanes(load_words(state->value_excess));
    store_words(state->value_excess, (words){0});
    store_words(state->unflushed, (words){0});
    double *sums = task->sums + query * task->value_width, *end = sums + task->value_width;
    for (int32_t *at = partials_of(task, query); sums < end; at += task->queries_per_head * SPAN)
        UNROLLED for (int i = 0; i < SPAN; i += LANES, sums += LANES) {
            add_scaled(sums, (ints)(load_words(at + i) - excess), 1);
            store_words(at + i, (words){0});
        }
}

// Adds the staged unit of the cells whose weights are too large for the bands.
NOT_INLINE void add_heavy_cells(const struct task *task, struct visit visit, int unit, int query) {
    for (; query >= 0; query = task->states[query].next_heavy) {
        const float *weights = scores_of(task, visit.block, query) + visit.first;
        double *restrict sums = task->sums + query * task->value_width + unit * HEAD_UNIT;
        for (uint64_t left = task->states[query].heavy_cells; left; left &= left - 1) {
            const int cell = __builtin_ctzll(left), shift = cell & LANES ? 0 : 16;
            const words *staged = task->staged + cell / SPAN * SPAN + cell % LANES * 2;
            UNROLLED for (int at = 0; at < HEAD_UNIT; at += LANES) {
                const words pairs = staged[at / SPAN * CELL_BLOCK + at / LANES % 2];
                add_scaled(sums + at, (ints)(pairs << shift) >> 16, weights[cell]);
            }
        }
    }
}

// What rounding some of a query's weights has found, by lane.
struct rounded {
    // The second has bits if a weight may be heavy, or is not a number.
    words total, too_large;
    ints excess;
};

INLINE struct rounded round_weights(const float *weights, const floats *sizes, float factor,
                                    int cells, int32_t *out, int64_t stride) {
    const words zero = (words)splat(ROUNDER);
    struct rounded found = {{0}};
    UNROLLED for (int at = 0; at < CELL_BLOCK; at += SPAN, out += stride, sizes += 2) {
        if (at == cells) break;
        const words low = (words)(load(weights + at) * sizes[0] * factor + ROUNDER);
        const words high = (words)(load(weights + at + LANES) * sizes[1] * factor + ROUNDER);
        const words pairs = join_pairs(low, high);
        store_words(out, pairs);
        found.too_large |= low | high;
        found.total += low + high - 2 * zero;
        found.excess = add_excess(found.excess, pairs);
    }
    found.too_large &= ~zero & -HEAVY;
    return found;
}

INLINE words overflow_of(const struct query_state *state, struct rounded found) {
    return (load_words(state->unflushed) + found.total) & -MOST_UNFLUSHED;
}

INLINE void count_weights(struct query_state *state, struct rounded found) {
    store_words(state->unflushed, load_words(state->unflushed) + found.total);
    if (couples())
        store_words(state->value_excess, load_words(state->value_excess) + (words)found.excess);
}

// For a query whose partial sums could overflow. Returns whether it has heavy cells, whose rounded
// weights it leaves in place of their scores.
NOT_INLINE bool round_with_care(const struct task *task, struct visit visit, int query,
                                const floats *sizes, int32_t *out) {
    struct query_state *state = task->states + query;
    float *weights = scores_of(task, visit.block, query) + visit.first, light[CELL_BLOCK];
    uint64_t heavy_cells = 0;
    for (int at = 0; at < visit.count; at += LANES) {
        const floats steps = load(weights + at) * sizes[at / LANES] * state->weight_factor;
        const ints is_heavy = ~(steps < (float)HEAVY);
        store(light + at, choose(is_heavy, splat(0), load(weights + at)));
        if (!any(is_heavy)) continue;
        UNROLLED for (int i = 0; i < LANES; i++) weights[at + i] = truncf(steps[i] + 0.5f);
        heavy_cells |= (uint64_t)lane_bits(is_heavy) << at;
    }
    struct rounded found = round_weights(light, sizes, state->weight_factor, visit.count, out,
                                         task->queries_per_head * LANES);
    if (any((ints)overflow_of(state, found))) flush(task, query);
    count_weights(state, found);
    state->heavy_cells = heavy_cells;
    return heavy_cells;
}

// Returns the first query that has heavy cells, or -1.
INLINE int round_all_weights(const struct task *task, struct visit visit, int cells,
                             const floats *sizes) {
    const int queries = task->queries_per_head, first_query = visit.head * queries;
    struct query_state *state = task->states + first_query;
    const float *weights = scores_of(task, visit.block, first_query) + visit.first;
    int32_t *out = task->weights;
    int first_heavy = -1;
    for (int i = 0; i < queries; i++, state++, weights += CELL_BLOCK, out += LANES) {
        const struct rounded found =
            round_weights(weights, sizes, state->weight_factor, cells, out, queries * LANES);
        if (__builtin_expect(!any((ints)(found.too_large | overflow_of(state, found))), 1)) {
            count_weights(state, found);
        } else if (round_with_care(task, visit, first_query + i, sizes, out)) {
            state->next_heavy = first_heavy;
            first_heavy = first_query + i;
        }
    }
    return first_heavy;
}

INLINE void stage_unit(int type, struct task *task, struct visit visit, int unit) {
    struct ahead ahead = task->ahead;
    NOT_UNROLLED for (int at = 0; at < visit.count; at += SPAN) {
        const struct cells cells = cells_of(type, task, visit.head, at);
        stage_values(type, &cells, unit, &ahead, task->staged + at);
    }
    task->ahead.place = ahead.place;
}

// A unit of elements at a time, so that what is staged stays in the nearest cache.
NOT_INLINE void sum_cells(struct task *task, struct visit visit) {
    floats sizes[CELL_BLOCK / LANES];
    WITH_TYPE(size_up, task, VALUES, visit, (float *)sizes);
    const int first_heavy = visit.count == CELL_BLOCK
                                ? round_all_weights(task, visit, CELL_BLOCK, sizes)
                                : round_all_weights(task, visit, visit.count, sizes);
    const int queries = task->queries_per_head, first_query = visit.head * queries;
    struct product job = {.own = task->weights,
                          .sums = task->partials + first_query * task->width,
                          .queries = queries,
                          .spans = visit.count / SPAN,
                          .later = (char *)scores_of(task, visit.block, first_query + queries),
                          .later_step = (int)sizeof(float) * CELL_BLOCK * SPAN / task->width};
    for (int unit = 0; unit < task->width / HEAD_UNIT; unit++) {
        WITH_TYPE(stage_unit, task, visit, unit);
        NOT_UNROLLED for (int span = 0; span < HEAD_UNIT / SPAN; span++) {
            job.staged = task->staged + span * CELL_BLOCK;
            multiply_values(&job, &task->ahead);
            job.sums += queries * SPAN;
            job.later += queries * job.later_step;
        }
        if (first_heavy >= 0) add_heavy_cells(task, visit, unit, first_heavy);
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
            if (other != sums)
                for (int64_t i = 0; i < width; i++) sums[i] += other[i];
        }
        float *out = row_at(task->node, task->first_head + query / tile->rows,
                            tile->first_row + query % tile->rows, tile->slice);
        const double factor = task->states[query].result_factor;
        for (int64_t i = 0; i < width; i++) out[i] = sums[i] * factor;
    }
}
