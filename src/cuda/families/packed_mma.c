/* Many rows by packed weights, on cards without wgmma. */
#include "base/numbers.h"
#include "cuda/emit/family.h"
#include "cuda/product/linear.h"

#include <math.h>

enum { MOST_STAGES = 4 };

typedef struct {
    int rows, filters;

    int stages, shared_bytes;
} tiling;

static const kiln_tactic_form form = {
    "packed mma",
    {KILN_NUMBER(" ", tiling, rows, 8, 64), KILN_NUMBER("x", tiling, filters, 32, 256)}};

static bool applies(const kiln_target *target, const kiln_group *group, kiln_linear *linear) {
    return !kiln_target_has(target, KILN_HAS_WGMMA) && kiln_linear_of(target, group, linear) &&
           linear->bits < 16 && kiln_linear_pitch(linear);
}

static bool complete(const kiln_target *target, const kiln_linear *linear, tiling *t) {
    int stage = kiln_packed_stage_bytes(linear, t->rows, t->filters);
    t->stages = (int)kiln_max(2, kiln_min(target->shared_bytes_per_block / 2 / stage, MOST_STAGES));
    t->shared_bytes = (int)kiln_max(t->stages * stage, kiln_packed_sums_bytes(t->rows, t->filters));
    return t->rows % 8 == 0 && t->filters % 32 == 0 &&
           t->shared_bytes <= target->shared_bytes_per_block;
}

/* A warp to each scheduler runs at the speed of one alone. */
static double estimate_us(const kiln_target *target, const kiln_linear *linear, const tiling *t,
                          double blocks) {
    const kiln_costs *costs = &target->costs;
    double warps = fmax(4, ceil(blocks / target->multiprocessors) * t->filters / 32);
    double weights = warps * 32 * (double)linear->depth;
    double cycles =
        weights * (1 / costs->unpacked_per_cycle + 2.0 * t->rows / costs->mma_streamed_rate);
    double traffic = blocks * (double)(2 * t->rows * linear->depth +
                                       t->filters * kiln_linear_bytes(linear, linear->depth));
    return costs->launch_us + cycles / costs->cycles_per_us +
           traffic / target->multiprocessors / costs->l2_bytes_per_us;
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    kiln_linear linear;
    if (!applies(target, group, &linear)) return;
    int64_t rows = kiln_size_at(linear.rows, symbols);
    for (int height = 16; height <= 64 && (height == 16 || height < 2 * rows); height *= 2)
        for (int filters = 32; filters <= 256 && 2 * height >= kiln_min(rows, 64); filters *= 2) {
            tiling t = {height, filters};
            double blocks =
                (double)kiln_size_at(kiln_packed_tiles(&linear, height, filters), symbols);
            if (complete(target, &linear, &t) && (filters == 32 || filters < 2 * linear.filters))
                KILN_PUSH(arena, offers,
                          (kiln_offer){kiln_tactic_of(&form, &t),
                                       estimate_us(target, &linear, &t, blocks)});
        }
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    kiln_linear linear;
    tiling t = {0};
    if (!kiln_tactic_read(tactic, &form, &t) || !applies(target, group, &linear) ||
        !complete(target, &linear, &t))
        return false;
    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    const kiln_constant_macro macros[] = {{"TILE_ROWS", t.rows},  {"TILE_FILTERS", t.filters},
                                          {"THREADS", t.filters}, {"SPLIT", 1},
                                          {"STAGES", t.stages},   {"SHARED_BYTES", t.shared_bytes}};
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    kiln_linear_define(kernel, &linear);
    kiln_define_operand(kernel, "INPUT", kiln_group_input(group, linear.anchor->in[0]));
    kiln_define_size(kernel, "INPUT_PITCH", kiln_linear_pitch(&linear));
    kiln_walk walk = kiln_rows_walk(linear.anchor->out[0], 8);
    kiln_emit_writer_over(kernel, "write_result", linear.anchor->out[0], &walk);
    kernel->launch.grid[0] = kiln_packed_tiles(&linear, t.rows, t.filters);
    kernel->launch.block = t.filters;
    kernel->launch.shared_bytes = t.shared_bytes;
    kiln_kernel_finish(kernel, "packed_mma.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_packed_mma = {&form, list, make};
