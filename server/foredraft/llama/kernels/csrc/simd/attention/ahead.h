// Fetches the next cells from memory while these are worked on.
//
// A core has few misses in flight and a burst of fetches stalls it. So every loop that takes time
// calls fetch_ahead, which moves through the next cells at the pace that the last ones took. With
// too few calls, pieces are skipped and all is much slower, so a single band of queries must make
// one call for each pair of pieces of an F16 cache.
#pragma once

#include "../../attention.h"
#include "../vector.h"

// A piece is as large as the narrowest heads. A place is a pair of pieces, with a fraction.
enum { FRACTION_BITS = 16, PIECE_BYTES = 2 * CACHE_LINE, MOST_PAIRS = 1024 };

struct ahead {
    const char *start;
    const int32_t *offsets;
    uint64_t place, pace;
};

// Where the pieces of some cells are, from the start of the first.
struct pieces {
    // What is read of a cell, and for consecutive cells how far apart they are.
    size_t cell_bytes, stride;
    int pairs;
    int32_t offsets[2 * MOST_PAIRS + LANES];
};

// Makes the compiler load through a pointer again, and not keep or spill what it found there.
INLINE const void *reloaded(const void *p) {
    __asm__ volatile("" : "+r"(p));
    return p;
}

// A loop works on a copy of the state, which can stay in registers.
INLINE void fetch_ahead(struct ahead *ahead) {
    const int32_t *pair = ahead->offsets + (ahead->place >> FRACTION_BITS) % MOST_PAIRS * 2;
    UNROLLED for (int piece = 0; piece < 2; piece++) {
        // Fetches are slower when each adds the offset itself.
        const char *at = reloaded(ahead->start + pair[piece]);
        UNROLLED for (int i = 0; i < PIECE_BYTES; i += CACHE_LINE) fetch(at + i);
    }
    ahead->place += ahead->pace;
}

static void list_pieces(struct pieces *pieces, size_t stride, const int32_t *list, int cells) {
    const int each = smaller(2 * MOST_PAIRS / cells, divide_up(pieces->cell_bytes, PIECE_BYTES));
    words steps;
    UNROLLED for (int i = 0; i < LANES; i++) steps[i] = i * PIECE_BYTES;
    for (int i = 0; i < cells; i++)
        NOT_UNROLLED for (int piece = 0; piece < each; piece += LANES)
            store_words(pieces->offsets + i * each + piece,
                        steps + (uint32_t)((list[i] - list[0]) * stride + piece * PIECE_BYTES));
    pieces->pairs = cells * each / 2;
}

// Turns to some cells of a list. As many were worked on since the last turn, if any were.
static void aim(struct ahead *ahead, struct pieces *pieces, const char *start, size_t stride,
                const int32_t *list, int cells) {
    const bool is_consecutive = list[cells - 1] - list[0] == cells - 1;
    if (!is_consecutive || pieces->stride != stride) {
        pieces->stride = is_consecutive ? stride : 0;
        list_pieces(pieces, stride, list, cells);
    }
    const int64_t whole = 1 << FRACTION_BITS, place = ahead->place;
    *ahead = (struct ahead){
        .start = start + list[0] * stride,
        .offsets = pieces->offsets,
        .pace = place ? divide_up(ahead->pace * pieces->pairs * whole, place) : whole};
}
