#include "buffers.h"

#include "cell_sizes.h"
#include "panels.h"
#include "system.h"

bool locks_packed_weights;

static void free_buffer(struct ggml_backend_buffer *buffer) { free_aligned(buffer->context); }

static void free_locked_buffer(struct ggml_backend_buffer *buffer) {
    unlock_memory(buffer->context, buffer->size);
    free_buffer(buffer);
}

static int init_plain(struct ggml_backend_buffer *buffer, struct ggml_tensor *t) {
    start_cell_sizes(t);
    return GGML_STATUS_SUCCESS;
}

static void set_plain(struct ggml_backend_buffer *buffer, struct ggml_tensor *t, const void *data,
                      size_t offset, size_t size) {
    forget_cell_sizes(t, memcpy((char *)t->data + offset, data, size), size);
}

static void fill_plain(struct ggml_backend_buffer *buffer, struct ggml_tensor *t, uint8_t value,
                       size_t offset, size_t size) {
    forget_cell_sizes(t, memset((char *)t->data + offset, value, size), size);
}

// Huge pages matter most to attention, where each cell of the KV cache is on another small page.
static struct ggml_backend_buffer *allocate_plain(struct ggml_backend_buffer_type *type,
                                                  size_t size) {
    void *memory = allocate_huge(size);
    if (!memory) return NULL;
    struct ggml_backend_buffer *buffer = ggml_backend_cpu_buffer_from_ptr(memory, size);
    buffer->buft = type;
    // No other function is inherited, since one that writes would not forget the cells' sizes.
    buffer->iface = (struct ggml_backend_buffer_i){.free_buffer = free_buffer,
                                                   .get_base = buffer->iface.get_base,
                                                   .init_tensor = init_plain,
                                                   .memset_tensor = fill_plain,
                                                   .set_tensor = set_plain,
                                                   .get_tensor = buffer->iface.get_tensor,
                                                   .clear = buffer->iface.clear};
    return buffer;
}

static void set_packed(struct ggml_backend_buffer *buffer, struct ggml_tensor *t, const void *data,
                       size_t offset, size_t size) {
    if (t->view_src || offset || size != ggml_nbytes(t))
        ggml_abort(__FILE__, __LINE__, "packed tensor %s can only be written whole", t->name);
    pack_tensor(t, data);
}

static void get_packed(struct ggml_backend_buffer *buffer, const struct ggml_tensor *t, void *data,
                       size_t offset, size_t size) {
    if (t->view_src || offset % t->nb[1] || size % t->nb[1])
        ggml_abort(__FILE__, __LINE__, "packed tensor %s can only be read by rows", t->name);
    unpack_rows(t, offset / t->nb[1], size / t->nb[1], data);
}

static struct ggml_backend_buffer *allocate_packed(struct ggml_backend_buffer_type *type,
                                                   size_t size) {
    struct ggml_backend_buffer *buffer = allocate_plain(type, size);
    if (!buffer) return NULL;
    // A failure leaves them swappable, which the loader finds out and reports.
    if (locks_packed_weights && lock_memory(buffer->context, size))
        buffer->iface.free_buffer = free_locked_buffer;
    buffer->iface.set_tensor = set_packed;
    buffer->iface.get_tensor = get_packed;
    buffer->iface.init_tensor = NULL;
    buffer->iface.memset_tensor = NULL;
    return buffer;
}

static const char *type_name(struct ggml_backend_buffer_type *type) { return type->context; }
static size_t alignment(struct ggml_backend_buffer_type *type) { return CACHE_LINE; }
static bool is_host(struct ggml_backend_buffer_type *type) { return type == &plain_buffer_type; }

static size_t packed_size(struct ggml_backend_buffer_type *type, const struct ggml_tensor *t) {
    return packed_bytes(t);
}

static size_t plain_size(struct ggml_backend_buffer_type *type, const struct ggml_tensor *t) {
    return ggml_nbytes(t) + cell_sizes_bytes(t);
}

struct ggml_backend_buffer_type packed_buffer_type = {
    .iface = {.get_name = type_name,
              .alloc_buffer = allocate_packed,
              .get_alignment = alignment,
              .get_alloc_size = packed_size,
              .is_host = is_host},
    .context = "CPU_Panels",
};

struct ggml_backend_buffer_type plain_buffer_type = {
    .iface = {.get_name = type_name,
              .alloc_buffer = allocate_plain,
              .get_alignment = alignment,
              .get_alloc_size = plain_size,
              .is_host = is_host},
    .context = "CPU_Huge",
};
