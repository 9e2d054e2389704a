// Computes the graphs that emulation.py sends, without ggml, so that it can be built for any CPU.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "buffers.h"
#include "codebooks.h"
#include "plan/pass.h"
#include "variant.h"

enum { MOST_TENSORS = 2048, MOST_THREADS = 16, SLOTS = 4099 };

static struct ggml_type_traits traits[GGML_TYPE_COUNT];
static atomic_bool needed_ggml;

static void read_bytes(void *to, size_t size) {
    if (fread(to, 1, size, stdin) != size) exit(0);
}

static uint64_t read_number(void) {
    uint64_t number;
    read_bytes(&number, sizeof number);
    return number;
}

static void halves_to_floats(const void *in, float *out, int64_t count) {
    for (int64_t i = 0; i < count; i++) out[i] = ((const _Float16 *)in)[i];
}

static void q8_0_to_floats(const void *in, float *out, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        const int8_t *block = (const int8_t *)in + i / 32 * 34;
        out[i] = (float)*(const _Float16 *)block * block[2 + i % 32];
    }
}

static void other_to_floats(const void *in, float *out, int64_t count) {
    needed_ggml = true;
    memset(out, 0, count * sizeof *out);
}

static int compute_stock_nodes(struct ggml_backend *backend, struct ggml_cgraph *graph) {
    return needed_ggml = true;
}

void ggml_abort(const char *file, int line, const char *format, ...) { abort(); }
struct ggml_backend_buffer *ggml_backend_cpu_buffer_from_ptr(void *p, size_t size) { abort(); }
struct ggml_backend *ggml_backend_cpu_init(void) { abort(); }
void ggml_backend_cpu_set_n_threads(struct ggml_backend *backend, int threads) { abort(); }
const struct ggml_type_traits *ggml_get_type_traits(int type) { return &traits[type]; }
size_t ggml_row_size(int type, int64_t n) {
    return traits[type].type_size * n / traits[type].blck_size;
}

const struct ggml_type_traits_cpu *ggml_get_type_traits_cpu(int type) {
    static const struct ggml_type_traits_cpu none;
    return &none;
}

size_t ggml_nbytes(const struct ggml_tensor *t) {
    size_t bytes =
        traits[t->type].type_size + (t->ne[0] / traits[t->type].blck_size - 1) * t->nb[0];
    for (int i = 1; i < 4; i++) bytes += (t->ne[i] - 1) * t->nb[i];
    return bytes;
}

struct job {
    struct ggml_tensor *node;
    int thread, threads;
};

static void *work(void *argument) {
    struct job *job = argument;
    struct ggml_custom_op_params params;
    memcpy(&params, job->node->op_params, sizeof params);
    params.fun(job->node, job->thread, job->threads, params.userdata);
    return NULL;
}

static void compute(struct ggml_cgraph *graph, int threads) {
    static struct ggml_backend solo = {.iface.graph_compute = compute_stock_nodes};
    static struct pass pass = {.solo_backend = &solo};
    if (!plan_pass(&pass, graph, threads, false)) abort();
    for (int i = 0; i < pass.graph.n_nodes && !needed_ggml; i++) {
        pthread_t ids[MOST_THREADS];
        struct job jobs[MOST_THREADS];
        if ((needed_ggml = pass.graph.nodes[i]->op != GGML_OP_CUSTOM)) break;
        for (int t = 0; t < threads; t++) {
            jobs[t] = (struct job){pass.graph.nodes[i], t, threads};
            pthread_create(&ids[t], NULL, work, &jobs[t]);
        }
        for (int t = 0; t < threads; t++) pthread_join(ids[t], NULL);
    }
    finish_pass(&pass);
}

static size_t slot_of(struct ggml_hash_set *set, struct ggml_tensor *t) {
    size_t slot = ((uintptr_t)t >> 4) % set->size;
    while (set->keys[slot] && set->keys[slot] != t) slot = (slot + 1) % set->size;
    set->keys[slot] = t;
    set->used[slot / 32] |= 1u << slot % 32;
    return slot;
}

// In a message, tensors and buffers are numbered from 1, and data is an offset into its buffer.
static void serve_graph(void) {
    static struct ggml_backend_buffer buffers[MOST_TENSORS];
    static struct ggml_tensor tensors[MOST_TENSORS];
    struct ggml_tensor *nodes[MOST_TENSORS], *keys[SLOTS] = {0};
    uint32_t used[SLOTS / 32 + 1] = {0};
    int32_t uses[SLOTS] = {0};
    int threads = read_number(), buffer_count = read_number(), tensor_count = read_number();
    struct ggml_cgraph graph = {.n_nodes = read_number(), .nodes = nodes, .use_counts = uses,
                                .visited_hash_set = {SLOTS, used, keys}};
    for (struct ggml_backend_buffer *b = buffers + 1; b <= buffers + buffer_count; b++) {
        b->buft = read_number() ? &packed_buffer_type : &plain_buffer_type;
        b->usage = read_number();
        b->size = read_number();
        if (posix_memalign(&b->context, CACHE_LINE, b->size)) abort();
        read_bytes(b->context, b->size);
    }
    for (struct ggml_tensor *t = tensors + 1; t <= tensors + tensor_count; t++) {
        read_bytes(t, sizeof *t);
        t->buffer = buffers + (uintptr_t)t->buffer;
        t->data = (char *)t->buffer->context + (uintptr_t)t->data;
        if (t->view_src) t->view_src = tensors + (uintptr_t)t->view_src;
        for (int i = 0; i < GGML_MAX_SRC; i++)
            if (t->src[i]) {
                t->src[i] = tensors + (uintptr_t)t->src[i];
                uses[slot_of(&graph.visited_hash_set, t->src[i])]++;
            }
    }
    for (int i = 0; i < graph.n_nodes; i++) nodes[i] = tensors + 1 + i;
    needed_ggml = false;
    compute(&graph, threads);
    putchar(needed_ggml);
    for (struct ggml_backend_buffer *b = buffers + 1; b <= buffers + buffer_count; b++) {
        fwrite(b->context, 1, b->size, stdout);
        free(b->context);
    }
    fflush(stdout);
}

int main(int count, char **arguments) {
    if (!(variant = runnable_variant(arguments[1]))) return 1;
    read_bytes(&codebooks, sizeof codebooks);
    for (int type = 0; type < GGML_TYPE_COUNT; type++) {
        traits[type].blck_size = read_number();
        traits[type].type_size = read_number();
        traits[type].to_float = type == GGML_TYPE_F16    ? halves_to_floats
                                : type == GGML_TYPE_Q8_0 ? q8_0_to_floats
                                                         : other_to_floats;
    }
    for (;;) serve_graph();
}
