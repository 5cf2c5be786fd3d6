/* Matmul and convolution on sm_90's sparse tensor cores. */
#include "cuda/product/sparse.h"

#include "cuda/emit/family.h"

static void define_tiling(kiln_kernel *kernel, const kiln_wgmma_problem *problem,
                          const kiln_sparse_tiling *t) {
    const kiln_constant_macro macros[] = {
        {"TILE_M", t->tile_m},
        {"TILE_N", t->tile_n},
        {"WARPGROUPS", t->warpgroups},
        {"CONSUMERS", t->consumers},
        {"PAIRED", t->paired},
        {"THREADS", t->threads},
        {"CONSUMER_REGISTERS", t->consumer_registers},
        {"STEPS", t->steps},
        {"STAGES", t->stages},
        {"STAGING_SLOTS", t->staging_slots},
        {"STAGING_AT", t->staging_at},
        {"WEIGHTS_AT", t->weights_at},
        {"STATISTICS_AT", t->statistics_at},
        {"BARRIERS_AT", t->barriers_at},
        {"PANEL_BYTES", kiln_sparse_panel_bytes(&problem->product)},
        {"GATED", kernel->group->sibling != NULL},
        {"POINTWISE", problem->product.is_pointwise},
        {"VOLUME", problem->product.is_volume},
    };
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
}

/* The input and the results move as a dense kernel's would. */
static void define_operands(kiln_kernel *kernel, const kiln_wgmma_problem *problem,
                            const kiln_sparse_tiling *t) {
    kiln_wgmma_tiling dense = {.feed = problem->product.is_pointwise ? KILN_FEED_ROWS
                                                                     : KILN_FEED_IM2COL,
                               .tile_m = t->tile_m,
                               .slab_bytes = KILN_PANEL_FILTERS * problem->staged.result_bytes};
    kiln_wgmma_define_input(kernel, problem, &dense);
    kiln_view weights = kiln_sparse_pack(kernel, problem);
    kiln_define_pointer(kernel, "WEIGHTS", &weights, KILN_UINT8);
    kiln_wgmma_define_epilogue(kernel, problem, &dense, 1);
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    kiln_wgmma_problem problem;
    kiln_sparse_tiling t = {0};
    if (!kiln_tactic_read(tactic, &kiln_sparse_form, &t) ||
        !kiln_sparse_problem_of(target, group, &problem) || !kiln_sparse_complete(&problem, &t))
        return false;
    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    kiln_product_define(kernel, &problem.product);
    define_tiling(kernel, &problem, &t);
    kiln_define_sparse_wgmma(kernel, problem.product.input_type, t.tile_m);
    define_operands(kernel, &problem, &t);
    kiln_define_upcoming_weights(kernel);
    kiln_define_direction(kernel);

    kiln_dim tiles = kiln_sparse_tiles(&problem, &t);
    int cluster = kernel->launch.cluster = t.paired ? 2 : 1;
    kiln_dim limit = kiln_dim_constant(kiln_dims_of(tiles), target->multiprocessors / cluster);
    kernel->launch.grid[0] = kiln_dim_times(kiln_dim_min(tiles, limit), cluster);
    kernel->launch.block = t.threads;
    kernel->launch.shared_bytes = t.shared_bytes;
    kiln_kernel_finish(kernel, "sparse.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_sparse = {&kiln_sparse_form, kiln_sparse_list, make};
