#include "system.h"

#include <stdlib.h>

#include "tensor.h"

#ifdef _WIN32

#ifndef __clang__
#error "GCC cannot align the stack for AVX on Windows"
#endif

#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <windows.h>

void *allocate_aligned(size_t bytes) { return _aligned_malloc(bytes, CACHE_LINE); }
// Large pages need a privilege that users lack.
void *allocate_huge(size_t bytes) { return allocate_aligned(bytes); }
void free_aligned(void *memory) { _aligned_free(memory); }

// A process can lock only what fits in its least working set, which starts under a megabyte.
static bool grow_working_set(int64_t bytes) {
    SIZE_T least, most;
    return GetProcessWorkingSetSize(GetCurrentProcess(), &least, &most) &&
           SetProcessWorkingSetSize(GetCurrentProcess(), least + bytes, most + bytes);
}

// For the pages that the ends fall in, and for page tables.
enum { LOCK_MARGIN = 1 << 20 };

bool lock_memory(void *memory, size_t bytes) {
    if (!grow_working_set(bytes + LOCK_MARGIN)) return false;
    if (VirtualLock(memory, bytes)) return true;
    grow_working_set(-(int64_t)(bytes + LOCK_MARGIN));
    return false;
}

void unlock_memory(void *memory, size_t bytes) {
    VirtualUnlock(memory, bytes);
    grow_working_set(-(int64_t)(bytes + LOCK_MARGIN));
}

void yield_core(void) { SwitchToThread(); }

#else

#include <sched.h>
#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20 };

void *allocate_aligned(size_t bytes) {
    void *memory;
    return posix_memalign(&memory, CACHE_LINE, bytes) ? NULL : memory;
}

void *allocate_huge(size_t bytes) {
    if (bytes < HUGE_PAGE) return allocate_aligned(bytes);
    void *memory;
    if (posix_memalign(&memory, HUGE_PAGE, bytes)) return NULL;
#ifdef MADV_HUGEPAGE
    madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    return memory;
}

void free_aligned(void *memory) { free(memory); }
bool lock_memory(void *memory, size_t bytes) { return !mlock(memory, bytes); }
void unlock_memory(void *memory, size_t bytes) { munlock(memory, bytes); }
void yield_core(void) { sched_yield(); }

#endif
