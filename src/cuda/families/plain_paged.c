/* Attention over a paged cache in any float type and head size: the oracle, and FP32's kernel. */
#include "base/dtype.h"
#include "base/numbers.h"
#include "cuda/emit/family.h"
#include "cuda/product/paged.h"

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    if (!kiln_group_is(group, KILN_OP_PAGED_ATTENTION)) return;
    double terms = kiln_elements_at(group->anchor->out[0], symbols) *
                   (double)kiln_size_at(kiln_paged_of(group).capacity, symbols);
    kiln_offer_plain(target, group, symbols, 2,
                     terms / target->multiprocessors / target->costs.instructions_per_us, arena,
                     offers);
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    if (!kiln_is_plain(tactic) || !kiln_group_is(group, KILN_OP_PAGED_ATTENTION)) return false;
    kiln_paged paged = kiln_paged_of(group);
    int lanes = kiln_paged_lanes(group, 4);
    kiln_paged_finish_prepare(kiln_paged_begin(target, group, lanes, lanes, out), lanes,
                              kiln_dim_constant(kiln_group_dims(group), 1), false);

    kiln_kernel *kernel = kiln_paged_begin(target, group, lanes, lanes, out);
    int64_t warp_bytes = (kiln_round_up(paged.head_size, (int64_t)8 * lanes) + 16) *
                         kiln_max(4, (int64_t)kiln_dtype_size(paged.operand));
    int warps = (int)kiln_min(8, 1 + target->shared_bytes_per_block / warp_bytes);
    kiln_define(kernel, "BLOCK", kernel->launch.block = 32 * warps);
    kernel->launch.shared_bytes = (int)((warps - 1) * warp_bytes);
    kernel->launch.grid[0] = kiln_dim_times(paged.tokens, paged.heads);
    kiln_kernel_finish(kernel, "plain_paged.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_plain_paged = {&kiln_plain_form, list, make};
