/* Products whose weights have the 2:4 pattern, on sm_90's sparse tensor cores. See
 * kernels/sparse.cu. */
#pragma once

#include "cuda/product/wgmma_tiling.h"

/* A panel is the weights of 64 filters for one step, which is 128 bytes of a row of the input. */
enum { KILN_PANEL_FILTERS = 64, KILN_SPARSE_STEP_BYTES = 128, KILN_SPARSE_SLAB_ROWS = 32 };

/* False if the device or the group rules the family out. */
bool kiln_sparse_problem_of(const kiln_target *target, const kiln_group *group,
                            kiln_wgmma_problem *problem);

int kiln_sparse_panel_bytes(const kiln_product *product);
/* As [channel block][tap][panel], where each panel of a gated layer is followed by its gate's. */
kiln_view kiln_sparse_pack(kiln_kernel *kernel, const kiln_wgmma_problem *problem);

typedef struct {
    /* Chosen */
    int tile_m, tile_n;
    int warpgroups, consumers; /* warpgroups that share a tile; consumers that take tiles in turn */
    int paired;

    /* Derived by kiln_sparse_complete */
    int products; /* of each warpgroup, for each depth */
    int64_t steps;
    int threads, consumer_registers, stages, weight_stage_bytes, staging_slots;
    int staging_at, weights_at, statistics_at, barriers_at, shared_bytes;
} kiln_sparse_tiling;

/* False if the choices do not fit the problem, the registers or the shared memory. */
bool kiln_sparse_complete(const kiln_wgmma_problem *problem, kiln_sparse_tiling *tiling);
/* Tiles, or pairs of them. */
kiln_dim kiln_sparse_tiles(const kiln_wgmma_problem *problem, const kiln_sparse_tiling *tiling);

extern const kiln_tactic_form kiln_sparse_form;

void kiln_sparse_list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                      kiln_arena *arena, kiln_offers *offers);
