/* Matmul and convolution by mma.sync, or by FFMA where the type has no tensor cores. */
#include "base/numbers.h"
#include "cuda/product/product.h"

#include <math.h>
#include <string.h>

typedef struct {
    int tile_m, tile_n, warps_m, warps_n, step_bytes, stages;
} tiling;

static const tiling tilings[] = {
    {16, 32, 1, 2, 128, 8},   {32, 32, 2, 2, 128, 6},  {32, 64, 2, 2, 128, 6},
    {64, 16, 4, 1, 128, 6},   {64, 32, 2, 2, 128, 6},  {64, 64, 2, 2, 128, 4},
    {64, 64, 2, 2, 64, 3},    {64, 128, 2, 2, 64, 4},  {128, 16, 4, 1, 64, 3},
    {128, 32, 4, 1, 64, 3},   {128, 64, 2, 2, 64, 3},  {128, 64, 4, 2, 128, 3},
    {128, 96, 4, 2, 64, 4},   {128, 128, 2, 4, 64, 4}, {128, 128, 2, 2, 64, 4},
    {128, 128, 2, 2, 128, 3}, {256, 128, 4, 2, 64, 4}, {256, 64, 4, 1, 64, 3},
};

typedef struct {
    kiln_product product;
    bool tensor_cores, direct_weights;
    kiln_dim input_pitch; /* NULL if the input needs a reader */
} problem;

static bool has_tensor_cores(const kiln_device *device, const kiln_product *product) {
    switch (product->type) {
    case KILN_FLOAT32: return product->tf32 && device->feature_sm >= 80;
    case KILN_BFLOAT16: return device->feature_sm >= 80;
    case KILN_FLOAT8_E4M3: return device->feature_sm >= 89;
    default: return true;
    }
}

static bool problem_of(const kiln_device *device, const kiln_group *group, problem *it) {
    kiln_product *product = &it->product;
    if (!kiln_product_of(group, product)) return false;
    it->tensor_cores = has_tensor_cores(device, product);
    it->input_pitch = kiln_product_pitch(product, product->input);
    it->direct_weights =
        product->packs_weights || (product->weights && !product->is_conv &&
                                   kiln_view_is_aligned(product->weights, product->column_axis - 1,
                                                        16 / product->element_bytes));
    return product->groups == product->merged ||
           (it->input_pitch && kiln_product_width(product) * product->element_bytes % 16 == 0 &&
            kiln_product_group_filters(product) % 2 == 0);
}

static int stages_of(const kiln_device *device, const problem *it, const tiling *t) {
    int64_t stages =
        it->input_pitch && it->direct_weights && device->feature_sm >= 80 ? t->stages : 2;
    if (kiln_dim_is_constant(it->product.channels)) {
        int64_t tap =
            kiln_round_up(kiln_product_width(&it->product) * it->product.element_bytes, 16);
        stages = kiln_min(stages, 1 + kiln_ceil_div(tap * it->product.taps, t->step_bytes));
    }
    return (int)kiln_min(stages, device->shared_bytes_per_block /
                                     ((t->tile_m + t->tile_n) * t->step_bytes));
}

static bool fits(const kiln_device *device, const problem *it, const tiling *t) {
    int sums = t->tile_m * t->tile_n / (32 * t->warps_m * t->warps_n);
    bool streams = it->input_pitch && it->direct_weights;
    return stages_of(device, it, t) >= 2 && sums <= (it->tensor_cores && streams ? 128 : 64);
}

static kiln_dim tiles_of(const kiln_product *product, const tiling *t) {

    kiln_dim filters =
        kiln_dim_times(kiln_dim_floor_div(product->filters, product->groups), product->merged);
    kiln_dim across = kiln_dim_times(kiln_dim_ceil_div(filters, t->tile_n), product->merged_groups);
    return kiln_dim_mul(kiln_dim_mul(across, kiln_dim_ceil_div(product->rows, t->tile_m)),
                        product->batches);
}

static double estimate_us(const kiln_device *device, const problem *it, const tiling *t,
                          const int64_t *symbols) {
    const kiln_product *product = &it->product;
    kiln_product_load load = kiln_product_load_at(product, symbols);
    double rounds =
        ceil((double)kiln_dim_eval(tiles_of(product, t), symbols) / device->multiprocessors);
    double steps = ceil(load.depth * product->element_bytes / t->step_bytes);
    double warps = t->warps_m * t->warps_n, area = (double)t->tile_m * t->tile_n;
    int stages = stages_of(device, it, t);
    double bytes = (t->tile_m + t->tile_n) * t->step_bytes;
    double together = fmin(rounds, fmin(floor(device->shared_bytes_per_block / (bytes * stages)),
                                        floor(65536 / (area + 32 * warps * 80))));
    double maths = area * t->step_bytes / (it->tensor_cores ? 2400 : 100 * product->element_bytes);
    double reads = (t->tile_m * t->warps_n + t->tile_n * t->warps_m) * t->step_bytes / 128.0;
    double step = fmax(fmax(maths * fmax(1, 4 / (warps * together)) + reads / 2, bytes / 40),
                       (120 + 700.0 / (stages - 1)) / together);
    double tile = steps * step + area * load.epilogue_cycles + 1200 / together;
    double us =
        rounds * fmax(tile / KILN_CYCLES_PER_US, device->multiprocessors * KILN_BLOCK_START_US);
    return KILN_LAUNCH_US + fmax(us, load.memory_us * 1.15) + 0.2 * fmin(us, load.memory_us);
}

static const char *name_of(kiln_arena *arena, const tiling *t) {
    return kiln_format(arena, "mma %dx%dx%d w%dx%d", t->tile_m, t->tile_n, t->step_bytes,
                       t->warps_m, t->warps_n);
}

static void list(const kiln_device *device, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_tactics *tactics) {
    problem it;
    if (!problem_of(device, group, &it)) return;
    kiln_product_load load = kiln_product_load_at(&it.product, symbols);
    double filters = load.filters * (double)it.product.merged / (double)it.product.groups;
    for (const tiling *t = tilings; t < tilings + KILN_COUNT(tilings); t++)
        if (fits(device, &it, t) && t->tile_n < fmax(2 * filters, 33) &&
            t->tile_m < fmax(2 * load.rows, 33))
            KILN_PUSH(arena, tactics,
                      (kiln_tactic){name_of(arena, t), estimate_us(device, &it, t, symbols)});
}

static void define_input(kiln_kernel *kernel, const problem *it) {
    const kiln_product *product = &it->product;
    kiln_define(kernel, "DIRECT_INPUT", it->input_pitch != NULL);
    if (!it->input_pitch) {
        kiln_product_emit_input_reader(kernel, product);
        return;
    }
    kiln_define_operand(kernel, "INPUT", product->input);
    kiln_define_size(kernel, "INPUT_PITCH", it->input_pitch);
    kiln_product_define_batch_offset(kernel, product, "INPUT_BATCH", product->input);
}

static void define_weights(kiln_kernel *kernel, const problem *it) {
    const kiln_product *product = &it->product;
    kiln_define(kernel, "DIRECT_WEIGHTS", it->direct_weights);
    kiln_define(kernel, "PACKED_WEIGHTS", product->packs_weights);
    if (product->packs_weights) {
        kiln_define(kernel, "WEIGHT_DEPTH", kiln_product_define_rows(kernel, product, 16, 16));
        kiln_define_text(kernel, "WEIGHT_BATCH(batch)", "0");
        return;
    }
    int chunk = product->is_conv ? 16 / product->element_bytes : 1;
    kiln_define_size(
        kernel, "WEIGHT_DEPTH",
        kiln_dim_times(kiln_dim_ceil_div(product->channels, chunk), chunk * product->taps));
    if (!it->direct_weights) {
        kiln_product_emit_weight_reader(kernel, product);
        return;
    }
    kiln_define_operand(kernel, "WEIGHTS", product->weights);
    kiln_define_size(kernel, "WEIGHT_PITCH", product->weights->view.stride[product->column_axis]);
    kiln_product_define_batch_offset(kernel, product, "WEIGHT_BATCH", product->weights);
}

/* The columns in a thread's run: they divide a warp's share, and no run straddles two groups. */
static int lanes_of(const kiln_product *product, const tiling *t) {
    int lanes = t->tile_n / t->warps_n % 32 ? 4 : 8;
    while (product->groups > product->merged && kiln_product_group_filters(product) % lanes)
        lanes /= 2;
    return lanes;
}

static bool make(const kiln_device *device, const kiln_group *group, const char *tactic,
                 kiln_program_builder *out) {
    problem it;
    if (strncmp(tactic, "mma ", 4) != 0 || !problem_of(device, group, &it)) return false;
    const tiling *t = tilings;
    while (strcmp(name_of(kiln_scratch(), t), tactic) != 0)
        if (++t == tilings + KILN_COUNT(tilings)) return false;
    if (!fits(device, &it, t)) return false;

    const kiln_product *product = &it.product;
    kiln_kernel *kernel = kiln_kernel_begin(device, group, out);
    int stages = stages_of(device, &it, t), lanes = lanes_of(product, t);
    const kiln_constant_macro macros[] = {
        {"TILE_M", t->tile_m},
        {"TILE_N", t->tile_n},
        {"WARPS_M", t->warps_m},
        {"WARPS_N", t->warps_n},
        {"STEP_BYTES", t->step_bytes},
        {"STAGES", stages},
        {"LANES", lanes},
        {"GROUPS", product->merged_groups},
        {"POINTWISE", product->is_pointwise},
        {"TENSOR_CORES", it.tensor_cores},
        {"ROUNDS_TO_TF32", product->tf32},
    };
    kiln_product_define(kernel, product);
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    define_input(kernel, &it);
    define_weights(kernel, &it);
    kiln_product_emit_store(kernel, product, lanes);
    kiln_define_upcoming_weights(kernel);
    kiln_define_direction(kernel);
    kernel->launch.grid[0] = tiles_of(product, t);
    kernel->launch.block = 32 * t->warps_m * t->warps_n;
    kernel->launch.shared_bytes = stages * (t->tile_m + t->tile_n) * t->step_bytes;
    kiln_kernel_finish(kernel, "mma.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_mma = {"mma", list, make};
