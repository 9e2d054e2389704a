// Turns the blocks of the type whose tiles.h includes this into the vectors that a tile multiplies.

// A group has a vector for each step, then for each scale, then for each minimum.
INLINE int slots_per_group(void) { return STEPS + MATH.parts * (1 + HAS_MINIMUM); }

struct source {
    bool is_decoded, keeps;
    words *decoded;
    struct block block;
    int group;
    // What `prepare` left for the group.
    const words *prepared;
    // For a codebook, what each vector of columns holds from step to step.
    struct side *sides;
};

#ifdef CODEBOOK
#include "entries.h"
#else
enum { GROUP_ENTRIES = 0 };
struct side {};

INLINE void prepare_entries(const struct tile *tile, int column, words *out, int stride) {}

INLINE bytes quants_of(struct source s, struct block b, int v, int step) {
    return four_quants(b, s.group, step);
}
#endif

// A group's entries of a codebook, and then room for its factors.
enum { GROUP_PREPARED = GROUP_ENTRIES + HAS_FEW_REGISTERS * MOST_FACTORS * TILE_VECTORS };

INLINE floats factor(struct block b, int group, int i) {
    return i < MATH.parts ? scale(b, group, i) : offset(b, group, i - MATH.parts);
}

// A block's groups share much of the work on their factors, once its shifts are constants.
INLINE bool prepares_factors(void) { return HAS_FEW_REGISTERS && FORMAT.weights > GROUP; }

static __attribute__((noinline)) void prepare_factors(const struct tile *tile, int column,
                                                      words *restrict out) {
    struct block block = skip_columns(first_block(FORMAT, tile->blocks), column);
    NOT_UNROLLED for (int left = tile->groups; left; left -= 8, block = next_block(block))
        UNROLLED for (int group = 0; group < 8; group++, out += GROUP_PREPARED)
            UNROLLED for (int i = 0; i < slots_per_group() - STEPS; i++)
                out[i * TILE_VECTORS] = (words)factor(block, group, i);
}

// Does ahead, for a tile's columns, what is better done in loops of its own.
INLINE void prepare(const struct tile *tile, int column, words *out) {
    prepare_entries(tile, column, out, GROUP_PREPARED);
    if (prepares_factors())
        FOR_VECTORS(v) prepare_factors(tile, column + v * LANES, out + GROUP_ENTRIES + v);
}

INLINE words decode(struct source s, int v, int slot) {
    const struct block b = skip_columns(s.block, v * LANES);
    if (slot < STEPS) return (words)as_operand(quants_of(s, b, v, slot), is_wide(MATH));
    if (prepares_factors()) return s.prepared[GROUP_ENTRIES + (slot - STEPS) * TILE_VECTORS + v];
    return (words)factor(b, s.group, slot - STEPS);
}

INLINE void read_slot(struct source s, int slot, words out[TILE_VECTORS]) {
    FOR_VECTORS(v) out[v] = s.is_decoded ? s.decoded[slot * TILE_VECTORS + v] : decode(s, v, slot);
    if (s.keeps) FOR_VECTORS(v) s.decoded[slot * TILE_VECTORS + v] = out[v];
}
