#include "cuda/product/wgmma_tiling.h"

#include "base/numbers.h"

#include <stdlib.h>

enum { SHARED_PER_SM = 233472, RESERVED_PER_BLOCK = 1024, BARRIER_BYTES = 512, MAX_STAGES = 12 };
enum { MOST_PATCH_TAPS = 81, LARGEST_BOX = 256 };

const kiln_tactic_form kiln_wgmma_form = {
    "wgmma",
    {KILN_NUMBER(" ", kiln_wgmma_tiling, tile_m, 64, 256),
     KILN_NUMBER("x", kiln_wgmma_tiling, tile_n, 16, 256),
     KILN_NUMBER(" g", kiln_wgmma_tiling, warpgroups, 1, 2),
     KILN_NUMBER(" t", kiln_wgmma_tiling, consumers, 1, 2),
     KILN_NUMBER(" b", kiln_wgmma_tiling, blocks_per_sm, 1, 4),
     KILN_NUMBER(" k", kiln_wgmma_tiling, split, 1, 8),
     KILN_WORD(kiln_wgmma_tiling, patch, "", " patch", " line"),
     KILN_WORD(kiln_wgmma_tiling, paired, "", " paired"),
     KILN_WORD(kiln_wgmma_tiling, resident, "", " resident")}};

/* The limits of im2col tensor maps, with room for sizes other than the usual ones. */
static bool window_fits_tma(const kiln_product *product) {
    if (!product->is_conv) return true;
    const kiln_window *window = &product->anchor->attrs.conv.window;
    int64_t limit = product->is_volume ? 8 : 100;
    for (int i = 0; i < window->rank; i++) {
        kiln_dim size = product->anchor->in[0]->shape.dim[2 + i];
        kiln_dim reach = kiln_dim_times(kiln_dim_plus(window->out[i], -1), window->stride[i]);
        int64_t overhang = kiln_dim_usual(kiln_dim_sub(kiln_dim_sub(reach, window->pad[i]), size));
        if (window->stride[i] > (product->is_volume ? 4 : 8) ||
            (window->size[i] - 1) * window->dilation[i] > limit ||
            llabs(kiln_dim_usual(window->pad[i])) > limit || llabs(overhang) > limit + 2)
            return false;
    }
    return true;
}

/* Wide rows move best, but padding is paid for at every tap. */
static int choose_step_bytes(const kiln_product *product) {
    int64_t bytes = kiln_product_width(product) * product->element_bytes;
    if (bytes <= 32) return 32;
    if (bytes <= 64) return 64;
    return product->taps > 1 && kiln_round_up(bytes, 64) * 5 < kiln_round_up(bytes, 128) * 4 ? 64
                                                                                             : 128;
}

bool kiln_wgmma_problem_of(const kiln_target *target, const kiln_group *group,
                           kiln_wgmma_problem *problem) {
    kiln_product *product = &problem->product;
    if (!kiln_target_has(target, KILN_HAS_WGMMA) || !kiln_product_of(group, product) ||
        !product->packs_weights || (product->type == KILN_FLOAT32 && !product->tf32) ||
        !window_fits_tma(product))
        return false;
    if (product->input_type == KILN_UINT8 && !kiln_target_has(target, KILN_HAS_WGMMA_UINT8))
        return false;
    if (product->groups > 1 && kiln_product_width(product) * product->element_bytes % 16)
        return false;
    problem->target = target;
    problem->scaling = (kiln_scaling){product->input};
    if (!product->input && !kiln_scaling_of(product, &problem->scaling)) return false;
    problem->is_staged = kiln_staged_epilogue_of(product, &problem->staged);
    if (!problem->is_staged) problem->staged = (kiln_staged_epilogue){.result_bytes = 2};
    problem->step_bytes = choose_step_bytes(product);
    problem->channel_blocks =
        kiln_ceil_div(kiln_product_width(product) * product->element_bytes, problem->step_bytes);
    return kiln_product_pitch(product, problem->scaling.source);
}

static bool size_steps(const kiln_wgmma_problem *problem, kiln_wgmma_tiling *t) {
    const kiln_product *product = &problem->product;
    const kiln_window *window = &product->window;
    t->feed = t->patch                ? KILN_FEED_PATCH
              : product->is_pointwise ? KILN_FEED_ROWS
                                      : KILN_FEED_IM2COL;
    int64_t plane_taps = window->size[0] * window->size[1];
    if (t->patch && (plane_taps == 1 || plane_taps > MOST_PATCH_TAPS || window->stride[0] != 1 ||
                     window->stride[1] != 1))
        return false;
    t->step_taps = t->patch ? (int)plane_taps : 1;
    t->steps = problem->channel_blocks * product->taps / t->step_taps;
    t->block_steps = kiln_ceil_div(t->steps, t->split);
    t->tile_x = t->patch == KILN_PATCH_LINE ? t->tile_m : 8;
    t->patch_y =
        t->tile_m / t->tile_x + (t->patch ? (int)((window->size[0] - 1) * window->dilation[0]) : 0);
    t->patch_x = t->tile_x + (t->patch ? (int)((window->size[1] - 1) * window->dilation[1]) : 0);
    t->input_box_bytes = t->patch_y * t->patch_x * problem->step_bytes;
    int64_t vector_bytes = kiln_round_up(
        (int64_t)kiln_scaling_images(product, &problem->scaling, t->tile_m) * problem->step_bytes,
        128);
    t->input_stage_bytes =
        (int)kiln_round_up(t->input_box_bytes + problem->scaling.vector_count * vector_bytes, 1024);
    t->weight_step_bytes = t->step_taps * t->tile_n * problem->step_bytes;
    return t->split <= t->steps && t->patch_x <= LARGEST_BOX;
}

/* Each quarter of a multiprocessor has 512 registers for each lane of its warps. */
static bool fit_registers(const kiln_wgmma_problem *problem, kiln_wgmma_tiling *t) {
    int sums = t->row_blocks * t->tile_n / 2, groups = t->consumers * t->warpgroups;
    t->consumer_registers = groups == 2 && t->blocks_per_sm == 1 && sums > 96 ? 232 : 0;
    t->threads = groups * 128 + (t->consumer_registers ? 128 : 96);
    int64_t warps = kiln_ceil_div((int64_t)t->threads / 32 * t->blocks_per_sm, 4);
    int64_t registers = t->consumer_registers ? t->consumer_registers : 512 / warps / 8 * 8;
    return sums + (problem->scaling.vector_count ? 56 : 40) <= kiln_min(registers, 255);
}

static bool fit_shared_memory(const kiln_wgmma_problem *problem, kiln_wgmma_tiling *t, int slots) {
    int warps = 4 * t->consumers * t->warpgroups;
    int slabs = t->row_blocks * t->tile_n / t->slab_columns;
    /* The slots are a ring that runs on from tile to tile, so they must divide the slabs. */
    t->staging_slots =
        problem->staged.residual || t->split > 1 ? slabs : (int)kiln_min(slabs, slots);
    while (slabs % t->staging_slots) t->staging_slots++;
    int64_t staging = problem->is_staged ? warps * t->staging_slots * 16 * t->slab_bytes : 0;
    int64_t parts =
        t->split > 1 ? kiln_round_up((int64_t)warps * slabs, t->split) * t->slab_columns * 64 : 0;
    int64_t resident = t->resident ? t->block_steps * t->weight_step_bytes : 0;
    int64_t stage = t->input_stage_bytes + (t->resident ? 0 : t->weight_step_bytes);
    int64_t available = SHARED_PER_SM / t->blocks_per_sm - RESERVED_PER_BLOCK - BARRIER_BYTES -
                        1024 - staging - parts - resident;
    int64_t wanted = t->split > 1 ? t->block_steps : MAX_STAGES;
    t->stages = (int)kiln_min(kiln_min(available / stage, wanted), MAX_STAGES);
    if (t->stages < kiln_min(t->patch || t->block_steps == 1 ? 2 : 3, wanted)) return false;
    t->weights_at = t->stages * t->input_stage_bytes;
    t->staging_at = (int)kiln_round_up(t->stages * stage + resident, 1024);
    t->parts_at = t->staging_at + (int)staging;
    t->barriers_at = t->parts_at + (int)parts;
    t->shared_bytes = t->barriers_at + BARRIER_BYTES;
    return true;
}

bool kiln_wgmma_complete(const kiln_wgmma_problem *problem, kiln_wgmma_tiling *t) {
    const kiln_product *product = &problem->product;
    if (t->consumers + t->warpgroups > 3 || t->tile_m % (64 * t->warpgroups) || t->tile_n % 16)
        return false;
    if ((t->split > 1 && (t->consumers > 1 || t->paired || t->resident)) ||
        (t->paired && t->resident))
        return false;
    if (product->groups > product->merged && kiln_product_group_filters(product) % t->tile_n)
        return false;
    t->row_blocks = t->tile_m / 64 / t->warpgroups;
    t->tiles_n = kiln_ceil_div(kiln_dim_usual(product->filters), t->tile_n);

    /* Narrower slabs give every block of a split some share of the sums. */
    int result_bytes = problem->staged.result_bytes, row_bytes = t->tile_n * result_bytes;
    t->slab_bytes = 128;
    while (row_bytes % t->slab_bytes ||
           (t->slab_bytes > 32 && t->tile_m / 16 * row_bytes / t->slab_bytes < 2 * t->split))
        t->slab_bytes /= 2;
    t->slab_columns = t->slab_bytes / result_bytes;
    if (t->slab_bytes < 32 || !size_steps(problem, t) || !fit_registers(problem, t)) return false;
    if (kiln_wgmma_cluster_limit(problem, t) == 0) return false;

    /* A stage is worth more than staging. */
    if (!fit_shared_memory(problem, t, 2)) return false;
    kiln_wgmma_tiling deeper = *t;
    if (fit_shared_memory(problem, &deeper, 4) && deeper.stages >= kiln_min(t->stages, 6))
        *t = deeper;
    return true;
}

kiln_dim kiln_wgmma_tiles(const kiln_wgmma_problem *problem, const kiln_wgmma_tiling *t) {
    const kiln_product *product = &problem->product;
    kiln_dim down = kiln_dim_ceil_div(product->rows, t->tile_m);
    if (t->patch)
        down = kiln_dim_mul(
            kiln_dim_mul(product->images, kiln_dim_ceil_div(product->window.out[1], t->tile_x)),
            kiln_dim_ceil_div(product->window.out[0], t->tile_m / t->tile_x));
    return kiln_dim_times(kiln_dim_ceil_div(down, t->paired ? 2 : 1), t->tiles_n);
}

int64_t kiln_wgmma_cluster_limit(const kiln_wgmma_problem *problem, const kiln_wgmma_tiling *t) {
    if (t->split > 1) return INT32_MAX; /* the parts' buffers serve one tile */
    int64_t limit = problem->target->multiprocessors * t->blocks_per_sm / (t->paired ? 2 : 1);
    /* Resident weights tie a block to one column of tiles. */
    return t->resident ? limit / t->tiles_n * t->tiles_n : limit;
}
