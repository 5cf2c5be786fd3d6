/* Matmul and convolution by mma.sync, or by FFMA where the type has no tensor cores. */
#include "cuda/product/mma_tiling.h"

#include <math.h>

typedef kiln_mma_problem problem;
typedef kiln_mma_tiling tiling;

static const kiln_tactic_form form = {
    "mma",
    {KILN_NUMBER(" ", tiling, tile_m, 16, 256), KILN_NUMBER("x", tiling, tile_n, 16, 256),
     KILN_NUMBER("x", tiling, step_bytes, 64, 128), KILN_NUMBER(" w", tiling, warps_m, 1, 8),
     KILN_NUMBER("x", tiling, warps_n, 1, 8), KILN_OPTIONAL_NUMBER("x", tiling, slices, 1, 8)}};

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    problem it;
    if (!kiln_mma_problem_of(target, group, &it)) return;
    kiln_product_load load = kiln_product_load_at(target, &it.product, symbols);
    double filters = load.filters * (double)it.product.merged / (double)it.product.groups;
    for (const tiling *t = kiln_mma_tilings; t < kiln_mma_tilings + kiln_mma_tiling_count; t++)
        if (kiln_mma_fits(&it, t) && t->tile_n < fmax(2 * filters, 33) &&
            t->tile_m < fmax(2 * load.rows, 33))
            KILN_PUSH(arena, offers,
                      (kiln_offer){kiln_tactic_of(&form, t), kiln_mma_estimate_us(&it, t, symbols),
                                   it.product.packs_weights ? KILN_PACKED_IN_ROWS : 0});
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
        kiln_weight_layout rows = kiln_product_shared_rows(it->target, product);
        kiln_product_define_rows(kernel, product, &rows);
        kiln_define(kernel, "WEIGHT_DEPTH", rows.filter_stride);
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
    kiln_define(kernel, "WEIGHT_RUN", 2);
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

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    problem it;
    const tiling *t =
        kiln_tactic_find(tactic, &form, kiln_mma_tilings, kiln_mma_tiling_count, sizeof *t);
    if (!t || !kiln_mma_problem_of(target, group, &it) || !kiln_mma_fits(&it, t)) return false;

    const kiln_product *product = &it.product;
    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    int lanes = lanes_of(product, t);
    const kiln_constant_macro macros[] = {
        {"TILE_M", t->tile_m},
        {"TILE_N", t->tile_n},
        {"WARPS_M", t->warps_m},
        {"WARPS_N", t->warps_n},
        {"STEP_BYTES", t->step_bytes},
        {"STAGES", kiln_mma_stages(&it, t)},
        {"SLICES", t->slices},
        {"LANES", lanes},
        {"GROUPS", product->merged_groups},
        {"INPUT_THROUGH_L1", it.input_through_l1},
        {"WEIGHTS_THROUGH_L1", it.weights_through_l1},
        {"POINTWISE", product->is_pointwise},
        {"TENSOR_CORES", it.tensor_cores},
        {"ROUNDS_TO_TF32", product->tf32},
    };
    kiln_product_define(kernel, product);
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    define_input(kernel, &it);
    define_weights(kernel, &it);
    kiln_product_define_own_group(kernel, product, kiln_product_width(product));
    kiln_walk walk = kiln_product_result_walk(product, lanes);
    kernel->defers_overflow = true;
    kiln_emit_preloaded_writer(kernel, "write", product->anchor->out[0], &walk, KILN_PRELOAD_ALL);
    kiln_define_upcoming_weights(kernel);
    kiln_define_direction(kernel);
    kernel->launch.grid[0] = kiln_mma_tiles(&it, t);
    kernel->launch.block = 32 * t->warps_m * t->warps_n * t->slices;
    kernel->launch.shared_bytes = kiln_mma_shared_bytes(&it, t);
    kiln_kernel_finish(kernel, "mma.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_mma = {&form, list, make};
