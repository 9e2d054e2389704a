// Attention whose result depends neither on the batch nor on the order of the cells.
//
// Every sum is of integers, so it is exact in any order. Keys and queries have 16 bits, and values
// 12, each with a scale of its own. A cell's weight takes in its value's scale and is then rounded,
// to a step that must be known before any value is read. That step comes from the total of the
// weights, the number of cells, and a reference for the size of values: those with the lowest
// score, which are ordinary ones. A poor reference costs time, since weights that outgrow 14 bits
// are added one by one. Doubles hold the sums exactly while the number of cells, times the largest
// value over the reference, is below 2^33.
#include "scores.h"
#include "sums.h"
#include "weights.h"

static void lay_out(struct task *task) {
    const struct ggml_tensor *node = task->node, *keys = node->src[1], *values = node->src[2];
    const int sharing = node->src[0]->ne[2] / keys->ne[2];
    task->first_head = task->first_kv_head * sharing;
    task->queries_per_head = sharing * task->tile->rows;
    const int queries = task->queries = task->kv_heads * task->queries_per_head;
    size_t cell_bytes = task->kv_heads * ggml_row_size(keys->type, keys->ne[0]);
    for (task->stretch = CELL_BLOCK;
         task->stretch > SPAN && task->stretch * cell_bytes > VISIT_BYTES;)
        task->stretch /= 2;
    task->in_floats = scores_in_floats(node);
    task->key_width = padded_width(keys);
    task->value_width = padded_width(values);
    struct range blocks = share_of(task->tile->blocks, task->sharer, task->sharer_count);
    task->first_block = blocks.begin;
    task->end_block = blocks.end;

    task->rows = (float *)task->sharers[task->sharer].scratch;
    const int64_t widest = larger(task->key_width, task->value_width);
    task->staged = (words *)(task->rows + CELL_BLOCK * widest);
    task->factors = (float *)((int16_t *)task->staged + CELL_BLOCK * widest);
    task->unit_scales = (uint16_t *)(task->factors + widest / HEAD_UNIT * CELL_BLOCK);
    task->states = (struct query_state *)((char *)task->rows + stage_bytes(node));
    task->sums = (double *)(task->states + queries);
    task->partials = (int32_t *)(task->sums + queries * task->value_width);
    task->q = task->partials + queries * task->value_width;
    // Only rounded queries have these two, and they take half of the room of floats.
    task->bounds = task->q + queries * task->key_width / 2;
    task->excesses = task->bounds + task->kv_heads * task->key_width / 2;
    task->weights = task->q + queries * (task->key_width + WIDEST_VECTOR);
    task->scores = (float *)(task->weights + queries * CELL_BLOCK / 2);
}

// What a task reads of each cell. If the heads are not neighbours, only the first is fetched.
static size_t bytes_of_cell(const struct task *task, const struct ggml_tensor *cache) {
    const size_t bytes = ggml_row_size(cache->type, cache->ne[0]);
    return cache->nb[2] == bytes ? task->kv_heads * bytes : bytes;
}

// Aims at the stretch after the one at `at`. After the last cells come the first values.
static void look_ahead(struct task *task, int at, struct range all) {
    const int stretch = task->stretch, next = at + stretch < all.end ? at + stretch : all.begin;
    const struct ggml_tensor *cache = next == all.begin ? task->node->src[2] : task->cache;
    const int32_t *list = task->tile->cells + next;
    aim(&task->ahead, &task->pieces, head_of(task, cache, 0), cache->nb[1], list, stretch);
    for (int i = 0; i < stretch; i += CACHE_LINE / sizeof *list) fetch(list + 2 * stretch + i);
}

static void start_sweep(struct task *task, enum role role) {
    const struct ggml_tensor *cache = task->cache = task->node->src[role == KEYS ? 1 : 2];
    task->heads = head_of(task, cache, 0);
    task->type = type_read_as(cache);
    task->width = padded_width(cache);
    task->kept_sizes = cell_sizes_of(cache, role, task->heads);
    task->kept_apart = row_count(storage_of(cache)) * size_bytes(role);
    for (int i = 0; i < SPAN; i++) task->row_offsets[i] = i * task->width * sizeof(float);
    task->pieces.cell_bytes = bytes_of_cell(task, cache);
    task->pieces.stride = task->ahead.place = 0;
}

// Visits the keys or the values some cells at a time, and those a head at a time.
static void sweep(struct task *task, enum role role) {
    start_sweep(task, role);
    const int begin = task->first_block * CELL_BLOCK, stretch = task->stretch;
    const int end = smaller(task->end_block * CELL_BLOCK, round_up(task->tile->count, SPAN));
    const uint32_t stride = task->cache->nb[1];
    for (int at = begin; at < end; at += stretch) {
        look_ahead(task, at, (struct range){begin, end});
        const int32_t *list = task->list = task->tile->cells + at;
        for (int i = 0; i < stretch; i++) task->offsets[i] = (uint64_t)(uint32_t)list[i] * stride;
        struct visit visit = {at / CELL_BLOCK, at % CELL_BLOCK, smaller(stretch, end - at)};
        for (; visit.head < task->kv_heads; visit.head++)
            (role == KEYS ? score_cells : sum_cells)(task, visit);
    }
}

enum { PHASES = 4 };

// Threads that share a task read what the others left in the phase before.
static void run_phase(struct task *task, int phase) {
    if (phase == 0) {
        lay_out(task);
        load_queries(task);
        sweep(task, KEYS);
    } else if (phase == 1) {
        find_extremes(task);
        // The last scores are the likeliest to be in the processor's cache.
        for (int block = task->end_block; block-- > task->first_block;)
            weigh_block(task, block);
    } else if (phase == 2) {
        choose_steps(task);
        sweep(task, VALUES);
        for (int query = 0; query < task->queries; query++) flush(task, query);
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
