// Conversion between ggml's layout and panels.
#include "panels.h"

#include "variant.h"

enum {
    LARGEST_BLOCK_BYTES = 256,
    // Packing less takes about as long as waking a thread.
    LEAST_SHARE_BYTES = 256 << 10,
};

int pack_threads = 1;

static inline void move(uint8_t *packed, uint8_t *plain, size_t bytes, bool pack) {
    memcpy(pack ? packed : plain, pack ? plain : packed, bytes);
}

// Moves some blocks of one column.
static inline void move_blocks(struct block_layout layout, struct blocks packed, int column,
                               uint8_t *plain, int64_t blocks, bool pack) {
    const int size = block_bytes(layout), field_bytes = layout.field_bytes;
    for (; blocks; blocks--, plain += size, packed = skip_blocks(layout, packed, 1)) {
        for (int i = 0; i < layout.fields; i++)
            move(field_at(layout, packed, i, column), plain + layout.fields_at + i * field_bytes,
                 field_bytes, pack);
        for (int i = 0; i < layout.words; i++)
            move(word_at(layout, packed, i, column), plain + layout.words_at + i * 4, 4, pack);
    }
}

size_t packed_bytes(const struct ggml_tensor *weights) {
    return matrix_count(weights) * panels_per_matrix(weights) * panel_bytes(weights) +
           STREAMS * STREAM_GAP;
}

struct panels panels_of(const struct ggml_tensor *weights) {
    const struct block_layout layout = type_of(weights)->layout;
    const int64_t panels = panels_per_matrix(weights), blocks = weights->ne[0] / layout.weights;
    struct blocks all = blocks_in(layout, weights->data, matrix_count(weights) * panels * blocks);
    return (struct panels){all, panels, blocks * stream_bytes(layout), blocks * head_bytes(layout)};
}

void pack_panel(const struct weight_type *type, const uint8_t *plain, size_t stride, int columns,
                int64_t blocks, struct blocks packed, struct streams ahead) {
    if (columns == PANEL_COLUMNS) {
        type->pack(plain, stride, blocks, &packed, &ahead);
        return;
    }
    // The spare columns are multiplied too, so they must hold numbers: the last one's.
    for (int column = 0; column < PANEL_COLUMNS; column++)
        move_blocks(type->layout, packed, column,
                    (uint8_t *)plain + smaller(column, columns - 1) * stride, blocks, true);
}

// A page lies on the socket of the thread that first writes it, so this also spreads the weights.
static void pack_share(struct ggml_tensor *node, int thread, int threads, void *plain) {
    const struct ggml_tensor *weights = node->src[0];
    const struct weight_type *type = type_of(weights);
    const struct panels panels = panels_of(weights);
    const int64_t columns = weights->ne[1];
    const struct range share = share_of(matrix_count(weights) * panels.per_matrix, thread, threads);
    for (int64_t panel = share.begin; panel < share.end; panel++) {
        int64_t matrix = panel / panels.per_matrix;
        int64_t first = panel % panels.per_matrix * PANEL_COLUMNS;
        uint8_t *rows = (uint8_t *)plain + (matrix * columns + first) * weights->nb[1];
        pack_panel(type, rows, weights->nb[1], smaller(PANEL_COLUMNS, columns - first),
                   weights->ne[0] / type->layout.weights, panel_at(&panels, matrix, first),
                   (struct streams){rows + panel_bytes(weights), panels.stream_bytes});
    }
}

// It borrows ggml's threads, as a graph of one custom node.
void pack_tensor(struct ggml_tensor *weights, const void *plain) {
    struct ggml_tensor node = {.op = GGML_OP_CUSTOM,
                               .ne = {1, 1, 1, 1},
                               .flags = GGML_TENSOR_FLAG_COMPUTE,
                               .src = {weights}};
    struct ggml_custom_op_params params = {pack_share, GGML_N_TASKS_MAX, (void *)plain};
    memcpy(node.op_params, &params, sizeof params);
    struct ggml_cgraph graph = {.n_nodes = 1, .nodes = (struct ggml_tensor *[]){&node}};
    const int threads = smaller(pack_threads, ggml_nbytes(weights) / LEAST_SHARE_BYTES);
    struct ggml_backend *backend = threads > 1 ? ggml_backend_cpu_init() : NULL;
    if (backend) ggml_backend_cpu_set_n_threads(backend, threads);
    if (!backend || backend->iface.graph_compute(backend, &graph))
        pack_share(&node, 0, 1, (void *)plain);
    if (backend) backend->iface.free(backend);
}

void unpack_rows(const struct ggml_tensor *weights, int64_t first, int64_t count, void *plain) {
    struct block_layout layout = type_of(weights)->layout;
    const struct panels panels = panels_of(weights);
    for (int64_t row = first; row < first + count; row++) {
        int64_t column = row % weights->ne[1];
        move_blocks(layout, panel_at(&panels, row / weights->ne[1], column), column % PANEL_COLUMNS,
                    (uint8_t *)plain + (row - first) * weights->nb[1],
                    weights->ne[0] / layout.weights, false);
    }
}

void dequantize_packed_row(const struct ggml_tensor *weights, int64_t matrix, int64_t row,
                           float *out) {
    struct block_layout layout = type_of(weights)->layout;
    const struct ggml_type_traits *traits = ggml_get_type_traits(weights->type);
    const struct panels panels = panels_of(weights);
    struct blocks panel = panel_at(&panels, matrix, row);
    _Alignas(4) uint8_t plain[LARGEST_BLOCK_BYTES];
    for (int64_t at = 0; at < weights->ne[0]; at += layout.weights) {
        move_blocks(layout, panel, row % PANEL_COLUMNS, plain, 1, false);
        traits->to_float(plain, out + at, layout.weights);
        panel = skip_blocks(layout, panel, 1);
    }
}
