// Attention whose result depends neither on the batch nor on the order of the cells.
//
// A score is one fixed chain of operations, and a maximum is exact. That leaves the two sums over
// cells. Each starts, in double precision, from a constant so large that the running sum never
// changes exponent, so every term is rounded to the same grid and the additions are exact. A term
// halfway between two grid points would round by the sum's parity; setting the lowest bit of each
// weight puts the term's own lowest bit far below the grid, so there is none. A masked cell gets
// the weight e^-80, which rounds to nothing.
#include "cells.h"

// Weights are at most 1, so this holds the total of 2^22 cells, on a grid of 2^-28.
#define TOTAL_BASE 0x1.8p24
// Values are below 2^16. Times the total's power of two, this gives the mean a grid of 2^-32.
#define SUM_BASE 0x1.8p20

// The register tile of the weighted sum: vectors of one head, by queries.
enum { SUM_VECTORS = LANES == 16 ? 4 : 2, SUM_WIDTH = SUM_VECTORS * DOUBLE_LANES, SUM_QUERIES = 6 };

// Up to this many queries, converting halves again for each beats staging them.
enum { MOST_UNSTAGED_SCORES = 2, MOST_UNSTAGED_SUMS = LANES == 16 ? 16 : SUM_QUERIES };

// One tile for some consecutive query heads. Query i is head i / rows of row i % rows.
struct task {
    const struct ggml_tensor *node;
    const struct attention_tile *tile;
    int first_head, heads, queries;
    int key_width, value_width;
    float *stage;   // see cells.h
    float *q;       // [query][key_width]
    float *maxima;  // [query][CELL_BLOCK]
    float *scores;  // [block][query][CELL_BLOCK], later the weights
    double *totals; // [query][CELL_BLOCK]; then the whole total, and the base of the sums
    double *sums;   // [query][value_width]
};

// One block of one head of the cache, and the queries of the task that read it.
struct visit {
    int block, first_query, queries;
    const struct ggml_tensor *cache;
    struct cells cells;
};

INLINE floats hyperbolic_tangent(floats x) {
    return splat(1) - splat(2) / (exponential(x + x) + splat(1));
}

// LANES cells' dot products with a query. They are the same to the bit, staged or not.
INLINE floats dot_products(bool staged, const struct cells *cells, int first, const float *q,
                           int width) {
    floats dots[LANES];
    UNROLLED for (int c = 0; c < LANES; c++) dots[c] = splat(0);
    for (int i = 0; i < width; i += LANES) {
        floats part = load(q + i);
        UNROLLED for (int c = 0; c < LANES; c++)
            dots[c] = multiply_add(part, read_floats(staged, cells, first + c, i), dots[c]);
    }
    return sum_each(dots);
}

INLINE void score_queries(bool staged, const struct task *task, const struct visit *visit) {
    const int width = task->key_width, rows = task->tile->rows;
    const int end = visit->first_query + visit->queries;
    const float cap = float_param(task->node, 2), *q = task->q;
    const uint16_t *masks = task->tile->mask + (size_t)visit->block * rows * CELL_BLOCK;
    float *scores = task->scores + (size_t)visit->block * task->queries * CELL_BLOCK;
    float *maxima = task->maxima;
    const struct cells cells = visit->cells;
    for (int query = visit->first_query, row = 0, fetched = 0; query < end; query++) {
        if (staged)
            fetch_share(&cells, width, &fetched, query - visit->first_query + 1, visit->queries);
        for (int cell = 0; cell < CELL_BLOCK; cell += LANES) {
            floats score = dot_products(staged, &cells, cell, q + query * width, width);
            if (cap != 0) score = splat(cap) * hyperbolic_tangent(score);
            score = apply_mask(score, load_halves(masks + row * CELL_BLOCK + cell));
            int at = query * CELL_BLOCK + cell;
            store(scores + at, score);
            store(maxima + at, V(max_ps)(load(maxima + at), score));
        }
        if (++row == rows) row = 0;
    }
}

static void score_block(const struct task *task, const struct visit *visit) {
    if (visit->queries <= MOST_UNSTAGED_SCORES && is_readable_in_place(visit->cache)) {
        score_queries(false, task, visit);
    } else {
        stage(visit->cache, &visit->cells);
        score_queries(true, task, visit);
    }
}

INLINE doubles load_weights(const float *p) {
    const ints lowest_bit = (ints)V(set1_pd)(0x1p-1074);
    return (doubles)((ints)load_widened(p) | lowest_bit);
}

INLINE void add_values(bool staged, int height, const struct task *task, const struct visit *visit,
                       int query) {
    const int width = task->value_width;
    const float *weights =
        task->scores + ((size_t)visit->block * task->queries + query) * CELL_BLOCK;
    double *sums = task->sums + query * width;
    const struct cells cells = visit->cells;
    _Alignas(CACHE_LINE) double wide[SUM_QUERIES * CELL_BLOCK];
    for (int i = 0; i < height * CELL_BLOCK; i += DOUBLE_LANES)
        V(store_pd)(wide + i, load_weights(weights + i));
    for (int i = 0; i < width; i += SUM_WIDTH) {
        doubles sum[SUM_QUERIES][SUM_VECTORS];
        UNROLLED for (int r = 0; r < height; r++)
            UNROLLED for (int v = 0; v < SUM_VECTORS; v++)
                sum[r][v] = V(load_pd)(sums + r * width + i + v * DOUBLE_LANES);
        _Pragma("GCC unroll 2") for (int cell = 0; cell < CELL_BLOCK; cell++) {
            doubles value[SUM_VECTORS];
            UNROLLED for (int v = 0; v < SUM_VECTORS; v++)
                value[v] = read_doubles(staged, &cells, cell, i, v);
            UNROLLED for (int r = 0; r < height; r++) {
                doubles weight = V(set1_pd)(wide[r * CELL_BLOCK + cell]);
                UNROLLED for (int v = 0; v < SUM_VECTORS; v++)
                    sum[r][v] = V(fmadd_pd)(weight, value[v], sum[r][v]);
            }
        }
        UNROLLED for (int r = 0; r < height; r++)
            UNROLLED for (int v = 0; v < SUM_VECTORS; v++)
                V(store_pd)(sums + r * width + i + v * DOUBLE_LANES, sum[r][v]);
    }
}

INLINE void sum_queries(bool staged, const struct task *task, const struct visit *visit) {
    for (int query = visit->first_query, left = visit->queries, fetched = 0; left;) {
        int height = left <= SUM_QUERIES ? left : left < 2 * SUM_QUERIES ? left / 2 : SUM_QUERIES;
        if (staged)
            fetch_share(&visit->cells, task->value_width, &fetched, visit->queries - left + height,
                        visit->queries);
        switch (height) {
        case 1: add_values(staged, 1, task, visit, query); break;
        case 2: add_values(staged, 2, task, visit, query); break;
        case 3: add_values(staged, 3, task, visit, query); break;
        case 4: add_values(staged, 4, task, visit, query); break;
        case 5: add_values(staged, 5, task, visit, query); break;
        default: add_values(staged, 6, task, visit, query);
        }
        query += height;
        left -= height;
    }
}

static void sum_block(const struct task *task, const struct visit *visit) {
    if (visit->queries <= MOST_UNSTAGED_SUMS && is_readable_in_place(visit->cache)) {
        sum_queries(false, task, visit);
    } else {
        stage(visit->cache, &visit->cells);
        sum_queries(true, task, visit);
    }
}

// Visits the keys or the values a block at a time, and within a block a head at a time.
static void sweep(const struct task *task, const struct ggml_tensor *cache,
                  void (*work)(const struct task *, const struct visit *)) {
    const struct ggml_tensor *q = task->node->src[0];
    const struct attention_tile *tile = task->tile;
    const int sharing = q->ne[2] / cache->ne[2], kv_heads = divide_up(task->heads, sharing);
    const size_t cell_stride = cache->nb[1], head_stride = cache->nb[2];
    const char *start =
        row_at(cache, 0, task->first_head / sharing, tile->slice * cache->ne[3] / q->ne[3]);
    size_t offsets[CELL_BLOCK];
    const char *ahead[CELL_BLOCK];
    struct visit visit = {.queries = task->queries / kv_heads,
                          .cache = cache,
                          .cells = {.offsets = offsets, .ahead = ahead, .stage = task->stage}};
    for (; visit.block < tile->blocks; visit.block++) {
        const int32_t *cells = tile->cells + visit.block * CELL_BLOCK;
        for (int cell = 0; cell < CELL_BLOCK; cell++) offsets[cell] = cells[cell] * cell_stride;
        // The next block is fetched cell by cell instead, which is the order it has in memory.
        const int32_t *next_cell = visit.block + 1 < tile->blocks ? cells + CELL_BLOCK : cells;
        for (int head = 0, next_head = 0; head < kv_heads; head++) {
            for (int i = 0; i < CELL_BLOCK; i++) {
                ahead[i] = start + *next_cell * cell_stride + next_head * head_stride;
                if (++next_head == kv_heads) next_head = 0, next_cell++;
            }
            visit.cells.head = start + head * head_stride;
            visit.first_query = head * visit.queries;
            work(task, &visit);
        }
    }
}

static float sink_of(const struct task *task, int query) {
    const struct ggml_tensor *sinks = task->node->src[4];
    int head = task->first_head + query / task->tile->rows;
    return sinks ? ((const float *)sinks->data)[head] : -INFINITY;
}

static void load_queries(const struct task *task) {
    const struct ggml_tensor *q = task->node->src[0];
    const struct attention_tile *tile = task->tile;
    float cap = float_param(task->node, 2);
    float scale = float_param(task->node, 0) / (cap != 0 ? cap : 1);
    for (int query = 0; query < task->queries; query++) {
        const float *in = row_at(q, tile->first_row + query % tile->rows,
                                 task->first_head + query / tile->rows, tile->slice);
        float *out = task->q + query * task->key_width, sink = sink_of(task, query);
        for (int i = 0; i < q->ne[0]; i++) out[i] = in[i] * scale;
        for (int i = q->ne[0]; i < task->key_width; i++) out[i] = 0;
        for (int i = 0; i < CELL_BLOCK; i++) task->maxima[query * CELL_BLOCK + i] = sink;
    }
}

static void turn_scores_into_weights(const struct task *task) {
    const int lanes = task->queries * CELL_BLOCK;
    for (int at = 0; at < lanes; at += CELL_BLOCK) {
        // Finite, so that a row that sees nothing gets weights of nothing.
        float most = -0x1p127f, *maxima = task->maxima + at;
        for (int i = 0; i < CELL_BLOCK; i++) most = maxima[i] > most ? maxima[i] : most;
        for (int i = 0; i < CELL_BLOCK; i++) maxima[i] = most;
    }
    for (int at = 0; at < lanes; at++) task->totals[at] = TOTAL_BASE;
    for (int block = 0; block < task->tile->blocks; block++) {
        float *scores = task->scores + (size_t)block * lanes;
        for (int at = 0; at < lanes; at += LANES)
            store(scores + at, exponential(load(scores + at) - load(task->maxima + at)));
        for (int at = 0; at < lanes; at += DOUBLE_LANES)
            V(store_pd)(task->totals + at,
                        V(load_pd)(task->totals + at) + load_weights(scores + at));
    }
}

INLINE double power_of_two_below(double x) {
    return _mm_cvtsd_f64(_mm_and_pd(_mm_set_sd(x), _mm_set_sd(INFINITY)));
}

static void start_sums(const struct task *task) {
    for (int query = 0; query < task->queries; query++) {
        double *totals = task->totals + query * CELL_BLOCK, total = 0;
        for (int i = 0; i < CELL_BLOCK; i++) total += totals[i] - TOTAL_BASE;
        if (task->node->src[4])
            total += expf(sink_of(task, query) - task->maxima[query * CELL_BLOCK]);
        double base = SUM_BASE * power_of_two_below(total);
        double *sums = task->sums + query * task->value_width;
        for (int i = 0; i < task->value_width; i++) sums[i] = base;
        totals[0] = total;
        totals[1] = base;
    }
}

static void write_means(const struct task *task) {
    const struct attention_tile *tile = task->tile;
    for (int query = 0; query < task->queries; query++) {
        const double *totals = task->totals + query * CELL_BLOCK;
        const double *sums = task->sums + query * task->value_width;
        double factor = totals[0] == 0 ? 0 : 1 / totals[0], base = totals[1];
        float *out = row_at(task->node, task->first_head + query / tile->rows,
                            tile->first_row + query % tile->rows, tile->slice);
        for (int i = 0; i < task->node->ne[0]; i++) out[i] = (sums[i] - base) * factor;
    }
}

static void run_task(struct task task, char *scratch) {
    task.queries = task.heads * task.tile->rows;
    task.key_width = round_up(task.node->src[1]->ne[0], HEAD_UNIT);
    task.value_width = round_up(task.node->src[2]->ne[0], HEAD_UNIT);
    task.stage = (float *)scratch;
    task.sums = (double *)(scratch + stage_bytes(task.node));
    task.totals = task.sums + task.queries * task.value_width;
    task.q = (float *)(task.totals + task.queries * CELL_BLOCK);
    task.maxima = task.q + task.queries * task.key_width;
    task.scores = task.maxima + task.queries * CELL_BLOCK;

    load_queries(&task);
    sweep(&task, task.node->src[1], score_block);
    turn_scores_into_weights(&task);
    start_sums(&task);
    sweep(&task, task.node->src[2], sum_block);
    write_means(&task);
}

void VARIANT(attend)(const struct step *step, const struct worker *worker) {
    const struct attention_tiles *tiles = step->prepared->data;
    int heads = heads_per_task(step->node, tiles, worker->threads);
    int all_heads = step->node->src[0]->ne[2];
    struct queue queue = open_queue(worker, divide_up(all_heads, heads) * tiles->count);
    for (int64_t item; claim(&queue, &item);) {
        int first = item / tiles->count * heads;
        run_task((struct task){.node = step->node,
                               .tile = &tiles->tile[item % tiles->count],
                               .first_head = first,
                               .heads = smaller(heads, all_heads - first)},
                 worker->self->scratch);
    }
}
