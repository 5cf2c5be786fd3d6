#include "cuda/product/mma_tiling.h"

#include "base/numbers.h"

#include <math.h>

typedef kiln_mma_problem problem;
typedef kiln_mma_tiling tiling;

const tiling kiln_mma_tilings[] = {
    {16, 16, 1, 1, 8, 128, 3},   {16, 32, 1, 2, 4, 128, 3},   {16, 32, 1, 2, 1, 128, 8},
    {32, 16, 2, 1, 4, 128, 3},   {32, 32, 2, 2, 1, 128, 6},   {32, 32, 2, 1, 4, 128, 3},
    {32, 64, 2, 2, 1, 128, 6},   {32, 64, 1, 2, 4, 128, 2},   {64, 16, 4, 1, 1, 128, 6},
    {64, 32, 2, 2, 1, 128, 6},   {64, 32, 2, 2, 2, 128, 4},   {64, 64, 2, 2, 1, 128, 4},
    {64, 64, 2, 2, 2, 128, 3},   {64, 64, 2, 2, 1, 64, 3},    {64, 96, 2, 2, 1, 128, 4},
    {64, 128, 2, 2, 1, 64, 4},   {96, 128, 2, 2, 1, 64, 4},   {96, 128, 2, 2, 1, 128, 2},
    {128, 16, 4, 1, 1, 64, 3},   {128, 32, 4, 1, 1, 64, 3},   {128, 64, 2, 2, 1, 64, 3},
    {128, 80, 4, 1, 1, 64, 3},   {128, 128, 2, 4, 1, 64, 4},  {128, 128, 2, 2, 1, 64, 4},
    {128, 128, 2, 2, 1, 128, 3}, {192, 128, 4, 2, 1, 128, 3}, {256, 128, 4, 2, 1, 64, 4},
    {256, 64, 4, 1, 1, 64, 3}};
const size_t kiln_mma_tiling_count = KILN_COUNT(kiln_mma_tilings);

static bool has_tensor_cores(const kiln_target *target, const kiln_product *product) {
    switch (product->type) {
    case KILN_FLOAT32: return product->tf32 && kiln_target_has(target, KILN_HAS_TF32);
    case KILN_BFLOAT16: return kiln_target_has(target, KILN_HAS_BF16);
    case KILN_FLOAT8_E4M3: return kiln_target_has(target, KILN_HAS_FP8_MMA);
    default: return true;
    }
}

bool kiln_mma_problem_of(const kiln_target *target, const kiln_group *group, problem *it) {
    kiln_product *product = &it->product;
    if (!kiln_product_of(group, product)) return false;
    it->target = target;
    it->tensor_cores = has_tensor_cores(target, product);
    it->input_pitch = kiln_product_pitch(product, product->input);
    it->direct_weights =
        product->packs_weights || (product->weights && !product->is_conv &&
                                   kiln_view_is_aligned(product->weights, product->column_axis - 1,
                                                        16 / product->element_bytes));
    /* L1 slows a copy by a tenth, and repays that where it holds all the weights, or the pixels
     * that the next tap reads again. */
    int64_t tap_bytes = kiln_product_width(product) * product->element_bytes;
    it->input_through_l1 = product->taps > 1 && tap_bytes <= 128;
    it->weights_through_l1 =
        product->packs_weights &&
        tap_bytes * product->taps * kiln_dim_usual(product->filters) <= 24 << 10;
    return product->groups == product->merged ||
           (it->input_pitch && kiln_product_width(product) * product->element_bytes % 16 == 0 &&
            kiln_product_group_filters(product) % 2 == 0);
}

static int stage_bytes(const tiling *t) {
    return t->slices * (t->tile_m + t->tile_n) * t->step_bytes;
}

static int64_t most_steps(const kiln_product *product, const tiling *t) {
    if (!kiln_dim_is_constant(product->channels)) return INT32_MAX;
    int64_t tap = kiln_round_up(kiln_product_width(product) * product->element_bytes, 16);
    return kiln_ceil_div(tap * product->taps, (int64_t)t->slices * t->step_bytes);
}

/* Whether cp.async fetches both operands. */
static bool streams(const problem *it) {
    return it->input_pitch && it->direct_weights &&
           kiln_target_has(it->target, KILN_HAS_ASYNC_COPY);
}

int kiln_mma_stages(const problem *it, const tiling *t) {
    int64_t most_that_fit = it->target->shared_bytes_per_block / stage_bytes(t);
    return (int)kiln_min(kiln_min(streams(it) ? t->most_stages : 2, most_that_fit),
                         most_steps(&it->product, t));
}

int kiln_mma_shared_bytes(const problem *it, const tiling *t) {
    int64_t parts = (int64_t)(t->slices - 1) * t->tile_m * t->tile_n * 4;
    return (int)kiln_max((int64_t)kiln_mma_stages(it, t) * stage_bytes(t), parts);
}

/* The registers in which a row of a stage waits: a reader's values are 32 bits each. */
static int registers_of_row(const problem *it, const tiling *t, bool is_direct) {
    if (!is_direct) return t->step_bytes / it->product.element_bytes;
    return kiln_target_has(it->target, KILN_HAS_ASYNC_COPY) ? 0 : t->step_bytes / 4;
}

/* A thread's sums, its two sets of fragments, and what it holds of the next stage. */
static int registers_of(const problem *it, const tiling *t) {
    int held = t->tile_m * registers_of_row(it, t, it->input_pitch) +
               t->tile_n * registers_of_row(it, t, it->direct_weights);
    int warp_edges = t->tile_m / t->warps_m + t->tile_n / t->warps_n;
    return (t->tile_m * t->tile_n + held) / (32 * t->warps_m * t->warps_n) +
           warp_edges * (it->tensor_cores ? 2 : 5) / 4;
}

bool kiln_mma_fits(const problem *it, const tiling *t) {
    int64_t steps = most_steps(&it->product, t);
    return kiln_mma_stages(it, t) >= kiln_min(steps, 2) && (t->slices == 1 || steps > 1) &&
           registers_of(it, t) <= (it->tensor_cores ? 224 : 200);
}

static kiln_dim tiles_across(const kiln_product *product, const tiling *t) {
    kiln_dim filters =
        kiln_dim_times(kiln_dim_floor_div(product->filters, product->groups), product->merged);
    return kiln_dim_times(kiln_dim_ceil_div(filters, t->tile_n), product->merged_groups);
}

kiln_dim kiln_mma_tiles(const problem *it, const tiling *t) {
    const kiln_product *product = &it->product;
    kiln_dim down = kiln_dim_ceil_div(product->rows, t->tile_m);
    return kiln_dim_mul(kiln_dim_mul(tiles_across(product, t), down), product->batches);
}

/* Cycles of a multiprocessor, which `together` blocks share. Arithmetic, fetching from L2 and
 * latency overlap, but not perfectly. */
static double step_cycles(const problem *it, const tiling *t, double fetched_bytes,
                          double together) {
    const kiln_costs *costs = &it->target->costs;
    double depth = t->slices * t->step_bytes, warps = t->warps_m * t->warps_n * t->slices;
    double rate = !it->tensor_cores ? costs->mma_ffma_rate * it->product.element_bytes
                  : streams(it)     ? costs->mma_streamed_rate
                                    : costs->mma_staged_rate;
    double maths = depth * t->tile_m * t->tile_n / rate * fmax(1, 4 / (warps * together));
    double reads = depth * (t->tile_m * t->warps_n + t->tile_n * t->warps_m) /
                   (it->tensor_cores ? costs->mma_shared_bytes_per_cycle
                                     : costs->mma_ffma_shared_bytes_per_cycle);
    double latency =
        (costs->mma_step + (streams(it) ? costs->mma_streamed_latency / kiln_mma_stages(it, t)
                                        : costs->mma_staged_latency)) /
        together;
    return cbrt(pow(maths + reads, 3) + pow(fetched_bytes / costs->tile_bytes_per_cycle, 3) +
                pow(latency, 3));
}

double kiln_mma_estimate_us(const problem *it, const tiling *t, const int64_t *symbols) {
    const kiln_target *target = it->target;
    const kiln_costs *costs = &target->costs;
    kiln_product_load load = kiln_product_load_at(target, &it->product, symbols);
    double rounds =
        ceil((double)kiln_dim_eval(kiln_mma_tiles(it, t), symbols) / target->multiprocessors);
    int registers =
        (int)kiln_min(registers_of(it, t) + 48, 255) * t->warps_m * t->warps_n * t->slices;
    int resident = (int)kiln_min(target->shared_bytes_per_block / kiln_mma_shared_bytes(it, t),
                                 2048 / registers);
    double together = fmax(1, fmin(rounds, resident));

    double depth_bytes = load.depth * it->product.element_bytes;
    double steps = fmax(1, ceil(depth_bytes / (t->slices * t->step_bytes)));
    double real_rows =
        load.rows / fmax(1, ceil(load.rows / t->tile_m)) +
        load.filters / fmax(1, (double)kiln_dim_eval(tiles_across(&it->product, t), symbols));
    double area = (double)t->tile_m * t->tile_n, epilogue = area * load.epilogue_cycles;
    double ends = costs->mma_serial_epilogue * epilogue +
                  (costs->mma_tile + costs->mma_hidden_epilogue * epilogue +
                   costs->mma_slice_sum * area * (t->slices - 1)) /
                      together;
    double tile = steps * step_cycles(it, t, real_rows * depth_bytes / steps, together) + ends;
    double us = rounds * fmax(tile / costs->cycles_per_us,
                              target->multiprocessors * costs->block_start_us / 2);
    return costs->launch_us + fmax(us, load.memory_us * costs->mma_memory_slowdown) +
           costs->mma_memory_overlap * fmin(us, load.memory_us);
}
