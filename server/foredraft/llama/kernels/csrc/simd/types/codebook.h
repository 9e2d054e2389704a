// Reads the types whose weights are signed entries of a codebook. In place of four_quants, a type
// defines CODEBOOK, ENTRY_WEIGHTS, the table `values`, whose upper half is negative, and these:
//
//   indices(block, group, side, which)   one in each short
//   signs(block, group, side)
//
// Where indices are whole bytes, it also defines HAS_BYTE_INDICES and
//
//   index_bytes(block, group, side)      the address of the first column's first
//
// Each side of a group is two runs of eight weights, one for each short of a lane. Where an entry
// has four weights, `which` chooses a run's first or second. Putting the weights in order would
// cost more than looking them up, so the activations are shuffled to match.
#pragma once

#include "../../codebooks.h"
#include "block.h"

typedef uint16_t shorts __attribute__((vector_size(4 * LANES)));

INLINE words each_short(words x, uint16_t mask) { return x & mask * 0x00010001u; }
INLINE words merge_bits(uint32_t mask, words set, words clear) {
    return clear ^ ((set ^ clear) & mask);
}

// Byte i of `pattern` names the byte of a lane that becomes its byte i, or is 0x80 for a zero.
INLINE words pick_bytes(words x, uint32_t pattern) {
    words sources;
    UNROLLED for (int i = 0; i < LANES; i++) sources[i] = pattern + i % 4 * 0x04040404u;
    return (words)look_up((bytes)x, (bytes)sources);
}

// Two neighbouring bytes of each lane, as its two shorts.
INLINE words widen_pair(words x, int pair) { return pick_bytes(x, pair ? 0x80038002 : 0x80018000); }

// The indices' upper bits have a byte for each group, from this word on. This puts two of them at
// the bottom of each short's upper byte.
INLINE words upper_bits(struct block b, int first_word, int group, int side) {
    words x = shift_down(word(b, first_word + (group >> 2)), (group & 3) * 8 + side * 4);
    return merge_bits(0xFFFF, x << 8, x << 22);
}

// Eight signs in each short, as two numbers of four bits.
struct signs {
    words first, second;
};

// What the steps of a side share.
struct side {
    struct signs signs;
    words codes, nibbles;
};

// From a word that has a byte of signs for each run of a group.
INLINE struct signs eight_signs(words x, int side) {
    x = widen_pair(x, side);
    return (struct signs){each_short(x, 15), (words)((shorts)x >> 4)};
}

// From the top seven bits of each short. The eighth makes the number of negative weights even.
INLINE struct signs seven_signs(words x) {
    NIBBLE_TABLE(parities, 0, 0, 8, 8, 0, 8, 0, 0, 8, 8, 0, 0, 8, 0, 8, 8, 0);
    const words four = each_short(x >> 9, 15), three = (words)((shorts)x >> 13);
    return (struct signs){four, three | (words)translate(parities, (bytes)(four ^ three))};
}

INLINE words multiply_shorts(words x, uint32_t factors) {
    shorts by = (shorts)splat_word(factors);
#ifndef __clang__
    KEEP_AS_VECTOR(by); // or GCC makes shifts and sums of the product
#endif
    return (words)((shorts)x * by);
}

// The XXS types have a word for each group, with four times seven signs and a scale. Each short
// takes the two bytes that hold its seven, and a product shifts them to its top.
INLINE struct signs packed_signs(words x, int side) {
    const words pairs = pick_bytes(x, side ? 0x03020201 : 0x01000100);
    return seven_signs(multiply_shorts(pairs, side ? 0x00100008 : 0x00040200));
}

// Four bits from `from` on stand for an odd number.
INLINE floats odd_scale(words x, int from) {
    return to_floats((ints)((shift_down(x, from) << 1 & 30) | 1));
}

// The third bit of a nibble belongs to another weight.
#define IQ2_VALUES 8, 25, 43, 0, 8, 25, 43, 0, -8, -25, -43, 0, -8, -25, -43, 0

// The nibbles of two steps, from the codes of four weights in each short and their signs. The
// product has four copies of those, five bits apart, which puts one on top of each nibble.
INLINE words signed_codes(words codes, words signs, bool are_tops_clear) {
    const words copies = multiply_shorts(signs, 0x84218421);
    return are_tops_clear ? codes | (copies & 0x88888888) : merge_bits(0x88888888, copies, codes);
}
