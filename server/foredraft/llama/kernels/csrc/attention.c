// Reads the mask once a pass, and groups rows into tiles by the cells that they see.
#include "attention.h"

#include "buffers.h"
#include "outputs.h"

enum {
    HALF_MINUS_INFINITY = 0xFC00,
    MOST_TILE_QUERIES = 64,
    // Fetching and converting a cell costs about as much as using it for this many rows.
    FETCH_COST = 6,
    // What may be added to a tile for nothing.
    SPARE_CELLS = 16,
    // A tile of up to this many rows that is not full is no part of a prompt. Its cells come from
    // memory, which is fastest read a whole cell at a time, so a task takes all the heads that fit.
    FEW_ROWS = 16,
    // The least that a thread should get of a shared task.
    FEWEST_BLOCKS = 8,
    // In a very long context tiles get shorter, so that a thread's scores stay below this.
    TASK_BYTES = 16 << 20,
};

#ifdef __x86_64__
#include <cpuid.h>

bool has_spare_adders;

__attribute__((constructor)) static void look_for_spare_adders(void) {
    unsigned vendor, other;
    __cpuid(0, other, vendor, other, other);
    has_spare_adders = vendor == signature_AMD_ebx;
}
#endif

static int64_t column_count(const struct ggml_tensor *node) {
    const struct ggml_tensor *kv_rows = node->src[5];
    return kv_rows ? kv_rows->ne[0] : node->src[1]->ne[1];
}

static int64_t heads_per_key(const struct ggml_tensor *node) {
    return node->src[0]->ne[2] / node->src[1]->ne[2];
}

static int64_t most_rows(const struct ggml_tensor *node) {
    int64_t fitting = TASK_BYTES / sizeof(float) / larger(1, column_count(node));
    int64_t queries = smaller(MOST_TILE_QUERIES, larger(1, fitting));
    int64_t rows = smaller(MOST_TILE_ROWS, divide_up(queries, heads_per_key(node)));
    return smaller(rows, node->src[0]->ne[1]);
}

static bool is_readable_cache(const struct ggml_tensor *t) {
    const struct ggml_type_traits *traits = ggml_get_type_traits(t->type);
    return (traits->to_float || t->type == GGML_TYPE_F32) && t->nb[0] == traits->type_size &&
           !is_packed(t);
}

const char *attention_obstacle(const struct ggml_tensor *node) {
    const struct ggml_tensor *q = node->src[0], *k = node->src[1], *v = node->src[2];
    const struct ggml_tensor *mask = node->src[3];
    if (float_param(node, 1) != 0) return "ALiBi";
    if (!is_readable_cache(k) || !is_readable_cache(v)) return "this type of cache";
    bool is_usual = has_float_rows(q) && k->ne[2] == v->ne[2] && k->ne[3] == v->ne[3] &&
                    !node->src[6] && (!mask || (mask->type == GGML_TYPE_F16 && mask->ne[2] == 1));
    return is_usual ? NULL : "unusual operands";
}

// Enough for a tile for every row. Only the pages that tiles really fill are ever touched.
size_t attention_prepared_bytes(const struct ggml_tensor *node) {
    int64_t rows = node->src[0]->ne[1] * node->src[0]->ne[3];
    size_t block = CELL_BLOCK * (sizeof(int32_t) + sizeof(uint16_t)) + sizeof(int32_t);
    return sizeof(struct attention_tiles) +
           rows *
               (sizeof(struct attention_tile) + divide_up(column_count(node), CELL_BLOCK) * block);
}

size_t attention_scratch_bytes(const struct ggml_tensor *node) {
    size_t per_query = query_bytes(node, divide_up(column_count(node), CELL_BLOCK));
    return stage_bytes(node) +
           larger(TASK_BYTES, most_rows(node) * heads_per_key(node) * per_query);
}

bool attentions_share_tiles(const struct ggml_tensor *a, const struct ggml_tensor *b) {
    for (int i = 0; i < 3; i++)
        if (memcmp(a->src[i]->ne, b->src[i]->ne, sizeof a->ne)) return false;
    return a->src[3] == b->src[3] && a->src[5] == b->src[5] && a->flags == b->flags;
}

// NULL when there is no mask, and every row sees every column.
static const uint16_t *mask_row(const struct ggml_tensor *node, int slice, int row) {
    const struct ggml_tensor *mask = node->src[3];
    return mask ? row_at(mask, row, 0, slice % mask->ne[3]) : NULL;
}

static bool is_wanted(const struct ggml_tensor *node, int slice, int row) {
    const struct ggml_tensor *q = node->src[0];
    return is_row_wanted(node, slice * q->ne[1] + row, q->ne[1] * q->ne[3]);
}

// Whether one more row is cheaper inside the tile, whose columns are `seen`, than in a new one.
static bool is_worth_joining(const uint8_t *seen, int rows, const uint16_t *mask, int columns) {
    if (!mask) return true;
    int32_t before = 0, alone = 0, after = 0;
    for (int i = 0; i < columns; i++) {
        int visible = mask[i] != HALF_MINUS_INFINITY;
        before += seen[i];
        alone += visible;
        after += seen[i] | visible;
    }
    // The spare cells keep the first rows of a prompt, each of which adds a cell, together.
    return (int64_t)(after - SPARE_CELLS) * (FETCH_COST + rows + 1) <=
           (int64_t)before * (FETCH_COST + rows) + (int64_t)alone * (FETCH_COST + 1);
}

// Returns how many rows the tile takes, and marks in `seen` the columns that any of them sees.
static int grow_tile(const struct ggml_tensor *node, int slice, int first, uint8_t *restrict seen) {
    int columns = column_count(node);
    int limit = smaller(most_rows(node), node->src[0]->ne[1] - first);
    memset(seen, !node->src[3], columns);
    for (int rows = 0; rows < limit; rows++) {
        const uint16_t *mask = mask_row(node, slice, first + rows);
        if (!is_wanted(node, slice, first + rows)) return rows;
        if (rows && !is_worth_joining(seen, rows, mask, columns)) return rows;
        if (mask)
            for (int i = 0; i < columns; i++) seen[i] |= mask[i] != HALF_MINUS_INFINITY;
    }
    return limit;
}

// Copies a row's mask at some columns, and returns whether it is all zeros there.
static bool gather_mask(const uint16_t *mask, const int32_t *columns, int count,
                        uint16_t *restrict out, int *visible) {
    if (!mask)
        memset(out, 0, count * sizeof *out);
    else if (columns[count - 1] - columns[0] == count - 1)
        memcpy(out, mask + columns[0], count * sizeof *out);
    else
        for (int i = 0; i < count; i++) out[i] = mask[columns[i]];
    for (int i = count; i < CELL_BLOCK; i++) out[i] = HALF_MINUS_INFINITY;
    uint16_t bits = 0, seen = 0;
    for (int i = 0; i < CELL_BLOCK; i++) {
        bits |= out[i];
        seen += out[i] != HALF_MINUS_INFINITY;
    }
    *visible += seen;
    return !bits;
}

// Writes the tile's cells and mask at `space`, and returns their end.
static void *fill_tile(const struct ggml_tensor *node, struct attention_tile *tile,
                       const uint8_t *seen, void *space) {
    const int32_t *cell_of = node->src[5] ? row_at(node->src[5], tile->slice, 0, 0) : NULL;
    int32_t *cells = space;
    int count = 0, columns = column_count(node);
    for (int i = 0; i < columns; i++)
        if (seen[i] && (!cell_of || cell_of[i] >= 0)) cells[count++] = i;
    tile->count = count;
    tile->blocks = divide_up(count, CELL_BLOCK);
    int padded = tile->blocks * CELL_BLOCK;

    uint16_t *gathered = (uint16_t *)(cells + padded);
    bool *is_clear = (bool *)(gathered + (size_t)padded * tile->rows);
    memset(is_clear, true, tile->blocks);
    for (int row = 0; row < tile->rows; row++) {
        const uint16_t *mask = mask_row(node, tile->slice, tile->first_row + row);
        for (int block = 0, at = 0; at < count; block++, at += CELL_BLOCK)
            is_clear[block] &= gather_mask(mask, cells + at, smaller(CELL_BLOCK, count - at),
                                           gathered + (size_t)at * tile->rows + row * CELL_BLOCK,
                                           &tile->visible[row]);
    }
    for (int i = 0; cell_of && i < count; i++) cells[i] = cell_of[cells[i]];
    for (int i = count; i < padded; i++) cells[i] = cells[count - 1];
    tile->cells = cells;
    tile->mask = gathered;
    tile->is_clear = is_clear;
    return is_clear + round_up(tile->blocks, sizeof(int32_t));
}

void find_attention_tiles(const struct step *step, const struct worker *worker) {
    const struct ggml_tensor *node = step->node, *q = node->src[0];
    struct attention_tiles *tiles = step->out->data;
    uint8_t *seen = (uint8_t *)worker->self->scratch;
    void *space = tiles->tile + q->ne[1] * q->ne[3];
    tiles->count = tiles->rows = tiles->blocks = 0;
    for (int slice = 0; slice < q->ne[3]; slice++) {
        for (int row = 0; row < q->ne[1];) {
            if (!is_wanted(node, slice, row)) {
                row++;
                continue;
            }
            struct attention_tile *tile = &tiles->tile[tiles->count++];
            *tile = (struct attention_tile){
                .slice = slice, .first_row = row, .rows = grow_tile(node, slice, row, seen)};
            space = fill_tile(node, tile, seen, space);
            tiles->rows = larger(tiles->rows, tile->rows);
            tiles->blocks = larger(tiles->blocks, tile->blocks);
            row += tile->rows;
        }
    }
}

struct attention_split split_attention(const struct ggml_tensor *node,
                                       const struct attention_tiles *tiles, int threads) {
    const int64_t kv_heads = node->src[1]->ne[2], queries = heads_per_key(node) * tiles->rows;
    int64_t heads = TASK_BYTES / (queries * query_bytes(node, tiles->blocks));
    const bool is_few = tiles->rows <= FEW_ROWS && queries < MOST_TILE_QUERIES;
    heads = is_few ? larger(1, smaller(heads, kv_heads)) : 1;
    const int64_t most_sharers = larger(1, tiles->blocks / FEWEST_BLOCKS);
    for (;; heads--) {
        if (kv_heads % heads) continue;
        int64_t tasks = kv_heads / heads * tiles->count, sharers = larger(1, threads / tasks);
        int64_t rounds = divide_up(tasks * sharers, threads);
        // Until the threads are busy for nine tenths of the time.
        if (heads == 1 || (sharers <= most_sharers && 10 * tasks * sharers >= 9 * rounds * threads))
            return (struct attention_split){heads, sharers};
    }
}
