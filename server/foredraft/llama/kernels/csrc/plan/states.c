// Plans the steps of recurrent.h, so that a state is neither copied out of the cache nor back.
#include "../recurrent.h"
#include "../variant.h"
#include "planner.h"

enum { MOST_READERS = 4 };

static struct ggml_tensor *only_reader(const struct planner *planner, const struct ggml_tensor *t) {
    struct ggml_tensor *reader;
    return find_readers(planner, t, &reader, 1) == 1 ? reader : NULL;
}

static bool is_supported_convolution(const struct ggml_tensor *node) {
    const struct ggml_tensor *kernel = node->src[1];
    return node->op == GGML_OP_SSM_CONV && has_float_rows(kernel) &&
           (kernel->ne[0] == MOST_TAPS || kernel->ne[0] == MOST_TAPS - 1) &&
           kernel->nb[1] == kernel->ne[0] * sizeof(float);
}

// Whether the view is of windows of a history, which its one reader stores in the cache.
static bool is_saved_window(const struct planner *planner, const struct ggml_tensor *view) {
    const struct ggml_tensor *history = view->src[0];
    const struct ggml_tensor *save = view->op == GGML_OP_VIEW ? only_reader(planner, view) : NULL;
    if (!save || save->src[0] != view || !has_float_rows(save) || view->view_offs >= history->nb[1])
        return false;
    if (save->op == GGML_OP_CPY)
        return view->ne[1] == history->ne[1] && view->ne[2] == history->ne[2] &&
               view->nb[1] == history->nb[1] && view->nb[2] == history->nb[2] &&
               (row_count(save) == 1 ||
                (save->ne[0] == view->ne[0] * view->ne[1] && save->ne[1] == view->ne[2]));
    const struct ggml_tensor *slots = save->src[1];
    return save->op == GGML_OP_SET_ROWS && slots->type == GGML_TYPE_I32 && row_count(slots) == 1 &&
           view->ne[2] == history->ne[1] && view->ne[3] == history->ne[2] &&
           view->nb[1] == sizeof(float) && view->nb[2] == history->nb[1] &&
           view->nb[3] == history->nb[2] && save->nb[2] == view->ne[0] * sizeof(float);
}

static bool take_history(struct planner *planner, struct ggml_tensor *node) {
    const struct ggml_tensor *past = node->src[0], *inputs = node->src[1];
    struct ggml_tensor *readers[MOST_READERS];
    if (node->op_params[0] != 0 || !has_float_rows(past) || inputs->nb[1] != sizeof(float) ||
        node->ne[1] % 16 || node->ne[3] != 1)
        return false;
    int count = find_readers(planner, node, readers, MOST_READERS), convolutions = 0;
    for (int i = 0; i < count; i++) {
        if (readers[i]->src[0] != node) return false;
        if (readers[i]->op == GGML_OP_SSM_CONV && is_supported_convolution(readers[i]))
            convolutions++;
        else if (!is_saved_window(planner, readers[i]))
            return false;
    }
    if (!convolutions) return false;
    for (int i = 0; i < MOST_HISTORIES; i++)
        if (!planner->histories[i].readers) {
            planner->histories[i] = (struct history){node, count};
            add_step(planner, (struct step){write_history, node});
            observe("conv_state", node);
            return true;
        }
    return false;
}

static bool take_history_reader(struct planner *planner, struct ggml_tensor *node) {
    struct history *history = planner->histories, *end = history + MOST_HISTORIES;
    while (history < end && !(history->readers && history->node == storage_of(node->src[0])))
        history++;
    if (history == end) {
        if (!is_supported_convolution(node)) return false;
        add_step(planner, (struct step){variant->convolve, node});
        return true;
    }
    history->readers--;
    if (node->op != GGML_OP_SSM_CONV) {
        add_step(planner, (struct step){save_windows, node});
        return true;
    }
    int at = planner->at;
    struct ggml_tensor *next = next_computed(planner, &at), *result = node;
    if (next && next->op == GGML_OP_UNARY && next->op_params[0] == GGML_UNARY_OP_SILU &&
        next->src[0] == node && use_count(planner, node) == 1 && !overlap(next, history->node)) {
        observe("conv_silu", node);
        result = next;
        planner->at = at;
    }
    struct planned_step *step = new_step(planner, (struct step){variant->convolve, result, {node}});
    reads(step, node->src[0]);
    reads(step, node->src[1]);
    writes(step, result);
    place(planner, step);
    return true;
}

static bool is_supported_delta_net(const struct ggml_tensor *node) {
    if (node->op != GGML_OP_GATED_DELTA_NET) return false;
    int64_t size = node->src[2]->ne[0];
    return size % STATE_SLAB == 0 && size <= LARGEST_STATE;
}

// The delta net that reads all of a GET_ROWS through views, if nothing else reads any of it.
static struct ggml_tensor *delta_net_behind(const struct planner *planner,
                                            const struct ggml_tensor *gather) {
    struct ggml_tensor *readers[MOST_READERS], *found = NULL;
    int count = find_readers(planner, gather, readers, MOST_READERS);
    for (int i = 0; i < count; i++) {
        struct ggml_tensor *reader = readers[i];
        if (!element_count(reader)) continue;
        while (reader && (reader->op == GGML_OP_VIEW || reader->op == GGML_OP_RESHAPE))
            reader = only_reader(planner, reader);
        if (found || !reader || !is_supported_delta_net(reader)) return NULL;
        found = reader;
    }
    const struct ggml_tensor *state = found ? found->src[5] : NULL;
    return state && state->view_src == gather && element_count(state) == element_count(gather) &&
                   state->ne[3] == gather->ne[1]
               ? found
               : NULL;
}

static bool take_gather(struct planner *planner, struct ggml_tensor *node) {
    const struct ggml_tensor *cache = node->src[0];
    if (planner->gather || !has_float_rows(cache) || storage_of(cache)->op != GGML_OP_NONE ||
        matrix_count(node) != 1)
        return false;
    const struct ggml_tensor *delta_net = delta_net_behind(planner, node), *between;
    if (!delta_net) return false;
    for (int at = planner->at; (between = next_computed(planner, &at)) != delta_net;)
        if (!between || overlap(between, cache)) return false;
    const struct region *rows =
        need(&planner->pass->memory.state_rows, node->ne[1] * sizeof(int32_t));
    struct planned_step *step =
        new_step(planner, (struct step){keep_indices, node, .out = rows, .solo = true});
    reads(step, node->src[1]);
    place(planner, step);
    planner->gather = node;
    return true;
}

// Whether `copy` takes all the states of a delta net's result to the cache, and nothing else does.
static bool is_scatter(const struct planner *planner, const struct ggml_tensor *node,
                       const struct ggml_tensor *copy) {
    const struct ggml_tensor *v = node->src[2];
    const size_t result_bytes = element_count(v) * sizeof(float);
    struct ggml_tensor *readers[2];
    if (!copy || copy->op != GGML_OP_CPY || !has_float_rows(copy) ||
        storage_of(copy)->op != GGML_OP_NONE ||
        copy->ne[0] != element_count(node->src[5]) / v->ne[3] || copy->ne[1] != v->ne[3] ||
        matrix_count(copy) != smaller(node->op_params[0], v->ne[2]) ||
        find_readers(planner, node, readers, 2) != 2)
        return false;
    const struct ggml_tensor *states = copy->src[0], *results = readers[readers[0] == states];
    return states->op == GGML_OP_VIEW && states->src[0] == node &&
           states->view_offs == result_bytes && use_count(planner, states) == 1 &&
           span_of(states) == element_count(states) * sizeof(float) &&
           results->op == GGML_OP_VIEW && results->view_offs + span_of(results) <= result_bytes;
}

static bool take_delta_net(struct planner *planner, struct ggml_tensor *node) {
    if (!is_supported_delta_net(node)) return false;
    int at = planner->at;
    const struct ggml_tensor *v = node->src[2], *scatter = next_computed(planner, &at);
    const struct ggml_tensor *gather =
        node->src[5]->view_src == planner->gather ? planner->gather : NULL;
    if (!is_scatter(planner, node, scatter)) scatter = NULL;
    struct planned_step *step =
        new_step(planner, (struct step){variant->delta_net, node, {gather, scatter},
                                        gather ? &planner->pass->memory.state_rows : NULL});
    for (int i = 0; i < 5; i++) reads(step, node->src[i]);
    reads(step, gather ? gather->src[0] : node->src[5]);
    writes(step, node);
    if (scatter) writes(step, scatter), planner->at = at;
    if (gather) planner->gather = NULL;
    if (gather && scatter) observe("delta_net_in_place", node);
    place(planner, step);
    need_scratch(planner, v->ne[3] * STATE_SLAB * v->ne[0] * sizeof(float));
    return true;
}

bool take_recurrent(struct planner *planner, struct ggml_tensor *node) {
    switch (node->op) {
    case GGML_OP_CONCAT: return take_history(planner, node);
    case GGML_OP_CPY:
    case GGML_OP_SET_ROWS:
    case GGML_OP_SSM_CONV: return take_history_reader(planner, node);
    case GGML_OP_GET_ROWS: return take_gather(planner, node);
    case GGML_OP_GATED_DELTA_NET: return take_delta_net(planner, node);
    default: return false;
    }
}
