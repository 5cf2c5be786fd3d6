/* Reduce, arg_reduce, norm and softmax: the reduced axes form a row, which a group of threads
 * shares. kernels/rows.cuh explains the settings. */
#include "base/dtype.h"
#include "base/numbers.h"
#include "cuda/emit/family.h"

#include <math.h>

enum {
    LARGEST_BLOCK = 1024,
    USUAL_BLOCK = 128,
    LARGEST_CLUSTER = 8,
    SHORTLIST = 4,
    SHORT_ROW = 64
};

typedef struct {
    int lanes, across, side, row_threads, held;
    int cluster; /* blocks that share a row through their shared memory */
    int parts;   /* blocks that share a row of a reduction, which a second launch finishes */
    int block;   /* the threads of `side` rows, or several such tiles if one is at most a warp */
} rows_plan;

static const kiln_tactic_form form = {
    "rows",
    {KILN_NUMBER(" lanes=", rows_plan, lanes, 1, 32),
     KILN_NUMBER(" across=", rows_plan, across, 0, 1),
     KILN_NUMBER(" side=", rows_plan, side, 1, 32),
     KILN_NUMBER(" team=", rows_plan, row_threads, 1, LARGEST_BLOCK), /* as stored plans spell it */
     KILN_NUMBER(" held=", rows_plan, held, 1, 16),
     KILN_NUMBER(" cluster=", rows_plan, cluster, 1, LARGEST_CLUSTER),
     KILN_NUMBER(" parts=", rows_plan, parts, 1, 1024),
     KILN_NUMBER(" block=", rows_plan, block, 64, LARGEST_BLOCK)}};

typedef struct {
    const kiln_target *target;
    const kiln_group *group;
    const kiln_node *node;
    const char *file;
    int passes;      /* over a row */
    bool keeps_rows; /* the result has the operand's shape */
    bool across;     /* memory runs along a kept axis */
    kiln_walk walk;  /* rows, then columns */
    kiln_dim rows, columns;
    double innermost; /* elements in the axes, all kept or all reduced, that memory runs along */
} rows_problem;

static const kiln_node *softmax_in_prologue(const kiln_group *group) {
    KILN_EACH (node, &group->nodes)
        if ((*node)->op == KILN_OP_SOFTMAX && *node != group->anchor) return *node;
    return NULL;
}

static bool describe(const kiln_target *target, const kiln_group *group, rows_problem *problem) {
    const kiln_node *node = group->anchor;
    uint32_t axes;
    if (kiln_group_is(group, KILN_OP_REDUCE)) {
        *problem = (rows_problem){target, group, node, "reduce.cu", 1, false};
        axes = node->attrs.reduce.axes;
    } else if (kiln_group_is(group, KILN_OP_ARG_REDUCE)) {
        *problem = (rows_problem){target, group, node, "arg_reduce.cu", 2, false};
        axes = 1u << node->attrs.arg_reduce.axis;
    } else if (kiln_group_is(group, KILN_OP_NORM)) {
        *problem = (rows_problem){target, group, node, "norm.cu", 3, true};
        axes = node->attrs.norm.axes;
    } else if (kiln_group_is(group, KILN_OP_SOFTMAX)) {
        *problem = (rows_problem){target, group, node, "softmax.cu", 3, true};
        axes = 1u << node->attrs.softmax.axis;
    } else {
        return false;
    }
    const kiln_shape *shape = &node->in[0]->shape;
    int order[KILN_MAX_RANK], sorted[2][KILN_MAX_RANK], count[2] = {0};
    /* Each element of a softmax reads its whole row, which hides how the other axes lie. */
    const kiln_node *softmax = softmax_in_prologue(group);
    bool is_alike = softmax && kiln_shape_equal(&softmax->in[0]->shape, shape);
    kiln_source_order(target, group, (is_alike ? softmax : node)->in[0], order);
    /* Where only one of operand and result lies along the rows, scattered loads cost less than
     * scattered stores. The stores of a short row fall close together, though. */
    if (problem->keeps_rows) {
        int stored[KILN_MAX_RANK];
        kiln_output_order(group, stored);
        int last = stored[shape->rank - 1];
        bool reads_along = axes >> order[shape->rank - 1] & 1, writes_along = axes >> last & 1;
        if (reads_along != writes_along &&
            (reads_along || kiln_dim_usual(shape->dim[last]) > SHORT_ROW))
            memcpy(order, stored, sizeof order);
    }
    for (int i = 0; i < shape->rank; i++) {
        bool reduced = axes >> order[i] & 1;
        sorted[reduced][count[reduced]++] = order[i];
        if (!i || problem->across == reduced) problem->innermost = 1;
        problem->innermost *= (double)kiln_dim_usual(shape->dim[order[i]]);
        problem->across = !reduced;
    }
    problem->walk = (kiln_walk){shape};
    for (int i = 0; i < 2; i++) kiln_walk_add(&problem->walk, sorted[i], count[i], 1);
    problem->rows = kiln_walk_size(group, &problem->walk, 0);
    problem->columns = kiln_walk_size(group, &problem->walk, 1);
    return true;
}

static bool is_power_of_two(int n) { return (n & (n - 1)) == 0; }

static int tile_threads(const rows_plan *plan) { return plan->side * plan->row_threads; }
static int row_lanes(const rows_plan *plan) { return plan->across ? plan->lanes : 1; }
static int column_lanes(const rows_plan *plan) { return plan->across ? 1 : plan->lanes; }
static int rows_per_block(const rows_plan *plan) {
    return plan->block / plan->row_threads * row_lanes(plan);
}
/* The columns that a row's threads cover with one load each. */
static int64_t sweep_of(const rows_plan *plan) {
    return (int64_t)plan->row_threads * plan->cluster * plan->parts * column_lanes(plan);
}

static bool is_valid(const rows_problem *problem, const rows_plan *plan) {
    int tile = tile_threads(plan), words = kiln_dtype_size(problem->node->in[0]->dtype) > 4 ? 2 : 1;
    if (!is_power_of_two(plan->lanes) || !is_power_of_two(plan->side)) return false;
    if (tile > LARGEST_BLOCK || (tile > 32 ? tile % 32 : !is_power_of_two(tile))) return false;
    if (tile > 32 ? plan->block != tile : plan->block % 32) return false;
    if (plan->held * plan->lanes * words > (plan->block > 512 ? 16 : plan->block > 256 ? 32 : 64))
        return false;
    if (tile > 32 && (tile / 32 + plan->cluster) * plan->side * row_lanes(plan) > 2048)
        return false;
    if (plan->cluster > 1 && (!kiln_target_has(problem->target, KILN_HAS_CLUSTERS) || tile <= 32))
        return false;
    return plan->parts == 1 || (problem->node->op == KILN_OP_REDUCE && plan->cluster == 1);
}

/* The slowest of memory, the SMs' share of it and instruction issue, plus the latencies in line. */
static double estimate_us(const rows_problem *problem, const rows_plan *plan,
                          const int64_t *symbols) {
    const kiln_costs *costs = &problem->target->costs;
    double rows = (double)kiln_size_at(problem->rows, symbols);
    double loads = ceil((double)kiln_size_at(problem->columns, symbols) / (double)sweep_of(plan));
    double blocks = ceil(rows / rows_per_block(plan)) * plan->cluster * plan->parts;
    double busy = fmax(fmin(blocks, problem->target->multiprocessors), 1);
    double threads = blocks * plan->block, values = plan->held * plan->lanes;
    double waves = fmax(threads / busy / fmin(2048, 65536 / (24 + 1.5 * values)), 1);

    double run = plan->lanes * (plan->across ? plan->side : plan->row_threads);
    /* A group norm's row takes a few channels of each pixel. */
    if (!plan->across && problem->innermost < (double)kiln_dim_usual(problem->columns))
        run = fmin(run, problem->innermost);
    run = fmax(run, 1) * (double)kiln_dtype_size(problem->node->in[0]->dtype);
    double rounds = ceil(loads / plan->held), rereads = rounds > 1 ? problem->passes : 1;
    double bytes = kiln_group_traffic(problem->group, symbols) * (rereads + 1) / 2 *
                   fmax(1, 32 / run) * (1 + 4 / fmin(run, 128));
    double totals = fmin(problem->passes, 2),
           shuffles = log2(fmin(plan->row_threads, 32.0 / plan->side));
    double instructions =
        40 + rounds * (values * (3 * problem->passes + rereads) + 6 * plan->held) +
        totals * row_lanes(plan) *
            (3 * shuffles + (tile_threads(plan) > 32 ? 6 + 2 * plan->cluster : 0));
    double throughput_us =
        fmax(fmax(bytes * costs->rows_memory_slowdown / costs->bytes_per_us,
                  bytes / busy / costs->l2_bytes_per_us),
             fmax(threads / 32 * instructions / busy / costs->instructions_per_us,
                  blocks * costs->block_start_us));
    double total_us =
        0.02 * shuffles +
        (tile_threads(plan) > 32 ? 0.05 + tile_threads(plan) * 4e-4 * fmax(1, plan->cluster / 4.0)
                                 : 0) +
        (plan->cluster > 1 ? 0.4 : 0);
    double latency_us =
        costs->rows_round_us * rounds * rereads + totals * total_us + 0.0015 * instructions;
    return costs->launch_us + (plan->parts > 1 ? costs->launch_us + costs->rows_round_us : 0) +
           latency_us + fmax(throughput_us, latency_us * (waves - 1)) +
           0.2 * blocks * costs->block_start_us;
}

typedef struct {
    const rows_problem *problem;
    const int64_t *symbols;
    int count;
    rows_plan plan[SHORTLIST];
    double us[SHORTLIST];
} shortlist;

static int block_for(const rows_problem *problem, const rows_plan *plan, const int64_t *symbols) {
    if (tile_threads(plan) > 32) return tile_threads(plan);
    double threads =
        (double)kiln_size_at(problem->rows, symbols) / row_lanes(plan) * plan->row_threads;
    int block = kiln_block_for(problem->target, threads);
    return plan->held * plan->lanes > 16 ? (int)kiln_min(block, 256) : block;
}

/* Settles how much of a row a thread holds, and keeps the plan if it is among the best. */
static void consider(shortlist *best, rows_plan plan) {
    int64_t columns = kiln_max(kiln_size_at(best->problem->columns, best->symbols), 1);
    if (sweep_of(&plan) >= 2 * columns + column_lanes(&plan)) return;
    int64_t loads = kiln_ceil_div(columns, sweep_of(&plan));
    plan.held = (int)kiln_min(loads, 16);
    plan.block = block_for(best->problem, &plan, best->symbols);
    if (loads > 16 || !is_valid(best->problem, &plan))
        plan.held = tile_threads(&plan) > 512 ? 2 : 4;
    if (plan.held > loads || !is_valid(best->problem, &plan)) return;

    double us = estimate_us(best->problem, &plan, best->symbols);
    int place = best->count < SHORTLIST ? best->count++ : SHORTLIST;
    for (; place > 0 && best->us[place - 1] > us; place--) {
        if (place == SHORTLIST) continue;
        best->plan[place] = best->plan[place - 1];
        best->us[place] = best->us[place - 1];
    }
    if (place == SHORTLIST) return;
    best->plan[place] = plan;
    best->us[place] = us;
}

static void consider_sharing(shortlist *best, rows_plan plan) {
    consider(best, plan);
    if (tile_threads(&plan) < 128) return;
    for (plan.cluster = 2; plan.cluster <= LARGEST_CLUSTER; plan.cluster *= 2) consider(best, plan);
    plan.cluster = 1;
    for (plan.parts = 8; plan.parts <= 512; plan.parts *= 4) consider(best, plan);
}

static void consider_teams(shortlist *best, int lanes) {
    const rows_problem *problem = best->problem;
    rows_plan plan = {lanes, problem->across, 1, 1, 1, 1, 1};
    int64_t vectors = kiln_ceil_div(kiln_size_at(problem->rows, best->symbols), lanes);
    for (; plan.side <= (problem->across ? 32 : 1) && plan.side < 2 * vectors; plan.side *= 2)
        for (plan.row_threads = 1; tile_threads(&plan) <= LARGEST_BLOCK; plan.row_threads *= 2)
            consider_sharing(best, plan);
    if (problem->across) return;
    /* A row_threads that fits the row exactly, such as three warps for 768 halves. */
    vectors = kiln_ceil_div(kiln_size_at(problem->columns, best->symbols), lanes);
    plan.side = 1;
    plan.row_threads = (int)kiln_min(kiln_round_up(vectors, 32), LARGEST_BLOCK);
    if (!is_power_of_two(plan.row_threads)) consider(best, plan);
}

/* Long rows get a row_threads even here, or their sums would be both slow and inaccurate. */
static rows_plan plain_plan(const rows_problem *problem) {
    int64_t columns = kiln_dim_usual(problem->columns);
    bool is_short = kiln_dim_highest(problem->columns) <= 32;
    int row_threads = is_short ? 1 : columns <= 4096 ? 32 : 512;
    return (rows_plan){1, 0, 1, row_threads, 1, 1, 1, (int)kiln_max(row_threads, USUAL_BLOCK)};
}

static void consider_layouts(shortlist *best) {
    const rows_problem *problem = best->problem;
    kiln_walk walk = problem->walk;
    int along = !problem->across;
    kiln_choose_lanes(problem->target, problem->group, problem->node->in[0], &walk, along, 8);
    int lanes = walk.coordinate[along].lanes;
    consider_teams(best, lanes);
    if (problem->across && lanes > 2) consider_teams(best, 2);
}

/* A softmax in the prologue needs its whole row, so one thread takes all of it at once. */
static void consider_whole_rows(shortlist *best) {
    rows_plan plan = {1, 0, 1, 1, 1, 1, 1};
    while (plan.lanes < kiln_dim_usual(best->problem->columns)) plan.lanes *= 2;
    consider(best, plan);
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    rows_problem problem;
    if (!describe(target, group, &problem)) return;
    shortlist best = {&problem, symbols};
    bool whole_rows = softmax_in_prologue(group) && kiln_dim_highest(problem.columns) <= 32;
    (whole_rows ? consider_whole_rows : consider_layouts)(&best);
    for (int i = 0; i < best.count; i++)
        KILN_PUSH(arena, offers, (kiln_offer){kiln_tactic_of(&form, &best.plan[i]), best.us[i]});
    rows_plan plain = plain_plan(&problem);
    double penalty = problem.across || whole_rows ? 4 : 1.1;
    KILN_PUSH(arena, offers,
              (kiln_offer){KILN_PLAIN_TACTIC, penalty * estimate_us(&problem, &plain, symbols)});
}

static kiln_kernel *begin(const rows_problem *problem, const rows_plan *plan, kiln_dim columns,
                          kiln_program_builder *out) {
    kiln_kernel *kernel = kiln_kernel_begin(problem->target, problem->group, out);
    kiln_define_types(kernel, problem->node->in[0]->dtype);
    kiln_define_size(kernel, "ROWS", problem->rows);
    kiln_define_size(kernel, "COLUMNS", columns);
    kiln_define(kernel, "LANES", plan->lanes);
    kiln_define(kernel, "ACROSS", plan->across);
    kiln_define(kernel, "SIDE", plan->side);
    kiln_define(kernel, "ROW_THREADS", plan->row_threads);
    kiln_define(kernel, "HELD", plan->held);
    kiln_define(kernel, "CLUSTER", plan->cluster);
    kiln_define(kernel, "PARTS", plan->parts);
    kiln_define(kernel, "BLOCK", plan->block);
    kiln_define(kernel, "RAGGED", !kiln_dim_is_multiple_of(columns, column_lanes(plan)));
    kiln_define(kernel, "STREAMS", kiln_dim_highest(columns) > plan->held * sweep_of(plan));
    kiln_define(kernel, "APPROXIMATE",
                kiln_dtype_size(problem->node->in[0]->dtype) < 4 &&
                    kiln_cuda_may_approximate(problem->group));
    kernel->launch.block = plan->block;
    kernel->launch.cluster = plan->cluster > 1 ? plan->cluster : 0;
    kernel->launch.grid[0] = kiln_dim_times(kiln_dim_ceil_div(problem->rows, rows_per_block(plan)),
                                            (int64_t)plan->cluster * plan->parts);
    return kernel;
}

static void define_attributes(kiln_kernel *kernel, const rows_problem *problem) {
    const kiln_attrs *attrs = &problem->node->attrs;
    if (problem->node->op == KILN_OP_REDUCE) {
        kiln_define_combine(kernel, attrs->reduce.combine);
        kiln_define_size(kernel, "REDUCED", problem->columns);
    } else if (problem->node->op == KILN_OP_ARG_REDUCE) {
        kiln_define_combine(kernel,
                            attrs->arg_reduce.largest ? KILN_COMBINE_MAX : KILN_COMBINE_MIN);
        kiln_define(kernel, "LAST", attrs->arg_reduce.last);
    } else if (problem->node->op == KILN_OP_NORM) {
        kiln_define_number(kernel, "EPSILON", problem->node->in[0]->dtype, attrs->norm.epsilon);
        kiln_define(kernel, "CENTERED", attrs->norm.centered);
    } else {
        kiln_define(kernel, "LOGARITHM", attrs->softmax.log);
    }
}

static kiln_walk walk_of(const rows_problem *problem, const rows_plan *plan) {
    kiln_walk walk = problem->walk;
    walk.coordinate[!plan->across].lanes = plan->lanes;
    return walk;
}

static void finish(kiln_kernel *kernel, const rows_problem *problem, const rows_plan *plan) {
    kiln_walk walk = walk_of(problem, plan);
    if (!problem->keeps_rows) walk.count = 1;
    if (problem->node->op == KILN_OP_NORM)
        kiln_emit_preloaded_writer(kernel, "write", problem->node->out[0], &walk,
                                   KILN_PRELOAD_WEIGHTS);
    else
        kiln_emit_writer_over(kernel, "write", problem->node->out[0], &walk);
    kiln_kernel_finish(kernel, problem->file);
}

static void finish_in_two(kiln_kernel *kernel, const rows_problem *problem, int parts) {
    kiln_view sums = kiln_workspace_view(kernel->out, kiln_dim_times(problem->rows, 8LL * parts));
    kiln_define_pointer(kernel, "PARTS_OUT", &sums, KILN_UINT8);
    kiln_kernel_finish(kernel, problem->file);

    rows_plan plan = {1, 0, 1, parts < 32 ? 8 : 32, 4, 1, 1, USUAL_BLOCK};
    kernel =
        begin(problem, &plan, kiln_dim_constant(kiln_dims_of(problem->rows), parts), kernel->out);
    define_attributes(kernel, problem);
    kiln_define_pointer(kernel, "PARTS_IN", &sums, KILN_UINT8);
    finish(kernel, problem, &plan);
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    rows_problem problem;
    if (!describe(target, group, &problem)) return false;
    rows_plan plan = plain_plan(&problem);
    if (!kiln_is_plain(tactic) && !kiln_tactic_read(tactic, &form, &plan)) return false;
    if (!is_valid(&problem, &plan)) return false;

    kiln_kernel *kernel = begin(&problem, &plan, problem.columns, out);
    define_attributes(kernel, &problem);
    kiln_walk walk = walk_of(&problem, &plan);
    kiln_emit_reader_over(kernel, "read", problem.node->in[0], &walk);
    if (plan.parts > 1)
        finish_in_two(kernel, &problem, plan.parts);
    else
        finish(kernel, &problem, &plan);
    return true;
}

const kiln_cuda_family kiln_cuda_rows = {&form, list, make};
