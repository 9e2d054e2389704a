// Reads a block of a panel. A type's file includes this, defines the following, and ends by
// including tiles.h:
//
//   TYPE, LAYOUT and ARITHMETIC
//   four_quants(block, group, step)   those that meet the group's activations from 4 * step on
//   scale(block, group, part)
//   offset(block, group, part)        the minimum, if HAS_MINIMUM is defined
#pragma once

#include "../tile.h"

// A block, at the first of the columns that one vector covers.
struct block {
    struct block_layout layout;
    // The second is for the fields alone, whose columns are narrower than those of words.
    struct blocks at, fields;
};

INLINE struct block first_block(struct block_layout layout, struct blocks blocks) {
    return (struct block){layout, blocks, blocks};
}

INLINE struct block next_block(struct block b) {
    return (struct block){b.layout, skip_blocks(b.layout, b.at, 1),
                          skip_blocks(b.layout, b.fields, 1)};
}

INLINE struct block skip_columns(struct block b, size_t count) {
    b.at.words.first = word_at(b.layout, b.at, head_words(b.layout), count);
    b.at.heads += 4 * count;
    b.fields.heads += b.layout.field_bytes * count;
    return b;
}

// By a multiple of four, which leaves each word in its stream. So where the count depends on the
// group, one address serves all of its steps. It does not move the words of the head.
INLINE struct block skip_words(struct block b, int64_t count) {
    b.at.words.first += count * (4 * STRIP_COLUMNS / STREAMS_PER_STRIP);
    return b;
}

INLINE words word(struct block b, size_t i) { return load_words(word_at(b.layout, b.at, i, 0)); }
INLINE const uint8_t *field(struct block b, int i) { return field_at(b.layout, b.fields, i, 0); }
INLINE floats half(struct block b, int i) { return load_halves(field(b, i)); }

// A shift's count, as a vector: by a scalar that is not a constant, a shift takes two operations.
INLINE words splat_count(unsigned bits) {
#if HAS_FEW_REGISTERS
#define COUNT(n) {n, n, n, n, n, n, n, n}
#define FOUR_COUNTS(n) COUNT(n), COUNT(n + 1), COUNT(n + 2), COUNT(n + 3)
    // AVX2 takes two operations to spread a register, and none to read a vector.
    static const words all[] = {FOUR_COUNTS(0),  FOUR_COUNTS(4),  FOUR_COUNTS(8),  FOUR_COUNTS(12),
                                FOUR_COUNTS(16), FOUR_COUNTS(20), FOUR_COUNTS(24), FOUR_COUNTS(28)};
    return all[bits];
#else
    words counts = splat_word(bits);
    KEEP_AS_VECTOR(counts);
    return counts;
#endif
}

INLINE words shift_down(words x, int bits) {
    return __builtin_constant_p(bits) ? x >> bits : x >> splat_count(bits);
}

INLINE bytes each_byte(words x, uint8_t mask) { return (bytes)(x & mask * 0x01010101u); }
INLINE floats bit_field(words x, int from, int mask) {
    return to_floats((ints)(shift_down(x, from) & mask));
}

// The masked bits from bit `from` of each byte, moved to bit `to`.
INLINE bytes moved_bits(words x, int from, uint8_t mask, int to) {
#ifdef HAS_ROTATION
    if (to) return each_byte(rotate_down(x, from - to), mask << to);
#elif HAS_FEW_REGISTERS
    // The mask comes first, since it can take x from memory and a shift cannot.
    const words masks = splat_word(mask * 0x01010101u) << splat_count(from);
    if (mask != 1) return (bytes)(shift_down(x & masks, from) << to);
    // The top bit counts as negative, so the mask's own sign cancels that.
    const bytes bit = times_sign((bytes)splat_word(0x01010101u << to), (bytes)masks);
    return times_sign(bit, (bytes)(x & masks));
#endif
    return (bytes)((words)each_byte(shift_down(x, from), mask) << to);
}

// Where products take any unsigned byte, a type with no zero point need not shift its quants down.
// It multiplies its scale by unshifting(from) instead, which is exact.
#define KEEPS_BITS_IN_PLACE (!HAS_SHORT_SUMS && !HAS_SIGNED_WEIGHTS)

INLINE bytes bits_in_place(words x, int from, uint8_t mask) {
    return KEEPS_BITS_IN_PLACE ? each_byte(x, mask << from) : moved_bits(x, from, mask, 0);
}

INLINE floats unshifting(int from) {
    return (floats)splat_word((127 - (KEEPS_BITS_IN_PLACE ? from : 0)) << 23);
}

// A step's quants from four words, whose low nibbles are a group's first half.
INLINE bytes nibbles(struct block b, int64_t first_word, int step) {
    return each_byte(word(b, first_word + step % 4) >> step / 4 * 4, 15);
}

// What the nibbles stand for, in a table of sixteen.
INLINE bytes translate(const uint8_t table[16], bytes nibbles) {
    return look_up(*(const bytes *)__builtin_assume_aligned(table, 4 * LANES), nibbles);
}

// Sixteen values plus a zero point, once for each part of the widest vector.
#define SIXTEEN(Z, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)                                 \
    Z + a, Z + b, Z + c, Z + d, Z + e, Z + f, Z + g, Z + h, Z + i, Z + j, Z + k, Z + l, Z + m,     \
        Z + n, Z + o, Z + p
#define NIBBLE_TABLE(name, ...)                                                                    \
    static _Alignas(64) const uint8_t name[64] = {SIXTEEN(__VA_ARGS__), SIXTEEN(__VA_ARGS__),      \
                                                  SIXTEEN(__VA_ARGS__), SIXTEEN(__VA_ARGS__)}

// All ones in byte i of a lane where bit 4 * step + i of the lane is set.
INLINE bytes spread_bits(words x, int step) {
    words sources;
    UNROLLED for (int i = 0; i < LANES; i++) sources[i] = (i % 4 * 4 + step / 2) * 0x01010101u;
    bytes bits = (bytes)splat_word(0x08040201u << step % 2 * 4);
    return (bytes)((look_up((bytes)x, (bytes)sources) & bits) == bits);
}

// Q4_K and Q5_K keep 6-bit scales (0) and minimums (1) in their first three words.
INLINE floats six_bit_factor(struct block b, int group, int which) {
    words own = shift_down(word(b, which), (group & 3) * 8), value = own & 63;
    if (group >= 4)
        value = (shift_down(word(b, 2), (group & 3) * 8 + which * 4) & 15) | (own >> 2 & 48);
    return half(b, which) * to_floats((ints)value);
}

// Q3_K and Q6_K have a signed byte for each part, so a word serves two groups.
INLINE floats signed_scale(words x, int group, int part) {
    return to_floats((ints)(shift_down(x, (group & 1) * 16) << (24 - 8 * part)) >> 24);
}

#define IQ4_VALUES -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
