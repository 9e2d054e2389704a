// Reads the types whose weights are signed entries of a codebook. In place of four_quants, a type
// defines CODEBOOK, ENTRY_WEIGHTS, the table `values`, whose upper half is negative, and these:
//
//   indices(block, group, side, which)   one in each short
//   signs(block, group, side)            in each short's low byte, a bit for each of eight weights
//
// Each side of a group is two runs of eight weights, one for each short of a lane. Where an entry
// has four weights, `which` chooses a run's first or second. Putting the weights in order would
// cost more than looking them up, so the activations are shuffled to match.
#pragma once

#include "../../codebooks.h"
#include "block.h"

typedef uint16_t shorts __attribute__((vector_size(4 * LANES)));

#ifndef HAS_SHORT_LOOK_UP
// Looks up each short in a table. One at a time is faster than AVX2's gather on Zen, and does not
// suffer from the microcode that slows gathers on some of Intel's processors.
INLINE void look_up_shorts(const uint16_t *table, int entries, const words *indices, words *out,
                           int count) {
    NOT_UNROLLED for (int at = 0; at < count; at++)
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            const uint64_t four = ((const uint64_t *)(indices + at))[i];
            const uint32_t low = four, high = four >> 32;
            const uint16_t found[] = {table[low & 0xFFFF], table[low >> 16], table[high & 0xFFFF],
                                      table[high >> 16]};
            // Volatile, or the compiler would build vectors of them.
            UNROLLED for (int j = 0; j < 4; j++)
                ((volatile uint16_t *)(out + at))[4 * i + j] = found[j];
        }
}
#endif

INLINE words each_short(words x, uint16_t mask) { return x & mask * 0x00010001u; }
INLINE words merge_bits(uint32_t mask, words set, words clear) {
    return clear ^ ((set ^ clear) & mask);
}

// Two neighbouring bytes of each lane, as its two shorts.
INLINE words widen_pair(words x, int pair) {
    words sources;
    UNROLLED for (int i = 0; i < LANES; i++)
        sources[i] = 0x80018000u + (i % 4 * 4 + 2 * pair) * 0x00010001u;
    return (words)look_up((bytes)x, (bytes)sources);
}

// The indices' upper bits have a byte for each group, from this word on. This puts two of them at
// the bottom of each short's upper byte.
INLINE words upper_bits(struct block b, int first_word, int group, int side) {
    words x = shift_down(word(b, first_word + (group >> 2)), (group & 3) * 8 + side * 4);
    return merge_bits(0xFFFF, x << 8, x << 22);
}

// Where only seven signs are stored, the eighth makes the number of negative weights even.
INLINE words with_eighth_sign(words seven) {
    NIBBLE_TABLE(parities, 0, 0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0);
    seven = each_short(seven, 127);
    return seven | (words)translate(parities, (bytes)each_short(seven ^ seven >> 4, 15));
}

// The XXS types have a word for each group, with four times seven signs and a scale.
INLINE words packed_signs(words x, int side) {
    return with_eighth_sign(merge_bits(0xFFFF, x >> 14 * side, side ? x >> 5 : x << 9));
}

// Four bits from `from` on stand for an odd number.
INLINE floats odd_scale(words x, int from) {
    return to_floats((ints)((shift_down(x, from) << 1 & 30) | 1));
}

// The third bit of a nibble belongs to another weight.
#define IQ2_VALUES 8, 25, 43, 0, 8, 25, 43, 0, -8, -25, -43, 0, -8, -25, -43, 0

// The quants of a step, from the codes of four weights in each short and the signs of eight. The
// product has four copies of four signs, five bits apart, which puts one on top of each nibble.
INLINE bytes signed_codes(const uint8_t values[16], words codes, words signs, int step) {
    shorts copier = (shorts)splat_word(0x84218421);
    KEEP_AS_VECTOR(copier); // or the product becomes shifts and sums
    words copies = (words)((shorts)each_short(signs >> step / 2 % 2 * 4, 15) * copier);
    return translate(values, each_byte(merge_bits(0x88888888, copies, codes) >> step % 2 * 4, 15));
}
