// The codebooks of the IQ2 and IQ3 types, in 16 bits an entry: small enough for vector registers.
//
// A weight's code is the rank of its magnitude. An entry's first four codes are in its nibbles,
// from the top one down. The 2-bit types have four more, in the nibbles' upper halves.
#pragma once

#include "tensor.h"

extern struct codebooks {
    _Alignas(CACHE_LINE) uint16_t iq2_xxs[256];
    uint16_t iq2_xs[512], iq2_s[1024], iq3_xxs[256], iq3_s[512];
} codebooks;

// The same entries, each followed by three zeros, after some more zeros. A load of 64 bits thus
// finds one alone, in whichever quarter it is wanted.
extern uint16_t spaced_codebooks[4 * (1 + sizeof codebooks / sizeof(uint16_t))];

static inline const uint16_t *spaced(const uint16_t *codebook) {
    return spaced_codebooks + 4 * (1 + codebook - (const uint16_t *)&codebooks);
}

// Fills both from the loaded ggml.
void read_codebooks(void);
