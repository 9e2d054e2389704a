// The gated delta net, and the short convolution that comes before it and before Mamba's scan.
//
// llama.cpp joins the last inputs of the cache to the new ones with CONCAT, a channel to a row.
// These steps keep that node's memory as a *history* instead, a time step to a row.
#pragma once

#include "step.h"

enum {
    // A unit of the delta net's work is this many rows of one head's state.
    STATE_SLAB = 32,
    LARGEST_STATE = 256,
    MOST_TAPS = 4,
};

static inline float *history_at(const struct ggml_tensor *history, int64_t time, int64_t sequence) {
    return (float *)history->data + (sequence * history->ne[0] + time) * history->ne[1];
}

// A thread's channels, in whole cache lines.
static inline struct range share_of_channels(int64_t channels, const struct worker *worker) {
    struct range lines = share_of(divide_up(channels, 16), worker->thread, worker->threads);
    return (struct range){16 * lines.begin, smaller(16 * lines.end, channels)};
}

step_function write_history;
// The CPY or SET_ROWS that stores windows of a history in the cache.
step_function save_windows;
// Keeps the indices of a GET_ROWS that the delta net does itself. Their memory may be reused first.
step_function keep_indices;
