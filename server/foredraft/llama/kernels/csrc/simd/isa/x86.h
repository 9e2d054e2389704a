// What AVX2 and AVX-512 spell alike, given V for the prefix, `packed` for the integer type and
// HALF_OF for either half of one.
#pragma once

// Stops the compiler from regrouping a sum, which spills registers.
#ifndef KEEP_IN_ORDER
#define KEEP_IN_ORDER(x) __asm__ volatile("" : "+v"(x))
#define KEEP_AS_VECTOR(x) __asm__("" : "+v"(x))
#endif

INLINE floats splat(float x) { return V(set1_ps)(x); }
INLINE floats multiply_add(floats a, floats b, floats c) { return V(fmadd_ps)(a, b, c); }
// These two give b if it is not a number.
INLINE floats maximum(floats a, floats b) { return V(max_ps)(a, b); }
INLINE floats minimum(floats a, floats b) { return V(min_ps)(a, b); }
INLINE floats square_root(floats x) { return V(sqrt_ps)(x); }
INLINE words maximum_of_shorts(words a, words b) {
    return (words)V(max_epi16)((packed)a, (packed)b);
}
INLINE ints round_to_ints(floats x) { return (ints)V(cvtps_epi32)(x); }

// Each index picks a byte of its own part of the table.
INLINE bytes look_up(bytes table, bytes indices) {
    return (bytes)V(shuffle_epi8)((packed)table, (packed)indices);
}

// Transposes each part of four vectors.
INLINE void transpose_parts(words x[4]) {
    packed a = V(unpacklo_epi32)((packed)x[0], (packed)x[1]);
    packed b = V(unpackhi_epi32)((packed)x[0], (packed)x[1]);
    packed c = V(unpacklo_epi32)((packed)x[2], (packed)x[3]);
    packed d = V(unpackhi_epi32)((packed)x[2], (packed)x[3]);
    x[0] = (words)V(unpacklo_epi64)(a, c);
    x[1] = (words)V(unpackhi_epi64)(a, c);
    x[2] = (words)V(unpacklo_epi64)(b, d);
    x[3] = (words)V(unpackhi_epi64)(b, d);
}

INLINE void transpose(words x[LANES]) {
    UNROLLED for (int i = 0; i < LANES; i += 4) transpose_parts(x + i);
    UNROLLED for (int apart = 4; apart <= LANES / 2; apart += 4)
        UNROLLED for (int i = 0; i < LANES; i++) {
            if (i & apart) continue;
            floats a = (floats)x[i], b = (floats)x[i + apart];
            x[i] = (words)even_parts(a, b);
            x[i + apart] = (words)odd_parts(a, b);
        }
}

INLINE floats fold_two(enum fold how, floats a, floats b) {
    return how == SUM ? a + b : maximum(a, b);
}

// Lane i of the result is the sum or the maximum of x[i]'s lanes, in the same order for every i.
INLINE floats fold_each(enum fold how, floats x[LANES]) {
    UNROLLED for (int i = 0; i < LANES / 2; i++)
        x[i] = fold_two(how, V(unpacklo_ps)(x[2 * i], x[2 * i + 1]),
                        V(unpackhi_ps)(x[2 * i], x[2 * i + 1]));
    UNROLLED for (int i = 0; i < LANES / 4; i++)
        x[i] = fold_two(how, V(shuffle_ps)(x[2 * i], x[2 * i + 1], 0x44),
                        V(shuffle_ps)(x[2 * i], x[2 * i + 1], 0xEE));
    UNROLLED for (int left = LANES / 8; left; left--)
        UNROLLED for (int i = 0; i < left; i++)
            x[i] = fold_two(how, even_parts(x[2 * i], x[2 * i + 1]),
                            odd_parts(x[2 * i], x[2 * i + 1]));
    return x[0];
}

// Adds x times a factor to LANES doubles.
INLINE void add_scaled(double *p, ints x, double factor) {
    UNROLLED for (int half = 0; half < 2; half++, p += LANES / 2)
        V(storeu_pd)(p, V(fmadd_pd)(V(cvtepi32_pd)(HALF_OF((packed)x, half)), V(set1_pd)(factor),
                                    V(loadu_pd)(p)));
}

INLINE floats swap_neighbours(floats x) { return V(permute_ps)(x, 0xB1); }

INLINE four_floats maximum_of_four(four_floats a, four_floats b) { return _mm_max_ps(a, b); }
INLINE four_ints round_four(four_floats x) { return (four_ints)_mm_cvtps_epi32(x); }

INLINE void store_sixteen_bytes(int8_t *p, const four_ints x[4]) {
    _mm_storeu_si128((__m128i *)p, _mm_packs_epi16(_mm_packs_epi32((__m128i)x[0], (__m128i)x[1]),
                                                   _mm_packs_epi32((__m128i)x[2], (__m128i)x[3])));
}

INLINE packed repeat_word(const void *p) {
    int32_t word;
    __builtin_memcpy(&word, p, sizeof word);
    return V(set1_epi32)(word);
}

INLINE bytes as_operand(bytes weights, bool is_wide) { return weights; }
