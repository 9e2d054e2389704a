// Fetches the next cells from memory while these are worked on.
//
// A core has few misses in flight and a burst of fetches stalls it. So every loop that takes time
// calls fetch_ahead, which moves through the next cells at the pace that the last ones took. With
// fewer calls than pieces, some are skipped and all is much slower, so a single band of queries
// must make one call for each PIECE_BYTES of halves.
#pragma once

#include "../../attention.h"
#include "../vector.h"

// A place is a piece, and in its low bits a fraction of that piece.
enum { FRACTION_BITS = 16, PIECE_BYTES = 4 * CACHE_LINE, MOST_PIECES = 1024 };

struct ahead {
    const char *start;
    const int32_t *offsets;
    uint64_t place, pace;
};

// Where the pieces of some cells are, from the start of the first.
struct pieces {
    // What is read of a cell, and for consecutive cells how far apart they are.
    size_t cell_bytes, stride;
    int count;
    int32_t offsets[MOST_PIECES];
};

// A loop works on a copy of the state, which can stay in registers.
INLINE void fetch_ahead(struct ahead *ahead) {
    const char *at = ahead->start + ahead->offsets[(ahead->place >> FRACTION_BITS) % MOST_PIECES];
    UNROLLED for (int i = 0; i < PIECE_BYTES; i += CACHE_LINE) fetch(at + i);
    ahead->place += ahead->pace;
}

static void list_pieces(struct pieces *pieces, size_t stride, const int32_t *list, int cells) {
    size_t bytes = pieces->cell_bytes;
    if (pieces->stride == bytes) bytes *= cells, cells = 1;
    const int each = smaller(MOST_PIECES / cells, divide_up(bytes, PIECE_BYTES));
    for (int i = 0; i < cells; i++)
        for (int piece = 0; piece < each; piece++)
            pieces->offsets[i * each + piece] = (list[i] - list[0]) * stride + piece * PIECE_BYTES;
    pieces->count = cells * each;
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
        .pace = place ? divide_up(ahead->pace * pieces->count * whole, place) : whole};
}
