// Reads and writes the sizes that a cache keeps of one head, SPAN listed cells at a time.
#pragma once

#include "../../cell_sizes.h"
#include "cells.h"

INLINE bool is_consecutive(const int32_t *list) {
    ints differs = {0}, lanes;
    UNROLLED for (int i = 0; i < LANES; i++) lanes[i] = i;
    UNROLLED for (int i = 0; i < SPAN; i += LANES)
        differs |= (ints)load_words(list + i) != lanes + (list[0] + i);
    return !any(differs);
}

// False unless all are known. One that is not finite never is, as a half may not have held it.
INLINE bool recall_sizes(enum role role, const char *kept, const int32_t *list, float *sizes) {
    const size_t each = size_bytes(role);
    const char *in = kept + list[0] * each;
    UNROLLED for (size_t i = 0; i < SPAN * each; i += CACHE_LINE)
        fetch(in + i + 2 * CELL_BLOCK * each);
    _Alignas(float) char gathered[SPAN * sizeof(float)];
    if (!is_consecutive(list)) {
        NOT_UNROLLED for (int i = 0; i < SPAN; i++)
            memcpy(gathered + i * each, kept + list[i] * each, each);
        in = gathered;
    }
    ints is_unknown = {0};
    UNROLLED for (int i = 0; i < SPAN; i += LANES, in += LANES * each) {
        const floats negated = role == KEYS ? load((const float *)in) : load_halves(in);
        // As integers, only the negative finite floats are below minus infinity.
        is_unknown |= (ints)negated >= (ints)splat(-INFINITY);
        store(sizes + i, -negated);
    }
    return !any(is_unknown);
}

// Other threads may read them meanwhile, or write the same ones.
INLINE void keep_sizes(enum role role, char *kept, const int32_t *list, const float *sizes) {
    uint16_t halves[SPAN];
    UNROLLED for (int i = 0; i < SPAN; i += LANES) store_halves(halves + i, -load(sizes + i));
    NOT_UNROLLED for (int i = 0; i < SPAN; i++)
        if (role == KEYS)
            ((volatile float *)kept)[list[i]] = -sizes[i];
        else
            ((volatile uint16_t *)kept)[list[i]] = halves[i];
}
