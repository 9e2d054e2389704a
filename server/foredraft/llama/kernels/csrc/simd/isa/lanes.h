// The vector types, for the LANES that an instruction set's header has defined. Their operators are
// the compiler's own, and it is told not to fuse them.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Constant arguments specialise these functions, like templates. -Os gives that up, and compiles
// several times faster.
#ifdef __OPTIMIZE_SIZE__
#define INLINE static inline
#define UNROLLED
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")
#endif
#define NOT_UNROLLED _Pragma("GCC unroll 1")

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint8_t bytes __attribute__((vector_size(4 * LANES)));

// A vector is made of parts of four lanes, and shuffles are cheap within a part.
typedef float four_floats __attribute__((vector_size(16)));
typedef int32_t four_ints __attribute__((vector_size(16)));
typedef uint64_t two_longs __attribute__((vector_size(16)));

enum fold { SUM, MAXIMUM };
