// x86-64 with AVX-512 and VNNI. avx2.h says what each name means.
#pragma once

#include <immintrin.h>

#define VARIANT(name) name##_avx512
#define LANES 16
#define TILE_ROWS 6
#define TALL_ROWS 10
#define HAS_SHORT_SUMS false
#define HAS_SIGNED_WEIGHTS false
#define HAS_FEW_REGISTERS false
// It has look_up_shorts and rotate_down, for which others take several operations.
#define HAS_SHORT_LOOK_UP
#define HAS_ROTATION

#include "lanes.h"

#define V(operation) _mm512_##operation
#define HALF_OF(x, i) (i ? _mm512_extracti64x4_epi64(x, 1) : _mm512_castsi512_si256(x))
typedef __m512i packed;

INLINE floats even_parts(floats a, floats b) { return _mm512_shuffle_f32x4(a, b, 0x88); }
INLINE floats odd_parts(floats a, floats b) { return _mm512_shuffle_f32x4(a, b, 0xDD); }

#include "x86.h"

INLINE floats load_halves(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE words load_shorts(const void *p) { return (words)V(cvtepu16_epi32)(_mm256_loadu_si256(p)); }
INLINE ints load_signed_bytes(const void *p) { return (ints)V(cvtepi8_epi32)(_mm_loadu_si128(p)); }

INLINE void store_halves(void *p, floats x) {
    _mm256_storeu_si256(p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE words load_parts(const uint8_t *p, size_t stride) {
    packed x = _mm512_castsi128_si512(_mm_loadu_si128((const __m128i *)p));
    x = _mm512_inserti32x4(x, _mm_loadu_si128((const __m128i *)(p + stride)), 1);
    x = _mm512_inserti32x4(x, _mm_loadu_si128((const __m128i *)(p + 2 * stride)), 2);
    return (words)_mm512_inserti32x4(x, _mm_loadu_si128((const __m128i *)(p + 3 * stride)), 3);
}

INLINE words rotate_down(words x, int bits) {
    return (words)V(rorv_epi32)((packed)x, V(set1_epi32)(bits));
}

// Looks up each short in a table of 256, 512 or 1,024. An instruction chooses among 64, and the
// registers hold a page of 512.
INLINE void look_up_shorts(const uint16_t *table, int entries, const words *indices, words *out,
                           int count) {
    const int page = entries < 512 ? entries : 512;
    NOT_UNROLLED for (int first = 0; first < entries; first += page) {
        packed parts[16], found[4];
        UNROLLED for (int i = 0; i < page / 32; i++)
            parts[i] = V(load_si512)(table + first + 32 * i);
        NOT_UNROLLED for (int at = 0; at < count; at++) {
            const packed x = (packed)indices[at];
            const __mmask32 odd = V(test_epi16_mask)(x, V(set1_epi16)(64));
            const __mmask32 even = V(testn_epi16_mask)(x, V(set1_epi16)(64));
            UNROLLED for (int i = 0; i < page / 128; i++) {
                const packed *four = parts + 4 * i;
                found[i] = V(mask2_permutex2var_epi16)(four[0], x, even, four[1]);
                found[i] = V(mask2_permutex2var_epi16)(four[2], found[i], odd, four[3]);
            }
            UNROLLED for (int apart = 1; apart < page / 128; apart *= 2) {
                const __mmask32 is_later = V(test_epi16_mask)(x, V(set1_epi16)(128 * apart));
                UNROLLED for (int i = 0; i < page / 128; i += 2 * apart)
                    found[i] = V(mask_blend_epi16)(is_later, found[i], found[i + apart]);
            }
            if (first)
                found[0] = V(mask_blend_epi16)(V(test_epi16_mask)(x, V(set1_epi16)(512)),
                                               (packed)out[at], found[0]);
            out[at] = (words)found[0];
        }
    }
}

INLINE unsigned lane_bits(ints mask) { return V(test_epi32_mask)((packed)mask, (packed)mask); }
INLINE bool any(ints x) { return lane_bits(x); }

INLINE words join_pairs(words first, words second) {
    const packed raised = _mm512_set4_epi32(0x0D0C0000, 0x09080000, 0x05040000, 0x01000000);
    return (words)V(mask_shuffle_epi8)((packed)first, 0xCCCCCCCCCCCCCCCC, (packed)second, raised);
}

INLINE words narrow(ints first, ints second) {
    return (words)_mm512_permutexvar_epi64(_mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0),
                                           V(packs_epi32)((packed)first, (packed)second));
}

// What attention's products.h needs to trade multiplications for additions.
#define CAN_COUPLE
INLINE words permute(words x, words lanes) {
    return (words)V(permutexvar_epi32)((packed)lanes, (packed)x);
}

INLINE words magnitude_of_shorts(words x) { return (words)V(abs_epi16)((packed)x); }
INLINE words add_shorts(words a, words b) { return (words)V(add_epi16)((packed)a, (packed)b); }

// With the intrinsic, GCC copies every sum to another register and back.
INLINE ints add_pairwise(ints sum, words a, words b) {
    __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

INLINE ints add_pair_products(ints sum, words pairs, const void *p) {
    return add_pairwise(sum, pairs, (words)repeat_word(p));
}

INLINE ints add_products(ints partial, bytes weights, const int8_t *quants, int step) {
    return (ints)V(dpbusd_epi32)((packed)partial, (packed)weights, repeat_word(quants + 4 * step));
}

INLINE ints widen_partial(ints partial) { return partial; }
