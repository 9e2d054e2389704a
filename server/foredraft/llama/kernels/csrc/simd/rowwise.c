// The small operations between a transformer's matmuls. ggml's are right, but several are scalar,
// and each would end a run of steps and cost one of its barriers.
#include "../cell_sizes.h"
#include "vector.h"

enum { MOST_ROTATED = 512 };

// Visits this worker's rows of `t` in order, without a division for each.
#define FOR_EACH_ROW(at, t, worker)                                                                \
    struct range share = share_of(row_count(t), (worker)->thread, (worker)->threads);              \
    for (struct row_index at = index_of_row(t, share.begin); share.begin++ < share.end;            \
         at = next_row(t, at))

INLINE int64_t wrap(int64_t i, int64_t size) { return i < size ? i : size == 1 ? 0 : i % size; }

INLINE float *row_of(const struct ggml_tensor *t, struct row_index at) {
    return row_at(t, at.i1, at.i2, at.i3);
}

enum operation { ADD, MULTIPLY, MULTIPLY_BY_ROW, SWIGLU, SCALE, SILU, SIGMOID };

INLINE void map_rows(enum operation operation, const struct step *step,
                     const struct worker *worker) {
    const struct ggml_tensor *node = step->node, *other = node->src[1];
    const int64_t width = node->ne[0];
    const floats factor = splat(float_param(node, 0)), bias = splat(float_param(node, 1));
    FOR_EACH_ROW(at, node, worker) {
        const float *a = row_of(node->src[0], at), *b = a;
        if (operation <= SWIGLU)
            b = row_at(other, wrap(at.i1, other->ne[1]), wrap(at.i2, other->ne[2]),
                       wrap(at.i3, other->ne[3]));
        float *out = row_of(node, at), first = *b;
        for (int64_t i = 0; i < width; i += LANES) {
            floats x = load(a + i);
            switch (operation) {
            case ADD: x += load(b + i); break;
            case MULTIPLY: x *= load(b + i); break;
            case MULTIPLY_BY_ROW: x *= first; break;
            case SWIGLU: x = silu(x) * load(b + i); break;
            case SCALE: x = multiply_add(x, factor, bias); break;
            case SILU: x = silu(x); break;
            case SIGMOID: x = sigmoid(x); break;
            }
            store(out + i, x);
        }
    }
}

#define DEFINE_MAP(name, OPERATION)                                                                \
    static void name(const struct step *step, const struct worker *worker) {                       \
        map_rows(OPERATION, step, worker);                                                         \
    }

DEFINE_MAP(add_rows, ADD)
DEFINE_MAP(multiply_rows, MULTIPLY)
DEFINE_MAP(multiply_by_row, MULTIPLY_BY_ROW)
DEFINE_MAP(swiglu_rows, SWIGLU)
DEFINE_MAP(scale_rows, SCALE)
DEFINE_MAP(silu_rows, SILU)
DEFINE_MAP(sigmoid_rows, SIGMOID)

static void rms_norm(const struct step *step, const struct worker *worker) {
    const struct ggml_tensor *node = step->node;
    const int64_t width = node->ne[0];
    FOR_EACH_ROW(at, node, worker) {
        const float *in = row_of(node->src[0], at);
        floats sums[4] = {0};
        for (int64_t i = 0; i < width; i += 4 * LANES)
            UNROLLED for (int v = 0; v < 4; v++) {
                floats x = i + v * LANES < width ? load(in + i + v * LANES) : splat(0);
                sums[v] = multiply_add(x, x, sums[v]);
            }
        float squares = fold_lanes(SUM, (sums[0] + sums[1]) + (sums[2] + sums[3]));
        floats factor = splat(1 / sqrtf(squares / width + float_param(node, 0)));
        float *out = row_of(node, at);
        for (int64_t i = 0; i < width; i += LANES) store(out + i, load(in + i) * factor);
    }
}

// Each token's experts (with[0]) times their weights (in), added in order as ggml's nodes would.
void VARIANT(sum_experts)(const struct step *step, const struct worker *worker) {
    const struct ggml_tensor *node = step->node, *experts = step->with[0];
    const int64_t used = experts->ne[1], width = node->ne[0];
    FOR_EACH_ROW(at, node, worker) {
        const float *weights = (const float *)step->in->data + at.i1 * used;
        const float *first = row_at(experts, 0, at.i1, 0);
        float *out = row_of(node, at);
        for (int64_t i = 0; i < width; i += LANES) store(out + i, load(first + i) * weights[0]);
        for (int64_t expert = 1; expert < used; expert++) {
            const float *in = row_at(experts, expert, at.i1, 0), weight = weights[expert];
            for (int64_t i = 0; i < width; i += LANES)
                store(out + i, load(out + i) + load(in + i) * weight);
        }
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
            floats a_partner = swap ? swap_neighbours(a) : b;
            floats b_partner = swap ? swap_neighbours(b) : a;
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
        forget_cell_sizes(node, out, width * sizeof *out);
    }
}

// A CPY to half precision. An encoder makes one of its keys and values, padded to 256 cells.
static void cast_rows(const struct step *step, const struct worker *worker) {
    const struct ggml_tensor *node = step->node;
    FOR_EACH_ROW(at, node, worker) {
        const float *in = row_of(node->src[0], at);
        uint16_t *out = row_at(node, at.i1, at.i2, at.i3);
        for (int64_t i = 0; i < node->ne[0]; i += LANES) store_halves(out + i, load(in + i));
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
    if (node->op == GGML_OP_CPY && node->type == GGML_TYPE_F16) {
        bool is_alike = node->nb[0] == sizeof(uint16_t) && !memcmp(node->ne, a->ne, sizeof a->ne);
        return is_alike ? cast_rows : NULL;
    }
    if (!has_float_rows(node)) return NULL;
    bool is_pair = b && has_float_rows(b) && b->ne[0] == a->ne[0];
    switch (node->op) {
    case GGML_OP_ADD: return is_pair ? add_rows : NULL;
    case GGML_OP_MUL:
        if (is_pair) return multiply_rows;
        return b->type == GGML_TYPE_F32 && b->ne[0] == 1 ? multiply_by_row : NULL;
    case GGML_OP_SCALE: return scale_rows;
    case GGML_OP_UNARY:
        if (node->op_params[0] == GGML_UNARY_OP_SILU) return silu_rows;
        return node->op_params[0] == GGML_UNARY_OP_SIGMOID ? sigmoid_rows : NULL;
    case GGML_OP_GLU:
        return is_pair && node->op_params[0] == GGML_GLU_OP_SWIGLU ? swiglu_rows : NULL;
    case GGML_OP_RMS_NORM: return rms_norm;
    case GGML_OP_ROPE: return is_plain_rope(node) ? rope : NULL;
    default: return NULL;
    }
}
