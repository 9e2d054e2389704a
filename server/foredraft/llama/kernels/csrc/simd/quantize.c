// Rounds activations to bytes, with a scale for every 32.
#include "tile.h"

// Below this the reciprocal of the scale would overflow; such a block counts as zeros.
#define SMALLEST_MAGNITUDE 1e-30f

INLINE four_floats load_four(const float *in) {
    four_floats x;
    memcpy(&x, in, sizeof x);
    return x;
}

INLINE four_floats load_step(const float *in, int step, bool is_shuffled) {
    if (!is_shuffled) return load_four(in + 4 * step);
    in += step / 4 * 16 + step / 2 % 2 * 4;
    four_floats a = load_four(in), b = load_four(in + 8);
    return step % 2 ? (four_floats){a[2], a[0], b[2], b[0]} : (four_floats){a[3], a[1], b[3], b[1]};
}

INLINE four_floats size_of(four_floats x) { return (four_floats)((four_ints)x & 0x7FFFFFFF); }
INLINE four_floats neighbours(four_floats x) { return (four_floats){x[1], x[0], x[3], x[2]}; }

// The magnitude that is to become 127.
//
// Large weights could overflow AVX2's 16-bit sums, and widening those after each step halves the
// speed. So the scale leaves headroom instead. Neighbours add up to at most 128 once rounded, so
// that their products with unsigned weights do not saturate. The 8 activations that meet in a sum
// add up to at most 255 in magnitude, so that the sum fits once its bias is in. Shuffled ones may
// add up to twice that, and their weights are under half as large.
INLINE float full_scale(const float *in, bool has_headroom) {
    four_floats most = {0};
    UNROLLED for (int first = 0; first < STEPS; first += 4) {
        four_floats sizes = {0};
        UNROLLED for (int step = first; step < first + 4; step++) {
            four_floats x = load_four(in + 4 * step), size = size_of(x);
            sizes += size;
            if (has_headroom) size = maximum_of_four(size, size_of(x + neighbours(x)));
            most = maximum_of_four(most, size);
        }
        if (has_headroom)
            most = maximum_of_four(most, (sizes + neighbours(sizes)) * (127.0f / 251));
    }
    most = maximum_of_four(most, neighbours(most));
    return most[0] > most[2] ? most[0] : most[2];
}

INLINE int32_t total_of(four_ints x) { return x[0] + x[1] + x[2] + x[3]; }

INLINE int32_t bias_of(int zero_point, four_ints quants) {
    four_ints x = quants * -zero_point;
    if (!HAS_SHORT_SUMS) return total_of(x);
    return (uint16_t)(x[0] + x[1]) | (uint32_t)(x[2] + x[3]) << 16;
}

INLINE void set_terms(struct arithmetic arithmetic, struct activation_block *block,
                      four_ints first, four_ints second) {
    if (stretches_per_group(arithmetic) == 1) {
        block->terms[0].bias = bias_of(arithmetic.zero_point, first + second);
        block->terms[1].sum = -block->scale * total_of(first + second);
    } else if (arithmetic.has_minimum) {
        block->terms[0].sum = -block->scale * total_of(first);
        block->terms[1].sum = -block->scale * total_of(second);
    } else {
        block->terms[0].bias = bias_of(arithmetic.zero_point, first);
        block->terms[1].bias = bias_of(arithmetic.zero_point, second);
    }
}

INLINE void round_blocks(struct arithmetic arithmetic, const float *in,
                         struct activation_block *out, int64_t blocks, bool is_shuffled) {
    // Scales first, in a loop of their own: the chain from a load through the maximum and the
    // division to the sums is too long for the processor to overlap one block with the next.
    for (int64_t block = 0; block < blocks; block++) {
        const float *x = in + GROUP * block;
        float most = needs_headroom(arithmetic) ? full_scale(x, true) : full_scale(x, false);
        out[block].scale = most * (1.0f / 127);
    }
    for (; blocks; blocks--, in += GROUP, out++) {
        float factor = out->scale > SMALLEST_MAGNITUDE ? 1 / out->scale : 0;
        four_ints q[STEPS];
        UNROLLED for (int i = 0; i < STEPS; i++)
            q[i] = round_four(load_step(in, i, is_shuffled) * factor);
        store_sixteen_bytes(out->quants, q);
        store_sixteen_bytes(out->quants + 16, q + 4);
        set_terms(arithmetic, out, q[0] + q[1] + q[2] + q[3], q[4] + q[5] + q[6] + q[7]);
    }
}

void VARIANT(quantize)(struct arithmetic arithmetic, const float *in, struct activation_block *out,
                       int64_t blocks) {
    if (arithmetic.is_shuffled)
        round_blocks(arithmetic, in, out, blocks, true);
    else
        round_blocks(arithmetic, in, out, blocks, false);
}
