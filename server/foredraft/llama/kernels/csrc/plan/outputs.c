#include "../outputs.h"

#include "planner.h"

struct wanted_rows wanted_rows;

// Until the scheduler has allocated a graph, only weights and caches have buffers.
static bool writes_cache(const struct ggml_tensor *node) {
    return node->view_src && node->view_src->buffer && !computes_nothing(node);
}

static void flag_nodes(const struct ggml_cgraph *graph) {
    for (int at = 0; at < graph->n_nodes; at++) graph->nodes[at]->flags |= FEEDS_NO_CACHE;
    for (int at = graph->n_nodes - 1; at >= 0; at--) {
        struct ggml_tensor *node = graph->nodes[at];
        if (writes_cache(node)) node->flags &= ~FEEDS_NO_CACHE;
        if (node->flags & FEEDS_NO_CACHE) continue;
        for (int i = 0; i < GGML_MAX_SRC; i++)
            if (node->src[i]) node->src[i]->flags &= ~FEEDS_NO_CACHE;
    }
}

// llama.cpp never reuses the graph of a pass without outputs for a pass with some.
static void prune(struct llama_sampler *sampler, struct ggml_context *context,
                  struct ggml_cgraph *graph, struct llama_sampler_data *data) {
    *data = (struct llama_sampler_data){0};
    flag_nodes(graph);
    if (!wanted_rows.count || memchr(wanted_rows.is_wanted, true, wanted_rows.count)) return;
    for (int at = 0; at < graph->n_nodes; at++) {
        struct ggml_tensor *node = graph->nodes[at];
        if (node->flags & FEEDS_NO_CACHE) node->flags &= ~GGML_TENSOR_FLAG_COMPUTE;
    }
}

static bool runs_anywhere(struct llama_sampler *sampler, struct ggml_backend_buffer_type *type,
                          uint32_t rows) {
    return true;
}

const struct llama_sampler_i graph_pruner = {.backend_init = runs_anywhere, .backend_apply = prune};
