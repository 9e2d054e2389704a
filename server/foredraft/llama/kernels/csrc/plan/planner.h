// What the files that plan a pass share.
#pragma once

#include "../buffers.h"
#include "pass.h"

// Addresses that a step reads or writes. ggml reuses a tensor's memory once its last reader has
// run, so it is these, and not the graph's edges, that say which steps may run together.
struct extent {
    uintptr_t begin, end;
};

struct planned_step {
    struct step step;
    int reads, writes;
    struct extent read[GGML_MAX_SRC + 2], written[2];
};

// Steps that ggml sees as one node, in the order of their levels.
struct run {
    struct ggml_tensor node;
    struct pass *pass;
    struct planned_step **steps;
    int count;
};

// A CONCAT that is kept as a history (see recurrent.h), and how many of its readers are to come.
struct history {
    const struct ggml_tensor *node;
    int readers;
};

// Some models convolve queries, keys and values apart.
enum { MOST_HISTORIES = 3 };

struct planner {
    struct pass *pass;
    const struct ggml_cgraph *graph;
    bool invariant;
    // The node in hand. A fusion moves this past the nodes that it stands for.
    int at;
    struct planned_step *next_step, **next_place;
    struct run *next_run, *open_run;
    size_t scratch_bytes;
    // The nodes for which the regions were last prepared.
    const struct ggml_tensor *activations_of[ACTIVATION_SETS], *tiles_of[TILE_SETS];
    int newest_activations, newest_tiles;
    struct history histories[MOST_HISTORIES];
    // A GET_ROWS that its delta net will do.
    const struct ggml_tensor *gather;
};

// Up to here a barrier, and moving the data between cores, cost more than sharing saves.
enum { SOLO_ELEMENTS = 8192 };

// graph.c
bool computes_nothing(const struct ggml_tensor *node);
// The next node after `*at` that computes something, or NULL. Moves `*at` to it.
struct ggml_tensor *next_computed(const struct planner *planner, int *at);
// How many nodes of the whole graph read the tensor. An output counts as very many.
int use_count(const struct planner *planner, const struct ggml_tensor *t);
// Writes up to `most` of the readers that come soon after the node in hand. -1 if there are others.
int find_readers(const struct planner *planner, const struct ggml_tensor *t,
                 struct ggml_tensor **readers, int most);

// schedule.c: a step is made, told what it reads and writes, and then placed.
struct planned_step *new_step(struct planner *planner, struct step step);
void reads(struct planned_step *step, const struct ggml_tensor *t);
void writes(struct planned_step *step, const struct ggml_tensor *t);
void place(struct planner *planner, struct planned_step *step);
// All three, for a step that reads its node's sources and writes the node, or else its `out`.
void add_step(struct planner *planner, struct step step);
// Leaves a node to ggml, between two runs.
void add_node(struct planner *planner, struct ggml_tensor *node);
bool overlap(const struct ggml_tensor *a, const struct ggml_tensor *b);

// These return whether they took the node in hand.
bool take_matmul(struct planner *planner, struct ggml_tensor *node);
bool take_routing(struct planner *planner, struct ggml_tensor *node);
bool take_recurrent(struct planner *planner, struct ggml_tensor *node);

static inline void observe(const char *what, const struct ggml_tensor *node) {
    if (observer) observer(what, node);
}

static inline const struct region *need(struct region *region, size_t bytes) {
    region->needed = larger(region->needed, bytes);
    return region;
}

static inline void need_scratch(struct planner *planner, size_t bytes) {
    planner->scratch_bytes = larger(planner->scratch_bytes, bytes);
}

static inline bool is_small(const struct ggml_tensor *rows) {
    return row_count(rows) == 1 || element_count(rows) <= SOLO_ELEMENTS;
}

static inline bool is_matmul(const struct ggml_tensor *node) {
    return node && (node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID);
}

// ggml turns such a matmul into a transform of each row on its own.
static inline bool is_hadamard(const struct ggml_tensor *node) {
    return node->op == GGML_OP_MUL_MAT && node->op_params[1] == GGML_HINT_SRC0_IS_HADAMARD;
}

static inline bool leave_to_stock(struct planner *planner, struct variance variance) {
    if (!planner->pass->variance.op) planner->pass->variance = variance;
    return false;
}
