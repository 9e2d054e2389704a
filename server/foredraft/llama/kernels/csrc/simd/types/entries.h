// Looks up the codebook of the type whose decode.h includes this, and signs its entries.

enum { SIDE_ENTRIES = 8 / ENTRY_WEIGHTS, GROUP_ENTRIES = 2 * SIDE_ENTRIES * TILE_VECTORS };

// Those of a tile's columns, with each group's `stride` vectors after the one before.
INLINE void find_indices(const struct tile *tile, int column, words *restrict out, int stride) {
    struct block block = skip_columns(first_block(FORMAT, tile->blocks), column);
    NOT_UNROLLED for (int left = tile->groups; left; left -= 8, block = next_block(block))
        UNROLLED for (int group = 0; group < 8; group++, out += stride)
            UNROLLED for (int i = 0; i < GROUP_ENTRIES; i++)
                out[i] = indices(skip_columns(block, i / SIDE_ENTRIES / 2 * LANES), group,
                                 i / SIDE_ENTRIES % 2, i % SIDE_ENTRIES);
}

// Where shorts are looked up in registers, that is a loop of its own, so that the codebook can
// fill them. Elsewhere this leaves the indices, unless they are bytes that can be read in place.
static __attribute__((noinline)) void prepare_entries(const struct tile *tile, int column,
                                                      words *restrict out, int stride) {
#ifdef HAS_SHORT_LOOK_UP
    words found[SLICE_GROUPS * GROUP_ENTRIES];
    find_indices(tile, column, found, GROUP_ENTRIES);
    look_up_shorts(CODEBOOK, sizeof CODEBOOK / sizeof *CODEBOOK, found, out,
                   tile->groups * GROUP_ENTRIES);
#elif !defined HAS_BYTE_INDICES
    find_indices(tile, column, out, stride);
#endif
}

INLINE const words *prepared_for(struct source s, int v, int side, int which) {
    return s.prepared + (2 * v + side) * SIDE_ENTRIES + which;
}

// Arm shifts an operand for nothing. On x86 one instruction can load it from its place and add it.
INLINE uint64_t entry_in_quarter(const uint16_t *codebook, size_t index, int quarter) {
#ifdef __aarch64__
    return (uint64_t)codebook[index] << 16 * quarter;
#else
    uint64_t entry;
    memcpy(&entry, spaced(codebook) + 4 * index - quarter, sizeof entry);
    return entry;
#endif
}

// With no look-up in registers, the scalar units find one entry at a time while the vector units
// multiply. That is faster than a gather on Zen, and is spared the microcode that slows Intel's.
INLINE words entries_of(struct source s, int v, int side, int which) {
#ifdef HAS_SHORT_LOOK_UP
    return *prepared_for(s, v, side, which);
#else
#ifdef HAS_BYTE_INDICES
    const uint8_t *indices = index_bytes(s.block, s.group, side);
    const int runs_apart = SIDE_ENTRIES;
    __asm__("" : "+r"(indices)); // or the compiler keeps many addresses
    indices += 4 * LANES * v + which;
#else
    const uint16_t *indices = (const uint16_t *)prepared_for(s, v, side, which);
    const int runs_apart = 1;
#endif
    const uint16_t *codebook = CODEBOOK;
#ifdef __aarch64__
    __asm__("" : "+r"(codebook)); // or GCC adds its offset to every index
#endif
    two_longs parts[LANES / 4];
    UNROLLED for (int first = 0; first < 2 * LANES; first += 4) {
        uint64_t four = 0;
        UNROLLED for (int i = first; i < first + 4; i++) {
            const size_t index = indices[i / 2 * 4 / sizeof *indices + i % 2 * runs_apart];
            four |= entry_in_quarter(codebook, index, i % 4);
            __asm__ volatile("" : "+r"(four)); // or the compiler would use the vector units
        }
        two_longs *part = parts + first / 8;
        *part = first % 8 ? (two_longs){(*part)[0], four} : (two_longs){four};
        KEEP_IN_ORDER(*part);
    }
    return join_parts(parts);
#endif
}

INLINE bytes quants_of(struct source s, struct block b, int v, int step) {
    const int side = step / 4, which = step / 2 % 2;
    struct side *held = s.sides + v;
    if (step % 4 == 0) held->signs = signs(b, s.group, side);
    if (step % 2 == 0) {
        held->codes = which < SIDE_ENTRIES ? entries_of(s, v, side, which) : held->codes >> 2;
        held->nibbles = signed_codes(held->codes, which ? held->signs.second : held->signs.first,
                                     SIDE_ENTRIES == 2);
    }
    return translate(values, each_byte(held->nibbles >> step % 2 * 4, 15));
}
