// Plans matmuls, and fuses those of a gated feed-forward network.
#include "../matmul.h"
#include "planner.h"

static int next_set(struct planner *planner, const struct ggml_tensor *matmul) {
    int set = planner->newest_activations = (planner->newest_activations + 1) % ACTIVATION_SETS;
    need(&planner->pass->memory.activations[set], matmul_prepared_bytes(matmul));
    planner->activations_of[set] = NULL;
    return set;
}

static const struct region *activations_for(struct planner *planner, struct ggml_tensor *node) {
    const struct region *regions = planner->pass->memory.activations;
    for (int set = 0; set < ACTIVATION_SETS; set++)
        if (planner->activations_of[set] && matmuls_share_input(planner->activations_of[set], node))
            return &regions[set];
    int set = next_set(planner, node);
    struct planned_step *step = new_step(
        planner, (struct step){prepare_activations, node, .out = &regions[set],
                               .solo = is_small(node->src[1])});
    reads(step, node->src[1]);
    place(planner, step);
    planner->activations_of[set] = node;
    return &regions[set];
}

static void add_matmul(struct planner *planner, struct step step) {
    struct planned_step *planned = new_step(planner, step);
    if (!step.in) reads(planned, step.node->src[1]);
    reads(planned, step.node->src[0]);
    reads(planned, step.node->src[2]);
    if (!step.out) writes(planned, step.node);
    place(planner, planned);
    need_scratch(planner, matmul_scratch_bytes(step.node));
}

static bool is_quantized_matmul(const struct ggml_tensor *node) {
    return is_matmul(node) && !is_hadamard(node) && is_weights(node->src[0]) &&
           matmul_kind(node) == QUANTIZED;
}

// Whether `t` is the half of a matmul's columns from `first` on, and has one reader.
static bool is_half_of(const struct planner *planner, const struct ggml_tensor *t,
                       const struct ggml_tensor *whole, int64_t first) {
    return t->op == GGML_OP_VIEW && t->src[0] == whole && t->view_offs == first * sizeof(float) &&
           2 * t->ne[0] == whole->ne[0] && row_count(t) == row_count(whole) &&
           t->nb[1] == whole->nb[1] && t->nb[2] == whole->nb[2] && use_count(planner, t) == 1;
}

static bool feeds_gate(const struct planner *planner, const struct ggml_tensor *gate,
                       const struct ggml_tensor *up, const struct ggml_tensor *glu) {
    if (gate == up)
        return use_count(planner, gate) == 2 && is_half_of(planner, glu->src[0], gate, 0) &&
               is_half_of(planner, glu->src[1], gate, glu->ne[0]);
    return glu->src[0] == gate && glu->src[1] == up && is_quantized_matmul(up) &&
           gate->op == up->op && gate->src[1] == up->src[1] && gate->src[2] == up->src[2] &&
           !memcmp(gate->src[0]->ne, up->src[0]->ne, sizeof gate->ne) &&
           matmuls_share_input(gate, up) && use_count(planner, gate) == 1 &&
           use_count(planner, up) == 1;
}

// The gate and up projections, as two nodes or one, then SwiGLU and the down projection. Only the
// last result is ever written as floats.
static bool take_gated_network(struct planner *planner, struct ggml_tensor *gate) {
    int at = planner->at;
    struct ggml_tensor *up = gate, *glu = next_computed(planner, &at);
    if (is_matmul(glu)) up = glu, glu = next_computed(planner, &at);
    if (!glu || glu->op != GGML_OP_GLU || glu->op_params[0] != GGML_GLU_OP_SWIGLU || !glu->src[1])
        return false;
    struct ggml_tensor *down = next_computed(planner, &at);
    if (!feeds_gate(planner, gate, up, glu) || !is_quantized_matmul(down) || down->src[1] != glu ||
        use_count(planner, glu) != 1)
        return false;
    const struct region *regions = planner->pass->memory.activations;
    const struct region *input = activations_for(planner, gate), *hidden;
    if (input == &regions[(planner->newest_activations + 1) % ACTIVATION_SETS])
        planner->newest_activations++;
    hidden = &regions[next_set(planner, down)];
    add_matmul(planner, (struct step){multiply_gated, gate, {up, down}, input, hidden});
    add_matmul(planner, (struct step){multiply, down, .in = hidden});
    observe("gated_ffn", gate);
    planner->at = at;
    return true;
}

bool take_matmul(struct planner *planner, struct ggml_tensor *node) {
    const struct ggml_tensor *weights = node->src[0];
    if (is_hadamard(node)) return false;
    // A matmul of two activations is attention without FLASH_ATTN_EXT. It sums over cells in
    // their order, so taking it would not make it invariant.
    // A LoRA adapter's matrices are not marked as weights, but unlike the cache they are not views.
    if (!is_weights(weights) && weights->op != GGML_OP_NONE)
        return leave_to_stock(planner, (struct variance){node->op, "no flash attention"});
    enum matmul_kind kind = matmul_kind(node);
    if (kind == UNSUPPORTED || (kind == DOT_PRODUCTS && !planner->invariant)) {
        const char *type = ggml_get_type_traits(weights->type)->type_name;
        return leave_to_stock(planner, (struct variance){node->op, type, .is_type = true});
    }
    if (kind == QUANTIZED && take_gated_network(planner, node)) return true;
    const struct region *input = kind == FLOATS ? NULL : activations_for(planner, node);
    add_matmul(planner, (struct step){multiply, node, .in = input});
    return true;
}
