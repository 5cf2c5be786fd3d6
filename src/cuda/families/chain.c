/* A product and the pointwise one that reads it, in one kernel on sm_90. */
#include "cuda/product/chain.h"

#include "cuda/emit/family.h"

static void undefine_macros(kiln_kernel *kernel) {
    const char *code = kiln_format(kernel->arena, "%s", kiln_text_string(&kernel->code));
    for (const char *at = code; (at = strstr(at, "#define "));) {
        at += strlen("#define ");
        kiln_append(&kernel->code, "#undef %.*s\n", (int)strcspn(at, " ("), at);
    }
}

static void define_first(kiln_kernel *kernel, const kiln_chain_problem *problem,
                         const kiln_chain_tiling *t) {
    kiln_append(&kernel->code, "namespace first {\n");
    kiln_define(kernel, "CHUNKS", t->chunks);
    kiln_define(kernel, "CHUNK_SPLIT", t->split);
    kiln_define_direction(kernel);
    kiln_define_wgmma_from_registers(kernel, t->rest.product.input_type, t->second.tile_n, false);
    kernel->group = &problem->parts[0];
    kiln_wgmma_define_product(kernel, &problem->first, &t->first);
    kiln_define_wgmma(kernel, problem->first.product.input_type, t->first.sum_columns);
    kiln_wgmma_define_input(kernel, &problem->first, &t->first);
    kiln_append(&kernel->code, "}\n#include \"chain_first.cuh\"\n");
    undefine_macros(kernel);
}

static void define_second(kiln_kernel *kernel, const kiln_chain_problem *problem,
                          const kiln_chain_tiling *t) {
    kiln_append(&kernel->code, "namespace second {\n");
    kiln_define(kernel, "BACKWARDS", false);
    kernel->group = &problem->parts[1];
    kiln_wgmma_define_product(kernel, &t->rest, &t->second);
    kiln_define_upcoming_weights(kernel);
    kiln_append(&kernel->code, "}\n");
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    kiln_chain_problem problem;
    kiln_chain_tiling t = {0};
    if (!kiln_tactic_read(tactic, &kiln_chain_form, &t) ||
        !kiln_chain_problem_of(target, group, kiln_scratch(), &problem) ||
        !kiln_chain_complete(&problem, &t))
        return false;
    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    define_first(kernel, &problem, &t);
    define_second(kernel, &problem, &t);
    kiln_dim tiles = kiln_wgmma_row_tiles(&problem.first, &t.first);
    kiln_dim limit =
        kiln_dim_constant(kiln_dims_of(tiles), kiln_wgmma_cluster_limit(&t.rest, &t.second));
    kernel->launch.cluster = t.split;
    kernel->launch.grid[0] = kiln_dim_times(kiln_dim_min(tiles, limit), t.split);
    kernel->launch.block = t.first.threads;
    kernel->launch.shared_bytes = t.first.shared_bytes;
    kiln_kernel_finish(kernel, "chain.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_chain = {&kiln_chain_form, kiln_chain_list, make};
