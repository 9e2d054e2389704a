// AArch64 with the dot product, and optionally i8mm. avx2.h says what each name means.
#pragma once

#include <arm_neon.h>

#ifdef __ARM_FEATURE_MATMUL_INT8
#define VARIANT(name) name##_i8mm
#define HAS_ROW_PAIRS
#else
#define VARIANT(name) name##_dotprod
#endif
#define LANES 4
#define TILE_ROWS 4
#define TALL_ROWS 4
#define HAS_SHORT_SUMS false
#define HAS_SIGNED_WEIGHTS true
#define HAS_FEW_REGISTERS false

#include "lanes.h"

#define KEEP_IN_ORDER(x) __asm__ volatile("" : "+w"(x))
#define KEEP_AS_VECTOR(x) __asm__("" : "+w"(x))

INLINE floats splat(float x) { return vdupq_n_f32(x); }
INLINE floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
INLINE floats maximum(floats a, floats b) { return vmaxq_f32(a, b); }
INLINE floats minimum(floats a, floats b) { return vminq_f32(a, b); }
INLINE floats square_root(floats x) { return vsqrtq_f32(x); }
INLINE ints round_to_ints(floats x) { return vcvtnq_s32_f32(x); }
INLINE bytes look_up(bytes table, bytes indices) { return vqtbl1q_u8(table, indices); }
INLINE floats swap_neighbours(floats x) { return vrev64q_f32(x); }

INLINE void transpose_parts(words x[4]) {
    uint64x2_t a = (uint64x2_t)vzip1q_u32(x[0], x[1]), b = (uint64x2_t)vzip2q_u32(x[0], x[1]);
    uint64x2_t c = (uint64x2_t)vzip1q_u32(x[2], x[3]), d = (uint64x2_t)vzip2q_u32(x[2], x[3]);
    x[0] = (words)vzip1q_u64(a, c);
    x[1] = (words)vzip2q_u64(a, c);
    x[2] = (words)vzip1q_u64(b, d);
    x[3] = (words)vzip2q_u64(b, d);
}

INLINE void transpose(words x[LANES]) { transpose_parts(x); }

INLINE floats fold_each(enum fold how, floats x[LANES]) {
    if (how == SUM) return vpaddq_f32(vpaddq_f32(x[0], x[1]), vpaddq_f32(x[2], x[3]));
    return vpmaxq_f32(vpmaxq_f32(x[0], x[1]), vpmaxq_f32(x[2], x[3]));
}

INLINE void add_scaled(double *p, ints x, double factor) {
    for (int i = 0; i < LANES; i++) p[i] += x[i] * factor;
}

INLINE four_floats maximum_of_four(four_floats a, four_floats b) { return maximum(a, b); }
INLINE four_ints round_four(four_floats x) { return round_to_ints(x); }

INLINE void store_sixteen_bytes(int8_t *p, const four_ints x[4]) {
    int16x8_t first = vuzp1q_s16((int16x8_t)x[0], (int16x8_t)x[1]);
    int16x8_t second = vuzp1q_s16((int16x8_t)x[2], (int16x8_t)x[3]);
    vst1q_s8(p, vuzp1q_s8((int8x16_t)first, (int8x16_t)second));
}

INLINE floats load_halves(const void *p) { return vcvt_f32_f16((float16x4_t)vld1_u8(p)); }
INLINE words load_shorts(const void *p) { return vmovl_u16((uint16x4_t)vld1_u8(p)); }
INLINE void store_halves(void *p, floats x) { vst1_u8(p, (uint8x8_t)vcvt_f16_f32(x)); }
INLINE words load_parts(const uint8_t *p, size_t stride) { return (words)vld1q_u8(p); }

INLINE uint32x2_t repeat_word(const void *p) {
    uint32_t word;
    __builtin_memcpy(&word, p, sizeof word);
    return vdup_n_u32(word);
}

INLINE ints load_signed_bytes(const void *p) {
    return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)repeat_word(p))));
}

INLINE words join_parts(const two_longs x[1]) { return (words)x[0]; }
INLINE unsigned lane_bits(ints mask) { return vaddvq_s32(mask & (ints){1, 2, 4, 8}); }
INLINE bool any(ints x) { return vmaxvq_u32((words)x); }
INLINE words join_pairs(words first, words second) { return vsliq_n_u32(first, second, 16); }

INLINE words narrow(ints first, ints second) {
    return (words)vuzp1q_s16((int16x8_t)first, (int16x8_t)second);
}

INLINE words maximum_of_shorts(words a, words b) {
    return (words)vmaxq_s16((int16x8_t)a, (int16x8_t)b);
}

INLINE ints add_pair_products(ints sum, words pairs, const void *p) {
    int16x4_t other = (int16x4_t)repeat_word(p);
    sum = vmlal_lane_s16(sum, vmovn_s32((ints)pairs), other, 0);
    return vmlal_lane_s16(sum, vshrn_n_s32((ints)pairs, 16), other, 1);
}

// The weights as add_products takes them.
INLINE bytes as_operand(bytes weights, bool is_wide) { return is_wide ? weights ^ 0x80 : weights; }

INLINE ints add_products(ints partial, bytes weights, const int8_t *quants, int step) {
    int8x16_t sixteen = vld1q_s8(quants + step / 4 * 16), signed_weights = (int8x16_t)weights;
    if (step % 4 == 0) return vdotq_laneq_s32(partial, signed_weights, sixteen, 0);
    if (step % 4 == 1) return vdotq_laneq_s32(partial, signed_weights, sixteen, 1);
    if (step % 4 == 2) return vdotq_laneq_s32(partial, signed_weights, sixteen, 2);
    return vdotq_laneq_s32(partial, signed_weights, sixteen, 3);
}

INLINE ints widen_partial(ints partial) { return partial; }

#ifdef HAS_ROW_PAIRS

// Turns two rows of four sums into two blocks of two rows by two columns, and back.
INLINE void exchange_halves(ints *a, ints *b) {
    int64x2_t first = (int64x2_t)*a, second = (int64x2_t)*b;
    *a = (ints)vzip1q_s64(first, second);
    *b = (ints)vzip2q_s64(first, second);
}

// add_products for two steps and two rows, whose sums are in blocks.
INLINE void add_block_products(ints *left, ints *right, bytes weights, bytes next_weights,
                               const int8_t *upper, const int8_t *lower, int step) {
    int8x16_t rows = vcombine_s8(vld1_s8(upper + 4 * step), vld1_s8(lower + 4 * step));
    *left = vmmlaq_s32(*left, rows, (int8x16_t)vzip1q_u32((words)weights, (words)next_weights));
    *right = vmmlaq_s32(*right, rows, (int8x16_t)vzip2q_u32((words)weights, (words)next_weights));
}

#endif
