#include "cuda/product/wgmma_tiling.h"

#include "base/numbers.h"

#include <stdlib.h>

enum { SHARED_PER_SM = 233472, RESERVED_PER_BLOCK = 1024, MAX_STAGES = 12 };
enum { MOST_PATCH_TAPS = 81, LARGEST_BOX = 256, MOST_TAP_STAGES = 8 };

const kiln_tactic_form kiln_wgmma_form = {
    "wgmma",
    {KILN_NUMBER(" ", kiln_wgmma_tiling, tile_m, 64, 256),
     KILN_NUMBER("x", kiln_wgmma_tiling, tile_n, 16, 256),
     KILN_NUMBER(" g", kiln_wgmma_tiling, warpgroups, 1, 3),
     KILN_NUMBER(" t", kiln_wgmma_tiling, consumers, 1, 2),
     KILN_NUMBER(" b", kiln_wgmma_tiling, blocks_per_sm, 1, 4),
     KILN_NUMBER(" k", kiln_wgmma_tiling, split, 1, 8),
     KILN_WORD(kiln_wgmma_tiling, patch, "", " patch", " line", " taps"),
     KILN_WORD(kiln_wgmma_tiling, paired, "", " paired"),
     KILN_WORD(kiln_wgmma_tiling, resident, "", " resident"),
     KILN_WORD(kiln_wgmma_tiling, buffered, "", " buffered")}};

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

static bool find_gate(kiln_wgmma_problem *problem) {
    const kiln_product *product = &problem->product;
    kiln_product *gate = &problem->gate;
    return problem->staged.result_bytes == 2 &&
           kiln_product_of(product->group->parts.items[0], gate) && gate->packs_weights &&
           gate->type == product->type && gate->tf32 == product->tf32;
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
    if (group->fusion == KILN_FUSION_PAIR && !problem->is_staged) return false;
    if (group->sibling && !find_gate(problem)) return false;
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
    if (t->scalers && !t->patch) return false;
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
    int64_t vectors = t->scalers ? 0 : problem->scaling.vector_count;
    t->input_stage_bytes = (int)kiln_round_up(t->input_box_bytes + vectors * vector_bytes, 1024);
    t->weight_step_bytes = t->step_taps * t->sum_columns * problem->step_bytes;
    return t->split <= t->steps && t->patch_x <= LARGEST_BOX;
}

/* Beside its sums, a consumer holds two vectors' columns for nothing. */
int kiln_wgmma_other_registers(const kiln_wgmma_problem *problem, const kiln_wgmma_tiling *t) {
    int vectors = (int)kiln_max(problem->staged.column_count - 2, 0);
    return (problem->scaling.vector_count && !t->scalers ? 56 : 40) +
           vectors * (int)kiln_ceil_div(t->tile_n, 64) * 2;
}

/* Each quarter of a multiprocessor has 512 registers for each lane of its warps. Consumers that
 * need more than their share take them from a last warpgroup, which holds all the other warps. */
static bool fit_registers(const kiln_wgmma_problem *problem, kiln_wgmma_tiling *t) {
    int sums = t->row_blocks * t->sum_columns / 2, groups = t->consumers * t->warpgroups;
    bool borrows = t->blocks_per_sm == 1 && groups > 1 && sums > (groups == 2 ? 96 : 80);
    if (borrows && t->scalers) t->scalers = 2;
    t->consumer_registers = borrows ? (512 - (t->scalers ? 56 : 40)) / groups / 8 * 8 : 0;
    t->threads = groups * 128 + (borrows ? 128 : 64 + 32 * (int)kiln_max(t->scalers, 1));
    int64_t warps = kiln_ceil_div((int64_t)t->threads / 32 * t->blocks_per_sm, 4);
    int64_t registers = borrows ? t->consumer_registers : 512 / warps / 8 * 8;
    t->spare_registers =
        (int)kiln_min(registers, 255) - sums - kiln_wgmma_other_registers(problem, t);
    return t->spare_registers >= 0;
}

/* A patch lasts for many taps, so two or three do, and the weights get the rest. */
static bool share_among_rings(kiln_wgmma_tiling *t, int64_t available, int64_t *ring_bytes) {
    int64_t tap = t->weight_step_bytes / t->step_taps;
    t->stages = available >= 3 * t->input_stage_bytes + (t->scalers ? 4 : 6) * tap ? 3 : 2;
    int64_t patches = (int64_t)t->stages * t->input_stage_bytes;
    t->tap_stages = (int)kiln_min((available - patches) / tap, MOST_TAP_STAGES);
    *ring_bytes = patches + t->tap_stages * tap;
    return t->tap_stages >= 3;
}

static bool fill_ring(kiln_wgmma_tiling *t, int tiles, int64_t available, int64_t *ring_bytes) {
    int64_t resident = t->resident ? tiles * t->block_steps * t->weight_step_bytes : 0;
    int64_t stage = t->input_stage_bytes + (t->resident ? 0 : t->weight_step_bytes);
    int64_t wanted = t->split > 1 ? t->block_steps : MAX_STAGES;
    t->stages = (int)kiln_min(kiln_min((available - resident) / stage, wanted), MAX_STAGES);
    *ring_bytes = t->stages * stage + resident;
    return t->stages >= kiln_min(t->patch || t->block_steps == 1 ? 2 : 3, wanted);
}

bool kiln_wgmma_fill_rings(kiln_wgmma_tiling *t, int tiles, int64_t available,
                           int64_t *ring_bytes) {
    bool fits = t->patch == KILN_PATCH_BY_TAP ? share_among_rings(t, available, ring_bytes)
                                              : fill_ring(t, tiles, available, ring_bytes);
    t->weights_at = t->stages * t->input_stage_bytes;
    return fits;
}

int64_t kiln_wgmma_shared_bytes(const kiln_wgmma_tiling *t) {
    return SHARED_PER_SM / t->blocks_per_sm - RESERVED_PER_BLOCK - 1024;
}

static bool fit_shared_memory(const kiln_wgmma_problem *problem, kiln_wgmma_tiling *t, int slots) {
    int warps = 4 * t->consumers * t->warpgroups;
    int slabs = t->row_blocks * t->tile_n / t->slab_columns;
    /* The slots are a ring that runs on from tile to tile, so they must divide the slabs. */
    t->staging_slots =
        problem->staged.residual || t->split > 1 ? slabs : (int)kiln_min(slabs, slots);
    while (slabs % t->staging_slots) t->staging_slots++;
    int64_t owned = kiln_ceil_div((int64_t)warps * t->staging_slots, t->split);
    int64_t staging = problem->is_staged ? (1 + t->spare_sets) * owned * 16 * t->slab_bytes : 0;
    int64_t parts = owned * (t->split - 1) * t->slab_columns * 64;
    if (problem->staged.measures == KILN_MEASURES_COLUMNS) parts = 4LL * warps * t->tile_n;
    if (t->column_home == KILN_COLUMNS_IN_TABLE)
        parts = 4LL * warps * t->tile_n * problem->staged.constant_count;
    int64_t ring_bytes,
        available = kiln_wgmma_shared_bytes(t) - KILN_WGMMA_BARRIER_BYTES - staging - parts;
    if (!kiln_wgmma_fill_rings(t, 1, available, &ring_bytes)) return false;
    t->staging_at = (int)kiln_round_up(ring_bytes, 1024);
    t->parts_at = t->staging_at + (int)staging;
    t->barriers_at = t->parts_at + (int)parts;
    t->shared_bytes = t->barriers_at + KILN_WGMMA_BARRIER_BYTES;
    return true;
}

/* See kernels/wgmma_columns.cuh. */
static void find_column_home(const kiln_wgmma_problem *problem, kiln_wgmma_tiling *t) {
    const kiln_staged_epilogue *staged = &problem->staged;
    t->column_home = KILN_COLUMNS_SPREAD;
    if (problem->product.element_bytes > 1 || !staged->constant_count ||
        !(t->resident || t->tiles_n == 1))
        return;
    if (staged->constant_count * t->tile_n / 4 <= t->spare_registers)
        t->column_home = KILN_COLUMNS_HELD;
    else if (t->buffered && staged->measures != KILN_MEASURES_COLUMNS)
        t->column_home = KILN_COLUMNS_IN_TABLE;
}

/* As many as leave each consumer a tile's stages. False if buffering then changes nothing. */
static bool add_spare_sets(const kiln_wgmma_problem *problem, kiln_wgmma_tiling *t) {
    enum { SHORT_PRODUCT = 4, MOST_SETS = 2 };
    int most = problem->staged.residual && t->block_steps <= SHORT_PRODUCT ? MOST_SETS : 0;
    int64_t stages = kiln_min(t->stages, kiln_max(3, t->block_steps * t->consumers + 1));
    for (kiln_wgmma_tiling more = *t; more.spare_sets++ < most; *t = more)
        if (!fit_shared_memory(problem, &more, t->staging_slots) || more.stages < stages) break;
    return t->spare_sets || t->column_home == KILN_COLUMNS_IN_TABLE;
}

/* The columns of a slab that the epilogue needs together. */
static int narrowest_slab(const kiln_staged_epilogue *staged) {
    return staged->measures == KILN_MEASURES_COLUMNS ? 32 : staged->moment_columns;
}

static bool suits_epilogue(const kiln_wgmma_problem *problem, const kiln_wgmma_tiling *t) {
    const kiln_staged_epilogue *staged = &problem->staged;
    bool by_tile = staged->measures == KILN_MEASURES_COLUMNS;
    if (t->slab_columns < narrowest_slab(staged) ||
        (t->split > 1 && (by_tile || problem->product.group->sibling)))
        return false;
    /* These rows must lie in one image, as those of a patch do. */
    int rows = by_tile ? t->tile_m : staged->varies_by_image ? 64 * t->row_blocks : 1;
    return t->patch || kiln_dim_is_multiple_of(kiln_rows_of_image(&problem->product), rows);
}

bool kiln_wgmma_shape_tile(const kiln_wgmma_problem *problem, kiln_wgmma_tiling *t) {
    const kiln_product *product = &problem->product;
    t->sum_columns = product->group->sibling ? 2 * t->tile_n : t->tile_n;
    t->scalers = problem->scaling.vector_count && !product->is_pointwise ? 4 : 0;
    if (t->consumers * t->warpgroups > 3 || t->tile_m % (64 * t->warpgroups) || t->tile_n % 16 ||
        t->sum_columns > 256)
        return false;
    if ((t->split > 1 && (t->consumers > 1 || t->paired)) ||
        (t->resident && (t->paired || t->patch == KILN_PATCH_BY_TAP)) ||
        (t->buffered && (t->split > 1 || t->patch == KILN_PATCH_BY_TAP)))
        return false;
    if (product->groups > product->merged && kiln_product_group_filters(product) % t->tile_n)
        return false;
    t->row_blocks = t->tile_m / 64 / t->warpgroups;
    t->tiles_n = kiln_ceil_div(kiln_dim_usual(product->filters), t->tile_n);

    /* Narrower slabs give every block of a split some share of the sums. */
    int result_bytes = problem->staged.result_bytes, row_bytes = t->tile_n * result_bytes;
    int64_t narrowest = kiln_max(32, (int64_t)narrowest_slab(&problem->staged) * result_bytes);
    t->slab_bytes = 128;
    while (row_bytes % t->slab_bytes ||
           (t->slab_bytes > narrowest && t->tile_m / 16 * row_bytes / t->slab_bytes < 2 * t->split))
        t->slab_bytes /= 2;
    t->slab_columns = t->slab_bytes / result_bytes;
    return t->slab_bytes >= 32 && size_steps(problem, t) && suits_epilogue(problem, t);
}

bool kiln_wgmma_complete(const kiln_wgmma_problem *problem, kiln_wgmma_tiling *t) {
    if ((t->split > 1 && t->resident) || !kiln_wgmma_shape_tile(problem, t) ||
        !fit_registers(problem, t) || kiln_wgmma_cluster_limit(problem, t) == 0)
        return false;

    find_column_home(problem, t);

    /* A stage is worth more than staging. */
    if (!fit_shared_memory(problem, t, 2)) return false;
    kiln_wgmma_tiling deeper = *t;
    if (fit_shared_memory(problem, &deeper, 4) && deeper.stages >= kiln_min(t->stages, 6) &&
        deeper.tap_stages >= kiln_min(t->tap_stages, 6))
        *t = deeper;
    return !t->buffered || add_spare_sets(problem, t);
}

bool kiln_wgmma_stages(const kiln_target *target, const kiln_group *group) {
    kiln_wgmma_problem problem;
    if (!kiln_wgmma_problem_of(target, group, &problem) || !problem.is_staged) return false;
    /* These are listed whenever they fit. */
    int tile_n = kiln_product_group_filters(&problem.product) > 16 ? 32 : 16;
    tile_n = (int)kiln_max(tile_n, problem.staged.moment_columns);
    for (int patch = KILN_PATCH_NONE; patch <= KILN_PATCH_BOX; patch++)
        if (kiln_wgmma_complete(&problem, &(kiln_wgmma_tiling){patch, 64, tile_n, 1, 1, 1, 1}))
            return true;
    return false;
}

kiln_dim kiln_wgmma_row_tiles(const kiln_wgmma_problem *problem, const kiln_wgmma_tiling *t) {
    const kiln_product *product = &problem->product;
    kiln_dim down = kiln_dim_ceil_div(product->rows, t->tile_m);
    if (t->patch)
        down = kiln_dim_mul(
            kiln_dim_mul(product->images, kiln_dim_ceil_div(product->window.out[1], t->tile_x)),
            kiln_dim_ceil_div(product->window.out[0], t->tile_m / t->tile_x));
    return down;
}

kiln_dim kiln_wgmma_tiles(const kiln_wgmma_problem *problem, const kiln_wgmma_tiling *t) {
    kiln_dim down = kiln_wgmma_row_tiles(problem, t);
    return kiln_dim_times(kiln_dim_ceil_div(down, t->paired ? 2 : 1), t->tiles_n);
}

int64_t kiln_wgmma_cluster_limit(const kiln_wgmma_problem *problem, const kiln_wgmma_tiling *t) {
    if (t->split > 1) return INT32_MAX; /* the parts' buffers serve one tile */
    int64_t limit = problem->target->multiprocessors * t->blocks_per_sm / (t->paired ? 2 : 1);
    /* Resident weights tie a block to one column of tiles. */
    return t->resident ? limit / t->tiles_n * t->tiles_n : limit;
}
