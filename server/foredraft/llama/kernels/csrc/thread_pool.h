// How ggml's threads share a step and wait for each other.
#pragma once

#include <stdatomic.h>

#include "panels.h"

// The queues that may be opened in one level.
enum { MOST_QUEUES = 8 };

// One thread's state during a pass. The claims are on lines of their own, since others read them.
struct thread_state {
    _Alignas(CACHE_LINE) atomic_llong claimed[2][MOST_QUEUES];
    int parity, queues_opened;
    char *scratch;
    // Weights that this thread will need next, which it fetches while it waits.
    struct streams ahead;
    int64_t ahead_bytes;
};

struct thread_pool {
    _Alignas(CACHE_LINE) atomic_int arrived;
    _Alignas(CACHE_LINE) atomic_uint generation;
    _Alignas(CACHE_LINE) struct thread_state states[];
};

// A thread, as a step sees it. A step that runs on one thread sees `threads` as 1.
struct worker {
    struct thread_pool *pool;
    struct thread_state *self;
    int thread, threads;
};

struct range {
    int64_t begin, end;
};

static inline struct range share_of(int64_t items, int thread, int threads) {
    return (struct range){items * thread / threads, items * (thread + 1) / threads};
}

// Hands out items 0 to n - 1 once each. A thread takes its own share in order, which keeps its
// reads sequential, and then helps its neighbours. Every thread must open the queue.
struct queue {
    const struct worker *worker;
    int64_t items;
    int index, helped;
    struct range share, held;
    atomic_llong *claimed;
};

// Every thread calls this after the barrier that ends a level, and before the first level.
void start_level(const struct worker *worker);
struct queue open_queue(const struct worker *worker, int64_t items);
bool claim(struct queue *queue, int64_t *item);
void barrier(const struct worker *worker);
