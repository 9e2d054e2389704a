// The functions that are compiled once for each instruction set, from the sources in simd/.
#pragma once

#include "panels.h"
#include "step.h"

// 32 activations as signed bytes, with what the weight type needs to cancel its own offsets.
struct activation_block {
    int8_t quants[GROUP];
    float scale;
    // A bias is minus the zero point times a sum of quants. A minimum meets minus the sum of the
    // activations.
    union {
        int32_t bias;
        float sum;
    } terms[2];
};

// One row of a matmul: its activations as the weights want them, and where its results go.
struct matmul_row {
    const void *in;
    void *out;
};

typedef float panel_results[PANEL_COLUMNS];

// Up to a panel's columns of one matrix, by some rows.
struct panel_job {
    const struct ggml_tensor *weights;
    // The columns in ggml's layout; or NULL, and then packed.
    const uint8_t *data;
    struct blocks packed;
    // Those that this thread is likely to take next.
    struct blocks next;
    int columns;
    const struct matmul_row *rows;
    int count;
    panel_results *results;
    // Of PANEL_SCRATCH_BYTES.
    void *scratch;
};

enum { PANEL_SCRATCH_BYTES = 48 << 10 };

typedef void quantize_function(struct arithmetic, const float *in, struct activation_block *out,
                               int64_t blocks);
typedef void panel_function(const struct panel_job *);
// SwiGLU, into `gate`.
typedef void gate_function(float *gate, const float *up, int64_t count);

struct variant {
    // NULL for a type that the kernels do not read.
    const struct weight_type *types[GGML_TYPE_COUNT];
    quantize_function *quantize;
    panel_function *multiply_panel, *multiply_floats;
    gate_function *apply_gate;
    step_function *attend, *delta_net, *convolve, *sum_experts;
    // The step for an element-wise node, or NULL to leave it to ggml.
    step_function *(*rowwise_step)(const struct ggml_tensor *node);
};

extern const struct variant *variant;

// NULL if there is none of that name, or this CPU cannot run it.
const struct variant *runnable_variant(const char *name);

static inline const struct weight_type *type_of(const struct ggml_tensor *weights) {
    return variant->types[weights->type];
}
