#include "base/numbers.h"
#include "cuda/product/chain.h"
#include "schedule/joins.h"

enum { WIDEST = 256, MOST_STAGES = 8, MOST_REGISTERS = 232 };

const kiln_tactic_form kiln_chain_form = {
    "chain",
    {KILN_NUMBER(" ", kiln_chain_tiling, first.tile_m, 64, 256),
     KILN_NUMBER("x", kiln_chain_tiling, first.tile_n, 16, 256),
     KILN_NUMBER(" g", kiln_chain_tiling, first.warpgroups, 1, 3),
     KILN_NUMBER(" t", kiln_chain_tiling, first.consumers, 1, 2),
     KILN_NUMBER(" b", kiln_chain_tiling, first.blocks_per_sm, 1, 4),
     KILN_NUMBER(" k", kiln_chain_tiling, split, 1, 4),
     KILN_WORD(kiln_chain_tiling, first.patch, "", " patch", " line", " taps"),
     KILN_WORD(kiln_chain_tiling, first.resident, "", " first"),
     KILN_WORD(kiln_chain_tiling, keeps_second, "", " second")}};

static bool suits(const kiln_wgmma_problem *part) {
    return part->product.groups == 1 && part->product.element_bytes <= 2 &&
           part->staged.measures != KILN_MEASURES_COLUMNS;
}

bool kiln_chain_problem_of(const kiln_target *target, const kiln_group *chain, kiln_arena *arena,
                           kiln_chain_problem *problem) {
    if (chain->fusion != KILN_FUSION_CHAIN) return false;
    kiln_wgmma_problem *first = &problem->first, *second = &problem->second;
    for (size_t i = 0; i < 2; i++) {
        problem->parts[i] = kiln_part_within(arena, chain, i);
        if (!kiln_wgmma_problem_of(target, &problem->parts[i], i ? second : first) ||
            !suits(i ? second : first))
            return false;
    }
    first->staged.stays =
        first->is_staged && chain->outputs.items[0].value != first->staged.result->value;
    return first->is_staged && first->staged.result->value == second->product.anchor->in[0] &&
           second->product.is_pointwise && second->product.input && !problem->parts[1].sibling &&
           first->product.is_conv == second->product.is_conv &&
           first->product.type == second->product.type &&
           kiln_dim_usual(second->product.filters) <= WIDEST;
}

/* Each part is first tiled as if it were alone, for its steps and slabs. */
static bool tile_parts(const kiln_chain_problem *problem, kiln_chain_tiling *t) {
    kiln_wgmma_tiling *first = &t->first, *second = &t->second;
    int64_t middle = kiln_dim_usual(problem->first.product.filters);
    if (middle % ((int64_t)first->tile_n * t->split)) return false;
    t->chunks = (int)(middle / first->tile_n / t->split);
    /* Consumers that take turns would read the second's stages out of order. */
    if (first->consumers > 1 && (t->chunks > 1 || t->split > 1 || !t->keeps_second)) return false;
    first->split = 1;
    if (!kiln_wgmma_shape_tile(&problem->first, first) || first->scalers) return false;

    t->rest = problem->second;
    t->rest.step_bytes = first->slab_bytes;
    t->rest.channel_blocks = middle / first->slab_columns;
    int columns = (int)kiln_round_up(kiln_dim_usual(t->rest.product.filters), 16);
    if (t->rest.staged.result_bytes == 1 || t->rest.staged.measures)
        columns = (int)kiln_round_up(columns, 32);
    *second = (kiln_wgmma_tiling){
        KILN_PATCH_NONE,      first->tile_m, columns, first->warpgroups, first->consumers,
        first->blocks_per_sm, t->split,      false,   t->keeps_second};
    if (!kiln_wgmma_shape_tile(&t->rest, second)) return false;
    second->patch = first->patch, second->tile_x = first->tile_x;
    if (first->patch) second->feed = KILN_FEED_PATCH;
    return true;
}

static bool fit_registers(const kiln_chain_problem *problem, kiln_chain_tiling *t) {
    kiln_wgmma_tiling *first = &t->first, *second = &t->second;
    int sums = first->row_blocks * first->sum_columns / 2,
        totals = second->row_blocks * second->tile_n / 2;
    int operands = first->row_blocks * first->tile_n * problem->first.staged.result_bytes / 8;
    int vectors = problem->second.staged.column_count * (int)kiln_ceil_div(second->tile_n, 64) * 2;
    /* ptxas hands the first's sums on to the second only in part. */
    int needed = (int)kiln_max(t->chunks > 1 ? sums + totals : sums, operands + totals + sums / 2) +
                 vectors + kiln_wgmma_other_registers(&problem->first, first);
    int groups = first->consumers * first->warpgroups;
    bool borrows = first->blocks_per_sm == 1 && groups > 1 && needed > (groups == 2 ? 136 : 120);
    first->consumer_registers = second->consumer_registers = borrows ? 472 / groups / 8 * 8 : 0;
    first->threads = second->threads = groups * 128 + (borrows || !t->keeps_second ? 128 : 96);
    int64_t warps = kiln_ceil_div((int64_t)first->threads / 32 * first->blocks_per_sm, 4);
    int64_t registers = borrows ? first->consumer_registers : 512 / warps / 8 * 8;
    first->spare_registers = (int)kiln_min(registers, MOST_REGISTERS) - needed;
    return first->spare_registers >= 0;
}

static int slabs_of(const kiln_wgmma_tiling *t) {
    return t->row_blocks * t->tile_n / t->slab_columns;
}

/* From the top down, all but the first's ring, which gets the rest. A `roomy` second has weights
 * for two chunks, and stages two slabs. */
static bool fit_shared_memory(kiln_chain_tiling *t, bool roomy) {
    kiln_wgmma_tiling *first = &t->first, *second = &t->second;
    int warps = 4 * first->consumers * first->warpgroups, slabs = slabs_of(second);
    second->staging_slots =
        t->rest.staged.residual || t->split > 1 ? slabs : 2 - (!roomy || slabs % 2);
    int64_t owned = kiln_ceil_div((int64_t)warps * second->staging_slots, t->split);
    int chunk_steps = first->tile_n / first->slab_columns;
    int64_t kept = t->keeps_second ? t->chunks : 1 + roomy;
    second->tap_stages = t->keeps_second ? 0 : (int)kept * chunk_steps;
    second->stages = t->keeps_second ? chunk_steps : 1;
    first->staging_slots = slabs_of(first);

    const int64_t sizes[] = {2 * KILN_WGMMA_BARRIER_BYTES,
                             owned * (t->split - 1) * second->slab_columns * 64,
                             t->rest.is_staged ? owned * 16 * second->slab_bytes : 0,
                             kept * chunk_steps * second->weight_step_bytes,
                             (int64_t)warps * first->staging_slots * 16 * first->slab_bytes};
    int *const places[] = {&first->barriers_at, &second->parts_at, &second->staging_at,
                           &second->weights_at, &first->staging_at};
    int64_t others = 0, ring_bytes;
    for (size_t i = 0; i < KILN_COUNT(sizes); i++) others += kiln_round_up(sizes[i], 1024);
    if (second->tap_stages > 2 * MOST_STAGES ||
        !kiln_wgmma_fill_rings(first, t->chunks, kiln_wgmma_shared_bytes(first) - others,
                               &ring_bytes))
        return false;
    int64_t end = kiln_round_up(ring_bytes, 1024) + others;
    first->shared_bytes = (int)end;
    for (size_t i = 0; i < KILN_COUNT(sizes); i++)
        *places[i] = (int)(end -= kiln_round_up(sizes[i], 1024));
    second->barriers_at = first->barriers_at + KILN_WGMMA_BARRIER_BYTES;
    return true;
}

bool kiln_chain_complete(const kiln_chain_problem *problem, kiln_chain_tiling *t) {
    if (!tile_parts(problem, t) || !fit_registers(problem, t)) return false;
    if (fit_shared_memory(t, true) && t->first.stages >= (t->first.patch ? 2 : 3)) return true;
    return fit_shared_memory(t, false);
}
