// The first phase: the score of every cell for every query.
#pragma once

#include "task.h"

// Returns what the integers are to be multiplied by.
static float round_query(const float *row, int64_t width, int32_t *pairs) {
    float unit = (sqrtf(measure_row(SUM, row, width)) + SMALLEST_SIZE) / KEY_LENGTH;
    floats factor = splat(1 / unit);
    for (int i = 0; i < width; i += SPAN)
        store_words(pairs + i / 2,
                    round_pairs(load(row + i), factor, load(row + i + LANES), factor));
    return unit;
}

static void load_queries(const struct task *task) {
    const struct ggml_tensor *q = task->node->src[0];
    const struct attention_tile *tile = task->tile;
    const float cap = float_param(task->node, 2), scale = float_param(task->node, 0);
    for (int query = 0; query < task->queries; query++) {
        int head = task->first_head + query / tile->rows;
        float *row = task->in_floats ? (float *)task->q + query * task->key_width : task->rows;
        convert_row(q, row_at(q, tile->first_row + query % tile->rows, head, tile->slice), row);
        int32_t *pairs = task->q + query * task->key_width / 2;
        float unit = task->in_floats ? 1 : round_query(row, task->key_width, pairs);
        struct query_state *state = &task->states[query];
        *state =
            (struct query_state){.scale = unit * (cap != 0 ? 2 * scale / cap : scale * LOG2_E)};
        store(state->highest, splat(-INFINITY));
        store(state->lowest, splat(INFINITY));
    }
}

// Turns dot products into scores. They are floats if the keys have no scales.
INLINE void finish_scores(bool is_plain, const struct task *task, struct visit visit,
                          const float *scales) {
    const int rows = task->tile->rows, cells = visit.count;
    const int first_query = visit.head * task->queries_per_head;
    const uint16_t *masks =
        task->tile->mask + (size_t)visit.block * rows * CELL_BLOCK + visit.first;
    const float cap = float_param(task->node, 2) * LOG2_E;
    float *scores = scores_of(task, visit.block, first_query) + visit.first;
    struct query_state *state = task->states + first_query, *end = state + task->queries_per_head;
    for (int row = 0; state < end; state++, scores += CELL_BLOCK) {
        floats highest = load(state->highest), lowest = load(state->lowest);
        const floats scale = splat(state->scale);
        for (int i = 0; i < cells; i += LANES) {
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

static void score_cells(struct task *task, struct visit visit) {
    const struct head keys = head_of(task, task->node->src[1], visit.head);
    const int first_query = visit.head * task->queries_per_head, pairs = task->key_width / 2;
    const int32_t *cells = cells_of(task, visit);
    float *scores = scores_of(task, visit.block, first_query) + visit.first;
    float key_scales[CELL_BLOCK], *scales = task->in_floats ? NULL : key_scales;
    for (int at = 0; at < visit.count && task->in_floats; at += LANES)
        score_in_floats(&keys, cells + at, ahead_of(task, visit.head, at),
                        (float *)task->q + first_query * task->key_width, task->queries_per_head,
                        scores + at);
    for (int at = 0; at < visit.count && !task->in_floats; at += SPAN) {
        stage(true, &keys, cells + at, ahead_of_staging(task, visit.head, at), task->staged,
              scales + at);
        multiply_pairs((struct pair_job){task->staged, task->q + first_query * pairs,
                                         (int32_t *)scores + at, pairs, pairs, CELL_BLOCK, false,
                                         ahead_of(task, visit.head, at),
                                         fetches_of_multiplying(task, SPAN), task->ahead_bytes},
                       task->queries_per_head);
    }
    if (task->tile->is_clear[visit.block] && float_param(task->node, 2) == 0)
        finish_scores(true, task, visit, scales);
    else
        finish_scores(false, task, visit, scales);
}
