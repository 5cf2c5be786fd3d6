/* The tilings of the mma family: which fit a product, what they need, and how long they take. */
#pragma once

#include "cuda/product/product.h"

typedef struct {
    const kiln_target *target;
    kiln_product product;
    bool tensor_cores, direct_weights, input_through_l1, weights_through_l1;
    kiln_dim input_pitch; /* NULL if the input needs a reader */
} kiln_mma_problem;

/* False if the family cannot run the group. */
bool kiln_mma_problem_of(const kiln_target *target, const kiln_group *group, kiln_mma_problem *it);

/* Each of `slices` sets of warps_m x warps_n warps takes `step_bytes` of K in a step. */
typedef struct {
    int tile_m, tile_n, warps_m, warps_n, slices, step_bytes, most_stages;
} kiln_mma_tiling;

extern const kiln_mma_tiling kiln_mma_tilings[];
extern const size_t kiln_mma_tiling_count;

bool kiln_mma_fits(const kiln_mma_problem *it, const kiln_mma_tiling *t);
int kiln_mma_stages(const kiln_mma_problem *it, const kiln_mma_tiling *t);
int kiln_mma_shared_bytes(const kiln_mma_problem *it, const kiln_mma_tiling *t);
kiln_dim kiln_mma_tiles(const kiln_mma_problem *it, const kiln_mma_tiling *t);
double kiln_mma_estimate_us(const kiln_mma_problem *it, const kiln_mma_tiling *t,
                            const int64_t *symbols);
