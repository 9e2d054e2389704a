// The library's entry points, and a ggml back end that wraps the stock CPU one and takes its place.
//
// An accelerator beside the CPU would not do. llama.cpp pins each layer's norms to the CPU device,
// which splits the graph several times a layer, and it turns off automatic flash attention and
// per-sequence cell lists when attention runs on any other device.
#include <stdio.h>
#include <stdlib.h>

#include "buffers.h"
#include "cell_sizes.h"
#include "codebooks.h"
#include "matmul.h"
#include "outputs.h"
#include "plan/pass.h"
#include "variant.h"

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

enum { MOST_BUFFER_TYPES = 8 };

// Shares the stock back end's identity and context, so ggml's own setters work on it.
struct backend {
    struct ggml_backend base;
    struct ggml_backend *stock;
    int threads;
    struct pass pass;
};

static bool invariant;
static atomic_bool has_computed, depended_on_batch, has_variance;
static char variance[96];

static struct ggml_backend_reg registration;
static struct ggml_backend_device device, *stock_device;
static struct ggml_backend_buffer_type *weight_buffer_types[MOST_BUFFER_TYPES + 1];

static void note_variance(struct variance found) {
    depended_on_batch = true;
    if (has_variance) return;
    snprintf(variance, sizeof variance, "%s with %s%s", ggml_op_name(found.op), found.cause,
             found.is_type ? " weights" : "");
    has_variance = true;
}

static int compute(struct ggml_backend *base, struct ggml_cgraph *graph) {
    struct backend *backend = (struct backend *)base;
    struct pass *pass = &backend->pass;
    int status = GGML_STATUS_ALLOC_FAILED;
    if (plan_pass(pass, graph, backend->threads, invariant)) {
        status = backend->stock->iface.graph_compute(backend->stock, &pass->graph);
        if (!status) status = pass->status;
        if (pass->variance.op) note_variance(pass->variance);
        has_computed = true;
    }
    finish_pass(pass);
    return status;
}

static void set_threads(struct ggml_backend *base, int threads) {
    ((struct backend *)base)->threads = threads > 0 ? threads : GGML_DEFAULT_N_THREADS;
    ggml_backend_cpu_set_n_threads(base, ((struct backend *)base)->threads);
}

static void free_backend(struct ggml_backend *base) {
    struct backend *backend = (struct backend *)base;
    struct ggml_backend *solo = backend->pass.solo_backend;
    if (backend->stock) backend->stock->iface.free(backend->stock);
    if (solo) solo->iface.free(solo);
    free_pass(&backend->pass);
    free(backend);
}

static struct ggml_backend *new_backend(struct ggml_backend_device *self, const char *params) {
    struct backend *backend = calloc(1, sizeof *backend);
    if (!backend) return NULL;
    backend->stock = stock_device->iface.init_backend(stock_device, params);
    backend->pass.solo_backend = stock_device->iface.init_backend(stock_device, params);
    if (!backend->stock || !backend->pass.solo_backend) {
        free_backend(&backend->base);
        return NULL;
    }
    ggml_backend_cpu_set_n_threads(backend->pass.solo_backend, 1);
    backend->base = *backend->stock;
    backend->base.device = self;
    backend->base.iface.free = free_backend;
    backend->base.iface.graph_compute = compute;
    backend->base.iface.graph_plan_create = NULL;
    set_threads(&backend->base, GGML_DEFAULT_N_THREADS);
    return &backend->base;
}

static bool supports_op(struct ggml_backend_device *self, const struct ggml_tensor *node) {
    // llama.cpp asks where to put a weight by showing it in a buffer that is not yet marked as
    // weights. Once it is, any use of it can be served.
    for (int i = 0; i < GGML_MAX_SRC; i++)
        if (node->src[i] && is_packed(node->src[i]) && !is_weights(node->src[i]))
            return i == 0 && can_use_packed(node);
    return stock_device->iface.supports_op(stock_device, node);
}

static bool supports_buffer_type(struct ggml_backend_device *self,
                                 struct ggml_backend_buffer_type *type) {
    return type == &packed_buffer_type || stock_device->iface.supports_buft(stock_device, type);
}

static struct ggml_backend_buffer_type *default_buffer_type(struct ggml_backend_device *self) {
    return &plain_buffer_type;
}

static struct ggml_backend_buffer_type **extra_buffer_types(struct ggml_backend_device *self) {
    return weight_buffer_types;
}

static struct ggml_backend_device *get_device(struct ggml_backend_reg *self, size_t index) {
    return &device;
}

static void *get_proc_address(struct ggml_backend_reg *self, const char *name) {
    if (!strcmp(name, "ggml_backend_set_n_threads")) return set_threads;
    if (!strcmp(name, "ggml_backend_dev_get_extra_bufts")) return extra_buffer_types;
    return stock_device->reg->iface.get_proc_address(stock_device->reg, name);
}

// Types that are not packed here keep ggml's own repacking, unless its rounding is unwanted.
static void list_weight_buffer_types(void) {
    struct ggml_backend_buffer_type **(*list_stock)(struct ggml_backend_device *) =
        stock_device->reg->iface.get_proc_address(stock_device->reg,
                                                  "ggml_backend_dev_get_extra_bufts");
    struct ggml_backend_buffer_type **stock = list_stock(stock_device);
    int count = 0;
    weight_buffer_types[count++] = &packed_buffer_type;
    while (!invariant && *stock && count < MOST_BUFFER_TYPES)
        weight_buffer_types[count++] = *stock++;
    weight_buffer_types[count] = NULL;
}

// Some back ends, such as OpenVINO's, compute in place in any host memory.
static bool is_memory_shared(void) {
    for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
        struct ggml_backend_device *other = ggml_backend_dev_get(i);
        if (other->iface.get_type(other) != GGML_BACKEND_DEVICE_TYPE_CPU &&
            other->iface.supports_buft(other, &plain_buffer_type))
            return true;
    }
    return false;
}

EXPORT bool foredraft_can_run(const char *name) { return runnable_variant(name) != NULL; }

// A second line of defence after the version numbers: ggml renumbers its operations freely.
EXPORT bool foredraft_matches_ggml(void) {
    return ggml_backend_cpu_reg()->api_version == GGML_BACKEND_API_VERSION &&
           !strcmp(ggml_op_name(GGML_OP_MUL_MAT), "MUL_MAT") &&
           !strcmp(ggml_op_name(GGML_OP_FLASH_ATTN_EXT), "FLASH_ATTN_EXT") &&
           !strcmp(ggml_op_name(GGML_OP_CUSTOM), "CUSTOM");
}

// Chooses the variant, forgets earlier passes, and returns the device. NULL if it cannot run here.
EXPORT struct ggml_backend_device *foredraft_configure(const char *name, bool want_invariant) {
    if (!runnable_variant(name)) return NULL;
    variant = runnable_variant(name);
    invariant = want_invariant;
    has_computed = depended_on_batch = has_variance = false;
    read_codebooks();

    struct ggml_backend_reg *stock = ggml_backend_cpu_reg();
    stock_device = stock->iface.get_device(stock, 0);
    registration = *stock;
    registration.iface.get_device = get_device;
    registration.iface.get_proc_address = get_proc_address;
    device = *stock_device;
    device.reg = &registration;
    device.iface.init_backend = new_backend;
    device.iface.get_buffer_type = default_buffer_type;
    device.iface.supports_op = supports_op;
    device.iface.supports_buft = supports_buffer_type;
    packed_buffer_type.device = plain_buffer_type.device = &device;
    has_foreign_writer = is_memory_shared();
    list_weight_buffer_types();
    return &device;
}

// Makes the configured device llama.cpp's CPU, or puts the stock one back.
EXPORT void foredraft_install(bool ours) {
    ggml_backend_unload(ours ? ggml_backend_cpu_reg() : &registration);
    ggml_backend_register(ours ? &registration : ggml_backend_cpu_reg());
}

EXPORT bool foredraft_is_batch_invariant(void) { return has_computed && !depended_on_batch; }

// The first node since the last call whose rounding depended on the batch, or NULL.
EXPORT const char *foredraft_take_variance(void) {
    return atomic_exchange(&has_variance, false) ? variance : NULL;
}

EXPORT void foredraft_observe_plans(plan_observer *function) { observer = function; }

EXPORT void foredraft_lock_weights(bool locks) { locks_packed_weights = locks; }

EXPORT void foredraft_pack_threads(int threads) { pack_threads = threads; }

// The caller keeps the panels until its next call.
EXPORT void foredraft_shortlist(const int32_t *panels, int64_t count, int64_t columns) {
    shortlist = (struct shortlist){panels, count, columns};
}

EXPORT const struct llama_sampler_i *foredraft_graph_pruner(void) { return &graph_pruner; }

// The caller keeps the flags until its next call.
EXPORT void foredraft_want_rows(const bool *is_wanted, int64_t count) {
    wanted_rows = (struct wanted_rows){is_wanted, count};
}
