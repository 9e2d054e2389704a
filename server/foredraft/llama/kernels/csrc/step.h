// A step is the unit of work in a pass: one graph node, several fused, or the preparation for one.
#pragma once

#include "thread_pool.h"

struct step;
typedef void step_function(const struct step *step, const struct worker *worker);

// Memory that outlives a step. It is sized after planning, so steps point here and not into it.
struct region {
    void *data;
    size_t capacity, needed;
};

struct step {
    // NULL for a small node that ggml computes, on the first thread.
    step_function *run;
    struct ggml_tensor *node;
    // The other nodes that a fused step stands for. Its function says which they are.
    const struct ggml_tensor *with[3];
    // What an earlier step has prepared for this one, and what this one prepares.
    const struct region *in, *out;
    // The weights of the next packed matmul.
    const struct ggml_tensor *upcoming;
    // Too small to share: the first thread runs it alone.
    bool solo;
    // The steps of a level need no barrier between them.
    int level;
};
