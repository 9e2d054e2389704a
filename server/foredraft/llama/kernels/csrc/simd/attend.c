// Attention whose result depends neither on the batch nor on the order of the cells.
//
// A score is one fixed chain of operations, and a maximum is exact. That leaves the two sums over
// cells. Each starts, in double precision, from a constant so large that the running sum never
// changes exponent, so every term is rounded to the same grid and the additions are exact. A term
// halfway between two grid points would round by the sum's parity; setting the lowest bit of each
// weight puts the term's own lowest bit far below the grid, so there is none. A masked cell gets
// the weight e^-80, which rounds to nothing.
#include "../attention.h"
#include "vector.h"

// Weights are at most 1, so this holds the total of 2^22 cells, on a grid of 2^-28.
#define TOTAL_BASE 0x1.8p24
// Values are below 2^16. Times the total's power of two, this gives the mean a grid of 2^-32.
#define SUM_BASE 0x1.8p19

// The register tile of the weighted sum: vectors of one head, by queries.
enum { SUM_VECTORS = LANES == 16 ? 4 : 2, SUM_WIDTH = SUM_VECTORS * DOUBLE_LANES, SUM_QUERIES = 6 };

// One tile for some consecutive query heads. Query i is head i / rows of row i % rows.
struct task {
    const struct ggml_tensor *node;
    const struct attention_tile *tile;
    int first_head, heads, queries;
    int key_width, value_width;
    float *stage;   // [cell of a block][width]
    float *q;       // [query][key_width]
    float *maxima;  // [query][CELL_BLOCK]
    float *scores;  // [block][query][CELL_BLOCK], later the weights
    double *totals; // [query][CELL_BLOCK]; then the whole total, and the base of the sums
    double *sums;   // [query][value_width]
};

// The queries of a task that read one head of the cache.
struct group {
    int first, count;
};

static const char *cache_row(const struct task *task, const struct ggml_tensor *cache, int head) {
    return row_at(cache, 0, head, task->tile->slice * cache->ne[3] / task->node->src[0]->ne[3]);
}

static void stage_block(const struct task *task, const struct ggml_tensor *cache, const char *head,
                        const int32_t *cells, int width) {
    const int64_t size = cache->ne[0];
    const size_t stride = cache->nb[1];
    float *out = task->stage;
    if (cache->type == GGML_TYPE_F16 && size == width) {
        for (int cell = 0; cell < CELL_BLOCK; cell++, out += width) {
            const uint16_t *in = (const uint16_t *)(head + cells[cell] * stride);
            for (int i = 0; i < width; i += HEAD_UNIT)
                UNROLLED for (int j = 0; j < HEAD_UNIT; j += LANES)
                    store(out + i + j, load_halves(in + i + j));
        }
        return;
    }
    for (int cell = 0; cell < CELL_BLOCK; cell++, out += width) {
        const char *in = head + cells[cell] * stride;
        if (cache->type == GGML_TYPE_F16 && size % LANES == 0)
            for (int i = 0; i < size; i += LANES) store(out + i, load_halves(in + 2 * i));
        else if (cache->type == GGML_TYPE_F32)
            memcpy(out, in, size * sizeof *out);
        else
            ggml_get_type_traits(cache->type)->to_float(in, out, size);
        memset(out + size, 0, (width - size) * sizeof *out);
    }
}

INLINE floats hyperbolic_tangent(floats x) {
    return splat(1) - splat(2) / (exponential(x + x) + splat(1));
}

static void score_block(const struct task *task, int block, struct group group) {
    const int width = task->key_width, rows = task->tile->rows;
    const float cap = float_param(task->node, 2);
    const uint16_t *masks = task->tile->mask + (size_t)block * rows * CELL_BLOCK;
    float *scores = task->scores + (size_t)block * task->queries * CELL_BLOCK;
    for (int query = group.first, row = 0; query < group.first + group.count; query++) {
        const float *q = task->q + query * width;
        for (int cell = 0; cell < CELL_BLOCK; cell += LANES) {
            floats dots[LANES];
            UNROLLED for (int c = 0; c < LANES; c++) dots[c] = splat(0);
            for (int i = 0; i < width; i += LANES) {
                const float *key = task->stage + cell * width + i;
                floats part = load(q + i);
                UNROLLED for (int c = 0; c < LANES; c++)
                    dots[c] = multiply_add(part, load(key + c * width), dots[c]);
            }
            floats score = sum_each(dots);
            if (cap != 0) score = splat(cap) * hyperbolic_tangent(score);
            score = apply_mask(score, load_halves(masks + row * CELL_BLOCK + cell));
            int at = query * CELL_BLOCK + cell;
            store(scores + at, score);
            store(task->maxima + at, V(max_ps)(load(task->maxima + at), score));
        }
        if (++row == rows) row = 0;
    }
}

INLINE doubles load_weights(const float *p) {
    const ints lowest_bit = (ints)V(set1_pd)(0x1p-1074);
    return (doubles)((ints)load_widened(p) | lowest_bit);
}

INLINE void add_values(int height, const struct task *task, const float *weights, double *sums) {
    const int width = task->value_width;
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
                value[v] = load_widened(task->stage + cell * width + i + v * DOUBLE_LANES);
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

static void sum_block(const struct task *task, int block, struct group group) {
    for (int query = group.first, left = group.count; left;) {
        const float *weights = task->scores + ((size_t)block * task->queries + query) * CELL_BLOCK;
        double *sums = task->sums + query * task->value_width;
        int height = left <= SUM_QUERIES ? left : left < 2 * SUM_QUERIES ? left / 2 : SUM_QUERIES;
        switch (height) {
        case 1: add_values(1, task, weights, sums); break;
        case 2: add_values(2, task, weights, sums); break;
        case 3: add_values(3, task, weights, sums); break;
        case 4: add_values(4, task, weights, sums); break;
        case 5: add_values(5, task, weights, sums); break;
        default: add_values(6, task, weights, sums);
        }
        query += height;
        left -= height;
    }
}

// Visits the keys or the values a block at a time. Meanwhile it fetches the next block cell by
// cell, because a cell's heads lie side by side and memory is fastest when read in order.
static void sweep(const struct task *task, const struct ggml_tensor *cache, int width,
                  void (*visit)(const struct task *, int, struct group)) {
    const struct attention_tile *tile = task->tile;
    const int sharing = task->node->src[0]->ne[2] / cache->ne[2];
    const int first = task->first_head / sharing, kv_heads = divide_up(task->heads, sharing);
    const int count = task->queries / kv_heads;
    const char *start = cache_row(task, cache, first);
    size_t span = ggml_row_size(cache->type, cache->ne[0]);
    if (cache->nb[2] == span) span *= kv_heads;

    for (int block = 0; block < tile->blocks; block++) {
        const int32_t *cells = tile->cells + block * CELL_BLOCK;
        int fetched = block + 1 < tile->blocks ? 0 : CELL_BLOCK;
        for (int head = 0; head < kv_heads; head++) {
            for (; fetched * kv_heads < (head + 1) * CELL_BLOCK; fetched++) {
                const char *next = start + cells[CELL_BLOCK + fetched] * cache->nb[1];
                for (size_t i = 0; i < span; i += CACHE_LINE) _mm_prefetch(next + i, _MM_HINT_T1);
            }
            stage_block(task, cache, start + head * cache->nb[2], cells, width);
            visit(task, block, (struct group){head * count, count});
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

static void start_sums(const struct task *task) {
    for (int query = 0; query < task->queries; query++) {
        double *totals = task->totals + query * CELL_BLOCK, total = 0;
        for (int i = 0; i < CELL_BLOCK; i++) total += totals[i] - TOTAL_BASE;
        if (task->node->src[4])
            total += expf(sink_of(task, query) - task->maxima[query * CELL_BLOCK]);
        int exponent;
        frexp(total, &exponent);
        double base = ldexp(SUM_BASE, exponent), *sums = task->sums + query * task->value_width;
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
    sweep(&task, task.node->src[1], task.key_width, score_block);
    turn_scores_into_weights(&task);
    start_sums(&task);
    sweep(&task, task.node->src[2], task.value_width, sum_block);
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
