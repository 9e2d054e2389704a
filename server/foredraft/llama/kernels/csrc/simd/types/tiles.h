// Makes the tiles and the descriptor of the type whose file includes this.
//
// Every result is the same chain of operations: an exact integer sum for each part of a group,
// scaled and added in order. Tiles only decide which chains run side by side, so neither the row
// count nor the thread count leaves a trace in it.

#ifndef HAS_MINIMUM
#define HAS_MINIMUM false
INLINE floats offset(struct block b, int group, int part) { return splat(0); }
#endif

#define FORMAT ((struct block_layout){LAYOUT})
#define MATH ((struct arithmetic){ARITHMETIC, .has_minimum = HAS_MINIMUM})
#define FOR_VECTORS(v) UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
#define FOR_ROWS(r) UNROLLED for (int r = 0; r < height; r++)

#include "decode.h"

typedef const struct activation_block *tile_row;

// Unlike KEEP_IN_ORDER, this never makes GCC copy a register.
#if HAS_FEW_REGISTERS
#define COMPUTE_HERE(x) __asm__ volatile("" : : "x"(x))
#else
#define COMPUTE_HERE KEEP_IN_ORDER
#endif

INLINE void sum_stretch(int height, struct source source, int stretch, const tile_row a[],
                        ints sums[][TILE_VECTORS]) {
    const int steps = STEPS / stretches_per_group(MATH), first = stretch * steps;
    words weights[TILE_VECTORS];
    FOR_ROWS(r) FOR_VECTORS(v)
        sums[r][v] = (ints)splat_word(has_bias(MATH) ? a[r]->terms[stretch].bias : 0);
#ifdef HAS_ROW_PAIRS
    const int paired = height / 2 * 2;
    words previous[TILE_VECTORS] = {0};
    UNROLLED for (int r = 0; r < paired; r += 2)
        FOR_VECTORS(v) exchange_halves(&sums[r][v], &sums[r + 1][v]);
#else
    const int paired = 0;
#endif
    UNROLLED for (int step = first; step < first + steps; step++) {
        read_slot(source, step, weights);
        UNROLLED for (int r = paired; r < height; r++) {
            FOR_VECTORS(v)
                sums[r][v] = add_products(sums[r][v], (bytes)weights[v], a[r]->quants, step);
            // After both, or Clang reads the activations again for the second.
            FOR_VECTORS(v) COMPUTE_HERE(sums[r][v]);
        }
#ifdef HAS_ROW_PAIRS
        UNROLLED for (int r = 0; r < step % 2 * paired; r += 2) FOR_VECTORS(v)
            add_block_products(&sums[r][v], &sums[r + 1][v], (bytes)previous[v], (bytes)weights[v],
                               a[r]->quants, a[r + 1]->quants, step - 1);
        FOR_VECTORS(v) previous[v] = weights[v];
#endif
    }
#ifdef HAS_ROW_PAIRS
    UNROLLED for (int r = 0; r < paired; r += 2)
        FOR_VECTORS(v) exchange_halves(&sums[r][v], &sums[r + 1][v]);
#endif
    FOR_ROWS(r) FOR_VECTORS(v) sums[r][v] = widen_partial(sums[r][v]);
}

// Whether each part is two stretches, or else one.
INLINE bool splits_parts(void) { return stretches_per_group(MATH) > MATH.parts; }

// The sums of a part's first stretch wait in `kept`.
INLINE void add_stretch(int height, struct source source, int stretch, const tile_row a[],
                        ints kept[][TILE_VECTORS], floats totals[][TILE_VECTORS]) {
    ints sums[TALL_ROWS][TILE_VECTORS];
    sum_stretch(height, source, stretch, a, sums);
    if (splits_parts() && !stretch) {
        FOR_ROWS(r) FOR_VECTORS(v) kept[r][v] = sums[r][v];
        // Into memory, since the second stretch needs every register.
        if (height > 1) __asm__ volatile("" : "+m"(*(ints(*)[TALL_ROWS][TILE_VECTORS])kept));
        return;
    }
    if (splits_parts()) FOR_ROWS(r) FOR_VECTORS(v) sums[r][v] += kept[r][v];
    const int part = stretch % MATH.parts;
    words scales[TILE_VECTORS], minimums[TILE_VECTORS];
    read_slot(source, STEPS + part, scales);
    if (HAS_MINIMUM) read_slot(source, STEPS + MATH.parts + part, minimums);
    FOR_ROWS(r) {
        const floats row_scale = splat(a[r]->scale);
        const floats sum = splat(a[r]->terms[sum_term(MATH, part)].sum);
        FOR_VECTORS(v) {
            floats both = (floats)scales[v] * row_scale;
            floats total = multiply_add(to_floats(sums[r][v]), both, totals[r][v]);
            totals[r][v] = HAS_MINIMUM ? multiply_add((floats)minimums[v], sum, total) : total;
        }
    }
}

// Sixteen registers cannot hold the sums of several rows beside what decoding needs. They can hold
// half a group once it is decoded, and then the rows take turns, with their totals in memory.
INLINE void add_stretch_by_rows(int height, struct source source, int stretch, const tile_row a[],
                                ints kept[][TILE_VECTORS], floats totals[][TILE_VECTORS]) {
    words held[STEPS + MOST_FACTORS][TILE_VECTORS];
    UNROLLED for (int step = stretch * STEPS / 2; step < (stretch + 1) * STEPS / 2; step++) {
        read_slot(source, step, held[step]);
        FOR_VECTORS(v) COMPUTE_HERE(held[step][v]);
    }
    if (stretch || !splits_parts())
        UNROLLED for (int i = STEPS + stretch % MATH.parts; i < slots_per_group(); i += MATH.parts)
            read_slot(source, i, held[i]);
    FOR_ROWS(r) {
        add_stretch(1, (struct source){.is_decoded = true, .decoded = *held}, stretch, a + r,
                    kept + r, totals + r);
        __asm__ volatile("" : : "m"(totals[r]), "m"(kept[r]) : "memory");
    }
}

INLINE void add_group(int height, struct source source, const tile_row a[],
                      floats totals[][TILE_VECTORS]) {
    const int stretches = stretches_per_group(MATH);
    ints kept[TALL_ROWS][TILE_VECTORS];
    UNROLLED for (int stretch = 0; stretch < stretches; stretch++)
        if (HAS_FEW_REGISTERS && stretches == 2 && height > 1 && !source.is_decoded)
            add_stretch_by_rows(height, source, stretch, a, kept, totals);
        else
            add_stretch(height, source, stretch, a, kept, totals);
}

// For one group. The heads are few, so the first band fetches them all for each tile of columns.
INLINE void fetch_ahead(bool is_decoded, struct blocks *ahead, size_t step, unsigned turn) {
    struct streams *words = &ahead->words;
    UNROLLED for (int i = 0; i < fetches_per_group(FORMAT); i++) {
        UNROLLED for (int stream = 0; stream < STREAMS; stream++)
            if (!is_decoded) fetch_for_later(words->first + stream * words->apart);
        if (is_decoded) fetch_for_later(words->first + turn % STREAMS * words->apart);
        words->first += is_decoded ? step : step * STREAMS;
        __asm__("" : "+r"(words->first)); // or each multiple of the step takes a register
    }
    const int heads = is_decoded ? 0 : head_bytes(FORMAT) * GROUP / FORMAT.weights;
    UNROLLED for (int at = 0; at < heads; at += CACHE_LINE) fetch_for_later(ahead->heads + at);
    ahead->heads += heads;
}

INLINE void multiply_columns(bool is_decoded, bool keeps, int height, struct tile *tile,
                             int column, const words *prepared) {
    floats totals[TALL_ROWS][TILE_VECTORS];
    tile_row a[TALL_ROWS];
    FOR_ROWS(r) {
        a[r] = (const struct activation_block *)tile->rows[r].in + tile->first_group;
        FOR_VECTORS(v) totals[r][v] = load(tile->results[r] + column + v * LANES);
    }
    struct side sides[TILE_VECTORS];
    struct source source = {
        .is_decoded = is_decoded,
        .keeps = keeps,
        .block = skip_columns(first_block(FORMAT, tile->blocks), column),
        .prepared = prepared,
        .sides = sides,
    };
    uintptr_t decoded = (uintptr_t)tile->decoded + column * 4 * slots_per_group() * tile->groups;
    struct blocks ahead = tile->ahead;
    const size_t ahead_step = tile->ahead_step;
    NOT_UNROLLED for (unsigned left = tile->groups; left; left--) {
        fetch_ahead(is_decoded, &ahead, ahead_step, left);
        source.decoded = (words *)decoded;
        add_group(height, source, a, totals);
        FOR_ROWS(r) a[r]++;
        source.prepared += GROUP_PREPARED;
        decoded += slots_per_group() * TILE_COLUMNS * 4;
        if (!is_decoded && (FORMAT.weights == GROUP || ++source.group == FORMAT.weights / GROUP)) {
            source.group = 0;
            source.block = next_block(source.block);
        }
    }
    tile->ahead.words.first = ahead.words.first;
    FOR_ROWS(r) FOR_VECTORS(v) store(tile->results[r] + column + v * LANES, totals[r][v]);
}

INLINE void multiply_band(bool is_decoded, int height, struct tile *tile) {
    words prepared[SLICE_GROUPS * GROUP_PREPARED + 1];
    NOT_UNROLLED for (int column = 0; column < PANEL_COLUMNS; column += TILE_COLUMNS) {
        if (!is_decoded) prepare(tile, column, prepared);
        if (is_decoded || height > TILE_ROWS || !tile->decoded)
            multiply_columns(is_decoded, false, height, tile, column, prepared);
        else
            multiply_columns(false, true, height, tile, column, prepared);
    }
    tile->rows += height;
    tile->results += height;
}

#include "pack.h"

#define PASTE(a, b) a##b
#define NAMED(prefix, TYPE) PASTE(prefix, TYPE)
#define DESCRIPTOR(name) VARIANT(name)
#if TALL_ROWS == 10
#define EACH_HEIGHT(DO) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) DO(7) DO(8) DO(9) DO(10)
#elif TALL_ROWS == 6
#define EACH_HEIGHT(DO) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6)
#else
#define EACH_HEIGHT(DO) DO(1) DO(2) DO(3) DO(4)
#endif
#define DEFINE_TILE(HEIGHT)                                                                        \
    static void NAMED(tile_##HEIGHT##_, TYPE)(struct tile * tile) {                                \
        multiply_band(false, HEIGHT, tile);                                                        \
    }
#define LIST_TILE(HEIGHT) [HEIGHT] = NAMED(tile_##HEIGHT##_, TYPE),

EACH_HEIGHT(DEFINE_TILE)
static void NAMED(decoded_, TYPE)(struct tile *tile) { multiply_band(true, TILE_ROWS, tile); }

const struct weight_type DESCRIPTOR(NAMED(type_, TYPE)) = {
    .layout = {LAYOUT},
    .arithmetic = {ARITHMETIC, .has_minimum = HAS_MINIMUM},
    .first_tile = {EACH_HEIGHT(LIST_TILE)},
    .decoded_tile = NAMED(decoded_, TYPE),
    .pack = pack,
};
