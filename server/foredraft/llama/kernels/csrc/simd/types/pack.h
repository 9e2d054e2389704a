// Packs whole panels of the type whose tiles.h includes this. It is compiled for each type since
// weights that keep ggml's layout are packed again at every use.

INLINE void pack_fields(const uint8_t *plain, size_t stride, struct blocks packed) {
    UNROLLED for (int i = 0; i < FORMAT.fields; i++)
        for (int column = 0; column < PANEL_COLUMNS; column++)
            memcpy(field_at(FORMAT, packed, i, column),
                   plain + column * stride + i * FORMAT.field_bytes, FORMAT.field_bytes);
}

// One vector of columns.
INLINE void pack_words(const uint8_t *plain, size_t stride, struct blocks packed, int column) {
    UNROLLED for (int next = 0; next < FORMAT.words; next += 4) {
        const int first = smaller(next, FORMAT.words - 4);
        words x[4];
        UNROLLED for (int i = 0; i < 4; i++)
            x[i] = load_parts(plain + (column + i) * stride + 4 * first, 4 * stride);
        transpose_parts(x);
        UNROLLED for (int i = 0; i < 4; i++)
            store_words(word_at(FORMAT, packed, first + i, column), x[i]);
    }
}

static void pack(const uint8_t *plain, size_t stride, int64_t blocks, const struct blocks *to) {
    const struct blocks packed = *to;
    const int size = block_bytes(FORMAT);
    NOT_UNROLLED for (int64_t block = 0; block < blocks; block++)
        pack_fields(plain + block * size + FORMAT.fields_at, stride,
                    skip_blocks(FORMAT, packed, block));
    NOT_UNROLLED for (int column = 0; column < PANEL_COLUMNS; column += LANES)
        NOT_UNROLLED for (int64_t block = 0; block < blocks; block++)
            pack_words(plain + block * size + FORMAT.words_at, stride,
                       skip_blocks(FORMAT, packed, block), column);
}
