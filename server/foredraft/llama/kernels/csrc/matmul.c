#include "matmul.h"

#include "buffers.h"
#include "panels.h"
#include "variant.h"

enum {
    // The activations of one segment stay in the L2 cache while the weights stream past them.
    SEGMENT_BYTES = 384 << 10,
    // Divisible by the height of every register tile, and enough to hide reading the weights again.
    SEGMENT_ROW_UNIT = 24,
    FETCH_AHEAD_BYTES = 256 << 10,
};

// Rows that are multiplied by one matrix. With a panel of that matrix, it is a unit of work.
struct segment {
    int64_t matrix;
    const struct matmul_row *rows;
    int count;
};

static int64_t matrix_count(const struct ggml_tensor *weights) {
    return weights->ne[2] * weights->ne[3];
}

static size_t prepared_row_bytes(const struct ggml_tensor *weights) {
    if (is_packed(weights)) return weights->ne[0] / 32 * sizeof(struct activation_block);
    return ggml_row_size(ggml_get_type_traits_cpu(weights->type)->vec_dot_type, weights->ne[0]);
}

bool matmul_is_supported(const struct ggml_tensor *node) {
    const struct ggml_tensor *weights = node->src[0], *input = node->src[1];
    if (!has_float_rows(input) || !has_float_rows(node) || is_packed(input)) return false;
    if (is_packed(weights)) return !weights->view_src && block_format(weights->type).weights;
    struct ggml_backend_buffer_type *type = storage_of(weights)->buffer->buft;
    return type->iface.is_host && type->iface.is_host(type) &&
           ggml_get_type_traits_cpu(weights->type)->vec_dot &&
           weights->nb[0] == ggml_get_type_traits(weights->type)->type_size;
}

size_t matmul_prepared_bytes(const struct ggml_tensor *node) {
    return row_count(node->src[1]) * prepared_row_bytes(node->src[0]);
}

size_t matmul_scratch_bytes(const struct ggml_tensor *node) {
    return node->src[0]->ne[0] / 32 * sizeof(struct decoded_group) +
           row_count(node) * (sizeof(struct matmul_row) + sizeof(struct segment)) +
           (matrix_count(node->src[0]) + 1) * sizeof(int64_t);
}

bool matmuls_share_input(const struct ggml_tensor *a, const struct ggml_tensor *b) {
    return a->src[1] == b->src[1] && a->src[0]->type == b->src[0]->type &&
           is_packed(a->src[0]) == is_packed(b->src[0]);
}

void prepare_activations(const struct step *step, const struct worker *worker) {
    const struct ggml_tensor *weights = step->node->src[0], *input = step->node->src[1];
    size_t row_bytes = prepared_row_bytes(weights);
    int dot_type = ggml_get_type_traits_cpu(weights->type)->vec_dot_type;
    struct range rows = share_of(row_count(input), worker->thread, worker->threads);
    for (int64_t row = rows.begin; row < rows.end; row++) {
        const float *in = nth_row(input, row);
        void *out = (char *)step->prepared->data + row * row_bytes;
        if (is_packed(weights))
            variant->quantize(weights->type, in, out, input->ne[0] / 32);
        else
            ggml_get_type_traits_cpu(dot_type)->from_float(in, out, input->ne[0]);
    }
}

// Which matrix makes a row of the result; negative for an expert slot that is switched off.
static int64_t matrix_of(const struct ggml_tensor *node, struct row_index at) {
    const struct ggml_tensor *weights = node->src[0];
    if (node->op == GGML_OP_MUL_MAT_ID) return index_at(node->src[2], at.i1, at.i2, 0);
    return at.i3 * weights->ne[3] / node->ne[3] * weights->ne[2] +
           at.i2 * weights->ne[2] / node->ne[2];
}

// A counting sort of the result's rows by matrix. Afterwards matrix m's rows end at ends[m].
static void sort_rows(const struct step *step, const struct worker *worker,
                      struct matmul_row *rows, int64_t *ends) {
    const struct ggml_tensor *node = step->node, *input = node->src[1];
    int64_t matrices = matrix_count(node->src[0]);
    size_t row_bytes = prepared_row_bytes(node->src[0]);
    memset(ends, 0, (matrices + 1) * sizeof *ends);
    for (int64_t row = 0; row < row_count(node); row++) {
        int64_t matrix = matrix_of(node, index_of_row(node, row));
        if (matrix >= matrices) ggml_abort(__FILE__, __LINE__, "%s: no such expert", node->name);
        if (matrix >= 0) ends[matrix + 1]++;
    }
    for (int64_t matrix = 1; matrix < matrices; matrix++) ends[matrix] += ends[matrix - 1];
    for (int64_t row = 0; row < row_count(node); row++) {
        struct row_index at = index_of_row(node, row);
        int64_t matrix = matrix_of(node, at);
        int64_t source = (at.i3 * input->ne[2] + at.i2) * input->ne[1] + at.i1 % input->ne[1];
        float *out = row_at(node, at.i1, at.i2, at.i3);
        if (matrix >= 0)
            rows[ends[matrix]++] =
                (struct matmul_row){(char *)step->prepared->data + source * row_bytes, out};
        else if (worker->thread == 0)
            memset(out, 0, node->ne[0] * sizeof *out);
    }
}

// Every thread works the segments out for itself, which is cheaper than a barrier.
static int64_t find_segments(const struct step *step, const struct worker *worker,
                             struct segment *segments) {
    const struct ggml_tensor *weights = step->node->src[0];
    struct matmul_row *rows = (struct matmul_row *)(segments + row_count(step->node));
    int64_t *ends = (int64_t *)(rows + row_count(step->node));
    sort_rows(step, worker, rows, ends);

    int64_t height = round_up(SEGMENT_BYTES / prepared_row_bytes(weights) + 1, SEGMENT_ROW_UNIT);
    int64_t count = 0, row = 0;
    for (int64_t matrix = 0; matrix < matrix_count(weights); matrix++) {
        while (row < ends[matrix]) {
            int64_t left = ends[matrix] - row;
            int64_t taken = left < height + SEGMENT_ROW_UNIT ? left : height;
            segments[count++] = (struct segment){matrix, rows + row, taken};
            row += taken;
        }
    }
    return count;
}

// Weights in ggml's layout: its dot product, one at a time, as it does itself for a single row.
static void multiply_plain(const struct ggml_tensor *weights, const struct segment *segment,
                           int64_t first) {
    const struct ggml_type_traits_cpu *traits = ggml_get_type_traits_cpu(weights->type);
    int64_t i2 = segment->matrix % weights->ne[2], i3 = segment->matrix / weights->ne[2];
    for (int64_t column = first; column < smaller(first + PANEL_COLUMNS, weights->ne[1]); column++)
        for (int row = 0; row < segment->count; row++)
            traits->vec_dot(weights->ne[0], segment->rows[row].out + column, 0,
                            row_at(weights, column, i2, i3), 0, segment->rows[row].in, 0, 1);
}

static void aim_at_upcoming(const struct ggml_tensor *weights, const struct worker *worker) {
    struct thread_state *self = worker->self;
    self->ahead = self->ahead_end = NULL;
    if (!weights || matrix_count(weights) > 1) return;
    struct range share = share_of(panels_per_matrix(weights), worker->thread, worker->threads);
    int64_t bytes = (share.end - share.begin) * panel_bytes(weights);
    self->ahead = panel_at(weights, 0, share.begin);
    self->ahead_end = self->ahead + smaller(bytes, FETCH_AHEAD_BYTES);
}

void multiply(const struct step *step, const struct worker *worker) {
    const struct ggml_tensor *weights = step->node->src[0];
    struct decoded_group *decoded = (struct decoded_group *)worker->self->scratch;
    struct segment *segments = (struct segment *)(decoded + weights->ne[0] / 32);
    int64_t panels = panels_per_matrix(weights);
    struct queue queue = open_queue(worker, find_segments(step, worker, segments) * panels);
    for (int64_t item; claim(&queue, &item);) {
        const struct segment *segment = &segments[item / panels];
        int64_t panel = item % panels;
        if (is_packed(weights))
            variant->multiply_panel(weights, panel_at(weights, segment->matrix, panel),
                                    panel * PANEL_COLUMNS, segment->rows, segment->count, decoded);
        else
            multiply_plain(weights, segment, panel * PANEL_COLUMNS);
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
