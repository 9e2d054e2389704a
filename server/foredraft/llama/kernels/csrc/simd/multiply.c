// Multiplies a panel by rows of activations.
//
// Every result is the same chain of operations: an exact integer sum for each group of weights,
// scaled and added in order. Tiles only decide which chains run side by side, so the row count,
// the thread count and even the instruction set leave no trace in it.
#include "formats.h"

// A tile is this many vectors of columns by at most TILE_ROWS rows, and lives in registers.
enum { TILE_VECTORS = 2, TILE_COLUMNS = TILE_VECTORS * LANES };

// Products gather in a partial sum for a stretch of steps, and are then added to the group's sum.
#ifdef __AVX512VNNI__

#define TILE_ROWS 6

INLINE int steps_per_stretch(int type) { return 8 / parts_per_group(type); }
INLINE ints start_stretch(int32_t bias) { return V(set1_epi32)(bias); }
INLINE ints end_stretch(int type, ints sum, ints partial) { return partial; }

INLINE ints add_products(int type, ints partial, ints weights, ints activations) {
    return V(dpbusd_epi32)(partial, weights, activations);
}

#else

#define TILE_ROWS 4

// As many as fit in 16 bits: a step adds up to twice 127 times the largest weight.
INLINE int steps_per_stretch(int type) {
    return type == GGML_TYPE_Q8_0 ? 1 : type == GGML_TYPE_Q6_K ? 2 : type == GGML_TYPE_Q5_K ? 4 : 8;
}

INLINE ints start_stretch(int32_t bias) { return V(setzero_si256)(); }

INLINE ints end_stretch(int type, ints sum, ints partial) {
    return V(add_epi32)(sum, V(madd_epi16)(partial, V(set1_epi16)(1)));
}

INLINE ints add_products(int type, ints partial, ints weights, ints activations) {
    if (type != GGML_TYPE_Q8_0)
        return V(add_epi16)(partial, V(maddubs_epi16)(weights, activations));
    // Even one step of unsigned bytes would saturate, so their signs move to the activations.
    weights ^= V(set1_epi8)(-128);
    return V(maddubs_epi16)(V(abs_epi8)(weights), V(sign_epi8)(activations, weights));
}

#endif

enum {
    // How far ahead, in bytes, a panel's only tile fetches.
    SINGLE_TILE_LEAD = 16 << 10,
    // VNNI leaves ports idle on which a tile decodes almost for free; AVX2 does not.
    MOST_UNDECODED_ROWS = LANES == 16 ? 18 : TILE_ROWS,
};

// The tiles of a panel fetch the next one between them, so that memory and arithmetic overlap.
struct lookahead {
    uintptr_t address, step;
};

struct tile {
    const uint8_t *panel;
    const struct decoded_group *decoded;
    int64_t groups;
    int column;
    const struct matmul_row *rows;
    struct lookahead *lookahead;
    // Where the results go in each row, and how many of them are not padding.
    int64_t first, count;
};

INLINE ints four_activations(const struct activation_block *a, int first) {
    int32_t four;
    memcpy(&four, a->quants + first, sizeof four);
    return V(set1_epi32)(four);
}

INLINE int32_t bias_of(int type, const struct activation_block *a, int part) {
    bool is_signed = type == GGML_TYPE_Q8_0 && LANES == 8; // see add_products
    return has_minimum(type) || is_signed ? 0 : a->bias[part];
}

// Stops the compiler from regrouping the sums, which spills registers.
#define KEEP_IN_ORDER(x) __asm__ volatile("" : "+v"(x))
#define FOR_TILE(r, v)                                                                             \
    UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int v = 0; v < TILE_VECTORS; v++)

INLINE void add_part(int type, int height, struct source source, int part,
                     const struct activation_block *a[], floats totals[][TILE_VECTORS]) {
    const int steps = 8 / parts_per_group(type), stretch = steps_per_stretch(type);
    ints partials[TILE_ROWS][TILE_VECTORS], sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int i = 0; i < steps; i++) {
        int step = part * steps + i;
        ints weights[TILE_VECTORS];
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            weights[v] = read_weights(type, source, v, step);
        FOR_TILE(r, v) {
            int32_t bias = bias_of(type, a[r], part);
            ints partial = i % stretch ? partials[r][v] : start_stretch(bias);
            partial = add_products(type, partial, weights[v],
                                   four_activations(a[r], first_of_step(type, step)));
            if (i % stretch == stretch - 1) {
                ints sum = i < stretch ? V(set1_epi32)(bias) : sums[r][v];
                sums[r][v] = end_stretch(type, sum, partial);
                KEEP_IN_ORDER(sums[r][v]);
            } else {
                KEEP_IN_ORDER(partial);
                partials[r][v] = partial;
            }
        }
    }

    floats scales[TILE_VECTORS];
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
        scales[v] = read_factor(type, source, v, part);
    FOR_TILE(r, v) {
        floats scale = scales[v] * splat(a[r]->scale);
        totals[r][v] = multiply_add(V(cvtepi32_ps)(sums[r][v]), scale, totals[r][v]);
    }
}

INLINE void add_group(int type, int height, struct source source,
                      const struct activation_block *a[], floats totals[][TILE_VECTORS]) {
    UNROLLED for (int part = 0; part < parts_per_group(type); part++)
        add_part(type, height, source, part, a, totals);
    if (!has_minimum(type)) return;
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        floats minimum = read_factor(type, source, v, 1);
        UNROLLED for (int r = 0; r < height; r++)
            totals[r][v] = V(fnmadd_ps)(minimum, splat(a[r]->sum), totals[r][v]);
    }
}

INLINE int lines_per_group(int type) {
    struct block_format format = block_format(type);
    return divide_up(block_bytes(format) * PANEL_COLUMNS / (format.weights / 32), CACHE_LINE);
}

INLINE void multiply_tile(int type, bool is_decoded, int height, const struct tile *tile) {
    const struct block_format format = block_format(type);
    floats totals[TILE_ROWS][TILE_VECTORS];
    const struct activation_block *a[TILE_ROWS];
    UNROLLED for (int r = 0; r < height; r++) {
        a[r] = tile->rows[r].in;
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) totals[r][v] = splat(0);
    }
    struct lookahead ahead = *tile->lookahead;
    struct source source = {is_decoded, tile->decoded, tile->panel, 0, tile->column};
    _Pragma("GCC unroll 1") for (int64_t left = tile->groups; left; left--) {
        UNROLLED for (int i = 0; i < lines_per_group(type); i++) {
            _mm_prefetch((const char *)ahead.address, _MM_HINT_T0);
            ahead.address += ahead.step;
            __asm__("" : "+r"(ahead.address)); // or each multiple of the step takes a register
        }
        add_group(type, height, source, a, totals);
        UNROLLED for (int r = 0; r < height; r++) a[r]++;
        if (is_decoded) {
            source.decoded++;
        } else if (++source.group == format.weights / 32) {
            source.group = 0;
            source.block += block_bytes(format) * PANEL_COLUMNS;
        }
    }
    tile->lookahead->address = ahead.address;

    float spare[TILE_ROWS][TILE_COLUMNS];
    bool is_whole = tile->count >= TILE_COLUMNS;
    FOR_TILE(r, v)
        store((is_whole ? tile->rows[r].out + tile->first : spare[r]) + v * LANES, totals[r][v]);
    for (int r = 0; r < height && !is_whole; r++)
        memcpy(tile->rows[r].out + tile->first, spare[r], tile->count * sizeof(float));
}

typedef void tile_function(const struct tile *);

#define UP_TO_FOUR(DO, ...)                                                                        \
    DO(__VA_ARGS__, 1) DO(__VA_ARGS__, 2) DO(__VA_ARGS__, 3) DO(__VA_ARGS__, 4)
#if TILE_ROWS == 6
#define EACH_HEIGHT(DO, ...) UP_TO_FOUR(DO, __VA_ARGS__) DO(__VA_ARGS__, 5) DO(__VA_ARGS__, 6)
#else
#define EACH_HEIGHT UP_TO_FOUR
#endif
#define EACH_TILE(DO)                                                                              \
    EACH_HEIGHT(DO, Q4_0, 0) EACH_HEIGHT(DO, Q8_0, 0)                                             \
    EACH_HEIGHT(DO, Q4_K, 0) EACH_HEIGHT(DO, Q5_K, 0) EACH_HEIGHT(DO, Q6_K, 0)                     \
    EACH_HEIGHT(DO, Q4_K, 1) EACH_HEIGHT(DO, Q5_K, 1) EACH_HEIGHT(DO, Q6_K, 1)
#define DEFINE_TILE(T, DECODED, HEIGHT)                                                            \
    static void tile_##T##_##DECODED##_##HEIGHT(const struct tile *tile) {                         \
        multiply_tile(GGML_TYPE_##T, DECODED, HEIGHT, tile);                                       \
    }
#define LIST_TILE(T, DECODED, HEIGHT)                                                              \
    [GGML_TYPE_##T][DECODED][HEIGHT] = tile_##T##_##DECODED##_##HEIGHT,

EACH_TILE(DEFINE_TILE)
static tile_function *const tile_functions[][2][TILE_ROWS + 1] = {EACH_TILE(LIST_TILE)};

// Returns whether it did: for the simple types, reading twice the bytes costs more than decoding.
static bool decode(int type, const uint8_t *panel, int64_t width, struct decoded_group *out) {
    switch (type) {
    case GGML_TYPE_Q4_K: decode_panel(GGML_TYPE_Q4_K, panel, width / 256, out); return true;
    case GGML_TYPE_Q5_K: decode_panel(GGML_TYPE_Q5_K, panel, width / 256, out); return true;
    case GGML_TYPE_Q6_K: decode_panel(GGML_TYPE_Q6_K, panel, width / 256, out); return true;
    default: return false;
    }
}

void VARIANT(multiply_panel)(const struct ggml_tensor *weights, const uint8_t *panel,
                             int64_t column, const struct matmul_row *rows, int count,
                             struct decoded_group *scratch) {
    int bands = divide_up(count, TILE_ROWS);
    int tiles = bands * (PANEL_COLUMNS / TILE_COLUMNS);
    bool is_decoded =
        count > MOST_UNDECODED_ROWS && decode(weights->type, panel, weights->ne[0], scratch);
    size_t lead = tiles == 1 ? SINGLE_TILE_LEAD : panel_bytes(weights);
    struct lookahead ahead = {(uintptr_t)panel + lead, divide_up(CACHE_LINE, tiles)};
    struct tile tile = {.panel = panel,
                        .decoded = scratch,
                        .groups = weights->ne[0] / 32,
                        .rows = rows,
                        .lookahead = &ahead};
    for (; bands; bands--) {
        int height = (count + bands - 1) / bands;
        for (tile.column = 0; tile.column < PANEL_COLUMNS; tile.column += TILE_COLUMNS) {
            tile.first = column + tile.column;
            tile.count = weights->ne[1] - tile.first;
            if (tile.count > 0) tile_functions[weights->type][is_decoded][height](&tile);
        }
        tile.rows += height;
        count -= height;
    }
}
