// Multiplies staged cells by queries or by their weights, a band of queries at a time.
//
// With AVX-512, AMD's cores have four adders to two multipliers. There, two of every three steps
// are coupled as in Winograd's inner product: ax + by = (a + y)(b + x) - ab - xy. A band takes off
// ab, which its queries share. That leaves each sum too large by its query's excess, the sum of xy.
// All of it is exact, so coupling changes no result. Only values are coupled: a value plus a weight
// fits in 16 bits, and a key plus a query may not.
#pragma once

#include "cells.h"

// The most queries whose sums fit in the registers.
enum { MOST_HEIGHT = LANES == 8 ? 6 : 8 };

// For each query, two vectors of sums over the staged pairs, times the query's own pairs.
struct product {
    const words *staged; // [pair][2]
    const int32_t *own;  // [span][query][LANES]
    int32_t *sums;
    int queries, spans;
    int64_t own_stride, sum_stride;
    bool adds;
};

#ifdef CAN_COUPLE

INLINE bool couples(void) { return has_spare_adders; }
INLINE bool starts_couple(int step) { return step % 3 == 0 && step + 1 < LANES; }

INLINE ints add_excess(ints excess, words own) {
    words firsts, next;
    UNROLLED for (int i = 0; i < LANES; i++) firsts[i] = -starts_couple(i), next[i] = i + 1;
    return add_pairwise(excess, own & firsts, permute(own, next));
}

// The sums of ab go after those of the queries.
INLINE void add_couple(int height, ints sums[][2], const words *staged, const int32_t *own) {
    words a[2] = {staged[0], staged[1]}, b[2] = {staged[2], staged[3]};
    UNROLLED for (int v = 0; v < 2; v++) {
        KEEP_AS_VECTOR(a[v]);
        KEEP_AS_VECTOR(b[v]);
        sums[height][v] = add_pairwise(sums[height][v], a[v], b[v]);
    }
    UNROLLED for (int r = 0; r < height; r++, own += LANES) {
        const words x = (words)repeat_word(own), y = (words)repeat_word(own + 1);
        UNROLLED for (int v = 0; v < 2; v++)
            sums[r][v] = add_pairwise(sums[r][v], add_shorts(a[v], y), add_shorts(b[v], x));
    }
}

#else

INLINE bool couples(void) { return false; }
INLINE bool starts_couple(int step) { return false; }
INLINE ints add_excess(ints excess, words own) { return excess; }
INLINE void add_couple(int height, ints sums[][2], const words *staged, const int32_t *own) {}

#endif

INLINE uint32_t sum_of_lanes(words x) {
    uint32_t sum = 0;
    UNROLLED for (int i = 0; i < LANES; i++) sum += x[i];
    return sum;
}

INLINE void multiply_band(bool is_coupled, int height, struct product *job, struct ahead *ahead) {
    ints sums[MOST_HEIGHT + 1][2];
    UNROLLED for (int r = 0; r <= height; r++) UNROLLED for (int v = 0; v < 2; v++)
        sums[r][v] = job->adds && r < height ? ((ints *)(job->sums + r * job->sum_stride))[v]
                                             : (ints){0};
    const words *staged = job->staged, *end = staged + job->spans * SPAN;
    const int32_t *own = job->own;
    NOT_UNROLLED do {
        UNROLLED for (int i = 0; i < LANES; i++) {
            if (i % 8 == 0) fetch_ahead(ahead);
            if (is_coupled && starts_couple(i)) add_couple(height, sums, staged + 2 * i, own + i);
            if (is_coupled && (starts_couple(i) || (i && starts_couple(i - 1)))) continue;
            const words pairs[2] = {staged[2 * i], staged[2 * i + 1]};
            UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int v = 0; v < 2; v++) {
                sums[r][v] = add_pair_products(sums[r][v], pairs[v], own + r * LANES + i);
                KEEP_IN_ORDER(sums[r][v]);
            }
        }
        own += job->own_stride;
    } while ((staged += SPAN) < end);
    UNROLLED for (int r = 0; r < height; r++, job->sums += job->sum_stride)
        UNROLLED for (int v = 0; v < 2; v++)
            ((words *)job->sums)[v] = (words)sums[r][v] - (words)sums[height][v];
    job->own += height * LANES;
    job->queries -= height;
}

INLINE void multiply_bands(bool is_coupled, struct product job, struct ahead *shared) {
    struct ahead ahead = *shared;
    // Two bands of four are faster than one of six and one of two.
    while (job.queries >= MOST_HEIGHT && (MOST_HEIGHT == 8 || job.queries != 8))
        multiply_band(is_coupled, MOST_HEIGHT, &job, &ahead);
    while (job.queries >= 4) multiply_band(is_coupled, 4, &job, &ahead);
    if (job.queries >= 2) multiply_band(is_coupled, 2, &job, &ahead);
    if (job.queries) multiply_band(is_coupled, 1, &job, &ahead);
    hand_on(shared, &ahead);
}

NOT_INLINE void multiply_plainly(const struct product *job, struct ahead *ahead) {
    multiply_bands(false, *job, ahead);
}

NOT_INLINE void multiply_coupled(const struct product *job, struct ahead *ahead) {
    multiply_bands(true, *job, ahead);
}
