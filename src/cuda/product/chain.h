/* The choices that make one chain kernel, and what follows from them. See kernels/chain.cu. */
#pragma once

#include "cuda/product/wgmma_tiling.h"

/* It points into itself, so it cannot be copied. */
typedef struct {
    kiln_group parts[2]; /* with the chain's own views */
    kiln_wgmma_problem first, second;
} kiln_chain_problem;

bool kiln_chain_problem_of(const kiln_target *target, const kiln_group *chain, kiln_arena *arena,
                           kiln_chain_problem *problem);

typedef struct {
    /* Chosen: the first's tiling, whose columns are one chunk, and these two. */
    kiln_wgmma_tiling first;
    int split, keeps_second; /* its weights are resident */

    /* Derived by kiln_chain_complete */
    kiln_wgmma_problem rest; /* the second, with steps that divide a chunk */
    kiln_wgmma_tiling second;
    int chunks; /* of one block */
} kiln_chain_tiling;

bool kiln_chain_complete(const kiln_chain_problem *problem, kiln_chain_tiling *tiling);

/* Whether some tiling runs the chain. */
bool kiln_chain_fits(const kiln_target *target, const kiln_group *chain);

extern const kiln_tactic_form kiln_chain_form;

void kiln_chain_list(const kiln_target *target, const kiln_group *chain, const int64_t *symbols,
                     kiln_arena *arena, kiln_offers *offers);
