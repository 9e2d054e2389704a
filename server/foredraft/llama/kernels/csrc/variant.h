// The functions that are compiled once for each instruction set, from the sources in simd/.
#pragma once

#include "panels.h"
#include "step.h"

// 32 activations as signed bytes, with what the weight type needs to cancel its own bias.
struct activation_block {
    int8_t quants[32];
    float scale;
    union {
        int32_t bias[2]; // minus the weights' zero point times the sum of the quants; Q6_K: by half
        float sum;       // Q4_K and Q5_K: the sum of the activations
    };
};

// One row of a matmul: its prepared activations, and where its results go.
struct matmul_row {
    const void *in;
    float *out;
};

// 32 weights of each column of a panel, a byte each.
struct decoded_group {
    _Alignas(CACHE_LINE) uint32_t steps[8][PANEL_COLUMNS];
    float factors[2][PANEL_COLUMNS];
};

struct variant {
    void (*quantize)(int type, const float *in, struct activation_block *out, int64_t blocks);
    void (*multiply_panel)(const struct ggml_tensor *weights, const uint8_t *panel, int64_t column,
                           const struct matmul_row *rows, int count,
                           struct decoded_group *scratch);
    step_function *attend;
    // The step for an element-wise node, or NULL to leave it to ggml.
    step_function *(*rowwise_step)(const struct ggml_tensor *node);
};

extern const struct variant variant_avx2, variant_avx512;
extern const struct variant *variant;
