// The vector operations that the kernels are written in, for AVX2 and for AVX-512 with VNNI.
// Arithmetic operators on the float types are the compiler's own, and it is told not to fuse them.
#pragma once

#include <immintrin.h>
#include <math.h>

#include "../variant.h"

// Constant arguments specialise these functions, like templates. -Os gives that up, and compiles
// several times faster.
#ifdef __OPTIMIZE_SIZE__
#define INLINE static inline
#define UNROLLED
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")
#endif

#ifdef __AVX512VNNI__

#define VARIANT(name) name##_avx512
#define V(operation) _mm512_##operation
enum { LANES = 16 };
typedef __m512 floats;
typedef __m512d doubles;
typedef __m512i ints;

INLINE ints load_ints(const void *p) { return _mm512_loadu_si512(p); }
INLINE floats load_halves(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE doubles load_widened(const float *p) { return _mm512_cvtps_pd(_mm256_loadu_ps(p)); }

INLINE doubles load_widened_halves(const void *p) {
    return _mm512_cvtps_pd(_mm256_cvtph_ps(_mm_loadu_si128(p)));
}

INLINE void store_halves(void *p, floats x) {
    _mm256_storeu_si256(p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

// x + mask, and minus infinity wherever the mask is, even if x is not a number.
INLINE floats apply_mask(floats x, floats mask) {
    return _mm512_mask_add_ps(mask, _mm512_cmp_ps_mask(mask, V(set1_ps)(-INFINITY), _CMP_NEQ_OQ), x,
                              mask);
}

// Adds neighbouring 128-bit parts: a's sums, then b's.
INLINE floats add_parts(floats a, floats b) {
    return _mm512_shuffle_f32x4(a, b, 0x88) + _mm512_shuffle_f32x4(a, b, 0xDD);
}

#else

#define VARIANT(name) name##_avx2
#define V(operation) _mm256_##operation
enum { LANES = 8 };
typedef __m256 floats;
typedef __m256d doubles;
typedef __m256i ints;

INLINE ints load_ints(const void *p) { return _mm256_loadu_si256(p); }
INLINE floats load_halves(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE doubles load_widened(const float *p) { return _mm256_cvtps_pd(_mm_loadu_ps(p)); }

INLINE doubles load_widened_halves(const void *p) {
    return _mm256_cvtps_pd(_mm_cvtph_ps(_mm_loadl_epi64(p)));
}

INLINE void store_halves(void *p, floats x) {
    _mm_storeu_si128(p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE floats apply_mask(floats x, floats mask) {
    return _mm256_blendv_ps(x + mask, mask, _mm256_cmp_ps(mask, V(set1_ps)(-INFINITY), _CMP_EQ_OQ));
}

INLINE floats add_parts(floats a, floats b) {
    return _mm256_permute2f128_ps(a, b, 0x20) + _mm256_permute2f128_ps(a, b, 0x31);
}

#endif

enum { DOUBLE_LANES = LANES / 2 };

INLINE floats load(const float *p) { return V(loadu_ps)(p); }
INLINE void store(float *p, floats x) { V(storeu_ps)(p, x); }
INLINE floats splat(float x) { return V(set1_ps)(x); }
INLINE floats multiply_add(floats a, floats b, floats c) { return V(fmadd_ps)(a, b, c); }

// Lane i of the result is the sum of x[i]'s lanes. Every i is summed in the same order.
INLINE floats sum_each(floats x[LANES]) {
    UNROLLED for (int i = 0; i < LANES / 2; i++)
        x[i] = V(unpacklo_ps)(x[2 * i], x[2 * i + 1]) + V(unpackhi_ps)(x[2 * i], x[2 * i + 1]);
    UNROLLED for (int i = 0; i < LANES / 4; i++)
        x[i] = V(shuffle_ps)(x[2 * i], x[2 * i + 1], 0x44) +
               V(shuffle_ps)(x[2 * i], x[2 * i + 1], 0xEE);
    UNROLLED for (int i = 0; i < LANES / 8; i++) x[i] = add_parts(x[2 * i], x[2 * i + 1]);
    return LANES == 16 ? add_parts(x[0], x[1]) : x[0];
}

// e to the x, within 3e-7 of its value, with x clamped to [-80, 80]. A NaN stays one.
INLINE floats exponential(floats x) {
    x = V(min_ps)(splat(80), V(max_ps)(splat(-80), x));
    // Adding this leaves the nearest integer, plus the exponent's bias, in the lowest bits.
    const floats rounder = splat(0x1.8p23f + 127);
    floats shifted = multiply_add(x, splat(1.44269504f), rounder);
    floats n = shifted - rounder;
    floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
    floats series = splat(1.0f / 720);
    const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED for (int i = 0; i < 6; i++) series = multiply_add(series, r, splat(terms[i]));
    return series * (floats)V(slli_epi32)((ints)shifted, 23);
}

void VARIANT(quantize)(int type, const float *in, struct activation_block *out, int64_t blocks);
void VARIANT(multiply_panel)(const struct ggml_tensor *weights, const uint8_t *panel,
                             int64_t column, const struct matmul_row *rows, int count,
                             struct decoded_group *scratch);
step_function VARIANT(attend);
step_function *VARIANT(rowwise_step)(const struct ggml_tensor *node);
