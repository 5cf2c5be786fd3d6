/* The choices that make one wgmma kernel, and what follows from them. See kernels/wgmma.cu. */
#pragma once

#include "cuda/product/scaling.h"
#include "cuda/product/staged.h"

typedef struct {
    const kiln_target *target;
    kiln_product product;
    bool is_staged;
    kiln_staged_epilogue staged;
    kiln_scaling scaling;   /* without a prologue, just the input */
    kiln_product gate;      /* a pair's sibling, if it has one */
    int step_bytes;         /* of K in one row of a stage */
    int64_t channel_blocks; /* steps that cover the channels of one tap */
} kiln_wgmma_problem;

/* False if the device or the group rules the family out. */
bool kiln_wgmma_problem_of(const kiln_target *target, const kiln_group *group,
                           kiln_wgmma_problem *problem);

/* The neighbouring results that the epilogue wants in a thread: 4 bytes of them. */
static inline int kiln_wgmma_run(const kiln_wgmma_problem *problem) {
    return 4 / problem->staged.result_bytes;
}

typedef enum { KILN_FEED_ROWS, KILN_FEED_IM2COL, KILN_FEED_PATCH } kiln_wgmma_feed;
/* A patch is 8 pixels wide, or as a line one pixel high. All its taps' weights come with it, unless
 * they come tap by tap, which leaves room for a wide tile. */
enum { KILN_PATCH_NONE, KILN_PATCH_BOX, KILN_PATCH_LINE, KILN_PATCH_BY_TAP };

typedef struct {
    /* Chosen */
    int patch;
    int tile_m, tile_n;
    int warpgroups, consumers; /* warpgroups that share a tile; consumers that take tiles in turn */
    int blocks_per_sm, split;
    int paired, resident;
    int buffered; /* spends shared memory on the epilogue: on its constants, and residuals ahead */

    /* Derived by kiln_wgmma_complete */
    kiln_wgmma_feed feed;
    enum { KILN_COLUMNS_SPREAD, KILN_COLUMNS_HELD, KILN_COLUMNS_IN_TABLE } column_home;
    int row_blocks, sum_columns, scalers, threads, consumer_registers, spare_registers;
    int64_t steps, block_steps, tiles_n;
    int stages, tap_stages, step_taps, tile_x, patch_y, patch_x, input_box_bytes, input_stage_bytes,
        weight_step_bytes;
    int slab_columns, slab_bytes, staging_slots, spare_sets;
    int weights_at, staging_at, parts_at, barriers_at, shared_bytes;
} kiln_wgmma_tiling;

/* False if the choices do not fit the problem, the registers or the shared memory. */
bool kiln_wgmma_complete(const kiln_wgmma_problem *problem, kiln_wgmma_tiling *tiling);

/* Its stages, for a chain to use too. The first derives the steps and slabs. */
bool kiln_wgmma_shape_tile(const kiln_wgmma_problem *problem, kiln_wgmma_tiling *tiling);
/* Those that a consumer needs beside its sums. */
int kiln_wgmma_other_registers(const kiln_wgmma_problem *problem, const kiln_wgmma_tiling *tiling);
/* What a block can have. */
int64_t kiln_wgmma_shared_bytes(const kiln_wgmma_tiling *tiling);
/* Resident weights are those of `tiles` tiles. */
bool kiln_wgmma_fill_rings(kiln_wgmma_tiling *tiling, int tiles, int64_t available,
                           int64_t *ring_bytes);
enum { KILN_WGMMA_BARRIER_BYTES = 512 };

kiln_dim kiln_wgmma_row_tiles(const kiln_wgmma_problem *problem, const kiln_wgmma_tiling *tiling);
/* Tiles, or pairs of them, and the clusters that share them out. */
kiln_dim kiln_wgmma_tiles(const kiln_wgmma_problem *problem, const kiln_wgmma_tiling *tiling);
int64_t kiln_wgmma_cluster_limit(const kiln_wgmma_problem *problem,
                                 const kiln_wgmma_tiling *tiling);

/* The parts of a stub that sparse kernels have too. Unstaged results are written `lanes` at a time.
 */
void kiln_wgmma_define_input(kiln_kernel *kernel, const kiln_wgmma_problem *problem,
                             const kiln_wgmma_tiling *tiling);
void kiln_wgmma_define_epilogue(kiln_kernel *kernel, const kiln_wgmma_problem *problem,
                                const kiln_wgmma_tiling *tiling, int lanes);

/* The sizes, tiling, weights and epilogue: all of a stub that a chain has for each product. */
void kiln_wgmma_define_product(kiln_kernel *kernel, const kiln_wgmma_problem *problem,
                               const kiln_wgmma_tiling *tiling);

extern const kiln_tactic_form kiln_wgmma_form;

/* The promising tilings, with estimates. */
void kiln_wgmma_list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                     kiln_arena *arena, kiln_offers *offers);

/* Whether some tiling runs the group with a staged epilogue. */
bool kiln_wgmma_stages(const kiln_target *target, const kiln_group *group);
