// What multiply.c, a type's tiles and the quantizer agree on.
#pragma once

#include "vector.h"

// A tile is this many vectors of columns by at most TILE_ROWS rows, and lives in registers. One
// that has all of a matmul's rows may have up to TALL_ROWS.
enum { TILE_VECTORS = 2, TILE_COLUMNS = TILE_VECTORS * LANES };

// A group takes eight steps of four weights. Its factors are its parts' scales and minimums.
enum { STEPS = 8, MOST_FACTORS = 4 };

// A whole number of blocks of every type.
enum { SLICE_GROUPS = 16 };

// Some groups of a panel, by a band of rows. A tile function leaves it at the next band.
struct tile {
    struct blocks blocks;
    // Where the groups are kept decoded for further bands; NULL when there are none.
    words *decoded;
    int64_t first_group;
    int groups;
    const struct matmul_row *rows;
    panel_results *results;
    // The bands fetch later weights between them, so that memory and arithmetic overlap.
    struct blocks ahead;
    // How far the fetching moves on for each cache line of a later band.
    size_t ahead_step;
};

// A tile's share of a group's cache lines in each stream. The first band fetches that many from all
// the streams, and a later one from each in turn.
INLINE int fetches_per_group(struct block_layout layout) {
    int bytes = stream_bytes(layout) * GROUP / layout.weights * TILE_COLUMNS / PANEL_COLUMNS;
    return divide_up(bytes, CACHE_LINE);
}

// Whether products could overflow short sums, unless the activations are smaller. See quantize.c.
INLINE bool needs_headroom(struct arithmetic arithmetic) {
    return HAS_SHORT_SUMS && arithmetic.zero_point >= 64;
}

// A stretch is the steps whose products gather in one partial sum, which starts at a bias.
INLINE int stretches_per_group(struct arithmetic arithmetic) {
    return needs_headroom(arithmetic) ? 2 : arithmetic.parts;
}

INLINE bool has_bias(struct arithmetic arithmetic) {
    return arithmetic.zero_point && !(HAS_SIGNED_WEIGHTS && is_wide(arithmetic));
}

// Which of an activation block's terms holds a part's sum. No type has two sums and a bias.
INLINE int sum_term(struct arithmetic arithmetic, int part) {
    return arithmetic.parts == 2 ? part : 1;
}
