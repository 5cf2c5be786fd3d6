/* Linear layers of a few rows, whose time is that of reading the weights. */
#include "cuda/product/streaming.h"

#include "base/numbers.h"
#include "cuda/emit/family.h"

#include <math.h>

enum { UNIT_BYTES = 256, LEAST_DEPTH = 256, MOST_HELD = 8, MOST_PARTS_BYTES = 16 << 10 };
enum { MOST_STAGES = 4 }; /* more loads in flight only lengthen the queues */
enum { MOST_COMPOUND_ROWS = 4, MOST_COMPOUND_BYTES = 32 << 10 };

typedef kiln_compound problem;

typedef struct {
    int rows, warps;

    int grid, split, stages, shared_bytes;
    int64_t steps, units; /* of a tile, and of the busiest warp */
} tiling;

static const kiln_tactic_form form = {
    "streaming",
    {KILN_NUMBER(" rows=", tiling, rows, 1, 8), KILN_NUMBER(" warps=", tiling, warps, 4, 16)}};

static int64_t unit_depth(const kiln_linear *linear) { return UNIT_BYTES * 8 / linear->bits; }

/* Each part of a tile costs a little to store. */
static void choose_split(tiling *t, int64_t own_tiles) {
    double least = INFINITY;
    for (int split = 1; split <= t->warps && split <= t->steps; split++) {
        if (split > 1 && split * own_tiles * t->rows * 32 > MOST_PARTS_BYTES) break;
        int64_t parts = kiln_ceil_div(own_tiles * split, t->warps),
                steps = kiln_ceil_div(t->steps, split);
        double cost = (double)parts * ((double)steps + 0.2);
        if (cost >= least) continue;
        least = cost;
        t->split = split;
        t->units = parts * steps;
    }
}

/* Launched while another kernel runs, blocks crowd two or three onto some multiprocessors and leave
 * others idle. A long kernel prevents that by taking over half of the shared memory. A short one
 * gains more by starting early, beside the kernel ahead. */
static bool runs_alone(const kiln_target *target, const problem *p, const tiling *t) {
    return kiln_target_has(target, KILN_HAS_DEPENDENT_LAUNCH) &&
           t->units > (p->linear.bits == 16 ? 8 : 2);
}

static bool complete(const kiln_target *target, const problem *p, tiling *t) {
    const kiln_linear *linear = &p->linear;
    int64_t tiles = kiln_ceil_div(linear->filters, 8),
            own_tiles = kiln_ceil_div(tiles, target->multiprocessors);
    t->grid = (int)kiln_min(tiles, target->multiprocessors);
    t->steps = kiln_ceil_div(linear->depth, unit_depth(linear));
    choose_split(t, own_tiles * p->matrices);
    int64_t padded = t->steps * unit_depth(linear);
    if (p->norm && t->rows * kiln_ceil_div(padded, 256 * t->warps) > MOST_HELD) return false;
    int64_t stage = 8 * kiln_linear_bytes(linear, unit_depth(linear)) * t->warps;
    int64_t rest =
        t->rows * (2 * padded + 32 * own_tiles * p->matrices * t->split + 8 * t->warps) + 16;
    int64_t half = target->shared_bytes_per_block / 2, stages = (half - 512 - rest) / stage;
    bool is_alone = runs_alone(target, p, t);
    if (stages < 2 || is_alone) stages = (target->shared_bytes_per_block - rest) / stage;
    t->stages = (int)kiln_min(kiln_min(stages, MOST_STAGES), t->units);
    t->shared_bytes = (int)kiln_max(rest + t->stages * stage, is_alone ? half + 1024 : 0);
    return stages >= 2;
}

static bool applies(const kiln_target *target, const kiln_group *group, problem *p) {
    return kiln_compound_of(target, group, p) &&
           (p->linear.bits < 16 || p->linear.depth >= LEAST_DEPTH);
}

int64_t kiln_streaming_compound_rows(const kiln_target *target, const kiln_group *compound) {
    problem p;
    if (!applies(target, compound, &p)) return 0;
    tiling t = {MOST_COMPOUND_ROWS, 8};
    /* Every block computes every row. */
    while (t.rows > 1 && 2 * p.linear.depth * t.rows > MOST_COMPOUND_BYTES) t.rows /= 2;
    while (t.rows && !complete(target, &p, &t)) t.rows /= 2;
    return t.rows;
}

static double estimate_us(const kiln_target *target, const problem *p, const tiling *t,
                          double rows) {
    const kiln_linear *linear = &p->linear;
    const kiln_costs *costs = &target->costs;
    double memory =
        (double)(p->matrices * linear->filters * kiln_linear_bytes(linear, linear->depth)) /
        costs->bytes_per_us;
    double input = 2.0 * t->rows * (double)linear->depth / costs->l2_bytes_per_us;
    double cycles =
        (double)(t->units * t->warps * unit_depth(linear)) / 8 * (t->rows > 4 ? 1.3 : 1);
    return costs->launch_us / 2 +
           ceil(rows / t->rows) * (input + fmax(memory, cycles / costs->cycles_per_us));
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    problem p;
    if (!applies(target, group, &p)) return;
    int64_t rows = kiln_size_at(p.linear.rows, symbols);
    if (rows > 16 && !group->parts.count) return;
    tiling t = {1, 8};
    while (t.rows < kiln_min(rows, 8)) t.rows *= 2;
    if (group->parts.count)
        t.rows = (int)kiln_min(t.rows, kiln_streaming_compound_rows(target, group));
    while (t.rows && !complete(target, &p, &t)) t.rows /= 2;
    if (t.rows)
        KILN_PUSH(arena, offers,
                  (kiln_offer){kiln_tactic_of(&form, &t), estimate_us(target, &p, &t, (double)rows),
                               p.linear.bits == 16 ? KILN_PACKED_IN_ROWS : 0});
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    problem p;
    tiling t = {0};
    if (!kiln_tactic_read(tactic, &form, &t) || !applies(target, group, &p) ||
        !complete(target, &p, &t))
        return false;
    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    const kiln_constant_macro macros[] = {{"MOST_ROWS", t.rows}, {"WARPS", t.warps},
                                          {"GRID", t.grid},      {"SPLIT", t.split},
                                          {"STAGES", t.stages},  {"SHARED_BYTES", t.shared_bytes}};
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    kiln_linear_define(kernel, &p.linear);
    if (group->sibling) kiln_linear_define_sibling(kernel, &p.sibling);
    kiln_define_overflow(kernel, "INPUT", p.linear.anchor->in[0]);
    kiln_emit_compound_input(kernel, &p);
    const kiln_value *result = p.linear.anchor->out[0];
    kiln_walk walk = kiln_rows_walk(result, 1);
    kiln_emit_preloaded_writer(kernel, "write_result", result, &walk, KILN_PRELOAD_ALL);
    kernel->launch.grid[0] = kiln_dim_constant(kiln_dims_of(p.linear.rows), t.grid);
    kernel->launch.grid[1] = kiln_dim_ceil_div(p.linear.rows, t.rows);
    kernel->launch.block = 32 * t.warps;
    kernel->launch.shared_bytes = t.shared_bytes;
    kiln_kernel_finish(kernel, "streaming.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_streaming = {&form, list, make};
