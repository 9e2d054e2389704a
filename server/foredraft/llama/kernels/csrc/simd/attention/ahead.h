// Fetches the next cells from memory while these are worked on.
//
// A core has few misses in flight and a burst of fetches stalls it. So every loop that takes time
// calls fetch_ahead, which moves through the next cells at the pace that the last ones took.
#pragma once

#include "../../attention.h"
#include "../vector.h"

// A place is a cell of each stream, and in its low bits a fraction of that cell.
enum { FRACTION_BITS = 20, STREAM_CELLS = CELL_BLOCK / STREAMS };

struct ahead {
    const char *start;
    // [cell][stream]. Memory is read faster in a few streams that take turns.
    int32_t *offsets;
    uint64_t cell_bytes, place, pace;
    // If the offsets are those of consecutive cells, how far apart those are.
    size_t stride;
    // The scores of later cells, which are in order.
    const char *scores;
    size_t score_pace;
};

INLINE void fetch_ahead(struct ahead *ahead) {
    const int32_t *offsets =
        ahead->offsets + (ahead->place >> FRACTION_BITS) % STREAM_CELLS * STREAMS;
    const char *at =
        ahead->start + (ahead->place % (1 << FRACTION_BITS) * ahead->cell_bytes >> FRACTION_BITS);
    UNROLLED for (int i = 0; i < STREAMS; i++) fetch(at + offsets[i]);
    ahead->place += ahead->pace;
    fetch(ahead->scores);
    fetch(ahead->scores + CACHE_LINE);
    ahead->scores += ahead->score_pace;
}

// A loop works on a copy, which can stay in registers, and then hands on how far it came.
INLINE void hand_on(struct ahead *ahead, const struct ahead *copy) {
    ahead->place = copy->place;
    ahead->scores = copy->scores;
}

// Turns to the `count` cells of a list. As many were worked on since the last turn, if any were.
static void aim(struct ahead *ahead, const char *start, size_t stride, const int32_t *list,
                int count) {
    const int each = count / STREAMS;
    const bool is_consecutive = list[count - 1] - list[0] == count - 1;
    ahead->start = start + list[0] * stride;
    if (!is_consecutive || ahead->stride != stride)
        for (int i = 0; i < STREAM_CELLS; i++)
            UNROLLED for (int stream = 0; stream < STREAMS; stream++)
                ahead->offsets[i * STREAMS + stream] =
                    (list[stream * each + smaller(i, each - 1)] - list[0]) * stride;
    ahead->stride = is_consecutive ? stride : 0;
    ahead->pace = ahead->place ? divide_up(ahead->pace * each << FRACTION_BITS, ahead->place)
                               : (CACHE_LINE << FRACTION_BITS) / ahead->cell_bytes + 1;
    ahead->place = 0;
}
