// Turns cells of the KV cache into 16-bit integers, with a scale for each.
//
// Integers come in pairs, a pair to a lane. Keys pair elements LANES apart and are then transposed,
// so that a lane is a cell. Values pair cells LANES apart, and a lane is an element.
#pragma once

#include "ahead.h"

// The cells, or the elements, of two vectors.
enum { SPAN = 2 * LANES };
// Staging calls fetch_ahead once in this many cells.
enum { CELLS_PER_FETCH = LANES == 16 ? 6 : 8 };

// A key or a query has this length, so that no dot product overflows.
#define KEY_LENGTH 32700.0f
#define LARGEST_VALUE 2047
#define SMALLEST_SIZE 1e-18f

#define NOT_INLINE static __attribute__((noinline))

// One head of SPAN cells. Functions take its type as a constant: F16, Q8_0, or F32 for a copy.
struct cells {
    const char *start;
    const int64_t *offsets;
    int units;
    // [unit][SPAN], with Q8_0's scales in them. The other types have one unit for all.
    float *factors;
    uint16_t *unit_scales;
};

INLINE int unit_bytes(int type) {
    return type == GGML_TYPE_Q8_0 ? 2 + HEAD_UNIT : (type == GGML_TYPE_F16 ? 2 : 4) * HEAD_UNIT;
}

// Where a unit is, but for its cell's offset.
INLINE const char *unit_at(int type, const struct cells *cells, int unit) {
    return cells->start + unit * unit_bytes(type);
}

// The same for the SPAN elements from `at` on, which load_unit reads as if they began a unit.
INLINE const char *span_at(int type, const struct cells *cells, unsigned at) {
    return unit_at(type, cells, at / HEAD_UNIT) + at % HEAD_UNIT * (unit_bytes(type) / HEAD_UNIT);
}

INLINE const float *factors_of(int type, const struct cells *cells, int unit) {
    return cells->factors + (type == GGML_TYPE_Q8_0 ? unit * SPAN : 0);
}

// A vector of a unit, from element i. Those of Q8_0 lack their scale.
INLINE floats load_unit(int type, const char *unit, int i) {
    if (type == GGML_TYPE_Q8_0) return to_floats(load_signed_bytes(unit + 2 + i));
    return type == GGML_TYPE_F16 ? load_halves(unit + 2 * i) : load((const float *)unit + i);
}

// The same as integers, in the low 16 bits of each lane.
INLINE words round_unit(int type, const char *unit, int i, float factor) {
    return (words)multiply_add(load_unit(type, unit, i), splat(factor), splat(ROUNDER));
}

// Adds a unit to the sum of the squares of a cell, or to its largest magnitude.
INLINE floats measure_unit(int type, enum fold how, const char *unit, floats size) {
    if (type == GGML_TYPE_F16 && how == MAXIMUM) {
        // Magnitudes compare as their bits do.
        UNROLLED for (int i = 0; i < 2 * HEAD_UNIT; i += sizeof(words))
            size = (floats)maximum_of_shorts((words)size, load_words(unit + i) & 0x7FFF7FFF);
        return size;
    }
    UNROLLED for (int i = 0; i < HEAD_UNIT; i += LANES) {
        floats x = load_unit(type, unit, i);
        size = how == SUM ? multiply_add(x, x, size) : maximum(size, magnitude(x));
    }
    return size;
}

INLINE float measure_row(enum fold how, const float *row, int64_t width) {
    floats size = {0};
    for (int64_t at = 0; at < width; at += HEAD_UNIT)
        size = measure_unit(GGML_TYPE_F32, how, (const char *)(row + at), size);
    return fold_lanes(how, size);
}

// Of LANES cells. For Q8_0 it is a bound, from the scales alone.
INLINE floats measure_lanes(int type, enum fold how, const struct cells *cells, int first,
                            struct ahead *ahead) {
    if (type == GGML_TYPE_Q8_0) {
        floats size = {0};
        NOT_UNROLLED for (int unit = 0; unit < cells->units; unit++) {
            floats most = load_halves(cells->unit_scales + unit * SPAN + first) * 128;
            size = how == SUM ? multiply_add(most, most * HEAD_UNIT, size)
                              : maximum(size, magnitude(most));
        }
        return size;
    }
    floats sizes[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) sizes[i] = splat(0);
    int unit = 0;
    NOT_UNROLLED do {
        const int64_t *offsets = reloaded(cells->offsets + first);
        const char *in = reloaded(unit_at(type, cells, unit));
        UNROLLED for (int i = 0; i < LANES; i++) {
            if (i % 16 == 0) fetch_ahead(ahead);
            sizes[i] = measure_unit(type, how, in + offsets[i], sizes[i]);
            KEEP_IN_ORDER(sizes[i]);
        }
    } while (++unit < cells->units);
    if (type != GGML_TYPE_F16 || how == SUM) return fold_each(how, sizes);
    UNROLLED for (int i = 0; i < LANES; i++)
        sizes[i] = (floats)maximum_of_shorts((words)sizes[i], (words)sizes[i] << 16);
    return (floats)(((words)fold_each(how, sizes) & 0x7FFF0000) >> 3) * 0x1p112f;
}

// Writes the scale of each key (SUM) or the size of each value (MAXIMUM).
INLINE void measure(int type, enum fold how, const struct cells *cells, struct ahead *ahead,
                    float *sizes) {
    for (int unit = 0; type == GGML_TYPE_Q8_0 && unit < cells->units; unit++) {
        const int64_t *offsets = reloaded(cells->offsets);
        const char *in = reloaded(unit_at(type, cells, unit));
        // Volatile, as filling a vector a lane at a time would be slower.
        volatile uint16_t *scales = cells->unit_scales + unit * SPAN;
        fetch_ahead(ahead);
        UNROLLED for (int i = 0; i < SPAN; i++) scales[i] = *(const uint16_t *)(in + offsets[i]);
    }
    NOT_UNROLLED for (int first = 0; first < SPAN; first += LANES) {
        floats size = measure_lanes(type, how, cells, first, ahead);
        if (how == SUM) size = (square_root(size) + SMALLEST_SIZE) * (1 / KEY_LENGTH);
        store(sizes + first, size);
    }
}

// What rounding multiplies each cell by.
INLINE void find_factors(int type, enum fold how, const struct cells *cells, const float *sizes) {
    UNROLLED for (int first = 0; first < SPAN; first += LANES) {
        const floats size = load(sizes + first);
        const floats factor = how == SUM ? 1 / size : LARGEST_VALUE / (size + SMALLEST_SIZE);
        if (type != GGML_TYPE_Q8_0) store(cells->factors + first, factor);
        for (int at = first; type == GGML_TYPE_Q8_0 && at < cells->units * SPAN; at += SPAN)
            store(cells->factors + at, load_halves(cells->unit_scales + at) * factor);
    }
}

// Stages keys as [pair of elements][2 vectors of cells].
INLINE void stage_keys(int type, const struct cells *cells, struct ahead *ahead, words *staged) {
    NOT_UNROLLED for (int half = 0; half < 2; half++)
        NOT_UNROLLED for (int at = 0; at < cells->units * HEAD_UNIT; at += SPAN) {
            const char *in = reloaded(span_at(type, cells, at));
            const int64_t *offsets = reloaded(cells->offsets + half * LANES);
            const float *factors = reloaded(factors_of(type, cells, at / HEAD_UNIT) + half * LANES);
            words x[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) {
                if (i % CELLS_PER_FETCH == 0) fetch_ahead(ahead);
                x[i] = join_pairs(round_unit(type, in + offsets[i], 0, factors[i]),
                                  round_unit(type, in + offsets[i], LANES, factors[i]));
                KEEP_IN_ORDER(x[i]);
            }
            transpose(x);
            UNROLLED for (int i = 0; i < LANES; i++) staged[at + 2 * i + half] = x[i];
        }
}

// Stages one unit of values into [span of elements][pair of a block's cells][2 vectors].
INLINE void stage_values(int type, const struct cells *cells, int unit, struct ahead *ahead,
                         words *staged) {
    const char *in = unit_at(type, cells, unit);
    const float *factors = factors_of(type, cells, unit);
    UNROLLED for (int i = 0; i < LANES; i++) {
        if (2 * i % CELLS_PER_FETCH == 0) fetch_ahead(ahead);
        const char *first = in + cells->offsets[i], *second = in + cells->offsets[i + LANES];
        const float first_factor = factors[i], second_factor = factors[i + LANES];
        UNROLLED for (int at = 0; at < HEAD_UNIT; at += LANES)
            staged[at / SPAN * CELL_BLOCK + 2 * i + at / LANES % 2] =
                join_pairs(round_unit(type, first, at, first_factor),
                           round_unit(type, second, at, second_factor));
    }
}

static void convert_row(const struct ggml_tensor *cache, const void *in, float *out) {
    const int64_t size = cache->ne[0];
    if (cache->type == GGML_TYPE_F32)
        memcpy(out, in, size * sizeof *out);
    else if (cache->type == GGML_TYPE_F16 && size % LANES == 0)
        for (int64_t i = 0; i < size; i += LANES) store(out + i, load_halves((uint16_t *)in + i));
    else
        ggml_get_type_traits(cache->type)->to_float(in, out, size);
    memset(out + size, 0, (padded_width(cache) - size) * sizeof *out);
}
