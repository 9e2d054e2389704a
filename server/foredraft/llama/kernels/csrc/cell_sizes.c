#include "cell_sizes.h"

// A tensor does not say how many heads it has, so there is room for heads as narrow as this.
enum { NARROWEST_HEAD = 64 };

bool has_foreign_writer;

// Only its name tells llama.cpp's cache from other tensors as it is allocated.
static enum role role_by_name(const struct ggml_tensor *t) {
    if (has_foreign_writer || t->type != GGML_TYPE_F16 || t->op != GGML_OP_NONE) return 0;
    if (strncmp(t->name, "cache_", strlen("cache_"))) return 0;
    return strstr(t->name, "k_l") ? KEYS : strstr(t->name, "v_l") ? VALUES : 0;
}

// The same share of every cache, which is what the fitter expects.
size_t cell_sizes_bytes(const struct ggml_tensor *t) {
    const enum role role = role_by_name(t);
    return role ? element_count(t) / NARROWEST_HEAD * size_bytes(role) : 0;
}

// [head][cell]
static char *entry_of(const struct ggml_tensor *cache, int64_t head, int64_t cell) {
    const int64_t cells = row_count(cache);
    return (char *)cache->data + cells * cache->nb[1] +
           (head * cells + cell) * size_bytes(cache->flags & (KEYS | VALUES));
}

void start_cell_sizes(struct ggml_tensor *t) {
    if (!cell_sizes_bytes(t)) return;
    t->flags |= role_by_name(t);
    memset(entry_of(t, 0, 0), 0, cell_sizes_bytes(t));
}

// A tensor that is no operation has no other use for its parameters.
static int claimed_heads(const struct ggml_tensor *cache) { return cache->op_params[0]; }

// Whether attention's view is of whole cells, cut into heads. Latent attention's values are not.
static bool can_keep_sizes(const struct ggml_tensor *view, enum role role) {
    const struct ggml_tensor *cache = storage_of(view);
    const size_t cell = cache->nb[1];
    return cache->flags & role && view->ne[0] >= NARROWEST_HEAD &&
           view->ne[0] * view->ne[2] == cache->ne[0] && view->nb[1] == cell &&
           (view->ne[2] == 1 || view->nb[2] * view->ne[2] == cell) && view->nb[3] % cell == 0 &&
           view->view_offs % cell == 0;
}

static bool claim(const struct ggml_tensor *view, enum role role) {
    if (can_keep_sizes(view, role) && !has_cell_sizes(view))
        ((struct ggml_tensor *)storage_of(view))->op_params[0] = view->ne[2];
    return cell_sizes_of(view, role, view->data);
}

bool claim_cell_sizes(const struct ggml_tensor *attention) {
    const bool in_keys = claim(attention->src[1], KEYS);
    return claim(attention->src[2], VALUES) && in_keys;
}

bool has_cell_sizes(const struct ggml_tensor *t) {
    return storage_of(t)->flags & (KEYS | VALUES) && claimed_heads(storage_of(t));
}

void *cell_sizes_of(const struct ggml_tensor *view, enum role role, const void *head) {
    const struct ggml_tensor *cache = storage_of(view);
    if (!can_keep_sizes(view, role) || claimed_heads(cache) != view->ne[2]) return NULL;
    const size_t at = (const char *)head - (const char *)cache->data, cell = cache->nb[1];
    return entry_of(cache, at % cell * view->ne[2] / cell, at / cell);
}

void forget_cell_sizes(const struct ggml_tensor *t, const void *written, size_t bytes) {
    if (!has_cell_sizes(t)) return;
    const struct ggml_tensor *cache = storage_of(t);
    const size_t at = (const char *)written - (const char *)cache->data;
    const int64_t first = at / cache->nb[1], end = divide_up(at + bytes, cache->nb[1]);
    for (int head = 0; head < claimed_heads(cache); head++) {
        char *entry = entry_of(cache, head, first);
        memset(entry, 0, entry_of(cache, head, end) - entry);
    }
}
