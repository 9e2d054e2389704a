// x86-64 with AVX2, FMA and F16C.
#pragma once

#include <immintrin.h>

#define VARIANT(name) name##_avx2
#define LANES 8
// The rows of a matmul's register tile.
#define TILE_ROWS 4
// The most rows that one tile takes alone, with its totals in memory, to spare a second band.
#define TALL_ROWS 6
// Products of bytes gather in two 16-bit sums to a lane, which wrap. See quantize.c.
#define HAS_SHORT_SUMS true
// Whether weights that fill a byte are multiplied as signed, and so need no bias.
#define HAS_SIGNED_WEIGHTS false
// With sixteen, a tile cannot keep its sums and decode its weights at once.
#define HAS_FEW_REGISTERS true

#include "lanes.h"

#define V(operation) _mm256_##operation
#define HALF_OF(x, i) (i ? _mm256_extracti128_si256(x, 1) : _mm256_castsi256_si128(x))
typedef __m256i packed;

INLINE floats even_parts(floats a, floats b) { return _mm256_permute2f128_ps(a, b, 0x20); }
INLINE floats odd_parts(floats a, floats b) { return _mm256_permute2f128_ps(a, b, 0x31); }

#include "x86.h"

INLINE floats load_halves(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE words load_shorts(const void *p) { return (words)V(cvtepu16_epi32)(_mm_loadu_si128(p)); }
INLINE ints load_signed_bytes(const void *p) { return (ints)V(cvtepi8_epi32)(_mm_loadl_epi64(p)); }

INLINE void store_halves(void *p, floats x) {
    _mm_storeu_si128(p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

// Part i comes from p + i * stride.
INLINE words load_parts(const uint8_t *p, size_t stride) {
    return (words)_mm256_loadu2_m128i((const __m128i *)(p + stride), (const __m128i *)p);
}

INLINE words join_parts(const two_longs x[2]) {
    return (words)_mm256_set_m128i((__m128i)x[1], (__m128i)x[0]);
}

// Negated where `signs` is negative, and zero where it is zero.
INLINE bytes times_sign(bytes x, bytes signs) {
    return (bytes)V(sign_epi8)((packed)x, (packed)signs);
}

// Bit i says whether lane i of the mask is set.
INLINE unsigned lane_bits(ints mask) { return _mm256_movemask_ps((floats)mask); }
INLINE bool any(ints x) { return !_mm256_testz_si256((packed)x, (packed)x); }

// The low 16 bits of each lane of both, as a pair.
INLINE words join_pairs(words first, words second) {
    return (words)_mm256_blend_epi16((packed)first, (packed)(second << 16), 0xAA);
}

// The same, but all of the first's in order, and then the second's.
INLINE words narrow(ints first, ints second) {
    return (words)_mm256_permute4x64_epi64(V(packs_epi32)((packed)first, (packed)second), 0xD8);
}

// Adds the dot product of each lane's pair of 16-bit integers with the pair at p.
INLINE ints add_pair_products(ints sum, words pairs, const void *p) {
    return (ints)V(add_epi32)((packed)sum, V(madd_epi16)((packed)pairs, repeat_word(p)));
}

// Adds the dot product of each lane's four weights with the activations of a step.
INLINE ints add_products(ints partial, bytes weights, const int8_t *quants, int step) {
    packed products = V(maddubs_epi16)((packed)weights, repeat_word(quants + 4 * step));
    return (ints)V(add_epi16)((packed)partial, products);
}

INLINE ints widen_partial(ints partial) {
    return (ints)V(madd_epi16)((packed)partial, V(set1_epi16)(1));
}
