// Attention whose result depends neither on the batch nor on the order of the cells.
//
// Every sum is of integers, so it is exact in any order. Keys and queries have 16 bits, and values
// 12, each with a scale of its own. A cell's weight takes in its value's scale and is then rounded,
// to a step that must be known before any value is read. That step comes from the total of the
// weights, the number of cells, and a reference for the size of values: those with the lowest
// score, which are ordinary ones. A poor reference costs time, since weights that outgrow 14 bits
// are added one by one. Doubles hold the sums exactly while the number of cells, times the largest
// value over the reference, is below 2^33.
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
    // How many cells a sweep takes at a time, and the next so many: each head of each, in the order
    // that they have in memory.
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
    return task->sharers[sharer].scratch + ((const char *)own - task->sharers[task->sharer].scratch);
}

INLINE float *scores_of(const struct task *task, int block, int query) {
    return task->scores + ((size_t)(block - task->first_block) * task->queries + query) * CELL_BLOCK;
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

// Returns what the integers are to be multiplied by.
static float round_query(const float *row, int64_t width, int32_t *pairs) {
    float unit = (sqrtf(measure_row(SUM, row, width)) + SMALLEST_SIZE) / KEY_LENGTH;
    floats factor = splat(1 / unit);
    for (int i = 0; i < width; i += SPAN)
        store_words(pairs + i / 2, round_pairs(load(row + i), factor, load(row + i + LANES), factor));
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
        *state = (struct query_state){.scale = unit * (cap != 0 ? 2 * scale / cap : scale * LOG2_E)};
        store(state->highest, splat(-INFINITY));
        store(state->lowest, splat(INFINITY));
    }
}

// Turns dot products into scores. They are floats if the keys have no scales.
INLINE void finish_scores(bool is_plain, const struct task *task, struct visit visit,
                          const float *scales) {
    const int rows = task->tile->rows, cells = visit.count;
    const int first_query = visit.head * task->queries_per_head;
    const uint16_t *masks = task->tile->mask + (size_t)visit.block * rows * CELL_BLOCK + visit.first;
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

static void take_reference(struct task *task, int query, int first_cell, ints is_lowest) {
    const struct head values = head_of(task, task->node->src[2], query / task->queries_per_head);
    float *reference = &task->states[query].reference;
    for (int i = 0; i < LANES; i++)
        if (is_lowest[i])
            *reference = fmaxf(*reference, size_of_value(&values, task->tile->cells[first_cell + i]));
}

static void weigh_block(struct task *task, int block) {
    const int cells = cells_in(task, block);
    float *scores = scores_of(task, block, 0);
    for (int query = 0; query < task->queries; query++, scores += CELL_BLOCK) {
        struct query_state *state = &task->states[query];
        const floats top = splat(state->top), bottom = splat(state->bottom);
        ints has_lowest = {0};
        for (int i = 0; i < cells; i += LANES) has_lowest |= load(scores + i) == bottom;
        if (__builtin_expect(any(has_lowest), 0))
            for (int i = 0; i < cells; i += LANES)
                take_reference(task, query, block * CELL_BLOCK + i, load(scores + i) == bottom);
        words total = {0};
        for (int i = 0; i < cells; i += LANES) {
            floats weight = weight_of(load(scores + i) - top);
            store(scores + i, weight);
            total += (words)round_to_ints(weight);
        }
        store_words(state->total[0], load_words(state->total[0]) + (total & 0xFFFF));
        store_words(state->total[1], load_words(state->total[1]) + (total >> 16));
    }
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

static void lay_out(struct task *task) {
    const struct ggml_tensor *node = task->node, *keys = node->src[1], *values = node->src[2];
    const int sharing = node->src[0]->ne[2] / keys->ne[2];
    task->first_head = task->first_kv_head * sharing;
    task->queries_per_head = sharing * task->tile->rows;
    const int queries = task->queries = task->kv_heads * task->queries_per_head;
    size_t cell_bytes = task->kv_heads * ggml_row_size(keys->type, keys->ne[0]);
    for (task->stretch = CELL_BLOCK; task->stretch > SPAN && task->stretch * cell_bytes > VISIT_BYTES;)
        task->stretch /= 2;
    task->in_floats = scores_in_floats(node);
    task->key_width = padded_width(keys);
    task->value_width = padded_width(values);
    struct range blocks = share_of(task->tile->blocks, task->sharer, task->sharer_count);
    task->first_block = blocks.begin;
    task->end_block = blocks.end;

    task->rows = (float *)task->sharers[task->sharer].scratch;
    task->staged = (words *)(task->rows + LANES * larger(task->key_width, task->value_width));
    task->states = (struct query_state *)((char *)task->rows + stage_bytes(node));
    task->sums = (double *)(task->states + queries);
    task->partials = (int32_t *)(task->sums + queries * task->value_width);
    task->q = task->partials + queries * task->value_width;
    task->weights = task->q + queries * task->key_width;
    task->offsets = task->weights + queries * CELL_BLOCK / 2;
    task->scores = (float *)(task->offsets + task->kv_heads * CELL_BLOCK);
}

// Aims at some cells, and returns whether they are consecutive. Two such have the same offsets.
static bool aim(struct task *task, const struct ggml_tensor *cache, int first, bool was_consecutive) {
    const int32_t *cells = task->tile->cells + first;
    const int count = task->stretch;
    const bool is_consecutive = cells[count - 1] - cells[0] == count - 1;
    task->ahead = head_of(task, cache, 0).start + cells[0] * cache->nb[1];
    if (is_consecutive && was_consecutive) return true;
    const uint32_t stride = cache->nb[1], head_stride = cache->nb[2], heads = task->kv_heads;
    int32_t *offset = task->offsets;
    for (int i = 0; i < count; i++)
        for (uint32_t head = 0; head < heads; head++)
            *offset++ = (cells[i] - cells[0]) * stride + head * head_stride;
    task->ahead_bytes = ggml_row_size(cache->type, cache->ne[0]);
    return is_consecutive;
}

// Visits the keys or the values some cells at a time, and those a head at a time.
static void sweep(struct task *task, const struct ggml_tensor *cache,
                  void (*work)(struct task *, struct visit)) {
    const int begin = task->first_block * CELL_BLOCK;
    const int end = smaller(task->end_block * CELL_BLOCK, round_up(task->tile->count, SPAN));
    bool consecutive = false;
    for (int at = begin; at < end; at += task->stretch) {
        if (at + task->stretch < end)
            consecutive = aim(task, cache, at + task->stretch, consecutive);
        else
            aim(task, task->node->src[2], begin, false);
        struct visit visit = {at / CELL_BLOCK, at % CELL_BLOCK, smaller(task->stretch, end - at)};
        for (; visit.head < task->kv_heads; visit.head++) work(task, visit);
    }
}

enum { PHASES = 4 };

// Threads that share a task read what the others left in the phase before.
static void run_phase(struct task *task, int phase) {
    if (phase == 0) {
        lay_out(task);
        load_queries(task);
        sweep(task, task->node->src[1], score_cells);
    } else if (phase == 1) {
        find_extremes(task);
        for (int block = task->first_block; block < task->end_block; block++)
            weigh_block(task, block);
    } else if (phase == 2) {
        choose_steps(task);
        sweep(task, task->node->src[2], sum_cells);
    } else {
        write_results(task);
    }
}

void VARIANT(attend)(const struct step *step, const struct worker *worker) {
    const struct attention_tiles *tiles = step->in->data;
    const struct attention_split split = split_attention(step->node, tiles, worker->threads);
    const int kv_heads = step->node->src[1]->ne[2], sharer = worker->thread % split.sharers;
    const int64_t tasks = kv_heads / split.kv_heads * tiles->count;
    const bool is_shared = split.sharers > 1;
    struct queue queue = open_queue(worker, tasks);
    for (int64_t item = worker->thread / split.sharers; is_shared || claim(&queue, &item);) {
        int first = item / tiles->count * split.kv_heads;
        struct task task = {.node = step->node,
                            .tile = &tiles->tile[item % tiles->count],
                            .first_kv_head = first,
                            .kv_heads = split.kv_heads,
                            .sharers = worker->self - sharer,
                            .sharer = sharer,
                            .sharer_count = split.sharers};
        for (int phase = 0; phase < PHASES; phase++) {
            if (item < tasks) run_phase(&task, phase);
            if (is_shared) barrier(worker);
        }
        if (is_shared) break;
    }
}
