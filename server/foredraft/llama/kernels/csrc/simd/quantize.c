// Rounds activations to bytes, with a scale for every 32.
#include "vector.h"

// Below this the reciprocal of the scale would overflow; such a block counts as zeros.
#define SMALLEST_MAGNITUDE 1e-30f

INLINE float largest_magnitude(const __m256 x[4]) {
    __m256 most = _mm256_setzero_ps();
    UNROLLED for (int i = 0; i < 4; i++)
        most = _mm256_max_ps(most, _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x[i]));
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(most), _mm256_extractf128_ps(most, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ss(half, _mm_movehdup_ps(half)));
}

INLINE void set_bias(int type, struct activation_block *block, __m256i bytes) {
    // Summing absolute differences from -128 adds up signed bytes, eight at a time.
    __m256i eights = _mm256_sad_epu8(bytes ^ _mm256_set1_epi8(-128), _mm256_setzero_si256());
    __m256i halves = _mm256_add_epi32(eights, _mm256_srli_si256(eights, 8));
    int32_t first = _mm256_extract_epi32(halves, 0) - 16 * 128;
    int32_t second = _mm256_extract_epi32(halves, 4) - 16 * 128;
    switch (type) {
    case GGML_TYPE_Q4_0: block->bias[0] = -8 * (first + second); break;
    case GGML_TYPE_Q8_0: block->bias[0] = -128 * (first + second); break;
    case GGML_TYPE_Q6_K:
        block->bias[0] = -32 * first;
        block->bias[1] = -32 * second;
        break;
    default: block->sum = block->scale * (first + second);
    }
}

void VARIANT(quantize)(int type, const float *in, struct activation_block *out, int64_t blocks) {
    // Scales first, in a loop of their own: the chain from a load through the maximum and the
    // division to the sums is too long for the processor to overlap one block with the next.
    for (int64_t block = 0; block < blocks; block++) {
        __m256 x[4];
        UNROLLED for (int i = 0; i < 4; i++) x[i] = _mm256_loadu_ps(in + 32 * block + 8 * i);
        out[block].scale = largest_magnitude(x) * (1.0f / 127);
    }
    for (; blocks; blocks--, in += 32, out++) {
        __m256 factor = _mm256_set1_ps(out->scale > SMALLEST_MAGNITUDE ? 1 / out->scale : 0);
        __m256i q[4];
        UNROLLED for (int i = 0; i < 4; i++)
            q[i] = _mm256_cvtps_epi32(_mm256_loadu_ps(in + 8 * i) * factor);
        __m256i bytes =
            _mm256_packs_epi16(_mm256_packs_epi32(q[0], q[1]), _mm256_packs_epi32(q[2], q[3]));
        bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        _mm256_storeu_si256((__m256i *)out->quants, bytes);
        set_bias(type, out, bytes);
    }
}
