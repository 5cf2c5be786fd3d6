/* What the fused attention families share. */
#pragma once

#include "cuda/product/macros.h"

/* Whether the fused kernels can run this attention node, or this group as it is laid out. */
bool kiln_attention_is_fused(const kiln_target *target, const kiln_node *attention);
bool kiln_attention_applies(const kiln_target *target, const kiln_group *group);
/* Whether those for sm_90 can. */
bool kiln_attention_fits_maps(const kiln_target *target, const kiln_group *group);
/* kiln_backend's `projection_pays`, from families/attention_projected.c. */
kiln_dim kiln_projection_pays(const kiln_target *target, const kiln_group *whole);

typedef struct {
    int warps, blocks_m; /* each warp takes 16 queries for each block */
    int keys;            /* met at a time */
    int padded_value_size;
    int blocks_per_sm, shared_bytes;
    int stages_bias;
} kiln_attention_tiling;

bool kiln_attention_is_one_pass(const kiln_node *anchor, const kiln_attention_tiling *tiling);
/* Of the shared memory through which the result passes. */
int kiln_attention_staging_bytes(const kiln_attention_tiling *tiling);
/* The bias, if there is one and it differs from query to query. */
const kiln_operand *kiln_attention_full_bias(const kiln_group *group);
/* The blocks of keys that an average item meets. */
double kiln_attention_passes(const kiln_node *anchor, const kiln_attention_tiling *tiling,
                             const int64_t *symbols);
/* Runs of queries of one head. */
kiln_dim kiln_attention_items(const kiln_node *anchor, const kiln_attention_tiling *tiling);
/* On sm_90, for so many items on each multiprocessor, of so many passes each. `key_cycles` are a
 * warpgroup's softmax for each key. */
double kiln_attention_cycles(const kiln_target *target, const kiln_node *anchor,
                             const kiln_attention_tiling *tiling, double key_cycles, bool overlaps,
                             double rounds, double passes);
/* The size of equal shares of `total` when no share may exceed `most`. */
int kiln_even_share(int64_t total, int most);

/* Everything that kernels/attention.cuh needs, with a writer that takes so many lanes. */
void kiln_attention_define(kiln_kernel *kernel, const kiln_attention_tiling *tiling, int lanes);
