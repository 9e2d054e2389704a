// Multiplies a panel by rows of activations.
//
// Every result is the same chain of operations: an exact integer sum for each group of weights,
// scaled and added in order. Tiles only decide which chains run side by side, so the row count,
// the thread count and even the instruction set leave no trace in it.
#include "formats.h"

// A tile is this many vectors of columns by at most TILE_ROWS rows, and lives in registers.
enum { TILE_VECTORS = 2, TILE_COLUMNS = TILE_VECTORS * LANES };

#ifdef __AVX512VNNI__

#define TILE_ROWS 6

INLINE ints start_sum(int type, int32_t bias) { return V(set1_epi32)(bias); }
INLINE ints finish_sum(int type, ints sum, int32_t bias) { return sum; }

INLINE ints add_products(int type, ints sum, struct weight_pair w, ints first, ints second) {
    return V(dpbusd_epi32)(V(dpbusd_epi32)(sum, w.first, first), w.second, second);
}

#else

#define TILE_ROWS 4

// With 4-bit weights a whole group fits in 16 bits: 16 * 15 * 127 < 32768.
INLINE bool sums_in_16_bits(int type) { return type == GGML_TYPE_Q4_0 || type == GGML_TYPE_Q4_K; }
INLINE ints widen(ints x) { return V(madd_epi16)(x, V(set1_epi16)(1)); }
INLINE ints start_sum(int type, int32_t bias) { return V(setzero_si256)(); }

INLINE ints finish_sum(int type, ints sum, int32_t bias) {
    if (sums_in_16_bits(type)) sum = widen(sum);
    return type == GGML_TYPE_Q8_0 ? sum : V(add_epi32)(sum, V(set1_epi32)(bias));
}

// Two unsigned 8-bit weights would saturate, so their signs move to the activations instead.
INLINE ints signed_products(ints biased, ints activations) {
    ints w = biased ^ V(set1_epi8)(-128);
    return widen(V(maddubs_epi16)(V(abs_epi8)(w), V(sign_epi8)(activations, w)));
}

INLINE ints add_products(int type, ints sum, struct weight_pair w, ints first, ints second) {
    if (type == GGML_TYPE_Q8_0)
        return V(add_epi32)(sum, V(add_epi32)(signed_products(w.first, first),
                                              signed_products(w.second, second)));
    ints both = V(add_epi16)(V(maddubs_epi16)(w.first, first), V(maddubs_epi16)(w.second, second));
    return sums_in_16_bits(type) ? V(add_epi16)(sum, both) : V(add_epi32)(sum, widen(both));
}

#endif

#ifndef HINT
#define HINT _MM_HINT_T1
#endif
enum { SINGLE_TILE_LEAD = 4096 };

// The tiles of a panel fetch the next one between them, so that memory and arithmetic overlap.
struct lookahead {
    uintptr_t address, step;
};

struct tile {
    const uint8_t *panel;
    int64_t blocks;
    int column;
    const struct product_row *rows;
    struct lookahead *lookahead;
    // Where the results go in each row, and how many of them are not padding.
    int64_t first, count;
};

INLINE ints four_activations(const struct activation_block *a, int i) {
    int32_t four;
    memcpy(&four, a->quants + 4 * i, sizeof four);
    return V(set1_epi32)(four);
}

INLINE void add_part(int type, int height, const struct block b[], int64_t group, int part,
                     const struct activation_block *a[], floats totals[][TILE_VECTORS]) {
    const int pairs = 4 / parts_per_group(type);
    ints sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int r = 0; r < height; r++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            sums[r][v] = start_sum(type, has_minimum(type) ? 0 : a[r]->bias[part]);

    UNROLLED for (int i = 0; i < pairs; i++) {
        int pair = part * pairs + i;
        struct weight_pair w[TILE_VECTORS];
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) w[v] = weight_pair(type, b[v], group, pair);
        UNROLLED for (int r = 0; r < height; r++) {
            ints first = four_activations(a[r], first_of_pair(type, pair));
            ints second = four_activations(a[r], second_of_pair(type, pair));
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                sums[r][v] = add_products(type, sums[r][v], w[v], first, second);
                // Stops the compiler from regrouping the sums, which spills registers.
                __asm__ volatile("" : "+v"(sums[r][v]));
            }
        }
    }

    floats scales[TILE_VECTORS];
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
        scales[v] = weight_scale(type, b[v], group, part);
    UNROLLED for (int r = 0; r < height; r++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            ints sum = finish_sum(type, sums[r][v], has_minimum(type) ? 0 : a[r]->bias[part]);
            totals[r][v] =
                multiply_add(V(cvtepi32_ps)(sum), scales[v] * splat(a[r]->scale), totals[r][v]);
        }
}

INLINE void add_group(int type, int height, const struct block b[], int64_t group,
                      const struct activation_block *a[], floats totals[][TILE_VECTORS]) {
    UNROLLED for (int part = 0; part < parts_per_group(type); part++)
        add_part(type, height, b, group, part, a, totals);
    if (!has_minimum(type)) return;
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        floats minimum = six_bit_field(b[v], group, 1);
        UNROLLED for (int r = 0; r < height; r++)
            totals[r][v] = V(fnmadd_ps)(minimum, splat(a[r]->sum), totals[r][v]);
    }
}

INLINE int lines_per_group(int type) {
    struct block_format format = block_format(type);
    return divide_up(block_bytes(format) * PANEL_COLUMNS / (format.weights / 32), CACHE_LINE);
}

INLINE void multiply_tile(int type, int height, const struct tile *tile) {
    const struct block_format format = block_format(type);
    floats totals[TILE_ROWS][TILE_VECTORS];
    const struct activation_block *a[TILE_ROWS];
    UNROLLED for (int r = 0; r < height; r++) {
        a[r] = tile->rows[r].in;
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) totals[r][v] = splat(0);
    }
    struct lookahead ahead = *tile->lookahead;
    const uint8_t *start = tile->panel;
    for (int64_t left = tile->blocks; left; left--, start += block_bytes(format) * PANEL_COLUMNS) {
        struct block b[TILE_VECTORS];
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            b[v] = block_at(type, start, tile->column + v * LANES);
        _Pragma("GCC unroll 1") for (int64_t group = 0; group < format.weights / 32; group++) {
            _Pragma("GCC unroll 32") for (int i = 0; i < lines_per_group(type); i++) {
                _mm_prefetch((const char *)ahead.address, HINT);
                ahead.address += ahead.step;
                __asm__("" : "+r"(ahead.address)); // or each multiple of the step takes a register
            }
            add_group(type, height, b, group, a, totals);
            UNROLLED for (int r = 0; r < height; r++) a[r]++;
        }
    }
    tile->lookahead->address = ahead.address;

    float spare[TILE_ROWS][TILE_COLUMNS];
    bool is_whole = tile->count >= TILE_COLUMNS;
    UNROLLED for (int r = 0; r < height; r++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            store((is_whole ? tile->rows[r].out + tile->first : spare[r]) + v * LANES,
                  totals[r][v]);
    for (int r = 0; r < height && !is_whole; r++)
        memcpy(tile->rows[r].out + tile->first, spare[r], tile->count * sizeof(float));
}

typedef void tile_function(const struct tile *);

#if TILE_ROWS == 6
#define EACH_HEIGHT(DO, T) DO(T, 1) DO(T, 2) DO(T, 3) DO(T, 4) DO(T, 5) DO(T, 6)
#else
#define EACH_HEIGHT(DO, T) DO(T, 1) DO(T, 2) DO(T, 3) DO(T, 4)
#endif
#define EACH_TILE(DO)                                                                              \
    EACH_HEIGHT(DO, Q4_0) EACH_HEIGHT(DO, Q8_0) EACH_HEIGHT(DO, Q4_K) EACH_HEIGHT(DO, Q5_K)        \
    EACH_HEIGHT(DO, Q6_K)
#define DEFINE_TILE(T, H)                                                                          \
    static void tile_##T##_##H(const struct tile *tile) { multiply_tile(GGML_TYPE_##T, H, tile); }
#define LIST_TILE(T, H) [GGML_TYPE_##T][H] = tile_##T##_##H,

EACH_TILE(DEFINE_TILE)
static tile_function *const tile_functions[][TILE_ROWS + 1] = {EACH_TILE(LIST_TILE)};

void VARIANT(multiply_panel)(const struct ggml_tensor *weights, const uint8_t *panel,
                             int64_t column, const struct product_row *rows, int count) {
    int bands = divide_up(count, TILE_ROWS);
    int tiles = bands * (PANEL_COLUMNS / TILE_COLUMNS);
    size_t lead = tiles == 1 ? SINGLE_TILE_LEAD : panel_bytes(weights);
    struct lookahead ahead = {(uintptr_t)panel + lead, divide_up(CACHE_LINE, tiles)};
    struct tile tile = {.panel = panel,
                        .blocks = weights->ne[0] / block_format(weights->type).weights,
                        .rows = rows,
                        .lookahead = &ahead};
    for (; bands; bands--) {
        int height = (count + bands - 1) / bands;
        for (tile.column = 0; tile.column < PANEL_COLUMNS; tile.column += TILE_COLUMNS) {
            tile.first = column + tile.column;
            tile.count = weights->ne[1] - tile.first;
            if (tile.count > 0) tile_functions[weights->type][height](&tile);
        }
        tile.rows += height;
        count -= height;
    }
}
