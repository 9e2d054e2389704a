// Sorts steps into levels, with a barrier between levels only, and runs them.
#include "planner.h"

enum {
    // ggml polls its abort callback only between nodes.
    MOST_RUN_STEPS = 256,
    // How many steps a later one may overtake.
    MOST_OVERTAKEN = 32,
    MOST_STOCK_NODES = 32,
    // ggml too leaves a smaller lookup to one thread.
    SHARED_LOOKUP_ELEMENTS = 1 << 18,
};

static struct extent extent_of(const struct ggml_tensor *t) {
    return (struct extent){(uintptr_t)t->data, (uintptr_t)t->data + span_of(t)};
}

// A region has no memory yet, so its own address stands for it.
static struct extent extent_of_region(const struct region *region) {
    return (struct extent){(uintptr_t)region, (uintptr_t)(region + 1)};
}

static bool meets(struct extent a, const struct extent *others, int count) {
    for (int i = 0; i < count; i++)
        if (a.begin < others[i].end && others[i].begin < a.end) return true;
    return false;
}

bool overlap(const struct ggml_tensor *a, const struct ggml_tensor *b) {
    struct extent other = extent_of(b);
    return meets(extent_of(a), &other, 1);
}

static bool conflict(const struct planned_step *a, const struct planned_step *b) {
    for (int i = 0; i < a->writes; i++)
        if (meets(a->written[i], b->read, b->reads) || meets(a->written[i], b->written, b->writes))
            return true;
    for (int i = 0; i < b->writes; i++)
        if (meets(b->written[i], a->read, a->reads)) return true;
    return false;
}

// Computes the stock nodes that come first, in one call, and returns how many they were.
static int run_stock_nodes(struct pass *pass, struct planned_step **steps, int count) {
    struct ggml_tensor *nodes[MOST_STOCK_NODES];
    struct ggml_cgraph graph = pass->graph;
    graph.nodes = nodes;
    for (graph.n_nodes = 0; graph.n_nodes < smaller(count, MOST_STOCK_NODES); graph.n_nodes++) {
        const struct step *step = &steps[graph.n_nodes]->step;
        if (step->run || step->level != steps[0]->step.level) break;
        nodes[graph.n_nodes] = step->node;
    }
    int status = pass->solo_backend->iface.graph_compute(pass->solo_backend, &graph);
    if (status) pass->status = status;
    return graph.n_nodes;
}

static void execute_run(struct ggml_tensor *node, int thread, int threads, void *userdata) {
    const struct run *run = userdata;
    struct thread_pool *pool = run->pass->memory.pool.data;
    struct worker worker = {pool, &pool->states[thread], thread, threads};
    struct worker alone = {pool, worker.self, 0, 1};
    start_level(&worker);
    for (int i = 0; i < run->count; i++) {
        const struct step *step = &run->steps[i]->step;
        if (i && step->level != run->steps[i - 1]->step.level) {
            barrier(&worker);
            start_level(&worker);
        }
        if (!step->solo)
            step->run(step, &worker);
        else if (thread == 0 && step->run)
            step->run(step, &alone);
        else if (thread == 0)
            i += run_stock_nodes(run->pass, run->steps + i, run->count - i) - 1;
    }
}

// Prepared activations are of no more use once their source is overwritten.
static void forget_overwritten(struct planner *planner, const struct extent *written, int count) {
    for (int set = 0; set < ACTIVATION_SETS; set++) {
        const struct ggml_tensor *matmul = planner->activations_of[set];
        if (matmul && meets(extent_of(matmul->src[1]), written, count))
            planner->activations_of[set] = NULL;
    }
}

static void append_node(struct planner *planner, struct ggml_tensor *node) {
    struct ggml_cgraph *graph = &planner->pass->graph;
    graph->nodes[graph->n_nodes++] = node;
}

void add_node(struct planner *planner, struct ggml_tensor *node) {
    struct extent written = extent_of(node);
    forget_overwritten(planner, &written, 1);
    append_node(planner, node);
    planner->open_run = NULL;
}

// ggml starts as many threads as the graph's most demanding node asks for, and gives every run all
// of them.
static void ask_for_threads(struct run *run, int threads) {
    struct ggml_custom_op_params params = {execute_run, threads, run};
    memcpy(run->node.op_params, &params, sizeof params);
}

// The embedding lookup is the CPU's whole graph when a model is on a GPU.
static bool is_worth_waking_threads(const struct step *step) {
    return !step->solo && (step->node->op != GGML_OP_GET_ROWS ||
                           element_count(step->node) >= SHARED_LOOKUP_ELEMENTS);
}

static struct run *run_with_room(struct planner *planner) {
    if (planner->open_run && planner->open_run->count < MOST_RUN_STEPS) return planner->open_run;
    struct run *run = planner->next_run++;
    *run = (struct run){
        .node = {.op = GGML_OP_CUSTOM, .ne = {1, 1, 1, 1}, .flags = GGML_TENSOR_FLAG_COMPUTE},
        .pass = planner->pass,
        .steps = planner->next_place};
    ask_for_threads(run, 1);
    append_node(planner, &run->node);
    return planner->open_run = run;
}

struct planned_step *new_step(struct planner *planner, struct step step) {
    struct planned_step *planned = planner->next_step++;
    planned->step = step;
    planned->reads = planned->writes = 0;
    if (step.in) planned->read[planned->reads++] = extent_of_region(step.in);
    if (step.out) planned->written[planned->writes++] = extent_of_region(step.out);
    return planned;
}

void reads(struct planned_step *step, const struct ggml_tensor *t) {
    if (t && !is_weights(t)) step->read[step->reads++] = extent_of(t);
}

void writes(struct planned_step *step, const struct ggml_tensor *t) {
    step->written[step->writes++] = extent_of(t);
}

// The lowest level that the step may have. The first thread runs a level's solo steps in order,
// so those may depend on each other.
static int lowest_level(const struct run *run, const struct planned_step *step) {
    int level = 0;
    for (int i = run->count - 1; i >= 0 && run->steps[i]->step.level >= level; i--) {
        const struct planned_step *earlier = run->steps[i];
        if (run->count - i > MOST_OVERTAKEN) return earlier->step.level + 1;
        if (conflict(earlier, step))
            level = earlier->step.level + !(earlier->step.solo && step->step.solo);
    }
    return level;
}

void place(struct planner *planner, struct planned_step *step) {
    struct run *run = run_with_room(planner);
    int level = lowest_level(run, step), at, shared;
    for (;; level++) {
        for (at = run->count; at && run->steps[at - 1]->step.level > level;) at--;
        shared = 0;
        for (int i = at - 1; i >= 0 && !step->step.solo && run->steps[i]->step.level == level; i--)
            shared += !run->steps[i]->step.solo;
        if (shared < MOST_QUEUES) break;
    }
    if (is_worth_waking_threads(&step->step)) ask_for_threads(run, GGML_N_TASKS_MAX);
    step->step.level = level;
    memmove(run->steps + at + 1, run->steps + at, (run->count - at) * sizeof *run->steps);
    run->steps[at] = step;
    run->count++;
    planner->next_place++;
    forget_overwritten(planner, step->written, step->writes);
}

void add_step(struct planner *planner, struct step step) {
    struct planned_step *planned = new_step(planner, step);
    for (int i = 0; i < GGML_MAX_SRC; i++) reads(planned, step.node->src[i]);
    if (!step.out) writes(planned, step.node);
    place(planner, planned);
}
