// The size of each head of each cell of an F16 KV cache, which attention needs before it can round
// the cell. Attention measures a cell when it first meets it, and keeps the size after the tensor.
//
// The cells themselves stay in ggml's format, so whatever reads them is right. Whatever writes them
// must forget their sizes: the buffer's functions do, and so does each node of a planned pass.
#pragma once

#include "buffers.h"

// Flags of a cache tensor, far above ggml's own.
enum role { KEYS = 1 << 28, VALUES = 1 << 29 };

// Set where a back end that does not forget sizes could write to our buffers.
extern bool has_foreign_writer;

// Sizes are kept negated, so that zeroed memory holds none. Those of values are halves.
static inline size_t size_bytes(enum role role) { return role == KEYS ? 4 : 2; }

// What must be allocated after the tensor, and what makes that ready for use.
size_t cell_sizes_bytes(const struct ggml_tensor *t);
void start_cell_sizes(struct ggml_tensor *t);

// Allows an attention to keep sizes in its caches, and returns whether it can in both. The first
// one decides how wide a head is.
bool claim_cell_sizes(const struct ggml_tensor *attention);
// Whether the tensor is, or is a view of, a cache that has been claimed.
bool has_cell_sizes(const struct ggml_tensor *t);
// The sizes of the view's cells, for the head whose first cell is at `head`. NULL if none are kept.
void *cell_sizes_of(const struct ggml_tensor *view, enum role role, const void *head);
// For any tensor, of which some bytes change.
void forget_cell_sizes(const struct ggml_tensor *t, const void *written, size_t bytes);
