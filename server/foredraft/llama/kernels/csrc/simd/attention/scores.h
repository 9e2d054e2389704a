// The first phase: the score of every cell for every query.
#pragma once

#include "task.h"

static void round_query(const struct task *task, const float *row, int query) {
    const int sharing = task->queries_per_head, own = query % sharing, width = task->key_width;
    int32_t *pairs = task->q + (query - own) * width / 2 + own * LANES;
    const float unit = (sqrtf(measure_row(SUM, row, width)) + SMALLEST_SIZE) / KEY_LENGTH;
    int32_t *bounds = task->bounds + query / sharing * width / 2;
    ints excess = {0};
    for (int i = 0; i < width; i += SPAN, pairs += sharing * LANES, bounds += LANES) {
        const words span = join_pairs(round_unit(GGML_TYPE_F32, (char *)row, i, 1 / unit),
                                      round_unit(GGML_TYPE_F32, (char *)row, i + LANES, 1 / unit));
        store_words(pairs, span);
        if (!couples()) continue;
        store_words(bounds, widen_bounds(own ? load_words(bounds) : (words){0}, span));
        excess = add_excess(excess, span);
    }
    task->excesses[query] = sum_of_lanes((words)excess);
    task->states[query].scale *= unit;
}

static void load_queries(const struct task *task) {
    const struct ggml_tensor *q = task->node->src[0];
    const struct attention_tile *tile = task->tile;
    const float cap = float_param(task->node, 2), scale = float_param(task->node, 0);
    for (int query = 0; query < task->queries; query++) {
        int head = task->first_head + query / tile->rows;
        float *row = task->in_floats ? (float *)task->q + query * task->key_width : task->rows;
        convert_row(q, row_at(q, tile->first_row + query % tile->rows, head, tile->slice), row);
        struct query_state *state = &task->states[query];
        *state = (struct query_state){.scale = cap != 0 ? 2 * scale / cap : scale * LOG2_E};
        if (!task->in_floats) round_query(task, row, query);
        store(state->highest, splat(-INFINITY));
        store(state->lowest, splat(INFINITY));
    }
}

// Turns dot products into scores. They are floats if the keys have no scales.
INLINE void finish_scores(bool is_plain, const struct task *task, struct visit visit, int cells,
                          const float *restrict scales) {
    const int rows = task->tile->rows;
    const int first_query = visit.head * task->queries_per_head;
    const uint16_t *masks =
        task->tile->mask + (size_t)visit.block * rows * CELL_BLOCK + visit.first;
    const float cap = float_param(task->node, 2) * LOG2_E;
    float *scores = scores_of(task, visit.block, first_query) + visit.first;
    struct query_state *state = task->states + first_query, *end = state + task->queries_per_head;
    for (int row = 0; state < end; state++, scores += CELL_BLOCK) {
        floats highest = load(state->highest), lowest = load(state->lowest);
        const floats scale = splat(state->scale);
        _Pragma("GCC unroll 4") for (int i = 0; i < cells; i += LANES) {
            floats score = load(scores + i);
            if (scales) score = to_floats((ints)score) * load(scales + i);
            floats low = score *= scale;
            if (!is_plain) {
                if (cap != 0) score = cap * (1 - 2 / (exponential(score) + 1));
                floats mask = load_halves(masks + row * CELL_BLOCK + i);
                ints is_hidden = mask == -INFINITY;
                score = choose(is_hidden, mask, multiply_add(mask, splat(LOG2_E), score));
                low = choose(is_hidden, -mask, score);
            }
            store(scores + i, score);
            highest = maximum(highest, score);
            lowest = minimum(lowest, low);
        }
        store(state->highest, highest);
        store(state->lowest, lowest);
        if (++row == rows) row = 0;
    }
}

INLINE void score_in_integers(int type, struct task *task, struct visit visit, float *scores,
                              float *scales) {
    const int queries = task->queries_per_head, first_query = visit.head * queries;
    struct product job = {.staged = task->staged,
                          .own = task->q + first_query * task->width / 2,
                          .queries = queries,
                          .spans = task->width / SPAN,
                          .later_step = CELL_BLOCK * sizeof(float),
                          .bounds = task->bounds + visit.head * task->width / 2,
                          .excesses = task->excesses + first_query};
    size_up(type, task, KEYS, visit, scales);
    NOT_UNROLLED for (int at = 0; at < visit.count; at += SPAN) {
        const struct cells cells = cells_of(type, task, visit.head, at);
        struct ahead ahead = task->ahead;
        stage_keys(type, &cells, &ahead, task->staged);
        task->ahead.place = ahead.place;
        job.sums = (int32_t *)scores + at;
        job.later = (const char *)(job.sums + queries * CELL_BLOCK);
        multiply_keys(&job, &task->ahead);
    }
}

NOT_INLINE void score_cells(struct task *task, struct visit visit) {
    const int queries = task->queries_per_head, first_query = visit.head * queries;
    float *scores = scores_of(task, visit.block, first_query) + visit.first;
    float key_scales[CELL_BLOCK], *scales = task->in_floats ? NULL : key_scales;
    if (task->in_floats)
        score_in_floats(cells_of(GGML_TYPE_F16, task, visit.head, 0), visit.count,
                        (float *)task->q + first_query * task->key_width, queries, scores,
                        &task->ahead);
    else
        WITH_TYPE(score_in_integers, task, visit, scores, scales);
    const bool is_plain = task->tile->is_clear[visit.block] && float_param(task->node, 2) == 0;
    if (is_plain && scales && visit.count == CELL_BLOCK)
        finish_scores(true, task, visit, CELL_BLOCK, key_scales);
    else if (is_plain)
        finish_scores(true, task, visit, visit.count / SPAN * SPAN, scales);
    else
        finish_scores(false, task, visit, visit.count / SPAN * SPAN, scales);
}
