// Reads the weights and scales of each type from a block of a panel.
//
// A block is cut into groups of 32 weights, to match the activations. All weights come out
// unsigned, four to a lane. `type` is always a constant, so the switches compile to nothing.
#pragma once

#include "../panels.h"
#include "vector.h"

// A block, at the first of the columns that one vector covers.
struct block {
    const uint8_t *halves, *words;
};

INLINE struct block block_at(int type, const uint8_t *start, int column) {
    const uint8_t *words = start + block_format(type).halves * 2 * PANEL_COLUMNS;
    return (struct block){start + column * 2, words + column * 4};
}

INLINE ints word(struct block b, int64_t i) { return load_ints(b.words + i * 4 * PANEL_COLUMNS); }
INLINE floats half(struct block b, int i) { return load_halves(b.halves + i * 2 * PANEL_COLUMNS); }
INLINE ints shift_down(ints x, int bits) { return V(srlv_epi32)(x, V(set1_epi32)(bits)); }
INLINE ints each_byte(ints x, int mask) { return x & V(set1_epi32)(mask * 0x01010101u); }
INLINE ints low_byte(ints x, int mask) { return x & V(set1_epi32)(mask); }

// The masked bits from bit `from` of each byte, moved up to sit above a nibble.
INLINE ints high_bits(ints x, int from, int mask) {
#ifdef __AVX512VNNI__
    return each_byte(_mm512_rorv_epi32(x, _mm512_set1_epi32(from - 4)), mask << 4);
#else
    return V(slli_epi32)(each_byte(shift_down(x, from), mask), 4);
#endif
}

// A group takes eight steps of four weights. This is the first of the activations that they meet.
INLINE int first_of_step(int type, int i) {
    return type == GGML_TYPE_Q4_0 ? i / 2 * 4 + i % 2 * 16 : i * 4;
}

INLINE ints four_weights(int type, struct block b, int64_t group, int i) {
    switch (type) {
    case GGML_TYPE_Q4_0: return each_byte(V(srli_epi32)(word(b, i / 2), i % 2 * 4), 15);
    case GGML_TYPE_Q8_0: return word(b, i) ^ V(set1_epi8)(-128);
    case GGML_TYPE_Q4_K:
        return each_byte(shift_down(word(b, 3 + (group >> 1) * 8 + i), (group & 1) * 4), 15);
    case GGML_TYPE_Q5_K:
        return each_byte(shift_down(word(b, 11 + (group >> 1) * 8 + i), (group & 1) * 4), 15) |
               high_bits(word(b, 3 + i), group, 1);
    default: {
        ints low = word(b, (group >> 2) * 16 + (group & 1) * 8 + i);
        return each_byte(shift_down(low, (group & 2) * 2), 15) |
               high_bits(word(b, 32 + (group >> 2) * 8 + i), (group & 3) * 2, 3);
    }
    }
}

INLINE bool has_minimum(int type) { return type == GGML_TYPE_Q4_K || type == GGML_TYPE_Q5_K; }

// Q4_K and Q5_K keep 6-bit scales (field 0) and minimums (field 1) in three words.
INLINE floats six_bit_field(struct block b, int64_t group, int field) {
    ints own = shift_down(word(b, field), (group & 3) * 8);
    ints value = low_byte(own, 63);
    if (group >= 4)
        value = low_byte(shift_down(word(b, 2), (group & 3) * 8 + field * 4), 15) |
                low_byte(V(srli_epi32)(own, 2), 48);
    return half(b, field) * V(cvtepi32_ps)(value);
}

// Q6_K has a scale for each of a group's two parts; other types have one part.
INLINE int parts_per_group(int type) { return type == GGML_TYPE_Q6_K ? 2 : 1; }

INLINE floats weight_scale(int type, struct block b, int64_t group, int part) {
    if (type != GGML_TYPE_Q6_K) return half(b, 0);
    int byte = (group & 1) * 2 + part;
    ints top = V(sllv_epi32)(word(b, 48 + (group >> 1)), V(set1_epi32)(24 - 8 * byte));
    return half(b, 0) * V(cvtepi32_ps)(V(srai_epi32)(top, 24));
}

// Where a tile gets a group of weights: from the panel, or decoded beforehand for all its tiles.
struct source {
    bool is_decoded;
    const struct decoded_group *decoded;
    const uint8_t *block;
    int64_t group;
    int column;
};

INLINE ints read_weights(int type, struct source s, int vector, int step) {
    int column = s.column + vector * LANES;
    if (s.is_decoded) return load_ints(&s.decoded->steps[step][column]);
    return four_weights(type, block_at(type, s.block, column), s.group, step);
}

// Factor 0 is the scale. Factor 1 is the second part's scale, or else the minimum.
INLINE floats read_factor(int type, struct source s, int vector, int factor) {
    int column = s.column + vector * LANES;
    if (s.is_decoded) return load(&s.decoded->factors[factor][column]);
    struct block b = block_at(type, s.block, column);
    return has_minimum(type) ? six_bit_field(b, s.group, factor)
                             : weight_scale(type, b, s.group, factor);
}

INLINE void decode_panel(int type, const uint8_t *panel, int64_t blocks,
                         struct decoded_group *out) {
    const struct block_format format = block_format(type);
    for (; blocks; blocks--, panel += block_bytes(format) * PANEL_COLUMNS)
        for (int group = 0; group < format.weights / 32; group++, out++)
            for (int column = 0; column < PANEL_COLUMNS; column += LANES) {
                struct source s = {.block = panel, .group = group, .column = column};
                UNROLLED for (int step = 0; step < 8; step++)
                    *(ints *)&out->steps[step][column] = read_weights(type, s, 0, step);
                UNROLLED for (int factor = 0; factor < 2; factor++)
                    store(&out->factors[factor][column], read_factor(type, s, 0, factor));
            }
}
