/* A depthwise convolution and the pointwise one after it, in one kernel. */
#include "cuda/product/separable.h"

#include "base/numbers.h"
#include "cuda/emit/family.h"
#include "cuda/product/planes.h"

#include <math.h>

typedef struct {
    const kiln_target *target;
    kiln_product first, second;
    int channels, filters, warps;
} problem;

typedef struct {
    int tile_y;

    kiln_patch_planes planes;
    int shared_bytes, blocks_per_sm;
} tiling;

static const kiln_tactic_form form = {"separable", {KILN_NUMBER(" ", tiling, tile_y, 2, 16)}};

static bool describe(const kiln_target *target, const kiln_group *group, problem *it) {
    *it = (problem){target};
    if (group->fusion != KILN_FUSION_SEPARABLE || group->parts.items[0]->outputs.count != 1 ||
        !kiln_product_of(group->parts.items[0], &it->first) ||
        !kiln_product_of(group->parts.items[1], &it->second) ||
        !kiln_is_depthwise(it->first.anchor) || it->first.element_bytes != 2 ||
        !it->second.is_pointwise || it->second.groups > 1 ||
        !kiln_fits_planes(target, &it->first) || !it->second.packs_weights || !it->second.input)
        return false;
    KILN_EACH (output, &group->outputs)
        if (output->value == it->second.anchor->in[0]) return false;
    KILN_EACH (input, &it->first.group->inputs)
        if (input != it->first.input && !input->view.constant) return false;
    it->first.merged = 1;
    it->channels = (int)it->first.groups, it->filters = (int)kiln_dim_usual(it->second.filters);
    it->warps = (int)kiln_ceil_div(kiln_max(it->channels, it->filters), 16);
    return kiln_has_column_constants(&it->first) &&
           kiln_target_joins_separable(target, it->first.taps, it->channels, it->filters);
}

static bool complete(const problem *it, tiling *t) {
    enum { REGISTERS = 128 };
    t->planes = kiln_planes_for_tile(&it->first, t->tile_y, 16);
    t->shared_bytes = t->planes.bytes + 16 * t->tile_y * (2 * it->channels + 16);
    t->blocks_per_sm =
        (int)kiln_min((it->target->shared_bytes_per_block + 1024) / (t->shared_bytes + 1024),
                      65536 / (32 * REGISTERS * it->warps));
    return t->tile_y % 2 == 0 && t->blocks_per_sm > 0;
}

bool kiln_separable_fits(const kiln_target *target, const kiln_group *group) {
    problem it;
    return describe(target, group, &it) && complete(&it, &(tiling){2});
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    static const int heights[] = {2, 4, 8, 10};
    const kiln_costs *costs = &target->costs;
    problem it;
    if (!describe(target, group, &it)) return;
    for (size_t i = 0; i < KILN_COUNT(heights); i++) {
        tiling t = {heights[i]};
        if (!complete(&it, &t)) continue;
        double rounds = ceil((double)kiln_size_at(kiln_plane_tiles(&it.first, &t.planes), symbols) /
                             target->multiprocessors);
        double instructions =
            100.0 * it.warps + t.planes.patch_y * t.planes.patch_x * t.planes.chunks * 0.4 +
            t.tile_y * (5.0 * it.channels + (5 + it.channels / 80.0) * it.filters);
        double warps = it.warps * fmin(rounds, t.blocks_per_sm);
        double us =
            (rounds * instructions / 4 * (1 + costs->narrow_stalls / warps) + costs->tile_latency) /
            costs->cycles_per_us;
        double memory_us = kiln_group_traffic(group, symbols) / costs->bytes_per_us;
        KILN_PUSH(arena, offers,
                  (kiln_offer){kiln_tactic_of(&form, &t),
                               costs->launch_us + fmax(us, memory_us) +
                                   costs->memory_overlap * fmin(us, memory_us),
                               KILN_PACKED_BY_TAP});
    }
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    problem it;
    tiling t;
    if (!kiln_tactic_read(tactic, &form, &t) || !describe(target, group, &it) || !complete(&it, &t))
        return false;
    const kiln_node *first = it.first.anchor, *second = it.second.anchor;
    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    kernel->launch.block = 32 * it.warps;
    kernel->launch.shared_bytes = t.shared_bytes;
    kiln_define_planes(kernel, &it.first, kiln_group_input(group, first->in[0]), &t.planes,
                       t.blocks_per_sm);
    kiln_weight_layout by_tap = kiln_product_by_tap(&it.first);
    kiln_view taps = kiln_product_pack(kernel, &it.first, &by_tap);
    kiln_define_pointer(kernel, "TAP_WEIGHTS", &taps, it.first.type);
    kiln_weight_layout rows = kiln_product_rows(&it.second, 16, 16);
    kiln_product_define_rows(kernel, &it.second, &rows);
    kiln_define(kernel, "RESULTS", it.filters);
    kiln_define_overflow(kernel, "MIDDLE", second->in[0]);

    kiln_walk channels = {&first->out[0]->shape}, results = kiln_product_result_walk(&it.second, 4);
    kiln_walk_add_range(&channels, 1, 2, 2);
    kiln_emit_preloaded_map(kernel, "activate", first->out[0], second->in[0], &channels);
    kernel->defers_overflow = true;
    kiln_emit_preloaded_writer(kernel, "write", second->out[0], &results, KILN_PRELOAD_ALL);
    kiln_kernel_finish(kernel, "separable.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_separable = {&form, list, make};
