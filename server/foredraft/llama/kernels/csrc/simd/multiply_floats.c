// Multiplies F32, F16 or BF16 weights, in ggml's layout, by activations that are not rounded.
// Each result is one chain for each lane, and then one fixed sum over the lanes.
#include "vector.h"

enum { COLUMNS = 4, MOST_ROWS = LANES == 8 ? 3 : 4 };

INLINE int element_bytes(int type) { return type == GGML_TYPE_F32 ? 4 : 2; }

INLINE floats load_weights(int type, const uint8_t *p) {
    if (type == GGML_TYPE_F32) return (floats)load_words(p);
    return type == GGML_TYPE_F16 ? load_halves(p) : (floats)(load_shorts(p) << 16);
}

INLINE void add_products_at(int type, int height, const uint8_t *const weights[],
                            const float *const rows[], int64_t i, floats sums[][COLUMNS]) {
    floats x[MOST_ROWS];
    UNROLLED for (int r = 0; r < height; r++) x[r] = load(rows[r] + i);
    UNROLLED for (int c = 0; c < COLUMNS; c++) {
        floats w = load_weights(type, weights[c] + i * element_bytes(type));
        KEEP_IN_ORDER(w);
        UNROLLED for (int r = 0; r < height; r++) sums[r][c] = multiply_add(w, x[r], sums[r][c]);
    }
}

// Rows that do not end on a whole vector are finished from a copy that is padded with zeros.
static void add_rest(int type, int height, const uint8_t *const weights[],
                     const float *const rows[], int64_t i, int rest, floats sums[][COLUMNS]) {
    for (int r = 0; r < height; r++)
        for (int c = 0; c < COLUMNS; c++) {
            floats w = {0}, x = {0};
            memcpy(&w, weights[c] + i * element_bytes(type), rest * element_bytes(type));
            memcpy(&x, rows[r] + i, rest * sizeof(float));
            sums[r][c] = multiply_add(load_weights(type, (const uint8_t *)&w), x, sums[r][c]);
        }
}

INLINE void multiply_tile(int type, int height, const struct panel_job *job, int column, int row) {
    const int64_t width = job->weights->ne[0], whole = width / LANES * LANES;
    const size_t stride = job->weights->nb[1];
    const uint8_t *weights[COLUMNS];
    const float *rows[MOST_ROWS];
    floats sums[MOST_ROWS][COLUMNS] = {0}, kept[MOST_ROWS][COLUMNS];
    UNROLLED for (int c = 0; c < COLUMNS; c++)
        weights[c] = job->data + smaller(column + c, job->columns - 1) * stride;
    UNROLLED for (int r = 0; r < height; r++) rows[r] = job->rows[row + r].in;
    const uint8_t *ahead =
        column + COLUMNS < job->columns ? weights[0] + COLUMNS * stride : job->next.words.first;
    for (int64_t i = 0; i < whole; i += LANES) {
        UNROLLED for (int at = 0; at < COLUMNS * LANES * element_bytes(type); at += CACHE_LINE)
            fetch_for_later(ahead + i * COLUMNS * element_bytes(type) + at);
        add_products_at(type, height, weights, rows, i, sums);
    }
    UNROLLED for (int r = 0; r < height; r++)
        UNROLLED for (int c = 0; c < COLUMNS; c++) kept[r][c] = sums[r][c];
    if (whole < width) add_rest(type, height, weights, rows, whole, width - whole, kept);
    UNROLLED for (int r = 0; r < height; r++) {
        floats x[LANES] = {0};
        UNROLLED for (int c = 0; c < COLUMNS; c++) x[c] = kept[r][c];
        floats results = fold_each(SUM, x);
        memcpy(job->results[row + r] + column, &results, COLUMNS * sizeof(float));
    }
}

INLINE void multiply_all(int type, const struct panel_job *job) {
    for (int column = 0; column < job->columns; column += COLUMNS)
        for (int row = 0; row < job->count; row += MOST_ROWS) {
            int left = job->count - row;
            if (left == 1)
                multiply_tile(type, 1, job, column, row);
            else if (left == 2)
                multiply_tile(type, 2, job, column, row);
            else if (left == 3 && MOST_ROWS > 3)
                multiply_tile(type, 3, job, column, row);
            else
                multiply_tile(type, MOST_ROWS, job, column, row);
        }
}

void VARIANT(multiply_floats)(const struct panel_job *job) {
    switch (job->weights->type) {
    case GGML_TYPE_F32: multiply_all(GGML_TYPE_F32, job); break;
    case GGML_TYPE_F16: multiply_all(GGML_TYPE_F16, job); break;
    case GGML_TYPE_BF16: multiply_all(GGML_TYPE_BF16, job); break;
    default: ggml_abort(__FILE__, __LINE__, "%s does not hold floats", job->weights->name);
    }
}
