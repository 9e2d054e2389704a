// Packs whole panels of the type whose tiles.h includes this. It is compiled for each type since
// weights that keep ggml's layout are packed again at every use.

// Where a block begins with two halves and three words, the halves are transposed too, as word -1.
#define HAS_FIELD_WORD                                                                             \
    (FORMAT.fields == 2 && FORMAT.field_bytes == 2 && FORMAT.words_at == 4 && FORMAT.words % 4 == 3)

INLINE void store_fields(struct blocks packed, int column, words x) {
    const words both = narrow((ints)(x << 16) >> 16, (ints)x >> 16);
    UNROLLED for (int i = 0; i < 2; i++)
        memcpy(field_at(FORMAT, packed, i, column), (const char *)&both + 2 * LANES * i, 2 * LANES);
}

INLINE void pack_fields(const uint8_t *plain, size_t stride, struct blocks packed) {
    UNROLLED for (int column = 0; column < PANEL_COLUMNS; column++, plain += stride) {
        __asm__("" : "+r"(plain)); // or each multiple of the stride takes a register
        UNROLLED for (int i = 0; i < FORMAT.fields; i++)
            memcpy(field_at(FORMAT, packed, i, column), plain + i * FORMAT.field_bytes,
                   FORMAT.field_bytes);
    }
}

// One vector of columns. Memory would stand idle meanwhile, but for the fetches.
INLINE void pack_words(const uint8_t *plain, size_t stride, struct blocks packed, int column,
                       struct streams *ahead) {
    const int share = stream_bytes(FORMAT) / 2 * LANES / PANEL_COLUMNS;
    const uint8_t *rows[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        rows[i] = plain + (column + i) * stride;
#if LANES > 8
        __asm__("" : "+r"(rows[i])); // or each of the vector's rows takes a register
#endif
    }
    UNROLLED for (int next = 0; next < FORMAT.words; next += 4) {
        const int first = smaller(next - HAS_FIELD_WORD, FORMAT.words - 4);
        if (next * 2 * LANES / STREAMS % CACHE_LINE == 0 && next * 2 * LANES / STREAMS < share)
            UNROLLED for (int stream = 0; stream < STREAMS; stream++) fetch_for_later(
                ahead->first + stream * ahead->apart + next * 2 * LANES / STREAMS);
        words x[4];
        UNROLLED for (int i = 0; i < 4; i++) x[i] = load_parts(rows[i] + 4 * first, 4 * stride);
        transpose_parts(x);
        if (first < 0) store_fields(packed, column, x[0]);
        UNROLLED for (int i = first < 0; i < 4; i++)
            store_words(word_at(FORMAT, packed, first + i, column), x[i]);
    }
    ahead->first += share;
}

static void pack(const uint8_t *plain, size_t stride, int64_t blocks, const struct blocks *to,
                 const struct streams *to_fetch) {
    struct streams ahead = *to_fetch;
    const struct blocks packed = *to;
    const int size = block_bytes(FORMAT);
    NOT_UNROLLED for (int column = 0; column < PANEL_COLUMNS; column += LANES)
        NOT_UNROLLED for (int64_t block = 0; block < blocks; block++)
            pack_words(plain + block * size + FORMAT.words_at, stride,
                       skip_blocks(FORMAT, packed, block), column, &ahead);
    if (HAS_FIELD_WORD) return;
    NOT_UNROLLED for (int64_t block = 0; block < blocks; block++)
        pack_fields(plain + block * size + FORMAT.fields_at, stride,
                    skip_blocks(FORMAT, packed, block));
}
