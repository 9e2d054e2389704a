// The second phase: scores become weights, and each query gets the step that they are rounded to.
#pragma once

#include "task.h"

// 2 to the x + TOP_WEIGHT_BITS, within 4e-6 of its value, for x up to 0. A NaN stays one.
INLINE floats weight_of(floats x) {
    const floats rounder = splat(ROUNDER + 127 + TOP_WEIGHT_BITS);
    x = maximum(splat(-100), x);
    floats shifted = x + rounder, r = x - (shifted - rounder), series = splat(0.00958285f);
    const float terms[] = {0.05590642f, 0.24024099f, 0.69312419f, 1};
    UNROLLED for (int i = 0; i < 4; i++) series = multiply_add(series, r, splat(terms[i]));
    return series * (floats)((words)shifted << 23);
}

static void find_extremes(const struct task *task) {
    for (int query = 0; query < task->queries; query++) {
        struct query_state *state = &task->states[query];
        // Finite, so that a row that sees nothing gets weights of nothing.
        floats highest = maximum(splat(-0x1p127f), splat(sink_of(task, query)));
        floats lowest = splat(INFINITY);
        for (int sharer = 0; sharer < task->sharer_count; sharer++) {
            const struct query_state *other = of_sharer(task, sharer, state);
            highest = maximum(highest, load(other->highest));
            lowest = minimum(lowest, load(other->lowest));
        }
        state->top = fold_lanes(MAXIMUM, highest);
        state->bottom = -fold_lanes(MAXIMUM, -lowest);
    }
}

// From those cells of a block that have the query's lowest score.
NOT_INLINE void take_reference(struct task *task, int query, int block, int cells) {
    const struct ggml_tensor *values = task->node->src[2];
    const char *head = head_of(task, values, query / task->queries_per_head);
    struct query_state *state = &task->states[query];
    const float *scores = scores_of(task, block, query);
    uint64_t lowest = 0;
    for (int i = 0; i < cells; i += LANES)
        lowest |= (uint64_t)lane_bits(load(scores + i) == state->bottom) << i;
    for (; lowest; lowest &= lowest - 1) {
        const int cell = task->tile->cells[block * CELL_BLOCK + __builtin_ctzll(lowest)];
        convert_row(values, head + cell * values->nb[1], task->rows);
        const float size = measure_row(MAXIMUM, task->rows, task->value_width);
        if (size > state->reference) state->reference = size;
    }
}

INLINE void weigh_cells(struct task *task, int block, int cells) {
    float *scores = scores_of(task, block, task->queries - 1);
    struct query_state *state = task->states + task->queries - 1;
    for (int query = task->queries; query--; state--, scores -= CELL_BLOCK) {
        const floats top = splat(state->top), bottom = splat(state->bottom);
        ints has_lowest = {0};
        UNROLLED for (int i = 0; i < cells; i += LANES) has_lowest |= load(scores + i) == bottom;
        if (__builtin_expect(any(has_lowest), 0)) take_reference(task, query, block, cells);
        words total = {0};
        UNROLLED for (int i = 0; i < cells; i += LANES) {
            if (i % 16 == 0) fetch(scores + i - 32 * CELL_BLOCK);
            floats weight = weight_of(load(scores + i) - top);
            store(scores + i, weight);
            total += (words)round_to_ints(weight);
        }
        store_words(state->total[0], load_words(state->total[0]) + (total & 0xFFFF));
        store_words(state->total[1], load_words(state->total[1]) + (total >> 16));
    }
}

NOT_INLINE void weigh_block(struct task *task, int block) {
    const int cells = cells_in(task, block);
    if (cells == CELL_BLOCK)
        weigh_cells(task, block, CELL_BLOCK);
    else
        weigh_cells(task, block, cells);
}

static void choose_steps(const struct task *task) {
    for (int query = 0; query < task->queries; query++) {
        struct query_state *state = &task->states[query];
        int64_t cells_total = 0;
        float reference = SMALLEST_REFERENCE;
        for (int sharer = 0; sharer < task->sharer_count; sharer++) {
            const struct query_state *other = of_sharer(task, sharer, state);
            for (int i = 0; i < LANES; i++)
                cells_total += other->total[0][i] + ((int64_t)other->total[1][i] << 16);
            reference = other->reference > reference ? other->reference : reference;
        }
        double total = cells_total;
        if (task->node->src[4]) total += exp2f(sink_of(task, query) - state->top + TOP_WEIGHT_BITS);
        int visible = task->tile->visible[query % task->tile->rows];
        double steps = (double)STEPS_PER_CELL * (visible + SPARE_CELLS);
        state->weight_factor = total ? steps / (total * reference) : 0;
        state->result_factor = reference / (steps * LARGEST_VALUE);
    }
    memset(task->sums, 0, task->queries * task->value_width * (sizeof(double) + sizeof(int32_t)));
}
