// Turns cells of the KV cache into 16-bit integers, with a scale for each, and multiplies those.
//
// Integers come in pairs, a pair to a lane. Keys pair elements LANES apart and are then transposed,
// so that a lane is a cell. Values pair neighbouring cells, and a lane is an element.
#pragma once

#include "../../attention.h"
#include "../vector.h"

// The cells, or the elements, of two vectors.
enum { SPAN = 2 * LANES, MOST_HEIGHT = 6 };

// A key or a query has this length, so that no dot product overflows.
#define KEY_LENGTH 32700.0f
#define LARGEST_VALUE 2047
#define SMALLEST_SIZE 1e-18f

// Heads of cells to fetch for later, as offsets. A core has few misses in flight and a burst of
// fetches stalls it, so they are spread over the loops that take the time.
struct ahead {
    const char *start;
    const int32_t *offsets;
};

// One head of the cache.
struct head {
    const struct ggml_tensor *cache;
    const char *start;
    // Room for LANES rows of floats.
    float *rows;
};

// LANES cells. The functions below take their type as a constant: F16, Q8_0, or F32 for a copy.
struct cells {
    const char *in[LANES];
    int64_t width;
    struct ahead ahead;
};

INLINE int unit_bytes(int type) {
    return type == GGML_TYPE_Q8_0 ? 2 + HEAD_UNIT : (type == GGML_TYPE_F16 ? 2 : 4) * HEAD_UNIT;
}

// A vector of a unit, from element i. Those of Q8_0 lack their scale.
INLINE floats load_unit(int type, const char *unit, int i) {
    if (type == GGML_TYPE_Q8_0) return to_floats(load_signed_bytes(unit + 2 + i));
    return type == GGML_TYPE_F16 ? load_halves(unit + 2 * i) : load((const float *)unit + i);
}

INLINE floats times_scale(int type, const char *unit, float factor) {
    return type == GGML_TYPE_Q8_0 ? splat(load_halves(unit)[0] * factor) : splat(factor);
}

INLINE void fetch_unit(int type, const struct cells *cells, int cell, int64_t at) {
    if (type != GGML_TYPE_F32)
        fetch_for_later(cells->ahead.start + at + cells->ahead.offsets[cell]);
}

// Adds a unit to the sum of the squares of a cell, or to its largest magnitude, or to a bound.
INLINE floats measure_unit(int type, enum fold how, const char *unit, floats size) {
    if (type == GGML_TYPE_Q8_0) {
        floats most = splat(load_halves(unit)[0]) * 128;
        return how == SUM ? multiply_add(most, most * (HEAD_UNIT / LANES), size)
                          : maximum(size, magnitude(most));
    }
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

INLINE floats measure_cells(int type, enum fold how, const struct cells *cells) {
    floats sizes[LANES] = {0};
    NOT_UNROLLED for (int64_t at = 0; at < cells->width / HEAD_UNIT * unit_bytes(type);
                      at += unit_bytes(type))
        UNROLLED for (int i = 0; i < LANES; i++) {
            if (i % 4 == 0) fetch_unit(type, cells, i, at);
            sizes[i] = measure_unit(type, how, cells->in[i] + at, sizes[i]);
        }
    if (type != GGML_TYPE_F16 || how == SUM) return fold_each(how, sizes);
    UNROLLED for (int i = 0; i < LANES; i++)
        sizes[i] = (floats)maximum_of_shorts((words)sizes[i], (words)sizes[i] << 16);
    return (floats)(((words)fold_each(how, sizes) & 0x7FFF0000) >> 3) * 0x1p112f;
}

INLINE float measure_row(enum fold how, const float *row, int64_t width) {
    floats size = {0};
    for (int64_t at = 0; at < width; at += HEAD_UNIT)
        size = measure_unit(GGML_TYPE_F32, how, (const char *)(row + at), size);
    return fold_lanes(how, size);
}

INLINE words round_pairs(floats first, floats first_factor, floats second, floats second_factor) {
    return join_pairs((words)multiply_add(first, first_factor, splat(ROUNDER)),
                      (words)multiply_add(second, second_factor, splat(ROUNDER)));
}

// Stages keys as one of the vectors of [pair of elements][2 vectors of cells].
INLINE void stage_keys(int type, const struct cells *cells, words *out, float *scales) {
    float factors[LANES];
    floats scale =
        (square_root(measure_cells(type, SUM, cells)) + SMALLEST_SIZE) * (1 / KEY_LENGTH);
    store(scales, scale);
    store(factors, 1 / scale);
    __asm__ volatile("" : "+m"(factors)); // broadcasts from memory are cheaper than shuffles
    NOT_UNROLLED for (int64_t at = 0; at < cells->width / HEAD_UNIT * unit_bytes(type);
                      at += unit_bytes(type))
        UNROLLED for (int first = 0; first < HEAD_UNIT; first += SPAN, out += SPAN) {
            words x[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) {
                const char *unit = cells->in[i] + at;
                floats factor = times_scale(type, unit, factors[i]);
                if (i % 4 && i % (HEAD_UNIT / SPAN) == first / SPAN) fetch_unit(type, cells, i, at);
                x[i] = round_pairs(load_unit(type, unit, first), factor,
                                   load_unit(type, unit, first + LANES), factor);
                KEEP_IN_ORDER(x[i]);
            }
            transpose(x);
            UNROLLED for (int i = 0; i < LANES; i++) out[2 * i] = x[i];
        }
}

// Stages values into [SPAN elements][pair of a block's cells][2 vectors of elements].
INLINE void stage_values(int type, const struct cells *cells, words *out, float *sizes) {
    float factors[LANES];
    floats size = measure_cells(type, MAXIMUM, cells);
    store(sizes, size);
    store(factors, LARGEST_VALUE / (size + SMALLEST_SIZE));
    __asm__ volatile("" : "+m"(factors));
    NOT_UNROLLED for (int64_t at = 0; at < cells->width / HEAD_UNIT * unit_bytes(type);
                      at += unit_bytes(type), out += HEAD_UNIT / SPAN * CELL_BLOCK)
        UNROLLED for (int i = 0; i < LANES; i += 2) {
            const char *first = cells->in[i] + at, *second = cells->in[i + 1] + at;
            floats first_factor = times_scale(type, first, factors[i]);
            floats second_factor = times_scale(type, second, factors[i + 1]);
            if (i % 4) fetch_unit(type, cells, i, at);
            fetch_unit(type, cells, i + 1, at);
            UNROLLED for (int v = 0; v < HEAD_UNIT / LANES; v++)
                out[v / 2 * CELL_BLOCK + i + v % 2] =
                    round_pairs(load_unit(type, first, v * LANES), first_factor,
                                load_unit(type, second, v * LANES), second_factor);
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

INLINE void stage_as(int type, bool are_keys, const struct head *head, const int32_t *list,
                     struct ahead ahead, words *out, float *scales) {
    const size_t stride = head->cache->nb[1];
    struct cells cells = {.width = padded_width(head->cache), .ahead = ahead};
    NOT_UNROLLED for (int half = 0; half < 2; half++, list += LANES, cells.ahead.offsets += LANES) {
        UNROLLED for (int i = 0; i < LANES; i++) {
            cells.in[i] = head->start + list[i] * stride;
            if (type != GGML_TYPE_F32) continue;
            convert_row(head->cache, cells.in[i], head->rows + i * cells.width);
            cells.in[i] = (const char *)(head->rows + i * cells.width);
        }
        if (are_keys)
            stage_keys(type, &cells, out + half, scales + half * LANES);
        else
            stage_values(type, &cells, out + half * LANES, scales + half * LANES);
    }
}

// Stages SPAN cells, and writes the scale of each key or the size of each value.
INLINE void stage(bool are_keys, const struct head *head, const int32_t *list, struct ahead ahead,
                  words *out, float *scales) {
    if (head->cache->type == GGML_TYPE_Q8_0)
        stage_as(GGML_TYPE_Q8_0, are_keys, head, list, ahead, out, scales);
    else if (head->cache->type == GGML_TYPE_F16 && head->cache->ne[0] % HEAD_UNIT == 0)
        stage_as(GGML_TYPE_F16, are_keys, head, list, ahead, out, scales);
    else
        stage_as(GGML_TYPE_F32, are_keys, head, list, ahead, out, scales);
}

// The largest magnitude in one value.
static float size_of_value(const struct head *head, int32_t cell) {
    convert_row(head->cache, head->start + cell * head->cache->nb[1], head->rows);
    return measure_row(MAXIMUM, head->rows, padded_width(head->cache));
}

// For each query, two vectors of sums over `pairs` staged pairs, times the query's own pairs.
struct pair_job {
    const words *staged;
    const int32_t *own;
    int32_t *sums;
    int64_t pairs, own_stride, sum_stride;
    bool adds;
    // Some heads of cells, of so many bytes, that the bands fetch between them.
    struct ahead ahead;
    int fetches, fetch_bytes;
};

INLINE void multiply_band(int height, struct pair_job *job) {
    ints sums[MOST_HEIGHT][2];
    const int32_t *own[MOST_HEIGHT];
    UNROLLED for (int r = 0; r < height; r++) {
        own[r] = job->own + r * job->own_stride;
        UNROLLED for (int v = 0; v < 2; v++)
            sums[r][v] = job->adds ? ((ints *)(job->sums + r * job->sum_stride))[v] : (ints){0};
    }
    const words *staged = job->staged;
    NOT_UNROLLED for (int64_t at = 0; at < job->pairs; at += 4, staged += 8) {
        UNROLLED for (int i = 0; i < 4; i++) {
            words pairs[2] = {staged[2 * i], staged[2 * i + 1]};
            UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int v = 0; v < 2; v++) {
                sums[r][v] = add_pair_products(sums[r][v], pairs[v], own[r] + at + i);
                KEEP_IN_ORDER(sums[r][v]);
            }
        }
    }
    UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int v = 0; v < 2; v++)
        ((ints *)(job->sums + r * job->sum_stride))[v] = sums[r][v];
    job->own += height * job->own_stride;
    job->sums += height * job->sum_stride;
}

INLINE void multiply_pairs(struct pair_job job, int queries) {
    for (int fetched = 0, done = 0, all = queries; queries >= MOST_HEIGHT && queries != 8;
         queries -= MOST_HEIGHT) {
        for (done += MOST_HEIGHT; fetched * (all - 8) < done * job.fetches && fetched < job.fetches;
             fetched++)
            for (int at = 0; at < job.fetch_bytes; at += CACHE_LINE)
                fetch_for_later(job.ahead.start + job.ahead.offsets[fetched] + at);
        multiply_band(MOST_HEIGHT, &job);
    }
    for (; queries >= 4; queries -= 4) multiply_band(4, &job);
    if (queries & 2) multiply_band(2, &job);
    if (queries & 1) multiply_band(1, &job);
}
