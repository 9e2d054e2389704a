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

// A group has a vector for each step, then for each scale, then for each minimum.
INLINE int slots_per_group(void) { return STEPS + MATH.parts * (1 + HAS_MINIMUM); }

struct source {
    bool is_decoded, keeps;
    words *decoded;
    struct block block;
    int group;
    // The group's entries of a codebook, and the signs of the side that is being read.
    const words *entries;
    words *signs;
};

#ifdef CODEBOOK

enum { SIDE_ENTRIES = 8 / ENTRY_WEIGHTS, GROUP_ENTRIES = 2 * SIDE_ENTRIES * TILE_VECTORS };

// For a tile's columns. It is a loop of its own, where the codebook can fill the registers.
static __attribute__((noinline)) void look_up_entries(const struct tile *tile, int column,
                                                      words *entries) {
    words found[SLICE_GROUPS * GROUP_ENTRIES], *next = found;
    struct block block = skip_columns(first_block(FORMAT, tile->blocks), column);
    NOT_UNROLLED for (int left = tile->groups; left; left -= 8, block = next_block(block))
        UNROLLED for (int group = 0; group < 8; group++)
            UNROLLED for (int i = 0; i < GROUP_ENTRIES; i++)
                *next++ = indices(skip_columns(block, i / SIDE_ENTRIES / 2 * LANES), group,
                                  i / SIDE_ENTRIES % 2, i % SIDE_ENTRIES);
    look_up_shorts(CODEBOOK, sizeof CODEBOOK / sizeof *CODEBOOK, found, entries, next - found);
}

INLINE bytes quants_of(struct source s, struct block b, int v, int step) {
    const int side = step / 4, which = step / 2 % 2;
    const words *entries = s.entries + (2 * v + side) * SIDE_ENTRIES;
    if (step % 4 == 0) s.signs[v] = signs(b, s.group, side);
    words codes = SIDE_ENTRIES == 2 ? entries[which] : entries[0] >> 2 * which;
    return signed_codes(values, codes, s.signs[v], step);
}

#else

enum { GROUP_ENTRIES = 0 };

INLINE void look_up_entries(const struct tile *tile, int column, words *entries) {}

INLINE bytes quants_of(struct source s, struct block b, int v, int step) {
    return four_quants(b, s.group, step);
}

#endif

INLINE words decode(struct source s, int v, int slot) {
    const struct block b = skip_columns(s.block, v * LANES);
    if (slot < STEPS) return (words)as_operand(quants_of(s, b, v, slot), is_wide(MATH));
    if (slot < STEPS + MATH.parts) return (words)scale(b, s.group, slot - STEPS);
    return (words)offset(b, s.group, slot - STEPS - MATH.parts);
}

INLINE void read_slot(struct source s, int slot, words out[TILE_VECTORS]) {
    FOR_VECTORS(v) out[v] = s.is_decoded ? s.decoded[slot * TILE_VECTORS + v] : decode(s, v, slot);
    if (s.keeps) FOR_VECTORS(v) s.decoded[slot * TILE_VECTORS + v] = out[v];
}

typedef const struct activation_block *tile_rows[TALL_ROWS];

INLINE void sum_stretch(int height, struct source source, int stretch, tile_rows a,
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
        UNROLLED for (int r = paired; r < height; r++) FOR_VECTORS(v) {
            sums[r][v] = add_products(sums[r][v], (bytes)weights[v], a[r]->quants, step);
            KEEP_IN_ORDER(sums[r][v]);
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

INLINE void add_part(int height, struct source source, int part, tile_rows a,
                     floats totals[][TILE_VECTORS]) {
    ints sums[TALL_ROWS][TILE_VECTORS];
    sum_stretch(height, source, part, a, sums);
    if (stretches_per_group(MATH) > MATH.parts) {
        // In memory, since the second stretch needs every register.
        volatile ints kept[TALL_ROWS][TILE_VECTORS];
        FOR_ROWS(r) FOR_VECTORS(v) kept[r][v] = sums[r][v];
        sum_stretch(height, source, 1, a, sums);
        FOR_ROWS(r) FOR_VECTORS(v) sums[r][v] += kept[r][v];
    }
    words scales[TILE_VECTORS], minimums[TILE_VECTORS];
    read_slot(source, STEPS + part, scales);
    if (HAS_MINIMUM) read_slot(source, STEPS + MATH.parts + part, minimums);
    FOR_ROWS(r) FOR_VECTORS(v) {
        floats both = (floats)scales[v] * splat(a[r]->scale);
        floats total = multiply_add(to_floats(sums[r][v]), both, totals[r][v]);
        if (HAS_MINIMUM)
            total = multiply_add(-(floats)minimums[v],
                                 splat(a[r]->terms[sum_term(MATH, part)].sum), total);
        totals[r][v] = total;
    }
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
                             int column, const words *entries) {
    floats totals[TALL_ROWS][TILE_VECTORS];
    tile_rows a;
    FOR_ROWS(r) {
        a[r] = (const struct activation_block *)tile->rows[r].in + tile->first_group;
        FOR_VECTORS(v) totals[r][v] = load(tile->results[r] + column + v * LANES);
    }
    words side_signs[TILE_VECTORS];
    struct source source = {
        .is_decoded = is_decoded,
        .keeps = keeps,
        .block = skip_columns(first_block(FORMAT, tile->blocks), column),
        .entries = entries,
        .signs = side_signs,
    };
    uintptr_t decoded = (uintptr_t)tile->decoded + column * 4 * slots_per_group() * tile->groups;
    struct blocks ahead = tile->ahead;
    const size_t ahead_step = tile->ahead_step;
    NOT_UNROLLED for (unsigned left = tile->groups; left; left--) {
        fetch_ahead(is_decoded, &ahead, ahead_step, left);
        source.decoded = (words *)decoded;
        UNROLLED for (int part = 0; part < MATH.parts; part++)
            add_part(height, source, part, a, totals);
        FOR_ROWS(r) a[r]++;
        source.entries += GROUP_ENTRIES;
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
    words entries[SLICE_GROUPS * GROUP_ENTRIES + 1];
    NOT_UNROLLED for (int column = 0; column < PANEL_COLUMNS; column += TILE_COLUMNS) {
        if (!is_decoded) look_up_entries(tile, column, entries);
        if (is_decoded || height > TILE_ROWS || !tile->decoded)
            multiply_columns(is_decoded, false, height, tile, column, entries);
        else
            multiply_columns(false, true, height, tile, column, entries);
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
