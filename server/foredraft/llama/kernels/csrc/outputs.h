// Spares a draft head the work on rows that only fill its cache.
//
// llama.cpp takes every row through a head's whole layer. Only the keys and values of most rows
// are ever read.
#pragma once

#include "tensor.h"

// For each row of the pass in hand, whether its output is read. With no rows, all are.
extern struct wanted_rows {
    const bool *is_wanted;
    int64_t count;
} wanted_rows;

// A sampler that samples nothing, since a sampler is the only part of llama.cpp's interface that is
// shown a graph before the scheduler is. It flags the nodes that feed no cache. If no row is wanted
// it also switches them off, which every back end honours.
extern const struct llama_sampler_i graph_pruner;

// Far above ggml's own flags.
enum { FEEDS_NO_CACHE = 1 << 30 };

// `rows` is the size of the node's dimension that may be the pass's rows.
static inline bool is_row_wanted(const struct ggml_tensor *node, int64_t row, int64_t rows) {
    return !(node->flags & FEEDS_NO_CACHE) || rows != wanted_rows.count ||
           wanted_rows.is_wanted[row];
}
