// The arithmetic of recurrent.h. Tokens are taken one at a time, so a batch leaves no trace.
#include "../recurrent.h"
#include "vector.h"

enum { CHANNEL_RUN = 512, USUAL_SIZE = 128, TILE_HEIGHT = LANES / 2 };

INLINE void convolve_run(int taps, const struct step *step, int64_t first, int64_t count) {
    const struct ggml_tensor *node = step->node, *history = step->with[0]->src[0];
    const float *kernel = row_at(step->with[0]->src[1], first, 0, 0);
    const int64_t channels = history->ne[1];
    const bool activates = node != step->with[0];
    float weights[MOST_TAPS][CHANNEL_RUN];
    for (int64_t c = 0; c < count; c++)
        UNROLLED for (int tap = 0; tap < taps; tap++) weights[tap][c] = kernel[c * taps + tap];
    for (int64_t sequence = 0; sequence < node->ne[2]; sequence++)
        for (int64_t time = 0; time < node->ne[1]; time++) {
            const float *in = history_at(history, time, sequence) + first;
            float *out = (float *)row_at(node, time, sequence, 0) + first;
            for (int64_t c = 0; c < count; c += LANES) {
                floats sum = {0};
                fetch(in + taps * channels + c);
                UNROLLED for (int tap = 0; tap < taps; tap++)
                    sum = multiply_add(load(in + tap * channels + c), load(weights[tap] + c), sum);
                store(out + c, activates ? silu(sum) : sum);
            }
        }
}

// The same bits from ggml's layout, since whether a history is kept can vary with the batch.
static void convolve_plain(const struct ggml_tensor *node, struct range channels) {
    for (int64_t sequence = 0; sequence < node->ne[2]; sequence++)
        for (int64_t c = channels.begin; c < channels.end; c++) {
            const float *in = row_at(node->src[0], c, sequence, 0);
            const float *kernel = row_at(node->src[1], c, 0, 0);
            for (int64_t time = 0; time < node->ne[1]; time++) {
                float sum = 0;
                for (int tap = 0; tap < node->src[1]->ne[0]; tap++)
                    sum = fmaf(in[time + tap], kernel[tap], sum);
                ((float *)row_at(node, time, sequence, 0))[c] = sum;
            }
        }
}

// SSM_CONV. Over a history it is with[0], and the node is that one or the SiLU after it.
void VARIANT(convolve)(const struct step *step, const struct worker *worker) {
    const struct range channels = share_of_channels(step->node->ne[0], worker);
    if (!step->with[0]) {
        convolve_plain(step->node, channels);
        return;
    }
    for (int64_t first = channels.begin; first < channels.end; first += CHANNEL_RUN) {
        int64_t count = smaller(CHANNEL_RUN, channels.end - first);
        if (step->with[0]->src[1]->ne[0] == MOST_TAPS)
            convolve_run(MOST_TAPS, step, first, count);
        else
            convolve_run(MOST_TAPS - 1, step, first, count);
    }
}

// One token of one head. A row m of the state becomes m * decay + delta * key.
struct token {
    _Alignas(CACHE_LINE) float decay[LARGEST_STATE];
    float decayed_key[LARGEST_STATE], decayed_query[LARGEST_STATE];
    const float *key, *value;
    float beta, key_dot_query;
};

static void read_token(const struct ggml_tensor *node, int64_t head, int64_t time, int64_t sequence,
                       struct token *out) {
    const struct ggml_tensor *q = node->src[0], *k = node->src[1], *v = node->src[2];
    const float *query = row_at(q, head % q->ne[1], time, sequence * q->ne[3] / v->ne[3]);
    const float *gate = row_at(node->src[3], head, time, sequence);
    const bool has_one_gate = node->src[3]->ne[0] == 1;
    out->key = row_at(k, head % k->ne[1], time, sequence * k->ne[3] / v->ne[3]);
    out->value = row_at(v, head, time, sequence);
    out->beta = *(const float *)row_at(node->src[4], head, time, sequence);
    floats decay = exponential(splat(*gate)), dot = {0};
    for (int64_t i = 0; i < v->ne[0]; i += LANES) {
        fetch((const char *)(query + i) + q->nb[2]);
        fetch((const char *)(out->key + i) + k->nb[2]);
        if (!has_one_gate) decay = exponential(load(gate + i));
        store(out->decay + i, decay);
        store(out->decayed_key + i, decay * load(out->key + i));
        store(out->decayed_query + i, decay * load(query + i));
        dot = multiply_add(load(out->key + i), load(query + i), dot);
    }
    out->key_dot_query = fold_lanes(SUM, dot);
}

// Takes a slab of the state past a token, and fetches another slab meanwhile.
INLINE void advance(int64_t size, bool fetches, const struct token *token, const float *values,
                    const float *from, float *to, const float *ahead, float *results) {
    float by_key[STATE_SLAB], by_query[STATE_SLAB], deltas[STATE_SLAB];
    for (int row = 0; row < STATE_SLAB; row += TILE_HEIGHT) {
        floats dots[LANES] = {0};
        const float *in = from + row * size;
        NOT_UNROLLED for (int64_t i = 0; i < size; i += LANES, in += LANES) {
            __asm__("" : "+r"(in));
            floats key = load(token->decayed_key + i), query = load(token->decayed_query + i);
            UNROLLED for (int at = 0; at < TILE_HEIGHT * LANES; at += CACHE_LINE / sizeof(float))
                if (fetches) fetch_for_later(ahead + row * size + i * TILE_HEIGHT + at);
            UNROLLED for (int r = 0; r < TILE_HEIGHT; r++) {
                floats state = load(in + r * size);
                KEEP_IN_ORDER(state);
                dots[r] = multiply_add(state, key, dots[r]);
                dots[TILE_HEIGHT + r] = multiply_add(state, query, dots[TILE_HEIGHT + r]);
            }
        }
        floats sums = fold_each(SUM, dots);
        memcpy(by_key + row, &sums, sizeof sums / 2);
        memcpy(by_query + row, (float *)&sums + TILE_HEIGHT, sizeof sums / 2);
    }
    const float scale = 1 / sqrtf(size);
    for (int row = 0; row < STATE_SLAB; row += LANES) {
        floats delta = (load(values + row) - load(by_key + row)) * token->beta;
        store(deltas + row, delta);
        store(results + row,
              multiply_add(delta, splat(token->key_dot_query), load(by_query + row)) * scale);
    }
    for (int row = 0; row < STATE_SLAB; row += 8) {
        floats delta[8];
        UNROLLED for (int r = 0; r < 8; r++) delta[r] = splat(deltas[row + r]);
        const float *in = from + row * size, *keys = token->key;
        float *out = to + row * size;
        NOT_UNROLLED for (int64_t i = 0; i < size; i += LANES, in += LANES, out += LANES) {
            __asm__("" : "+r"(in), "+r"(out), "+r"(i)); // or each row takes two registers
            floats decay = load(token->decay + i), key = load(keys + i);
            UNROLLED for (int r = 0; r < 8; r++)
                store(out + r * size, multiply_add(delta[r], key, load(in + r * size) * decay));
        }
    }
}

// Where the states of the sequences are read, and where those after the last tokens are written.
struct states {
    const float *in;
    const int32_t *rows;
    float *out;
    int64_t in_stride, out_stride, slot_stride, slots;
};

INLINE const float *state_before(const struct states *s, int64_t sequence) {
    return s->in + (s->rows ? s->rows[sequence] : sequence) * s->in_stride;
}

INLINE float *state_after(const struct states *s, int64_t sequence, int64_t slot) {
    return s->out + sequence * s->out_stride + slot * s->slot_stride;
}

static struct states find_states(const struct step *step) {
    const struct ggml_tensor *node = step->node, *v = node->src[2];
    const struct ggml_tensor *gather = step->with[0], *scatter = step->with[1];
    const int64_t whole = v->ne[0] * v->ne[0] * v->ne[1];
    struct states s = {node->src[5]->data,
                       NULL,
                       (float *)node->data + element_count(v),
                       whole,
                       whole,
                       whole * v->ne[3],
                       smaller(node->op_params[0], v->ne[2])};
    if (gather) {
        s.in = gather->src[0]->data;
        s.rows = step->in->data;
        s.in_stride = gather->src[0]->nb[1] / sizeof(float);
    }
    if (scatter) {
        s.out = scatter->data;
        s.out_stride = scatter->nb[1] / sizeof(float);
        s.slot_stride = scatter->nb[2] / sizeof(float);
        // llama.cpp refuses to roll back a micro-batch that has more tokens than there are slots.
        if (v->ne[2] > s.slots) s.slots = 1;
    }
    return s;
}

// Whether a sequence's state is overwritten by an earlier one's, as when they change places.
static bool overwrites_input(const struct states *s, int64_t sequences) {
    for (int64_t later = 1; later < sequences; later++)
        for (int64_t earlier = 0; earlier < later; earlier++)
            for (int64_t slot = 0; slot < s->slots; slot++)
                if (state_after(s, earlier, slot) == state_before(s, later)) return true;
    return false;
}

// GATED_DELTA_NET. It may stand for the GET_ROWS from the cache (with[0]) and the CPY back
// (with[1]), and then works in place. Each state that a rollback may need is written once.
void VARIANT(delta_net)(const struct step *step, const struct worker *worker) {
    const struct ggml_tensor *node = step->node, *v = node->src[2];
    const int64_t size = v->ne[0], tokens = v->ne[2], sequences = v->ne[3],
                  slab = STATE_SLAB * size;
    const struct states states = find_states(step);
    const bool copies = overwrites_input(&states, sequences);
    float *work = (float *)worker->self->scratch;
    struct token token;
    struct queue queue = open_queue(worker, v->ne[1] * size / STATE_SLAB);
    for (int64_t item; claim(&queue, &item);) {
        const int64_t at = item * slab, head = item * STATE_SLAB / size;
        const int64_t row = item * STATE_SLAB % size;
        for (int64_t s = 0; s < sequences && copies; s++)
            memcpy(work + s * slab, state_before(&states, s) + at, slab * sizeof(float));
        for (int64_t s = 0; s < sequences; s++) {
            const float *from = copies ? work + s * slab : state_before(&states, s) + at;
            for (int64_t time = 0, slot = tokens - 1; time < tokens; time++, slot--) {
                float *to =
                    slot < states.slots ? state_after(&states, s, slot) + at : work + s * slab;
                const float *ahead = !slot                  ? state_before(&states, s) + at + slab
                                     : slot <= states.slots ? state_after(&states, s, slot - 1) + at
                                                            : from;
                float *results = (float *)row_at(node, s * tokens + time, 0, 0) + head * size + row;
                read_token(node, head, time, s, &token);
                fetch((const char *)(token.value + row) + v->nb[2]);
                fetch((const char *)(token.value + row) + v->nb[2] + CACHE_LINE);
                // A long prompt's time goes to tokens that have nothing to fetch.
                if (size == USUAL_SIZE && ahead == from)
                    advance(USUAL_SIZE, false, &token, token.value + row, from, to, ahead, results);
                else
                    advance(size, true, &token, token.value + row, from, to, ahead, results);
                from = to;
            }
        }
    }
}
