// Rewrites a graph so that ggml runs the kernels in place of its own.
//
// Each run of nodes that the kernels take becomes one custom node. ggml computes the result like
// any graph, on its own threads, so there is one thread pool and the scheduler splits nothing.
#pragma once

#include "../step.h"

struct plain_copy;

enum {
    // A model with sliding windows alternates between two masks.
    TILE_SETS = 2,
    // A layer's experts and its shared expert each have an input and a hidden layer.
    ACTIVATION_SETS = 4,
};

// A node that is left to a stock kernel whose rounding depends on the batch. `op` is 0 for none.
struct variance {
    int op;
    const char *cause;
    bool is_type;
};

// A back end keeps one of these, and reuses its memory from pass to pass. Starts zeroed.
struct pass {
    struct ggml_cgraph graph;
    struct variance variance;
    // A stock back end of one thread, which computes small nodes inside a run, and its failure.
    struct ggml_backend *solo_backend;
    int status;

    struct {
        struct region nodes, steps, order, runs, pool, scratch;
        struct region activations[ACTIVATION_SETS], tiles[TILE_SETS], expert_weights, state_rows;
    } memory;
    struct plain_copy *copies;
};

// Is told of each fusion, and of each node that is left to ggml, as "stock". A fusion that no
// longer matches llama.cpp's graphs changes no result, so only this can show it.
typedef void plan_observer(const char *what, const struct ggml_tensor *node);
extern plan_observer *observer;

// With `invariant`, also takes nodes on which ggml is faster. False when memory ran out.
bool plan_pass(struct pass *pass, const struct ggml_cgraph *graph, int threads, bool invariant);
void finish_pass(struct pass *pass);
void free_pass(struct pass *pass);
// Whether the kernels can read the node's first source in packed form.
bool can_use_packed(const struct ggml_tensor *node);
