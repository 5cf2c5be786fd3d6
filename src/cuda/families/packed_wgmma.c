/* Many rows by packed weights on sm_90. */
#include "base/numbers.h"
#include "cuda/emit/family.h"
#include "cuda/product/linear.h"

#include <math.h>

enum { BARRIER_BYTES = 256, MOST_STAGES = 12, WIDE_REGISTERS = 232 };

typedef struct {
    int rows, filters, split;

    int steps, stages, blocks_per_sm, barriers_at; /* steps of each part */
} tiling;

static const kiln_tactic_form form = {"packed wgmma",
                                      {KILN_NUMBER(" ", tiling, rows, 8, 256),
                                       KILN_NUMBER("x", tiling, filters, 64, 256),
                                       KILN_NUMBER(" k", tiling, split, 1, KILN_PORTABLE_CLUSTER)}};

static bool applies(const kiln_target *target, const kiln_group *group, kiln_linear *linear) {
    return kiln_target_has(target, KILN_HAS_WGMMA) && kiln_linear_of(target, group, linear) &&
           linear->bits < 16 && kiln_linear_pitch(linear);
}

/* Small tiles go two to a multiprocessor, which also leaves room for the next kernel's first loads.
 */
static bool complete(const kiln_target *target, const kiln_linear *linear, tiling *t) {
    int64_t steps = kiln_ceil_div(linear->depth, KILN_PACKED_STEP);
    if (t->rows % 8 || t->filters % 64 || t->split > steps || (t->filters > 128 && t->rows > 64))
        return false;
    t->steps = (int)kiln_ceil_div(steps, t->split);
    t->blocks_per_sm = t->rows <= 64 && t->filters <= 128 ? 2 : 1;
    int stage = kiln_packed_stage_bytes(linear, t->rows, t->filters);
    int available =
        (target->shared_bytes_per_block + 1024) / t->blocks_per_sm - 1024 - BARRIER_BYTES;
    t->stages = (int)kiln_min(kiln_min(available / stage, MOST_STAGES), kiln_max(t->steps, 2));
    t->barriers_at = (int)kiln_max(t->stages * stage, kiln_packed_sums_bytes(t->rows, t->filters));
    return t->stages >= 2 && t->barriers_at <= available;
}

static double estimate_us(const kiln_target *target, const kiln_linear *linear, const tiling *t,
                          double blocks) {
    const kiln_costs *costs = &target->costs;
    double weights = (double)t->filters * KILN_PACKED_STEP;
    double products = weights * fmax(t->rows, 32) / 2048,
           unpacking = weights / costs->unpacked_per_cycle;
    double feed =
        kiln_packed_stage_bytes(linear, t->rows, t->filters) / costs->tile_bytes_per_cycle;
    double step = fmax(fmax(products, unpacking), feed) * (t->stages < 3 ? 1.3 : 1);
    double turns = ceil(blocks / kiln_usable_multiprocessors(target, t->split, t->blocks_per_sm));
    double lone_step = 64.0 * KILN_PACKED_STEP / costs->unpacked_by_warpgroup;
    double waves = ceil(turns / t->blocks_per_sm);
    double cycles = t->steps * fmax(turns * step, waves * lone_step) +
                    waves * (costs->tile_latency + (t->split > 1) * costs->wgmma_split) +
                    turns * t->rows * t->filters / 12;
    double memory =
        (double)(linear->filters * kiln_linear_bytes(linear, linear->depth)) / costs->bytes_per_us;
    double arithmetic = cycles / costs->cycles_per_us;
    return costs->launch_us + fmax(memory, arithmetic) +
           costs->memory_overlap * fmin(memory, arithmetic);
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    static const int heights[] = {8, 16, 32, 64, 128, 192, 256};
    kiln_linear linear;
    if (!applies(target, group, &linear)) return;
    int64_t rows = kiln_size_at(linear.rows, symbols);
    for (size_t i = 0; i < KILN_COUNT(heights) && (!i || heights[i - 1] < rows); i++)
        for (int filters = 64; filters <= 256 && heights[i] >= kiln_min(rows, 64); filters *= 2)
            for (int split = 1; split <= KILN_PORTABLE_CLUSTER; split *= 2) {
                tiling t = {heights[i], filters, split};
                double blocks =
                    (double)kiln_size_at(kiln_packed_tiles(&linear, t.rows, filters), symbols) *
                    split;
                if (!complete(target, &linear, &t) ||
                    (filters > 64 && filters >= 2 * linear.filters) ||
                    (split > 1 && blocks > 4 * target->multiprocessors))
                    continue;
                KILN_PUSH(arena, offers,
                          (kiln_offer){kiln_tactic_of(&form, &t),
                                       estimate_us(target, &linear, &t, blocks)});
            }
}

static void define_maps(kiln_kernel *kernel, const kiln_linear *linear, const tiling *t,
                        const kiln_linear_weights *weights) {
    kiln_dims *dims = kiln_dims_of(linear->rows);
    const kiln_operand *x = kiln_group_input(linear->group, linear->anchor->in[0]);
    kiln_define_map(
        kernel, "INPUT_MAP", kiln_operand_address(kernel, x),
        &(kiln_tensor_map){linear->type, .rank = 2, .swizzle_bytes = 128,
                           .size = {kiln_dim_constant(dims, linear->depth), linear->rows},
                           .stride_bytes = {NULL, kiln_dim_times(kiln_linear_pitch(linear), 2)},
                           .box = {64, t->rows}, .element_stride = {1, 1}});
    kiln_linear_define_maps(kernel, "", linear, weights, KILN_PACKED_STEP, t->filters);
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    kiln_linear linear;
    tiling t = {0};
    if (!kiln_tactic_read(tactic, &form, &t) || !applies(target, group, &linear) ||
        !complete(target, &linear, &t))
        return false;
    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    /* Only a whole warpgroup can give its registers away. */
    bool is_wide = t.rows > 192 && t.filters == 128;
    int threads = 2 * t.filters + (is_wide ? 128 : 64);
    const kiln_constant_macro macros[] = {{"TILE_ROWS", t.rows},
                                          {"TILE_FILTERS", t.filters},
                                          {"SPLIT", t.split},
                                          {"STAGES", t.stages},
                                          {"BLOCKS_PER_SM", t.blocks_per_sm},
                                          {"BARRIERS_AT", t.barriers_at},
                                          {"THREADS", threads},
                                          {"CONSUMER_REGISTERS", is_wide ? WIDE_REGISTERS : 0}};
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    kiln_linear_weights weights = kiln_linear_define(kernel, &linear);
    define_maps(kernel, &linear, &t, &weights);
    kiln_define_wgmma_from_registers(kernel, linear.type, t.rows, false);
    kiln_walk walk = kiln_rows_walk(linear.anchor->out[0], 8);
    kiln_emit_writer_over(kernel, "write_result", linear.anchor->out[0], &walk);
    kernel->launch.cluster = t.split;
    kernel->launch.grid[0] = kiln_dim_times(kiln_packed_tiles(&linear, t.rows, t.filters), t.split);
    kernel->launch.block = threads;
    kernel->launch.shared_bytes = t.barriers_at + BARRIER_BYTES;
    kiln_kernel_finish(kernel, "packed_wgmma.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_packed_wgmma = {&form, list, make};
