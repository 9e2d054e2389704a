// The vector operations that the kernels are written in: an instruction set's, and more.
#pragma once

#include <math.h>

#if defined(__aarch64__)
#include "isa/neon.h"
#elif defined(__AVX512VNNI__)
#include "isa/avx512.h"
#else
#include "isa/avx2.h"
#endif

#include "../variant.h"

typedef words unaligned_words __attribute__((aligned(1)));

INLINE words load_words(const void *p) { return *(const unaligned_words *)p; }
INLINE void store_words(void *p, words x) { *(unaligned_words *)p = x; }
INLINE floats load(const float *p) { return (floats)load_words(p); }
INLINE void store(float *p, floats x) { store_words(p, (words)x); }
INLINE words splat_word(uint32_t x) { return (words){0} + x; }
INLINE floats to_floats(ints x) { return __builtin_convertvector(x, floats); }
INLINE floats magnitude(floats x) { return (floats)((words)x & 0x7FFFFFFF); }

INLINE floats choose(ints mask, floats yes, floats no) {
    return (floats)(((ints)yes & mask) | ((ints)no & ~mask));
}

INLINE float fold_lanes(enum fold how, floats x) {
    float lanes[LANES];
    store(lanes, x);
    UNROLLED for (int left = LANES / 2; left; left /= 2)
        UNROLLED for (int i = 0; i < left; i++) {
            float a = lanes[i], b = lanes[i + left];
            lanes[i] = how == SUM ? a + b : a > b ? a : b;
        }
    return lanes[0];
}

// Adding this to a float below 2^22 leaves its nearest integer in the lowest bits.
#define ROUNDER 0x1.8p23f

// e to the x, within 3e-7 of its value, with x clamped to [-80, 80]. A NaN stays one.
INLINE floats exponential(floats x) {
    x = minimum(splat(80), maximum(splat(-80), x));
    const floats rounder = splat(ROUNDER + 127); // with the exponent's bias
    floats shifted = multiply_add(x, splat(1.44269504f), rounder);
    floats n = shifted - rounder;
    floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
    floats series = splat(1.0f / 720);
    const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED for (int i = 0; i < 6; i++) series = multiply_add(series, r, splat(terms[i]));
    return series * (floats)((words)shifted << 23);
}

INLINE floats sigmoid(floats x) { return 1 / (1 + exponential(-x)); }
INLINE floats silu(floats x) { return x / (1 + exponential(-x)); }

// Into every level of cache, or into all but the first.
INLINE void fetch(const void *p) { __builtin_prefetch(p, 0, 3); }
INLINE void fetch_for_later(const void *p) { __builtin_prefetch(p, 0, 2); }

quantize_function VARIANT(quantize);
panel_function VARIANT(multiply_panel), VARIANT(multiply_floats);
gate_function VARIANT(apply_gate);
step_function VARIANT(attend), VARIANT(delta_net), VARIANT(convolve), VARIANT(sum_experts);
step_function *VARIANT(rowwise_step)(const struct ggml_tensor *node);
