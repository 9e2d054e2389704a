// The packed layout of quantized weights.
//
// A panel holds 32 rows of a weight matrix, which are 32 output columns. It is a run of blocks,
// and each block is the 32 matching ggml blocks transposed: their short fields, and their other
// bytes as 32-bit words. A vector load therefore gives every lane four bytes of a column of its
// own, so sums never cross lanes. No bit changes, and the size grows only by padding.
//
// A core reads several distant streams faster than one, since its prefetcher runs only so far ahead
// in each. So a tensor's words are dealt out in turn to streams, each as long as it takes to hold
// its share of every block. One more holds the blocks' heads: the fields and the words left over.
#pragma once

#include "weight_type.h"

// Each strip of a panel's columns has streams of its own, where a word of it is a cache line.
enum { PANEL_COLUMNS = 32, STRIP_COLUMNS = 16, STREAMS_PER_STRIP = 2 };
enum { STREAMS = STREAMS_PER_STRIP * PANEL_COLUMNS / STRIP_COLUMNS };
// Streams that lie a power of two apart would compete for the same sets of the cache.
enum { STREAM_GAP = 9 * CACHE_LINE };

// A place in each of the streams.
struct streams {
    uint8_t *first;
    size_t apart;
};

// Packed blocks, from some block on.
struct blocks {
    struct streams words;
    uint8_t *heads;
};

// Quants come four words at a time, so these are mostly scales.
static inline int head_words(struct block_layout layout) { return layout.words % 4; }

static inline int head_bytes(struct block_layout layout) {
    return (layout.fields * layout.field_bytes + 4 * head_words(layout)) * PANEL_COLUMNS;
}

// What a block has in each stream.
static inline int stream_bytes(struct block_layout layout) {
    return (layout.words - head_words(layout)) / STREAMS_PER_STRIP * 4 * STRIP_COLUMNS;
}

static inline struct blocks blocks_in(struct block_layout layout, void *memory, int64_t count) {
    size_t apart = count * stream_bytes(layout) + STREAM_GAP;
    return (struct blocks){{memory, apart}, (uint8_t *)memory + STREAMS * apart};
}

static inline struct blocks skip_blocks(struct block_layout layout, struct blocks blocks,
                                        int64_t count) {
    blocks.words.first += count * stream_bytes(layout);
    blocks.heads += count * head_bytes(layout);
    return blocks;
}

static inline uint8_t *field_at(struct block_layout layout, struct blocks block, int i,
                                int column) {
    return block.heads + (i * PANEL_COLUMNS + column) * layout.field_bytes;
}

static inline uint8_t *word_at(struct block_layout layout, struct blocks block, size_t i,
                               size_t column) {
    if (i < head_words(layout))
        return field_at(layout, block, layout.fields, 0) + (i * PANEL_COLUMNS + column) * 4;
    i -= head_words(layout);
    size_t stream = column / STRIP_COLUMNS * STREAMS_PER_STRIP + i % STREAMS_PER_STRIP;
    return block.words.first + stream * block.words.apart +
           (i / STREAMS_PER_STRIP * STRIP_COLUMNS + column % STRIP_COLUMNS) * 4;
}

static inline size_t panel_bytes(const struct ggml_tensor *weights) {
    return PANEL_COLUMNS * weights->nb[1];
}

static inline int64_t panels_per_matrix(const struct ggml_tensor *weights) {
    return divide_up(weights->ne[1], PANEL_COLUMNS);
}

// The panels of a packed tensor.
struct panels {
    struct blocks first;
    int64_t per_matrix;
    // What one has in each stream, and in heads.
    size_t stream_bytes, head_bytes;
};

static inline struct blocks panel_at(const struct panels *panels, int64_t matrix, int64_t column) {
    const int64_t index = matrix * panels->per_matrix + column / PANEL_COLUMNS;
    return (struct blocks){
        {panels->first.words.first + index * panels->stream_bytes, panels->first.words.apart},
        panels->first.heads + index * panels->head_bytes};
}

// The most threads that pack a tensor.
extern int pack_threads;

struct panels panels_of(const struct ggml_tensor *weights);
size_t packed_bytes(const struct ggml_tensor *weights);
// Packs some blocks of each of `columns` rows, which lie `stride` bytes apart.
void pack_panel(const struct weight_type *type, const uint8_t *plain, size_t stride, int columns,
                int64_t blocks, struct blocks packed, struct streams ahead);
void pack_tensor(struct ggml_tensor *weights, const void *plain);
void unpack_rows(const struct ggml_tensor *weights, int64_t first, int64_t count, void *plain);
void dequantize_packed_row(const struct ggml_tensor *weights, int64_t matrix, int64_t row,
                           float *out);
