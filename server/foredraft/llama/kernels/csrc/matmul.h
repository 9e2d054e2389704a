// MUL_MAT and MUL_MAT_ID, such that a row's result depends on that row alone.
#pragma once

#include "step.h"

enum matmul_kind {
    UNSUPPORTED,
    // A type of weight_type.h, packed or in ggml's layout.
    QUANTIZED,
    FLOATS,
    // Any other type, by ggml's dot product, one result at a time.
    DOT_PRODUCTS,
};

enum matmul_kind matmul_kind(const struct ggml_tensor *node);
// The bytes of the activations as the weights want them. FLOATS need none prepared.
size_t matmul_prepared_bytes(const struct ggml_tensor *node);
size_t matmul_scratch_bytes(const struct ggml_tensor *node);
// Whether the activations prepared for one matmul also serve the other.
bool matmuls_share_input(const struct ggml_tensor *a, const struct ggml_tensor *b);

step_function prepare_activations, multiply;
// A feed-forward network up to its last matmul, with[1]: the gate (the node), the up projection
// (with[0], or the second half of the same node), SwiGLU, and the rounding of the result.
step_function multiply_gated;
// GET_ROWS from packed weights, so that a tied embedding is stored once.
step_function look_up_rows;

// While it has any panels, an output layer of this many columns computes only those, which ascend.
// The other tokens get a logit of minus infinity.
extern struct shortlist {
    const int32_t *panels;
    int64_t count, columns;
} shortlist;
