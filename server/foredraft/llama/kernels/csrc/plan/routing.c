// The choice of a token's experts, and the weighted sum of their results.
#include "../variant.h"
#include "planner.h"

enum { MOST_CHOSEN = 32 };

// The first indices of an ARGSORT, as many as its one reader (with[0]) views. Ties go to the first.
static void choose_top(const struct step *step, const struct worker *worker) {
    const struct ggml_tensor *node = step->node;
    const int wanted = step->with[0]->ne[0];
    struct range rows = share_of(row_count(node), worker->thread, worker->threads);
    for (int64_t row = rows.begin; row < rows.end; row++) {
        const float *scores = nth_row(node->src[0], row);
        int32_t chosen[MOST_CHOSEN];
        float best[MOST_CHOSEN];
        for (int i = 0; i < node->ne[0]; i++) {
            if (i >= wanted && !(scores[i] > best[wanted - 1])) continue;
            int place = smaller(i, wanted - 1);
            for (; place && scores[i] > best[place - 1]; place--) {
                best[place] = best[place - 1];
                chosen[place] = chosen[place - 1];
            }
            best[place] = scores[i];
            chosen[place] = i;
        }
        memcpy(nth_row(node, row), chosen, wanted * sizeof *chosen);
    }
}

static bool take_choice(struct planner *planner, struct ggml_tensor *node) {
    struct ggml_tensor *view;
    if (node->op_params[0] != GGML_SORT_ORDER_DESC || !has_float_rows(node->src[0]) ||
        find_readers(planner, node, &view, 1) != 1 || view->op != GGML_OP_VIEW || view->view_offs ||
        !view->ne[0] || view->ne[0] > smaller(MOST_CHOSEN, node->ne[0]) ||
        memcmp(view->nb, node->nb, sizeof node->nb))
        return false;
    observe("top_experts", node);
    add_step(planner, (struct step){choose_top, node, {view}, .solo = is_small(node)});
    return true;
}

// ggml may have given the weights' memory to the sum.
static void keep_weights(const struct step *step, const struct worker *worker) {
    const struct ggml_tensor *weights = step->node;
    float *out = step->out->data;
    for (int64_t token = 0; token < weights->ne[2]; token++)
        for (int64_t expert = 0; expert < weights->ne[1]; expert++)
            *out++ = *(const float *)row_at(weights, expert, token, 0);
}

static bool is_slot_of(const struct planner *planner, const struct ggml_tensor *t,
                       const struct ggml_tensor *experts, int64_t slot) {
    return t->op == GGML_OP_VIEW && t->src[0] == experts && t->view_offs == slot * experts->nb[1] &&
           t->ne[0] == experts->ne[0] && row_count(t) == experts->ne[2] &&
           t->ne[1] == experts->ne[2] && t->nb[1] == experts->nb[2] && use_count(planner, t) == 1;
}

// A MUL of the experts' results by their weights, and then an ADD for each expert but the first.
static bool take_sum(struct planner *planner, struct ggml_tensor *node) {
    struct ggml_tensor *experts = node->src[0], *weights = node->src[1], *sum = NULL;
    const int64_t used = node->ne[1];
    if (weights->ne[0] != 1 || used < 2 || node->ne[3] != 1 || weights->ne[1] != used ||
        weights->ne[2] != node->ne[2] || node->view_src || !variant->rowwise_step(node) ||
        use_count(planner, node) != used)
        return false;
    int at = planner->at;
    for (int64_t slot = 1; slot < used; slot++) {
        struct ggml_tensor *add = next_computed(planner, &at);
        if (!add || add->op != GGML_OP_ADD || !is_slot_of(planner, add->src[1], node, slot) ||
            !(sum ? add->src[0] == sum && use_count(planner, sum) == 1
                  : is_slot_of(planner, add->src[0], node, 0)))
            return false;
        sum = add;
    }
    if (overlap(sum, experts)) return false;
    const struct region *kept =
        need(&planner->pass->memory.expert_weights, element_count(weights) * sizeof(float));
    struct planned_step *step =
        new_step(planner, (struct step){keep_weights, weights, .out = kept, .solo = true});
    reads(step, weights);
    place(planner, step);
    step = new_step(planner, (struct step){variant->sum_experts, sum, {experts}, kept,
                                           .solo = is_small(sum)});
    reads(step, experts);
    writes(step, sum);
    place(planner, step);
    observe("expert_sum", node);
    planner->at = at;
    return true;
}

bool take_routing(struct planner *planner, struct ggml_tensor *node) {
    if (node->op == GGML_OP_ARGSORT) return take_choice(planner, node);
    return node->op == GGML_OP_MUL && take_sum(planner, node);
}
