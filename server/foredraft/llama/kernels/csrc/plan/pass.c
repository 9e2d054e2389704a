#include <stdlib.h>

#include "../attention.h"
#include "../cell_sizes.h"
#include "../matmul.h"
#include "../system.h"
#include "../variant.h"
#include "planner.h"

// A stand-in for a node that ggml will compute, or for a packed source of it, unpacked.
struct plain_copy {
    struct plain_copy *next;
    struct ggml_tensor tensor;
    _Alignas(16) char data[];
};

plan_observer *observer;

// Operations whose cost is in proportion to their size, so that a small one can join a run.
static const bool is_light[GGML_OP_COUNT] = {
    [GGML_OP_ADD] = true,      [GGML_OP_ADD_ID] = true,   [GGML_OP_SUB] = true,
    [GGML_OP_MUL] = true,      [GGML_OP_DIV] = true,      [GGML_OP_SQR] = true,
    [GGML_OP_SQRT] = true,     [GGML_OP_SUM_ROWS] = true, [GGML_OP_REPEAT] = true,
    [GGML_OP_CONCAT] = true,   [GGML_OP_NORM] = true,     [GGML_OP_RMS_NORM] = true,
    [GGML_OP_L2_NORM] = true,  [GGML_OP_SCALE] = true,    [GGML_OP_CPY] = true,
    [GGML_OP_CONT] = true,     [GGML_OP_GET_ROWS] = true, [GGML_OP_SET_ROWS] = true,
    [GGML_OP_SOFT_MAX] = true, [GGML_OP_ROPE] = true,     [GGML_OP_CLAMP] = true,
    [GGML_OP_ARANGE] = true,   [GGML_OP_ARGSORT] = true,  [GGML_OP_TOP_K] = true,
    [GGML_OP_FILL] = true,     [GGML_OP_UNARY] = true,    [GGML_OP_GLU] = true,
};

static bool provide(struct region *region, size_t bytes) {
    if (bytes <= region->capacity) return true;
    free_aligned(region->data);
    *region = (struct region){0};
    if (!(region->data = allocate_aligned(bytes))) return false;
    region->capacity = bytes;
    return true;
}

static const struct region *tiles_for(struct planner *planner, struct ggml_tensor *node) {
    struct region *sets = planner->pass->memory.tiles;
    for (int set = 0; set < TILE_SETS; set++)
        if (planner->tiles_of[set] && attentions_share_tiles(planner->tiles_of[set], node))
            return &sets[set];
    planner->newest_tiles = (planner->newest_tiles + 1) % TILE_SETS;
    planner->tiles_of[planner->newest_tiles] = node;
    observe("mask_scan", node);
    const struct region *tiles = need(&sets[planner->newest_tiles], attention_prepared_bytes(node));
    add_step(planner, (struct step){find_attention_tiles, node, .out = tiles, .solo = true});
    return tiles;
}

static bool take_attention(struct planner *planner, struct ggml_tensor *node) {
    const char *obstacle = attention_obstacle(node);
    if (obstacle) return leave_to_stock(planner, (struct variance){node->op, obstacle});
    if (claim_cell_sizes(node)) observe("kept_sizes", node);
    add_step(planner, (struct step){variant->attend, node, .in = tiles_for(planner, node)});
    need_scratch(planner, attention_scratch_bytes(node));
    return true;
}

static void forget_all_written(const struct step *step, const struct worker *worker) {
    forget_cell_sizes(step->node, step->node->data, span_of(step->node));
}

// Our own SET_ROWS forgets just the rows that it writes. Any other node may write all of its view.
static void guard_cell_sizes(struct planner *planner, struct ggml_tensor *node) {
    if (has_cell_sizes(node) && !(node->op == GGML_OP_SET_ROWS && variant->rowwise_step(node)))
        add_step(planner, (struct step){forget_all_written, node, .solo = true});
}

static bool reads_packed(const struct ggml_tensor *node) {
    for (int i = 0; i < GGML_MAX_SRC; i++)
        if (node->src[i] && is_packed(node->src[i])) return true;
    return false;
}

bool can_use_packed(const struct ggml_tensor *node) {
    const struct ggml_tensor *weights = node->src[0];
    if (!weights || !is_packed(weights)) return false;
    if (is_matmul(node)) return matmul_kind(node) == QUANTIZED;
    return node->op == GGML_OP_GET_ROWS && has_float_rows(node) && !weights->view_src &&
           type_of(weights);
}

// The tensor to whose size a row-wise node's work is in proportion.
static const struct ggml_tensor *rows_of(const struct ggml_tensor *node) {
    bool reduces = node->op == GGML_OP_SUM_ROWS || node->op == GGML_OP_TOP_K;
    return reduces || node->op == GGML_OP_SET_ROWS ? node->src[0] : node;
}

static bool take(struct planner *planner, struct ggml_tensor *node) {
    if (is_matmul(node)) return take_matmul(planner, node);
    if (node->op == GGML_OP_FLASH_ATTN_EXT) return take_attention(planner, node);
    if (take_routing(planner, node) || take_recurrent(planner, node)) return true;
    step_function *run = can_use_packed(node) ? look_up_rows : variant->rowwise_step(node);
    if (run) add_step(planner, (struct step){run, node, .solo = is_small(rows_of(node))});
    return run != NULL;
}

static bool can_run_solo(const struct ggml_tensor *node) {
    if (!is_light[node->op] && !is_hadamard(node)) return false;
    // ggml shares out rows, so it too would give a single one to one thread.
    return is_small(rows_of(node)) && element_count(rows_of(node)) <= 4 * SOLO_ELEMENTS;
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

static struct region *regions_of(struct pass *pass) { return (struct region *)&pass->memory; }
enum { REGIONS = sizeof((struct pass *)0)->memory / sizeof(struct region) };

static bool provide_all(struct pass *pass) {
    for (struct region *region = regions_of(pass); region < regions_of(pass) + REGIONS; region++)
        if (!provide(region, region->needed)) return false;
    return true;
}

static bool equip_pool(struct pass *pass, int threads, size_t scratch_bytes) {
    size_t pool_bytes = sizeof(struct thread_pool) + threads * sizeof(struct thread_state);
    scratch_bytes = round_up(scratch_bytes + 1, CACHE_LINE);
    need(&pass->memory.pool, pool_bytes);
    need(&pass->memory.scratch, threads * scratch_bytes);
    if (!provide_all(pass)) return false;
    struct thread_pool *pool = memset(pass->memory.pool.data, 0, pool_bytes);
    for (int thread = 0; thread < threads; thread++)
        pool->states[thread].scratch = (char *)pass->memory.scratch.data + thread * scratch_bytes;
    return true;
}

// Tells each matmul which weights come next, for its threads to fetch while they wait.
static void link_matmuls(struct planned_step **first, struct planned_step **end) {
    const struct ggml_tensor *upcoming = NULL;
    while (end-- > first) {
        struct step *step = &(*end)->step;
        step->upcoming = upcoming;
        if (step->run == multiply || step->run == multiply_gated) upcoming = step->node->src[0];
    }
}

bool plan_pass(struct pass *pass, const struct ggml_cgraph *graph, int threads, bool invariant) {
    // A node makes at most two steps, and each step may open a run.
    size_t most = 2 * (size_t)graph->n_nodes + 1;
    need(&pass->memory.nodes, most * sizeof(struct ggml_tensor *));
    need(&pass->memory.steps, most * sizeof(struct planned_step));
    need(&pass->memory.order, most * sizeof(struct planned_step *));
    need(&pass->memory.runs, most * sizeof(struct run));
    if (!provide_all(pass)) return false;
    pass->graph = *graph;
    pass->graph.nodes = pass->memory.nodes.data;
    pass->graph.n_nodes = 0;
    pass->variance.op = pass->status = 0;

    struct planner planner = {.pass = pass,
                              .graph = graph,
                              .invariant = invariant,
                              .at = -1,
                              .next_step = pass->memory.steps.data,
                              .next_place = pass->memory.order.data,
                              .next_run = pass->memory.runs.data};
    for (struct ggml_tensor *node; (node = next_computed(&planner, &planner.at));) {
        guard_cell_sizes(&planner, node);
        if (take(&planner, node)) continue;
        observe("stock", node);
        if (!(node = with_plain_sources(pass, node))) return false;
        if (can_run_solo(node))
            add_step(&planner, (struct step){.node = node, .solo = true});
        else
            add_node(&planner, node);
    }
    link_matmuls(pass->memory.order.data, planner.next_place);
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
    for (int i = 0; i < REGIONS; i++) free_aligned(regions_of(pass)[i].data);
}
