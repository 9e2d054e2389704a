// The two kinds of memory that the device offers llama.cpp.
#pragma once

#include "tensor.h"

// Weights, stored as panels.
extern struct ggml_backend_buffer_type packed_buffer_type;
// Everything else, the KV cache included: ggml's own layout, on huge pages.
// Room for cell_sizes.h follows each tensor of an F16 cache.
extern struct ggml_backend_buffer_type plain_buffer_type;

// Whether packed weights are kept out of swap. llama.cpp locks only what it can read itself.
extern bool locks_packed_weights;

static inline const struct ggml_tensor *storage_of(const struct ggml_tensor *t) {
    return t->view_src ? t->view_src : t;
}

// Whether the tensor is, or is a view of, packed weights.
static inline bool is_packed(const struct ggml_tensor *t) {
    const struct ggml_backend_buffer *buffer = storage_of(t)->buffer;
    return buffer && buffer->buft == &packed_buffer_type;
}

static inline bool is_in_host_memory(const struct ggml_tensor *t) {
    struct ggml_backend_buffer_type *type = storage_of(t)->buffer->buft;
    return type->iface.is_host && type->iface.is_host(type);
}

static inline bool is_weights(const struct ggml_tensor *t) {
    const struct ggml_backend_buffer *buffer = storage_of(t)->buffer;
    return buffer && buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}
