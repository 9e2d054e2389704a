// MUL_MAT and MUL_MAT_ID, such that a row's result depends on that row alone.
#pragma once

#include "step.h"

// Whether the steps below can compute the node, given its weights packed or in ggml's layout.
bool matmul_is_supported(const struct ggml_tensor *node);
size_t matmul_prepared_bytes(const struct ggml_tensor *node);
size_t matmul_scratch_bytes(const struct ggml_tensor *node);
// Whether the activations prepared for one matmul also serve the other.
bool matmuls_share_input(const struct ggml_tensor *a, const struct ggml_tensor *b);

step_function prepare_activations, multiply;
// GET_ROWS from packed weights, so that a tied embedding is stored once.
step_function look_up_rows;
