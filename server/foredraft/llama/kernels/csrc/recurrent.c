#include "recurrent.h"

void write_history(const struct step *step, const struct worker *worker) {
    const struct ggml_tensor *node = step->node, *past = node->src[0], *inputs = node->src[1];
    const struct range channels = share_of_channels(node->ne[1], worker);
    for (int64_t sequence = 0; sequence < node->ne[2]; sequence++) {
        for (int64_t time = 0; time < past->ne[0]; time++) {
            const float *in = (const float *)row_at(past, 0, sequence, 0) + time;
            float *restrict out = history_at(node, time, sequence);
            const int64_t stride = past->nb[1] / sizeof(float);
            for (int64_t c = channels.begin; c < channels.end; c++) out[c] = in[c * stride];
        }
        for (int64_t time = 0; time < inputs->ne[0]; time++)
            memcpy(history_at(node, past->ne[0] + time, sequence) + channels.begin,
                   (char *)row_at(inputs, channels.begin, sequence, 0) + time * inputs->nb[0],
                   (channels.end - channels.begin) * sizeof(float));
    }
}

static float *window_in_cache(const struct ggml_tensor *node, int64_t window, int64_t sequence) {
    if (node->op == GGML_OP_CPY)
        return row_count(node) == 1
                   ? (float *)node->data + sequence * node->ne[0] / node->src[0]->ne[2]
                   : row_at(node, sequence, 0, 0);
    int64_t slot = index_at(node->src[1], window, 0, 0);
    if (slot < 0 || slot >= node->ne[1])
        ggml_abort(__FILE__, __LINE__, "%s: row out of range", node->name);
    return row_at(node, slot, 0, sequence);
}

void save_windows(const struct step *step, const struct worker *worker) {
    const struct ggml_tensor *node = step->node, *windows = node->src[0];
    const struct ggml_tensor *history = windows->view_src;
    const bool has_slots = node->op == GGML_OP_SET_ROWS;
    const int64_t width = windows->ne[0], first = windows->view_offs / sizeof(float);
    const struct range channels = share_of_channels(history->ne[1], worker);
    for (int64_t sequence = 0; sequence < history->ne[2]; sequence++)
        for (int64_t window = 0; window < (has_slots ? windows->ne[1] : 1); window++) {
            float *restrict out = window_in_cache(node, window, sequence);
            for (int64_t time = 0; time < width; time++) {
                const float *in = history_at(history, first + window + time, sequence);
                for (int64_t c = channels.begin; c < channels.end; c++)
                    out[c * width + time] = in[c];
            }
        }
}

void keep_indices(const struct step *step, const struct worker *worker) {
    const struct ggml_tensor *node = step->node;
    for (int64_t i = 0; i < node->ne[1]; i++) {
        int32_t row = ((int32_t *)step->out->data)[i] = index_at(node->src[1], i, 0, 0);
        if (row < 0 || row >= node->src[0]->ne[1])
            ggml_abort(__FILE__, __LINE__, "%s: row out of range", node->name);
    }
}
