// Multiplies staged cells by queries or by their weights, a band of queries at a time.
//
// With AVX-512, AMD's cores have four adders to two multipliers. There, two of every three steps
// are coupled as in Winograd's inner product: ax + by = (a + y)(b + x) - ab - xy. The cells'
// surplus, the sum of ab, is found once for all queries. A query's excess is the sum of xy. All of
// it is exact, so coupling changes no result. A value plus a weight always fits in 16 bits. A key
// plus a query may not, so keys are checked.
#pragma once

#include "cells.h"

// The most queries whose sums fit in the registers.
enum { MOST_HEIGHT = LANES == 8 ? 6 : 8 };
// For fewer queries, checking keys costs more than coupling saves.
enum { FEWEST_CHECKED = 16 };

// For each query, two vectors of sums over the staged pairs, times the query's own pairs.
struct product {
    ints surplus[2];     // negated
    const words *staged; // [pair][2]
    const int32_t *own;  // [span][query][LANES]
    // For keys they are written, CELL_BLOCK apart. For values they are added to, SPAN apart.
    int32_t *sums;
    int queries, spans;
    // Scores that will be wanted soon. Each query fetches SPAN of them, and takes a step.
    const char *later;
    size_t later_step;
    // For keys: the largest magnitudes that the queries have in each pair, and each one's excess.
    const int32_t *bounds, *excesses;
};

#ifdef CAN_COUPLE

INLINE bool couples(void) { return has_spare_adders; }
INLINE bool starts_couple(int step) { return step % 3 == 0 && step + 1 < LANES; }

INLINE ints add_excess(ints excess, words own) {
    words firsts, next;
    UNROLLED for (int i = 0; i < LANES; i++) firsts[i] = -starts_couple(i), next[i] = i + 1;
    return add_pairwise(excess, own & firsts, permute(own, next));
}

INLINE words widen_bounds(words bounds, words own) {
    return maximum_of_shorts(bounds, magnitude_of_shorts(own));
}

// False if a key plus a query could overflow.
INLINE bool find_surplus(bool are_keys, struct product *job) {
    ints surplus[2][2] = {{{0}}};
    words reach = {0};
    NOT_UNROLLED for (int span = 0; span < job->spans; span++)
        UNROLLED for (int i = 0; i < LANES; i++) {
            if (!starts_couple(i)) continue;
            const words *four = job->staged + span * SPAN + 2 * i;
            UNROLLED for (int v = 0; v < 2; v++) {
                surplus[i % 2][v] = add_pairwise(surplus[i % 2][v], four[v], four[2 + v]);
                if (!are_keys) continue;
                const words most = widen_bounds(magnitude_of_shorts(four[2 * v]), four[2 * v + 1]);
                reach |= add_shorts(most, (words)repeat_word(job->bounds + span * LANES + i + !v));
            }
        }
    UNROLLED for (int v = 0; v < 2; v++)
        job->surplus[v] = (ints)(-(words)surplus[0][v] - (words)surplus[1][v]);
    return !any((ints)(reach & 0x80008000));
}

INLINE void add_couple(int height, ints sums[][2], const words *staged, const int32_t *own) {
    words a[2] = {staged[0], staged[1]}, b[2] = {staged[2], staged[3]};
    UNROLLED for (int v = 0; v < 2; v++) {
        KEEP_AS_VECTOR(a[v]);
        KEEP_AS_VECTOR(b[v]);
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
INLINE words widen_bounds(words bounds, words own) { return bounds; }
INLINE bool find_surplus(bool are_keys, struct product *job) { return false; }
INLINE void add_couple(int height, ints sums[][2], const words *staged, const int32_t *own) {}

#endif

INLINE uint32_t sum_of_lanes(words x) {
    uint32_t sum = 0;
    UNROLLED for (int i = 0; i < LANES; i++) sum += x[i];
    return sum;
}

INLINE void multiply_band(bool are_keys, bool is_coupled, int height, int first,
                          const struct product *job, struct ahead *ahead) {
    ints sums[MOST_HEIGHT][2];
    UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int v = 0; v < 2; v++) {
        // Volatile, so that each sum is loaded into a register of its own.
        sums[r][v] = is_coupled ? *(volatile ints *)&job->surplus[v] : (ints){0};
        if (is_coupled && are_keys)
            sums[r][v] = (ints)((words)sums[r][v] - (uint32_t)job->excesses[first + r]);
    }
    const words *staged = job->staged, *end = staged + job->spans * SPAN;
    const int32_t *own = job->own + first * LANES;
    const int64_t own_stride = job->queries * LANES;
    NOT_UNROLLED do {
        UNROLLED for (int i = 0; i < LANES; i++) {
            if (i % 8 == 0) fetch_ahead(ahead);
            if (is_coupled && starts_couple(i)) add_couple(height, sums, staged + 2 * i, own + i);
            if (is_coupled && (starts_couple(i) || (i && starts_couple(i - 1)))) continue;
            const words pairs[2] = {staged[2 * i], staged[2 * i + 1]};
            UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int v = 0; v < 2; v++) {
                sums[r][v] = add_pair_products(sums[r][v], pairs[v], own + r * LANES + i);
                if (LANES != 16) KEEP_IN_ORDER(sums[r][v]);
            }
        }
        own += own_stride;
    } while ((staged += SPAN) < end);
    const int apart = are_keys ? CELL_BLOCK : SPAN;
    words *out = (words *)(job->sums + first * apart);
    const size_t later_step = job->later_step;
    const char *later = job->later + first * later_step;
    UNROLLED for (int r = 0; r < height; r++, out += apart / LANES, later += later_step)
        UNROLLED for (int v = 0; v < 2; v++) {
            if (v * CACHE_LINE < SPAN * sizeof(float)) fetch(later + v * CACHE_LINE);
            KEEP_IN_ORDER(sums[r][v]);
            out[v] = (words)sums[r][v] + (are_keys ? (words){0} : out[v]);
        }
}

INLINE void multiply_bands(bool are_keys, bool is_coupled, const struct product *job,
                           struct ahead *shared) {
    struct ahead ahead = *shared;
    const int all = job->queries;
    int done = 0;
    // Two bands of four are faster than one of six and one of two.
    for (; all - done >= MOST_HEIGHT && (MOST_HEIGHT == 8 || all - done != 8); done += MOST_HEIGHT)
        multiply_band(are_keys, is_coupled, MOST_HEIGHT, done, job, &ahead);
    for (; all - done >= 4; done += 4) multiply_band(are_keys, is_coupled, 4, done, job, &ahead);
    if (all - done >= 2) multiply_band(are_keys, is_coupled, 2, done, job, &ahead);
    if (all % 2) multiply_band(are_keys, is_coupled, 1, all - 1, job, &ahead);
    shared->place = ahead.place;
}

// Each is a function of its own, or GCC moves the sums from register to register.
#define DEFINE_BANDS(name, are_keys, is_coupled)                                                   \
    NOT_INLINE void name(const struct product *job, struct ahead *ahead) {                         \
        multiply_bands(are_keys, is_coupled, job, ahead);                                          \
    }

DEFINE_BANDS(multiply_plain_keys, true, false)
DEFINE_BANDS(multiply_coupled_keys, true, true)
DEFINE_BANDS(multiply_plain_values, false, false)
DEFINE_BANDS(multiply_coupled_values, false, true)

INLINE void multiply_keys(struct product *job, struct ahead *ahead) {
    const bool is_coupled = couples() && job->queries >= FEWEST_CHECKED && find_surplus(true, job);
    (is_coupled ? multiply_coupled_keys : multiply_plain_keys)(job, ahead);
}

INLINE void multiply_values(struct product *job, struct ahead *ahead) {
    const bool is_coupled = couples() && find_surplus(false, job);
    (is_coupled ? multiply_coupled_values : multiply_plain_values)(job, ahead);
}
