// Questions about a graph, which a fusion must ask before it skips a node.
#include "planner.h"

enum { VERY_MANY = 1 << 20, LOOK_AHEAD = 96 };

bool computes_nothing(const struct ggml_tensor *node) {
    int op = node->op;
    return op == GGML_OP_NONE || op == GGML_OP_RESHAPE || op == GGML_OP_VIEW ||
           op == GGML_OP_PERMUTE || op == GGML_OP_TRANSPOSE ||
           !(node->flags & GGML_TENSOR_FLAG_COMPUTE) || !element_count(node);
}

struct ggml_tensor *next_computed(const struct planner *planner, int *at) {
    while (*at + 1 < planner->graph->n_nodes) {
        struct ggml_tensor *node = planner->graph->nodes[++*at];
        if (!computes_nothing(node)) return node;
    }
    return NULL;
}

// ggml keeps the counts beside a hash set, whose search it does not export.
int use_count(const struct planner *planner, const struct ggml_tensor *t) {
    const struct ggml_hash_set *set = &planner->graph->visited_hash_set;
    if (t->flags & GGML_TENSOR_FLAG_OUTPUT || !set->size) return VERY_MANY;
    size_t slot = ((uintptr_t)t >> 4) % set->size;
    for (size_t left = set->size; left && set->used[slot / 32] >> slot % 32 & 1; left--) {
        if (set->keys[slot] == t) return planner->graph->use_counts[slot];
        if (++slot == set->size) slot = 0;
    }
    return VERY_MANY;
}

int find_readers(const struct planner *planner, const struct ggml_tensor *t,
                 struct ggml_tensor **readers, int most) {
    const int wanted = use_count(planner, t);
    const int end = smaller(planner->graph->n_nodes, planner->at + LOOK_AHEAD);
    int found = 0;
    if (wanted > most) return -1;
    for (int at = planner->at + 1; at < end && found < wanted; at++) {
        struct ggml_tensor *node = planner->graph->nodes[at];
        for (int i = 0; i < GGML_MAX_SRC && found < wanted; i++)
            if (node->src[i] == t) readers[found++] = node;
    }
    return found == wanted ? found : -1;
}
