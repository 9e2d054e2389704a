#include "pass.h"

#include <stdlib.h>

#include "attention.h"
#include "buffers.h"
#include "panels.h"
#include "matmul.h"
#include "variant.h"

enum {
    // Up to here a barrier, and moving the data between cores, cost more than sharing saves.
    SOLO_ELEMENTS = 8192,
    // ggml polls its abort callback only between nodes.
    MOST_RUN_STEPS = 128,
};

struct run {
    struct ggml_tensor node;
    const struct pass *pass;
    const struct step *first;
    int count;
};

// A stand-in for a node that ggml will compute, or for a packed source of it, unpacked.
struct plain_copy {
    struct plain_copy *next;
    struct ggml_tensor tensor;
    _Alignas(16) char data[];
};

struct planner {
    struct pass *pass;
    bool invariant;
    struct step *next_step, *last_matmul;
    struct run *next_run, *open_run;
    size_t scratch_bytes;
    // The nodes for which the regions were last prepared.
    const struct ggml_tensor *activations_of, *tiles_of[TILE_SETS];
    int newest_tiles;
};

static void need(struct region *region, size_t bytes) {
    region->needed = larger(region->needed, bytes);
}

static bool provide(struct region *region, size_t bytes) {
    if (bytes <= region->capacity) return true;
    free(region->data);
    *region = (struct region){0};
    if (posix_memalign(&region->data, CACHE_LINE, bytes)) return false;
    region->capacity = bytes;
    return true;
}

static void execute_run(struct ggml_tensor *node, int thread, int threads, void *userdata) {
    const struct run *run = userdata;
    struct thread_pool *pool = run->pass->pool.data;
    struct worker worker = {pool, &pool->states[thread], thread, threads};
    struct worker alone = {pool, worker.self, 0, 1};
    for (const struct step *step = run->first; step < run->first + run->count; step++) {
        if (step > run->first && !(step->solo && step[-1].solo)) barrier(&worker);
        if (!step->solo)
            step->run(step, &worker);
        else if (thread == 0)
            step->run(step, &alone);
    }
}

static void add_node(struct planner *planner, struct ggml_tensor *node) {
    struct ggml_cgraph *graph = &planner->pass->graph;
    graph->nodes[graph->n_nodes++] = node;
    planner->open_run = NULL;
}

static struct step *add_step(struct planner *planner, struct step step) {
    if (!planner->open_run || planner->open_run->count == MOST_RUN_STEPS) {
        struct run *run = planner->next_run++;
        *run = (struct run){
            .node = {.op = GGML_OP_CUSTOM, .ne = {1, 1, 1, 1}, .flags = GGML_TENSOR_FLAG_COMPUTE},
            .pass = planner->pass,
            .first = planner->next_step};
        struct ggml_custom_op_params params = {execute_run, GGML_N_TASKS_MAX, run};
        memcpy(run->node.op_params, &params, sizeof params);
        add_node(planner, &run->node);
        planner->open_run = run;
    }
    planner->open_run->count++;
    *planner->next_step = step;
    return planner->next_step++;
}

// Adds a step whose work is in proportion to the rows of `rows`.
static void add_row_step(struct planner *planner, struct step step,
                         const struct ggml_tensor *rows) {
    step.solo = row_count(rows) == 1 || row_count(rows) * rows->ne[0] <= SOLO_ELEMENTS;
    add_step(planner, step);
}

static bool take_matmul(struct planner *planner, struct ggml_tensor *node) {
    const struct ggml_tensor *weights = node->src[0];
    // ggml turns this matmul into a transform of each row on its own.
    if (node->op == GGML_OP_MUL_MAT && node->op_params[1] == GGML_HINT_SRC0_IS_HADAMARD)
        return false;
    // A matmul of two activations is attention without FLASH_ATTN_EXT. It sums over cells in
    // their order, so taking it would not make it invariant.
    bool wanted = is_packed(weights) || (planner->invariant && is_weights(weights));
    if (!wanted || !matmul_is_supported(node)) {
        planner->pass->depends_on_batch = true;
        return false;
    }
    struct region *activations = &planner->pass->activations;
    if (!planner->activations_of || !matmuls_share_input(planner->activations_of, node)) {
        need(activations, matmul_prepared_bytes(node));
        add_row_step(planner, (struct step){prepare_activations, node, .prepared = activations},
                     node->src[1]);
        planner->activations_of = node;
    }
    if (planner->last_matmul && is_packed(weights)) planner->last_matmul->upcoming = weights;
    planner->last_matmul =
        add_step(planner, (struct step){multiply, node, .prepared = activations});
    planner->scratch_bytes = larger(planner->scratch_bytes, matmul_scratch_bytes(node));
    return true;
}

static const struct region *tiles_for(struct planner *planner, struct ggml_tensor *node) {
    for (int set = 0; set < TILE_SETS; set++)
        if (planner->tiles_of[set] && attentions_share_tiles(planner->tiles_of[set], node))
            return &planner->pass->tiles[set];
    planner->newest_tiles = (planner->newest_tiles + 1) % TILE_SETS;
    planner->tiles_of[planner->newest_tiles] = node;
    struct region *tiles = &planner->pass->tiles[planner->newest_tiles];
    need(tiles, attention_prepared_bytes(node));
    add_step(planner, (struct step){find_attention_tiles, node, .solo = true, .prepared = tiles});
    return tiles;
}

static bool take_attention(struct planner *planner, struct ggml_tensor *node) {
    bool is_half = node->src[1]->type == GGML_TYPE_F16 && node->src[2]->type == GGML_TYPE_F16;
    if (!(is_half || planner->invariant) || !attention_is_supported(node)) {
        planner->pass->depends_on_batch = true;
        return false;
    }
    add_step(planner, (struct step){variant->attend, node, .prepared = tiles_for(planner, node)});
    planner->scratch_bytes = larger(planner->scratch_bytes, attention_scratch_bytes(node));
    return true;
}

static bool reads_packed(const struct ggml_tensor *node) {
    for (int i = 0; i < GGML_MAX_SRC; i++)
        if (node->src[i] && is_packed(node->src[i])) return true;
    return false;
}

bool can_use_packed(const struct ggml_tensor *node) {
    const struct ggml_tensor *weights = node->src[0];
    if (!weights || !is_packed(weights)) return false;
    if (node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID)
        return matmul_is_supported(node);
    return node->op == GGML_OP_GET_ROWS && has_float_rows(node) && !weights->view_src &&
           block_format(weights->type).weights;
}

static bool take(struct planner *planner, struct ggml_tensor *node) {
    if (node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID)
        return take_matmul(planner, node);
    if (node->op == GGML_OP_FLASH_ATTN_EXT) return take_attention(planner, node);
    step_function *run = can_use_packed(node) ? look_up_rows : variant->rowwise_step(node);
    if (run)
        add_row_step(planner, (struct step){.run = run, .node = node},
                     node->op == GGML_OP_SET_ROWS ? node->src[0] : node);
    return run != NULL;
}

static struct plain_copy *copy_of(struct pass *pass, const struct ggml_tensor *t, size_t bytes) {
    struct plain_copy *copy = malloc(sizeof *copy + bytes);
    if (!copy) return NULL;
    copy->next = pass->copies;
    copy->tensor = *t;
    return pass->copies = copy;
}

// llama.cpp places a weight by its main use. The rare graph that also slices or casts it gets an
// unpacked copy for the length of the pass.
static struct ggml_tensor *with_plain_sources(struct pass *pass, struct ggml_tensor *node) {
    if (!reads_packed(node)) return node;
    struct plain_copy *stand_in = copy_of(pass, node, 0);
    if (!stand_in) return NULL;
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        const struct ggml_tensor *source = node->src[i];
        if (!source || !is_packed(source)) continue;
        struct plain_copy *copy = copy_of(pass, source, ggml_nbytes(storage_of(source)));
        if (!copy) return NULL;
        unpack_rows(storage_of(source), 0, row_count(storage_of(source)), copy->data);
        copy->tensor.data = copy->data + source->view_offs;
        stand_in->tensor.src[i] = &copy->tensor;
    }
    return &stand_in->tensor;
}

static bool computes_nothing(const struct ggml_tensor *node) {
    int op = node->op;
    return op == GGML_OP_NONE || op == GGML_OP_RESHAPE || op == GGML_OP_VIEW ||
           op == GGML_OP_PERMUTE || op == GGML_OP_TRANSPOSE ||
           !(node->flags & GGML_TENSOR_FLAG_COMPUTE) || !node->ne[0] || !row_count(node);
}

static bool equip_pool(struct pass *pass, int threads, size_t scratch_bytes) {
    size_t pool_bytes = sizeof(struct thread_pool) + threads * sizeof(struct thread_state);
    scratch_bytes = round_up(scratch_bytes + 1, CACHE_LINE);
    if (!provide(&pass->pool, pool_bytes) || !provide(&pass->scratch, threads * scratch_bytes) ||
        !provide(&pass->activations, pass->activations.needed))
        return false;
    for (int set = 0; set < TILE_SETS; set++)
        if (!provide(&pass->tiles[set], pass->tiles[set].needed)) return false;
    struct thread_pool *pool = memset(pass->pool.data, 0, pool_bytes);
    for (int thread = 0; thread < threads; thread++)
        pool->states[thread].scratch = (char *)pass->scratch.data + thread * scratch_bytes;
    return true;
}

bool plan_pass(struct pass *pass, const struct ggml_cgraph *graph, int threads, bool invariant) {
    // A node makes at most two steps, and each step may open a run.
    size_t most = 2 * (size_t)graph->n_nodes;
    if (!provide(&pass->nodes, most * sizeof(struct ggml_tensor *)) ||
        !provide(&pass->steps, most * sizeof(struct step)) ||
        !provide(&pass->runs, most * sizeof(struct run)))
        return false;
    pass->graph = *graph;
    pass->graph.nodes = pass->nodes.data;
    pass->graph.n_nodes = 0;
    pass->depends_on_batch = false;

    struct planner planner = {.pass = pass,
                              .invariant = invariant,
                              .next_step = pass->steps.data,
                              .next_run = pass->runs.data};
    for (int i = 0; i < graph->n_nodes; i++) {
        struct ggml_tensor *node = graph->nodes[i];
        if (computes_nothing(node)) continue;
        if (planner.activations_of && node->view_src == storage_of(planner.activations_of->src[1]))
            planner.activations_of = NULL; // the node overwrites them in place
        if (take(&planner, node)) continue;
        if (!(node = with_plain_sources(pass, node))) return false;
        add_node(&planner, node);
    }
    return equip_pool(pass, threads, planner.scratch_bytes);
}

void finish_pass(struct pass *pass) {
    while (pass->copies) {
        struct plain_copy *copy = pass->copies;
        pass->copies = copy->next;
        free(copy);
    }
}

void free_pass(struct pass *pass) {
    const struct region *regions[] = {&pass->nodes, &pass->steps,   &pass->runs,
                                      &pass->pool,  &pass->scratch, &pass->activations};
    for (size_t i = 0; i < sizeof regions / sizeof *regions; i++) free(regions[i]->data);
    for (int set = 0; set < TILE_SETS; set++) free(pass->tiles[set].data);
}
