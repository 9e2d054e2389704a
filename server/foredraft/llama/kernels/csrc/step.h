// A step is the unit of work in a pass: one graph node, or the preparation for one.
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
    step_function *run;
    struct ggml_tensor *node;
    // Too small to share: the first thread runs it alone, with no barrier before another such step.
    bool solo;
    // What a preparing step leaves for its node: quantized activations, or attention tiles.
    const struct region *prepared;
    // The weights of the next packed matmul.
    const struct ggml_tensor *upcoming;
};
