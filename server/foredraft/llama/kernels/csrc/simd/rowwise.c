// The small operations between a transformer's matmuls. ggml's are right, but several are scalar,
// and each would end a run of steps and cost one of its barriers.
#include "vector.h"

enum { MOST_ROTATED = 512 };

// Visits this worker's rows of `t` in order, without a division for each.
#define FOR_EACH_ROW(at, t, worker)                                                                \
    struct range share = share_of(row_count(t), (worker)->thread, (worker)->threads);              \
    for (struct row_index at = index_of_row(t, share.begin); share.begin++ < share.end;            \
         at = next_row(t, at))

INLINE struct row_index next_row(const struct ggml_tensor *t, struct row_index at) {
    if (++at.i1 < t->ne[1]) return at;
    at.i1 = 0;
    if (++at.i2 < t->ne[2]) return at;
    return (struct row_index){0, 0, at.i3 + 1};
}

INLINE float *row_of(const struct ggml_tensor *t, struct row_index at) {
    return row_at(t, at.i1, at.i2, at.i3);
}

INLINE floats combine(int op, floats a, floats b) {
    if (op == GGML_OP_ADD) return a + b;
    if (op == GGML_OP_MUL) return a * b;
    return a / (splat(1) + exponential(-a)) * b;
}

INLINE void combine_rows(int op, const struct step *step, const struct worker *worker) {
    const struct ggml_tensor *node = step->node, *other = node->src[1];
    const int64_t width = node->ne[0];
    FOR_EACH_ROW(at, node, worker) {
        const float *a = row_of(node->src[0], at);
        const float *b =
            row_at(other, at.i1 % other->ne[1], at.i2 % other->ne[2], at.i3 % other->ne[3]);
        float *out = row_of(node, at);
        for (int64_t i = 0; i < width; i += LANES)
            store(out + i, combine(op, load(a + i), load(b + i)));
    }
}

static void add(const struct step *step, const struct worker *worker) {
    combine_rows(GGML_OP_ADD, step, worker);
}

static void scale(const struct step *step, const struct worker *worker) {
    combine_rows(GGML_OP_MUL, step, worker);
}

static void swiglu(const struct step *step, const struct worker *worker) {
    combine_rows(GGML_OP_GLU, step, worker);
}

static void rms_norm(const struct step *step, const struct worker *worker) {
    const struct ggml_tensor *node = step->node;
    const int64_t width = node->ne[0];
    FOR_EACH_ROW(at, node, worker) {
        const float *in = row_of(node->src[0], at);
        doubles low = V(setzero_pd)(), high = low;
        for (int64_t i = 0; i < width; i += LANES) {
            doubles a = load_widened(in + i), b = load_widened(in + i + DOUBLE_LANES);
            low = V(fmadd_pd)(a, a, low);
            high = V(fmadd_pd)(b, b, high);
        }
        double squares = 0;
        for (int i = 0; i < DOUBLE_LANES; i++) squares += low[i] + high[i];
        floats factor = splat(1 / sqrtf((float)(squares / width) + float_param(node, 0)));
        float *out = row_of(node, at);
        for (int64_t i = 0; i < width; i += LANES) store(out + i, load(in + i) * factor);
    }
}

// For each rotated element, what multiplies it and what multiplies its partner.
struct rotation {
    float own[MOST_ROTATED], partner[MOST_ROTATED];
};

INLINE bool pairs_neighbours(const struct ggml_tensor *node) {
    return node->op_params[2] == GGML_ROPE_TYPE_NORMAL;
}

// The angle is a running product in single precision, as in ggml: a key that ggml shifts in the
// cache has to agree with one rotated here.
static void find_rotation(const struct ggml_tensor *node, int64_t token, struct rotation *out) {
    const int pairs = node->op_params[1] / 2;
    const float *divisors = node->src[2] ? node->src[2]->data : NULL;
    const float ratio = powf(float_param(node, 5), -1.0f / pairs);
    const float stretch = float_param(node, 6), magnitude = float_param(node, 8);
    float angle = index_at(node->src[1], token, 0, 0);
    for (int pair = 0; pair < pairs; pair++, angle *= ratio) {
        float turned = stretch * (divisors ? angle / divisors[pair] : angle);
        int first = pairs_neighbours(node) ? 2 * pair : pair;
        int second = first + (pairs_neighbours(node) ? 1 : pairs);
        float cosine = cosf(turned) * magnitude, sine = sinf(turned) * magnitude;
        out->own[first] = out->own[second] = cosine;
        out->partner[first] = -sine;
        out->partner[second] = sine;
    }
}

INLINE floats rotate(const struct rotation *rotation, int i, floats own, floats partner) {
    return multiply_add(own, load(rotation->own + i), partner * load(rotation->partner + i));
}

static void rope(const struct step *step, const struct worker *worker) {
    const struct ggml_tensor *node = step->node;
    const int rotated = node->op_params[1], half = rotated / 2;
    struct rotation rotation;
    int64_t token = -1;
    FOR_EACH_ROW(at, node, worker) {
        if (at.i2 != token) find_rotation(node, token = at.i2, &rotation);
        const float *in = row_of(node->src[0], at);
        float *out = row_of(node, at);
        for (int i = 0; i < half; i += LANES) {
            floats a = load(in + i), b = load(in + half + i);
            bool swap = pairs_neighbours(node);
            floats a_partner = swap ? V(permute_ps)(a, 0xB1) : b;
            floats b_partner = swap ? V(permute_ps)(b, 0xB1) : a;
            store(out + i, rotate(&rotation, i, a, a_partner));
            store(out + half + i, rotate(&rotation, half + i, b, b_partner));
        }
        for (int64_t i = rotated; i < node->ne[0]; i += LANES) store(out + i, load(in + i));
    }
}

// SET_ROWS into a half-precision cache.
static void store_rows(const struct step *step, const struct worker *worker) {
    const struct ggml_tensor *node = step->node, *source = node->src[0], *cells = node->src[1];
    const int64_t width = source->ne[0];
    FOR_EACH_ROW(at, source, worker) {
        const int64_t *list = row_at(cells, at.i2 % cells->ne[1], at.i3 % cells->ne[2], 0);
        if (list[at.i1] < 0 || list[at.i1] >= node->ne[1])
            ggml_abort(__FILE__, __LINE__, "%s: row out of range", node->name);
        const float *in = row_of(source, at);
        uint16_t *out = row_at(node, list[at.i1], at.i2, at.i3);
        for (int64_t i = 0; i < width; i += LANES) store_halves(out + i, load(in + i));
    }
}

static bool is_plain_rope(const struct ggml_tensor *node) {
    int rotated = node->op_params[1], mode = node->op_params[2], offset = node->op_params[15];
    bool has_yarn = float_param(node, 7) != 0;
    return (mode == GGML_ROPE_TYPE_NORMAL || mode == GGML_ROPE_TYPE_NEOX) && !has_yarn && !offset &&
           rotated % (2 * LANES) == 0 && rotated <= MOST_ROTATED;
}

step_function *VARIANT(rowwise_step)(const struct ggml_tensor *node) {
    const struct ggml_tensor *a = node->src[0], *b = node->src[1];
    if (!a || !has_float_rows(a) || a->ne[0] % LANES) return NULL;
    if (node->op == GGML_OP_SET_ROWS) {
        bool has_plain_list = b->type == GGML_TYPE_I64 && b->nb[0] == sizeof(int64_t);
        return node->type == GGML_TYPE_F16 && has_plain_list && row_count(a) ? store_rows : NULL;
    }
    if (!has_float_rows(node)) return NULL;
    bool is_pair = b && has_float_rows(b) && b->ne[0] == a->ne[0];
    switch (node->op) {
    case GGML_OP_ADD: return is_pair ? add : NULL;
    case GGML_OP_MUL: return is_pair ? scale : NULL;
    case GGML_OP_GLU: return is_pair && node->op_params[0] == GGML_GLU_OP_SWIGLU ? swiglu : NULL;
    case GGML_OP_RMS_NORM: return rms_norm;
    case GGML_OP_ROPE: return is_plain_rope(node) ? rope : NULL;
    default: return NULL;
    }
}
