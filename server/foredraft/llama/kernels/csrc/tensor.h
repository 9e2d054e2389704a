// Addressing and sizes of ggml tensors.
#pragma once

#include <string.h>

#include "../../pinned/ggml_abi.h"

enum { CACHE_LINE = 64 };

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t divide_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit; }
static inline int64_t round_up(int64_t n, int64_t unit) { return divide_up(n, unit) * unit; }

static inline int64_t row_count(const struct ggml_tensor *t) {
    return t->ne[1] * t->ne[2] * t->ne[3];
}

static inline int64_t element_count(const struct ggml_tensor *t) { return t->ne[0] * row_count(t); }
static inline int64_t matrix_count(const struct ggml_tensor *t) { return t->ne[2] * t->ne[3]; }

static inline void *row_at(const struct ggml_tensor *t, int64_t i1, int64_t i2, int64_t i3) {
    return (char *)t->data + i1 * t->nb[1] + i2 * t->nb[2] + i3 * t->nb[3];
}

struct row_index {
    int64_t i1, i2, i3;
};

static inline struct row_index index_of_row(const struct ggml_tensor *t, int64_t row) {
    int64_t matrix = row / t->ne[1];
    return (struct row_index){row % t->ne[1], matrix % t->ne[2], matrix / t->ne[2]};
}

static inline struct row_index next_row(const struct ggml_tensor *t, struct row_index at) {
    if (++at.i1 < t->ne[1]) return at;
    at.i1 = 0;
    if (++at.i2 < t->ne[2]) return at;
    return (struct row_index){0, 0, at.i3 + 1};
}

static inline void *nth_row(const struct ggml_tensor *t, int64_t row) {
    struct row_index at = index_of_row(t, row);
    return row_at(t, at.i1, at.i2, at.i3);
}

// The bytes from a tensor's first element to the end of its last.
static inline size_t span_of(const struct ggml_tensor *t) {
    if (t->type != GGML_TYPE_F32) return ggml_nbytes(t);
    size_t bytes = sizeof(float);
    for (int i = 0; i < 4; i++) bytes += (t->ne[i] - 1) * t->nb[i];
    return bytes;
}

// Element (i0, i1, i2) of a tensor of 32-bit indices, which may be any view.
static inline int32_t index_at(const struct ggml_tensor *t, int64_t i0, int64_t i1, int64_t i2) {
    return *(const int32_t *)((const char *)row_at(t, i1, i2, 0) + i0 * t->nb[0]);
}

static inline bool has_float_rows(const struct ggml_tensor *t) {
    return t->type == GGML_TYPE_F32 && t->nb[0] == sizeof(float);
}

static inline float float_param(const struct ggml_tensor *t, int index) {
    float value;
    memcpy(&value, &t->op_params[index], sizeof value);
    return value;
}
