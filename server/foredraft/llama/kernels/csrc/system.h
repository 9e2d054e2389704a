// All that the kernels ask of the operating system.
//
// On Windows ggml may have another C runtime, so memory is freed by the side that allocated it.
#pragma once

#include <stdbool.h>
#include <stddef.h>

// Aligned to a cache line, or NULL. Only `free_aligned` may free it.
void *allocate_aligned(size_t bytes);
// The same, on huge pages if it is large enough and the system has them to give.
void *allocate_huge(size_t bytes);
void free_aligned(void *memory);

// Keeps memory out of swap. False if the system refuses.
bool lock_memory(void *memory, size_t bytes);
void unlock_memory(void *memory, size_t bytes);

// Lets another thread have this core.
void yield_core(void);
