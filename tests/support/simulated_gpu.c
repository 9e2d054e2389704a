// A ggml back end with the costs of a discrete GPU. simulated_gpu.py describes it.
//
// All work is done at once, and its price is added to a clock. Only waiting for the device takes
// that time, so the host can work beside it as it does beside a real one.
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "ggml-backend-impl.h"
#include "ggml-cpu.h"
#include "ggml-impl.h"

// As in CUDA's, Vulkan's and Metal's back ends.
enum { OFFLOADED_ROWS = 32 };

// A mapped file, so that another process can set and read it. `Card` has the same members.
static struct {
    int64_t memory, skips_arithmetic;
    double link_rate, memory_rate, product_rate;
    char broken[64];
    int64_t allocated, uploaded, uploaded_experts, uploaded_pageable, downloaded, splits, waits;
} *card;

static struct ggml_backend_reg registration;
static struct ggml_backend_device device;
static struct ggml_backend_buffer_type device_memory, pinned_memory;
static struct pinned { const char *start, *end; struct pinned *next; } *pinned_ranges;
static double busy_until;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static double seconds(double amount, double rate) { return rate ? amount / rate : 0; }
static void spend(double time) { busy_until = MAX(busy_until, now()) + time; }

static void wait_until(double time) {
    card->waits++;
    double left = time - now();
    if (left > 0) usleep(left * 1e6);
}

// Without arithmetic only integers are stored, since llama.cpp reads the experts' ids back.
static bool is_stored(const struct ggml_tensor *t) {
    return !card->skips_arithmetic || t->type == GGML_TYPE_I32;
}

static bool is_broken(const struct ggml_tensor *t) {
    return *card->broken && strstr((t->view_src ? t->view_src : t)->name, card->broken);
}

static void store(struct ggml_tensor *t, const void *data, size_t offset, size_t size) {
    if (is_broken(t)) memset((char *)t->data + offset, 0, size);
    else if (is_stored(t)) memcpy((char *)t->data + offset, data, size);
}

static void upload(ggml_backend_t _, struct ggml_tensor *t, const void *data, size_t offset,
                   size_t size) {
    struct pinned *range = pinned_ranges;
    while (range && !(range->start <= (char *)data && (char *)data < range->end))
        range = range->next;
    card->uploaded += size;
    if (strstr(t->name, "_exps")) card->uploaded_experts += size;
    if (!range) card->uploaded_pageable += size;
    // A driver copies pageable memory to a pinned buffer first.
    spend(seconds(range ? size : 2 * size, card->link_rate));
    store(t, data, offset, size);
}

static void download(ggml_backend_t _, const struct ggml_tensor *t, void *data, size_t offset,
                     size_t size) {
    card->downloaded += size;
    spend(seconds(size, card->link_rate));
    if (is_stored(t)) memcpy(data, (char *)t->data + offset, size);
    else memset(data, 0, size);
}

static bool copy_on_device(ggml_backend_t from, ggml_backend_t to, const struct ggml_tensor *source,
                           struct ggml_tensor *t) {
    if (source->buffer->buft != &device_memory || t->buffer->buft != &device_memory) return false;
    spend(seconds(2 * ggml_nbytes(t), card->memory_rate));
    store(t, source->data, 0, ggml_nbytes(t));
    return true;
}

// Buffers

static void set_tensor(ggml_backend_buffer_t _, struct ggml_tensor *t, const void *data,
                       size_t offset, size_t size) {
    upload(NULL, t, data, offset, size);
    wait_until(busy_until);
}

static void get_tensor(ggml_backend_buffer_t _, const struct ggml_tensor *t, void *data,
                       size_t offset, size_t size) {
    download(NULL, t, data, offset, size);
    wait_until(busy_until);
}

static bool copy_tensor(ggml_backend_buffer_t _, const struct ggml_tensor *source,
                        struct ggml_tensor *t) {
    return copy_on_device(NULL, NULL, source, t);
}

static void clear(ggml_backend_buffer_t buffer, uint8_t value) {
    if (!card->skips_arithmetic) memset(buffer->context, value, buffer->size);
}

static void free_buffer(ggml_backend_buffer_t buffer) {
    if (buffer->buft == &device_memory) card->allocated -= buffer->size;
    for (struct pinned **link = &pinned_ranges, *range; (range = *link); link = &range->next) {
        if (range->start != buffer->context) continue;
        *link = range->next;
        free(range);
        break;
    }
    munmap(buffer->context, buffer->size);
}

static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    if (type == &device_memory && card->allocated + (int64_t)size > card->memory) return NULL;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (memory == MAP_FAILED) return NULL;
    ggml_backend_buffer_t buffer = ggml_backend_cpu_buffer_from_ptr(memory, size);
    buffer->buft = type;
    buffer->iface.free_buffer = free_buffer;
    if (type == &pinned_memory) {
        struct pinned *range = malloc(sizeof *range);
        *range = (struct pinned){memory, memory + size, pinned_ranges};
        pinned_ranges = range;
        return buffer;
    }
    card->allocated += size;
    buffer->iface.set_tensor = set_tensor;
    buffer->iface.get_tensor = get_tensor;
    buffer->iface.cpy_tensor = copy_tensor;
    buffer->iface.clear = clear;
    return buffer;
}

static const char *type_name(ggml_backend_buffer_type_t type) { return type->context; }
static size_t alignment(ggml_backend_buffer_type_t _) { return 32; }
static bool is_host(ggml_backend_buffer_type_t type) { return type == &pinned_memory; }

// Graphs

static double price(const struct ggml_tensor *node) {
    const struct ggml_tensor *first = node->src[0];
    double bytes = 2 * ggml_nbytes(node), products = 0;
    if (node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID) {
        int64_t matrices = node->src[2] ? ggml_nelements(node->src[2]) : first->ne[2];
        bytes = first->nb[2] * MIN(matrices, first->ne[2]);
        products = (double)first->ne[0] * ggml_nelements(node);
    } else if (node->op == GGML_OP_FLASH_ATTN_EXT) {
        bytes = 2 * ggml_nbytes(node->src[1]);
        products = 2.0 * ggml_nelements(first) * node->src[1]->ne[1];
    } else if (node->op == GGML_OP_SET_ROWS) {
        bytes = 2 * ggml_nbytes(first);
    }
    return MAX(seconds(bytes, card->memory_rate), seconds(products, card->product_rate));
}

// Each row gets distinct indices, all equally likely.
static void rank_at_random(struct ggml_tensor *node) {
    static unsigned seed;
    int64_t count = node->src[0]->ne[0];
    int32_t *order = malloc(count * sizeof *order), *out = node->data;
    for (int64_t i = 0; i < count; i++) order[i] = i;
    for (int64_t row = 0; row < ggml_nrows(node); row++)
        for (int64_t i = 0; i < node->ne[0]; i++) {
            int64_t other = i + rand_r(&seed) % (count - i);
            int32_t chosen = *out++ = order[other];
            order[other] = order[i];
            order[i] = chosen;
        }
    free(order);
}

static enum ggml_status compute(ggml_backend_t backend, struct ggml_cgraph *graph) {
    card->splits++;
    for (int i = 0; i < graph->n_nodes; i++) {
        struct ggml_tensor *node = graph->nodes[i];
        if (ggml_op_is_empty(node->op) || ggml_is_empty(node)) continue;
        spend(price(node));
        if (!card->skips_arithmetic || !is_stored(node)) continue;
        struct ggml_cgraph alone = *graph;
        alone.nodes += i;
        alone.n_nodes = 1;
        if (node->op == GGML_OP_ARGSORT || node->op == GGML_OP_TOP_K) rank_at_random(node);
        else ggml_backend_graph_compute(backend->context, &alone);
    }
    if (card->skips_arithmetic) return GGML_STATUS_SUCCESS;
    enum ggml_status status = ggml_backend_graph_compute(backend->context, graph);
    for (int i = 0; i < graph->n_nodes; i++) {
        struct ggml_tensor *node = graph->nodes[i];
        if (node->op == GGML_OP_SET_ROWS && is_broken(node))
            memset(node->data, 0, ggml_nbytes(node));
    }
    return status;
}

static const char *backend_name(ggml_backend_t _) { return "SIM0"; }
static void synchronize(ggml_backend_t _) { wait_until(busy_until); }

static void record_event(ggml_backend_t _, ggml_backend_event_t event) {
    *(double *)event->context = busy_until;
}

// There is one queue, so what was recorded comes first anyway.
static void queue_behind_event(ggml_backend_t _, ggml_backend_event_t event) {}

static void free_backend(ggml_backend_t backend) {
    ggml_backend_free(backend->context);
    free(backend);
}

// The device

static ggml_backend_t new_backend(ggml_backend_dev_t _, const char *params) {
    static ggml_guid guid = "simulated GPU";
    ggml_backend_t backend = malloc(sizeof *backend), cpu = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(cpu, 1);
    struct ggml_backend_i functions = {
        .get_name = backend_name, .free = free_backend, .set_tensor_async = upload,
        .get_tensor_async = download, .cpy_tensor_async = copy_on_device,
        .synchronize = synchronize, .graph_compute = compute, .event_record = record_event,
        .event_wait = queue_behind_event};
    *backend = (struct ggml_backend){&guid, functions, &device, cpu};
    return backend;
}

static const char *device_name(ggml_backend_dev_t _) { return "SIM0"; }
static const char *description(ggml_backend_dev_t _) { return "Simulated GPU"; }
static ggml_backend_buffer_type_t own_type(ggml_backend_dev_t _) { return &device_memory; }
static ggml_backend_buffer_type_t host_type(ggml_backend_dev_t _) { return &pinned_memory; }

static enum ggml_backend_dev_type kind(ggml_backend_dev_t _) {
    return GGML_BACKEND_DEVICE_TYPE_GPU;
}

static void get_memory(ggml_backend_dev_t _, size_t *free, size_t *total) {
    *free = card->memory - card->allocated;
    *total = card->memory;
}

static void get_props(ggml_backend_dev_t self, struct ggml_backend_dev_props *props) {
    *props = (struct ggml_backend_dev_props){
        .name = device_name(self), .description = description(self), .type = kind(self),
        .caps = {.async = true, .host_buffer = true, .events = true, .mmap_support = true}};
    get_memory(self, &props->memory_free, &props->memory_total);
}

static bool supports_op(ggml_backend_dev_t _, const struct ggml_tensor *node) {
    return ggml_backend_dev_supports_op(ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0), node);
}

static bool supports_type(ggml_backend_dev_t _, ggml_backend_buffer_type_t type) {
    return type == &device_memory;
}

static bool offloads(ggml_backend_dev_t _, const struct ggml_tensor *node) {
    if (node->op == GGML_OP_MUL_MAT) return node->ne[1] >= OFFLOADED_ROWS;
    if (node->op == GGML_OP_MUL_MAT_ID) return node->ne[2] >= OFFLOADED_ROWS;
    return node->op != GGML_OP_GET_ROWS && ggml_nrows(node) >= OFFLOADED_ROWS;
}

static ggml_backend_event_t new_event(ggml_backend_dev_t self) {
    ggml_backend_event_t event = malloc(sizeof *event);
    *event = (struct ggml_backend_event){self, calloc(1, sizeof(double))};
    return event;
}

static void free_event(ggml_backend_dev_t _, ggml_backend_event_t event) {
    free(event->context);
    free(event);
}

static void wait_for_event(ggml_backend_dev_t _, ggml_backend_event_t event) {
    wait_until(*(double *)event->context);
}

static const char *registration_name(ggml_backend_reg_t _) { return "SIM"; }
static size_t device_count(ggml_backend_reg_t _) { return 1; }
static ggml_backend_dev_t get_device(ggml_backend_reg_t _, size_t index) { return &device; }

ggml_backend_reg_t ggml_backend_init(void) {
    const char *path = getenv("FOREDRAFT_SIMULATED_GPU");
    int file = path ? open(path, O_RDWR) : -1;
    if (file < 0) return NULL;
    card = mmap(NULL, sizeof *card, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    struct ggml_backend_buffer_type_i memory = {
        .get_name = type_name, .alloc_buffer = allocate, .get_alignment = alignment,
        .is_host = is_host};
    device_memory = (struct ggml_backend_buffer_type){memory, &device, "SIM0"};
    pinned_memory = (struct ggml_backend_buffer_type){memory, &device, "SIM_Host"};
    device = (struct ggml_backend_device){
        {.get_name = device_name, .get_description = description, .get_memory = get_memory,
         .get_type = kind, .get_props = get_props, .init_backend = new_backend,
         .get_buffer_type = own_type, .get_host_buffer_type = host_type,
         .supports_op = supports_op, .supports_buft = supports_type, .offload_op = offloads,
         .event_new = new_event, .event_free = free_event, .event_synchronize = wait_for_event},
        &registration};
    registration = (struct ggml_backend_reg){
        GGML_BACKEND_API_VERSION, {registration_name, device_count, get_device}};
    return &registration;
}
