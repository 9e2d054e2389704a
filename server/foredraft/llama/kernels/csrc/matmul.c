#include "matmul.h"

#include <math.h>

#include "buffers.h"
#include "outputs.h"
#include "variant.h"

enum {
    // The activations of one segment stay in the L2 cache while the weights stream past them.
    SEGMENT_BYTES = 384 << 10,
    // Divisible by the height of every register tile, and enough to hide reading the weights again.
    SEGMENT_ROW_UNIT = 24,
    MOST_SEGMENT_ROWS = 7 * SEGMENT_ROW_UNIT,
    // Few enough that a router's columns go round many threads.
    FLOAT_COLUMNS = 8,
    FETCH_AHEAD_BYTES = 256 << 10,
};

// Rows that are multiplied by one matrix. With a panel of that matrix, it is a unit of work.
struct segment {
    int64_t matrix;
    const struct matmul_row *rows;
    int count;
};

// A thread's working memory.
struct scratch {
    _Alignas(CACHE_LINE) char panel[PANEL_SCRATCH_BYTES];
    panel_results results[2][MOST_SEGMENT_ROWS];
    // Followed by the rows, and by where each matrix's rows end.
    struct segment segments[];
};

// Where the rows of the result go: the node's own, or a dense run of activation blocks.
struct destination {
    char *data;
    size_t nb[4];
};

struct shortlist shortlist;

enum matmul_kind matmul_kind(const struct ggml_tensor *node) {
    const struct ggml_tensor *weights = node->src[0], *input = node->src[1];
    if (!has_float_rows(input) || !has_float_rows(node) || is_packed(input)) return UNSUPPORTED;
    if (is_packed(weights)) return !weights->view_src && type_of(weights) ? QUANTIZED : UNSUPPORTED;
    if (!is_in_host_memory(weights) ||
        weights->nb[0] != ggml_get_type_traits(weights->type)->type_size)
        return UNSUPPORTED;
    if (type_of(weights)) return QUANTIZED;
    int type = weights->type;
    if (type == GGML_TYPE_F32 || type == GGML_TYPE_F16 || type == GGML_TYPE_BF16) return FLOATS;
    return ggml_get_type_traits_cpu(type)->vec_dot ? DOT_PRODUCTS : UNSUPPORTED;
}

static size_t input_row_bytes(const struct ggml_tensor *node) {
    const struct ggml_tensor *weights = node->src[0];
    if (type_of(weights)) return weights->ne[0] / GROUP * sizeof(struct activation_block);
    if (matmul_kind(node) == FLOATS) return weights->ne[0] * sizeof(float);
    return ggml_row_size(ggml_get_type_traits_cpu(weights->type)->vec_dot_type, weights->ne[0]);
}

size_t matmul_prepared_bytes(const struct ggml_tensor *node) {
    return row_count(node->src[1]) * input_row_bytes(node);
}

size_t matmul_scratch_bytes(const struct ggml_tensor *node) {
    return sizeof(struct scratch) + (matrix_count(node->src[0]) + 1) * sizeof(int32_t) +
           row_count(node) * (sizeof(struct matmul_row) + sizeof(struct segment));
}

static bool is_dense(const struct ggml_tensor *t) {
    return span_of(t) == element_count(t) * sizeof(float) && t->nb[1] <= t->nb[2] &&
           t->nb[2] <= t->nb[3];
}

bool matmuls_share_input(const struct ggml_tensor *a, const struct ggml_tensor *b) {
    const struct ggml_tensor *x = a->src[1], *y = b->src[1];
    // The experts read a reshaped view of what the other matmuls of their layer read.
    if (x != y && !(x->data == y->data && x->ne[0] == y->ne[0] && row_count(x) == row_count(y) &&
                    is_dense(x) && is_dense(y)))
        return false;
    const struct weight_type *first = type_of(a->src[0]), *second = type_of(b->src[0]);
    if (!first || !second) return a->src[0]->type == b->src[0]->type;
    return !memcmp(&first->arithmetic, &second->arithmetic, sizeof first->arithmetic);
}

void prepare_activations(const struct step *step, const struct worker *worker) {
    const struct ggml_tensor *weights = step->node->src[0], *input = step->node->src[1];
    const struct weight_type *type = type_of(weights);
    size_t row_bytes = input_row_bytes(step->node);
    struct range rows = share_of(row_count(input), worker->thread, worker->threads);
    for (int64_t row = rows.begin; row < rows.end; row++) {
        const float *in = nth_row(input, row);
        void *out = (char *)step->out->data + row * row_bytes;
        if (type) {
            variant->quantize(type->arithmetic, in, out, input->ne[0] / GROUP);
        } else {
            int dot_type = ggml_get_type_traits_cpu(weights->type)->vec_dot_type;
            ggml_get_type_traits_cpu(dot_type)->from_float(in, out, input->ne[0]);
        }
    }
}

// Which matrix makes a row of the result; negative for an expert slot that is switched off, and
// for a row that nobody reads.
static int64_t matrix_of(const struct ggml_tensor *node, struct row_index at) {
    const struct ggml_tensor *weights = node->src[0];
    if (node->op == GGML_OP_MUL_MAT_ID)
        return is_row_wanted(node, at.i2, node->ne[2]) ? index_at(node->src[2], at.i1, at.i2, 0)
                                                       : -1;
    if (matrix_count(node) == 1 && !is_row_wanted(node, at.i1, node->ne[1])) return -1;
    if (matrix_count(weights) == 1) return 0;
    return at.i3 * weights->ne[3] / node->ne[3] * weights->ne[2] +
           at.i2 * weights->ne[2] / node->ne[2];
}

// A counting sort of the result's rows by matrix. Afterwards matrix m's rows end at ends[m].
static void sort_rows(const struct step *step, const struct worker *worker, struct destination to,
                      struct matmul_row *rows, int32_t *ends) {
    const struct ggml_tensor *node = step->node, *input = node->src[1];
    const int64_t matrices = matrix_count(node->src[0]), count = row_count(node);
    const size_t row_bytes = input_row_bytes(node);
    memset(ends, 0, (matrices + 1) * sizeof *ends);
    struct row_index at = {0};
    for (int64_t row = 0; row < count; row++, at = next_row(node, at)) {
        int64_t matrix = matrix_of(node, at);
        if (matrix >= matrices) ggml_abort(__FILE__, __LINE__, "%s: no such expert", node->name);
        if (matrix >= 0) ends[matrix + 1]++;
    }
    for (int64_t matrix = 1; matrix < matrices; matrix++) ends[matrix] += ends[matrix - 1];
    at = (struct row_index){0};
    for (int64_t row = 0; row < count; row++, at = next_row(node, at)) {
        int64_t matrix = matrix_of(node, at), i1 = (uint32_t)at.i1 % (uint32_t)input->ne[1];
        int64_t source = (at.i3 * input->ne[2] + at.i2) * input->ne[1] + i1;
        const void *in = step->in ? (char *)step->in->data + source * row_bytes
                                  : row_at(input, i1, at.i2, at.i3);
        char *out = to.data + at.i1 * to.nb[1] + at.i2 * to.nb[2] + at.i3 * to.nb[3];
        if (matrix >= 0)
            rows[ends[matrix]++] = (struct matmul_row){in, out};
        else if (worker->thread == 0)
            memset(out, 0, to.nb[0]);
    }
}

// Every thread works the segments out for itself, which is cheaper than a barrier.
static int64_t find_segments(const struct step *step, const struct worker *worker,
                             struct destination to, struct segment *segments) {
    const struct ggml_tensor *node = step->node;
    struct matmul_row *rows = (struct matmul_row *)(segments + row_count(node));
    int32_t *ends = (int32_t *)(rows + row_count(node));
    sort_rows(step, worker, to, rows, ends);

    int64_t height = smaller(round_up(SEGMENT_BYTES / input_row_bytes(node) + 1, SEGMENT_ROW_UNIT),
                             MOST_SEGMENT_ROWS - SEGMENT_ROW_UNIT);
    int64_t count = 0, row = 0;
    for (int64_t matrix = 0; matrix < matrix_count(node->src[0]); matrix++) {
        while (row < ends[matrix]) {
            int64_t left = ends[matrix] - row;
            int64_t taken = left < height + SEGMENT_ROW_UNIT ? left : height;
            segments[count++] = (struct segment){matrix, rows + row, taken};
            row += taken;
        }
    }
    return count;
}

static uint8_t *columns_at(const struct ggml_tensor *weights, int64_t matrix, int64_t first) {
    return row_at(weights, first, matrix % weights->ne[2], matrix / weights->ne[2]);
}

// A thread's job on one tensor of weights, which it moves from item to item.
struct operand {
    struct panel_job job;
    // Of these, weights in ggml's layout have only the sizes.
    struct panels panels;
    bool is_packed;
};

static struct operand operand_of(const struct ggml_tensor *weights, const struct worker *worker,
                                 int results) {
    struct scratch *scratch = (struct scratch *)worker->self->scratch;
    struct operand operand = {
        {.weights = weights, .results = scratch->results[results], .scratch = scratch->panel},
        .is_packed = is_packed(weights)};
    if (type_of(weights)) operand.panels = panels_of(weights);
    return operand;
}

// Columns in ggml's layout are one run, which is fetched as if it were cut into streams.
static inline struct blocks to_fetch(const struct operand *operand, int64_t matrix,
                                     int64_t column) {
    if (operand->is_packed) return panel_at(&operand->panels, matrix, column);
    uint8_t *run = columns_at(operand->job.weights, matrix, column);
    const size_t apart = operand->panels.stream_bytes;
    return (struct blocks){{run, apart}, run + STREAMS * apart};
}

// The units of work of a step, in order: each segment by each run of `width` columns.
struct items {
    struct queue queue;
    const struct segment *segments;
    uint32_t runs, width;
    // Which runs there are, if not all.
    const int32_t *listed;
    // The item that was last claimed, and the one after it.
    const struct segment *segment, *next_segment;
    int64_t run, column, next_column;
};

static bool is_shortlisted(const struct ggml_tensor *node) {
    const char *name = node->src[0]->name;
    return shortlist.count && node->ne[0] == shortlist.columns && matmul_kind(node) == QUANTIZED &&
           (!strcmp(name, "output.weight") || !strcmp(name, "token_embd.weight") ||
            strstr(name, "shared_head_head") || !strcmp(name, "markov_w2.weight"));
}

static struct items open_items(const struct step *step, const struct worker *worker,
                               struct destination to, int64_t columns, int width) {
    struct segment *segments = ((struct scratch *)worker->self->scratch)->segments;
    const int32_t *listed = is_shortlisted(step->node) ? shortlist.panels : NULL;
    int64_t runs = listed ? shortlist.count : divide_up(columns, width);
    int64_t count = find_segments(step, worker, to, segments);
    return (struct items){open_queue(worker, count * runs), segments, runs, width, listed};
}

static int64_t column_of(const struct items *items, int64_t run) {
    return (items->listed ? items->listed[run] : run) * items->width;
}

static bool claim_item(struct items *items) {
    int64_t item;
    if (!claim(&items->queue, &item)) return false;
    int64_t next = smaller(item + 1, items->queue.items - 1);
    items->segment = &items->segments[item / items->runs];
    items->run = item % items->runs;
    items->column = column_of(items, items->run);
    items->next_segment = &items->segments[next / items->runs];
    items->next_column = column_of(items, next % items->runs);
    return true;
}

// Fills the columns that are left out after the claimed run, and those before the first run.
static void rule_out_unlisted(const struct items *items) {
    const bool is_last = items->run + 1 == items->runs;
    const int64_t end = is_last ? shortlist.columns : column_of(items, items->run + 1);
    for (int row = 0; row < items->segment->count; row++) {
        float *out = items->segment->rows[row].out;
        for (int64_t i = 0; !items->run && i < items->column; i++) out[i] = -INFINITY;
        for (int64_t i = items->column + items->width; i < end; i++) out[i] = -INFINITY;
    }
}

static inline void move_to(struct operand *operand, const struct items *items, int64_t column) {
    struct panel_job *job = &operand->job;
    if (operand->is_packed)
        job->packed = panel_at(&operand->panels, items->segment->matrix, column);
    else
        job->data = columns_at(job->weights, items->segment->matrix, column);
    job->columns = smaller(items->width, job->weights->ne[1] - column);
    job->rows = items->segment->rows;
    job->count = items->segment->count;
}

static void multiply_by_dot_products(const struct panel_job *job) {
    const struct ggml_type_traits_cpu *traits = ggml_get_type_traits_cpu(job->weights->type);
    for (int column = 0; column < job->columns; column++)
        for (int row = 0; row < job->count; row++)
            traits->vec_dot(job->weights->ne[0], job->results[row] + column, 0,
                            job->data + column * job->weights->nb[1], 0, job->rows[row].in, 0, 1);
}

static void aim_at_upcoming(const struct ggml_tensor *weights, const struct worker *worker) {
    struct thread_state *self = worker->self;
    self->ahead_bytes = 0;
    if (!weights || matrix_count(weights) > 1) return;
    struct range share = share_of(panels_per_matrix(weights), worker->thread, worker->threads);
    int64_t bytes = smaller((share.end - share.begin) * panel_bytes(weights), FETCH_AHEAD_BYTES);
    const struct operand operand = operand_of(weights, worker, 0);
    self->ahead = to_fetch(&operand, 0, share.begin * PANEL_COLUMNS).words;
    self->ahead_bytes = bytes / STREAMS;
    if (!is_packed(weights)) self->ahead.apart = self->ahead_bytes;
}

void multiply(const struct step *step, const struct worker *worker) {
    const struct ggml_tensor *node = step->node, *weights = node->src[0];
    const enum matmul_kind kind = matmul_kind(node);
    panel_function *run = kind == QUANTIZED ? variant->multiply_panel
                          : kind == FLOATS  ? variant->multiply_floats
                                            : multiply_by_dot_products;
    struct destination to = {node->data,
                             {node->ne[0] * sizeof(float), node->nb[1], node->nb[2], node->nb[3]}};
    struct items items = open_items(step, worker, to, node->ne[0],
                                    kind == QUANTIZED ? PANEL_COLUMNS : FLOAT_COLUMNS);
    struct operand operand = operand_of(weights, worker, 0);
    struct panel_job *job = &operand.job;
    while (claim_item(&items)) {
        move_to(&operand, &items, items.column);
        job->next = to_fetch(&operand, items.next_segment->matrix, items.next_column);
        run(job);
        if (items.listed) rule_out_unlisted(&items);
        for (int row = 0; row < job->count; row++) {
            float *out = (float *)job->rows[row].out + items.column;
            if (job->columns == PANEL_COLUMNS)
                memcpy(out, job->results[row], sizeof(panel_results));
            else
                memcpy(out, job->results[row], job->columns * sizeof(float));
            // The next panel's results, which are too scattered for the processor to foresee.
            __builtin_prefetch(out + PANEL_COLUMNS, 1, 2);
            __builtin_prefetch(out + PANEL_COLUMNS + CACHE_LINE / sizeof(float), 1, 2);
        }
    }
    aim_at_upcoming(step->upcoming, worker);
}

void multiply_gated(const struct step *step, const struct worker *worker) {
    const struct ggml_tensor *node = step->node, *gates = node->src[0],
                             *ups = step->with[0]->src[0];
    const struct ggml_tensor *down = step->with[1]->src[0];
    const int64_t width = down->ne[0], up_at = step->with[0] == node ? width : 0;
    const size_t row = input_row_bytes(step->with[1]), matrix = row * node->ne[1];
    struct destination to = {step->out->data, {row, row, matrix, matrix * node->ne[2]}};
    struct items items = open_items(step, worker, to, width, PANEL_COLUMNS);
    struct operand gating = operand_of(gates, worker, 0), raising = operand_of(ups, worker, 1);
    struct panel_job *gate = &gating.job, *up = &raising.job;
    while (claim_item(&items)) {
        move_to(&gating, &items, items.column);
        move_to(&raising, &items, up_at + items.column);
        gate->next = to_fetch(&raising, items.segment->matrix, up_at + items.column);
        up->next = to_fetch(&gating, items.next_segment->matrix, items.next_column);
        variant->multiply_panel(gate);
        variant->multiply_panel(up);
        variant->apply_gate(*gate->results, *up->results, gate->count * PANEL_COLUMNS);
        // A panel's columns are one block of the next matmul's activations.
        struct activation_block *blocks = (struct activation_block *)up->results;
        variant->quantize(type_of(down)->arithmetic, *gate->results, blocks, gate->count);
        for (int i = 0; i < gate->count; i++)
            ((struct activation_block *)gate->rows[i].out)[items.column / GROUP] = blocks[i];
    }
    aim_at_upcoming(step->upcoming, worker);
}

void look_up_rows(const struct step *step, const struct worker *worker) {
    const struct ggml_tensor *node = step->node, *weights = node->src[0];
    struct range rows = share_of(row_count(node), worker->thread, worker->threads);
    for (int64_t row = rows.begin; row < rows.end; row++) {
        struct row_index at = index_of_row(node, row);
        int32_t wanted = index_at(node->src[1], at.i1, at.i2, at.i3);
        if (wanted < 0 || wanted >= weights->ne[1])
            ggml_abort(__FILE__, __LINE__, "%s has no row %d", weights->name, wanted);
        dequantize_packed_row(weights, at.i3 * weights->ne[2] + at.i2, wanted,
                              row_at(node, at.i1, at.i2, at.i3));
    }
}
