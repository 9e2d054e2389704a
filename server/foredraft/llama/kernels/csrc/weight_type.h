// What the kernels know of a quantized type. Each has a file in simd/types/ and is listed here.
#pragma once

#include "tensor.h"

#define EACH_WEIGHT_TYPE(DO)                                                                       \
    DO(Q4_0) DO(Q4_1) DO(Q5_0) DO(Q5_1) DO(Q8_0) DO(Q2_K) DO(Q3_K) DO(Q4_K) DO(Q5_K) DO(Q6_K)      \
    DO(IQ2_XXS) DO(IQ2_XS) DO(IQ2_S) DO(IQ3_XXS) DO(IQ3_S) DO(IQ4_NL) DO(IQ4_XS) DO(MXFP4)

enum { GROUP = 32, MOST_TILE_HEIGHT = 10 };

// Where a ggml block keeps its fields, in bytes: a few short ones, and then 32-bit words.
struct block_layout {
    int weights;
    int fields_at, fields, field_bytes;
    int words_at, words;
};

// How a group of 32 weights is multiplied. A weight is scale * (quant - zero_point) - minimum.
// Types that agree in this can share their quantized activations.
struct arithmetic {
    // Quants are unsigned. Those that fill a byte have a zero point of 128.
    int zero_point;
    // The runs of weights that have a scale and a minimum of their own: 1 or 2.
    int parts;
    int has_minimum;
    // Whether each 16 activations are in the order 3 1 11 9, 2 0 10 8, 7 5 15 13, 6 4 14 12.
    int is_shuffled;
};

static inline bool is_wide(struct arithmetic arithmetic) { return arithmetic.zero_point == 128; }

static inline int block_bytes(struct block_layout layout) {
    return layout.fields * layout.field_bytes + 4 * layout.words;
}

struct tile;
struct blocks;
struct streams;
typedef void tile_function(struct tile *);

struct weight_type {
    struct block_layout layout;
    struct arithmetic arithmetic;
    // By their rows, tiles that read a panel. They can leave it decoded for the other kind.
    tile_function *first_tile[MOST_TILE_HEIGHT + 1], *decoded_tile;
    // Packs some blocks of each of a whole panel's rows, which lie `stride` bytes apart.
    // Meanwhile it fetches half as many bytes from `ahead`.
    void (*pack)(const uint8_t *plain, size_t stride, int64_t blocks, const struct blocks *,
                 const struct streams *ahead);
};
