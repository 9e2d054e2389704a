// Rewrites a graph so that ggml runs the kernels in place of its own.
//
// Each run of nodes that the kernels take becomes one custom node. ggml computes the result like
// any graph, on its own threads, so there is one thread pool and the scheduler splits nothing.
#pragma once

#include "step.h"

struct run;
struct plain_copy;

enum { TILE_SETS = 2 }; // a model with sliding windows alternates between two masks

// A back end keeps one of these, and reuses its memory from pass to pass. Starts zeroed.
struct pass {
    struct ggml_cgraph graph;
    // Whether a node was left to a stock kernel whose rounding depends on the batch.
    bool depends_on_batch;

    struct region nodes, steps, runs;
    struct region pool, scratch, activations, tiles[TILE_SETS];
    struct plain_copy *copies;
};

// With `invariant`, also takes nodes on which ggml is faster. False when memory ran out.
bool plan_pass(struct pass *pass, const struct ggml_cgraph *graph, int threads, bool invariant);
void finish_pass(struct pass *pass);
void free_pass(struct pass *pass);
// Whether the kernels can read the node's first source in packed form.
bool can_use_packed(const struct ggml_tensor *node);
