#include "thread_pool.h"

#include "system.h"

enum {
    // Helping everyone would cost threads squared cache misses at the end of each step.
    NEIGHBOURS_HELPED = 3,
    // A longer wait means that the awaited thread has lost its core, perhaps to this one.
    SPINS_BEFORE_YIELDING = 4000,
};

static void turn_to(struct queue *queue, int thread) {
    const struct worker *worker = queue->worker;
    queue->share = share_of(queue->items, thread, worker->threads);
    queue->claimed = &worker->pool->states[thread].claimed[worker->self->parity][queue->index];
}

// Levels alternate between two sets of counters, so the idle one can be reset without a barrier.
void start_level(const struct worker *worker) {
    struct thread_state *self = worker->self;
    for (int i = 0; i < self->queues_opened; i++)
        atomic_store_explicit(&self->claimed[self->parity][i], 0, memory_order_relaxed);
    self->parity ^= 1;
    self->queues_opened = 0;
}

struct queue open_queue(const struct worker *worker, int64_t items) {
    struct queue queue = {.worker = worker, .items = items, .index = worker->self->queues_opened++};
    turn_to(&queue, worker->thread);
    return queue;
}

// Takes a quarter of what is left of a share: few atomic operations, and still an even finish.
static bool take_more(struct queue *queue) {
    int64_t size = queue->share.end - queue->share.begin;
    int64_t left = size - atomic_load_explicit(queue->claimed, memory_order_relaxed);
    if (left <= 0) return false;
    int64_t wanted = divide_up(left, 4);
    int64_t first = atomic_fetch_add_explicit(queue->claimed, wanted, memory_order_relaxed);
    if (first >= size) return false;
    queue->held = (struct range){queue->share.begin + first,
                                 queue->share.begin + smaller(first + wanted, size)};
    return true;
}

bool claim(struct queue *queue, int64_t *item) {
    const struct worker *worker = queue->worker;
    while (queue->held.begin == queue->held.end && !take_more(queue)) {
        if (++queue->helped > smaller(NEIGHBOURS_HELPED, worker->threads - 1)) return false;
        turn_to(queue, (worker->thread + queue->helped) % worker->threads);
    }
    *item = queue->held.begin++;
    return true;
}

static bool fetch_ahead(struct thread_state *self) {
    if (self->ahead_bytes <= 0) return false;
    for (int i = 0; i < STREAMS; i++)
        __builtin_prefetch(self->ahead.first + i * self->ahead.apart, 0, 2);
    self->ahead.first += CACHE_LINE;
    self->ahead_bytes -= CACHE_LINE;
    return true;
}

static void relax(void) {
#ifdef __aarch64__
    __asm__ volatile("yield");
#else
    __builtin_ia32_pause();
#endif
}

// OpenMP's barrier makes a system call each time, and a pass has hundreds.
void barrier(const struct worker *worker) {
    if (worker->threads == 1) return;
    struct thread_pool *pool = worker->pool;
    unsigned generation = atomic_load_explicit(&pool->generation, memory_order_relaxed);
    if (atomic_fetch_add_explicit(&pool->arrived, 1, memory_order_acq_rel) == worker->threads - 1) {
        atomic_store_explicit(&pool->arrived, 0, memory_order_relaxed);
        atomic_store_explicit(&pool->generation, generation + 1, memory_order_release);
        return;
    }
    int spins = 0;
    while (atomic_load_explicit(&pool->generation, memory_order_acquire) == generation) {
        if (fetch_ahead(worker->self)) continue;
        if (spins == SPINS_BEFORE_YIELDING) {
            yield_core();
        } else {
            spins++;
            relax();
        }
    }
}
