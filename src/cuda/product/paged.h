/* What the families for attention over a paged cache share. */
#pragma once

#include "cuda/product/macros.h"

typedef struct {
    const kiln_paged_attrs *attrs;
    kiln_dtype operand, cache;
    int64_t heads, key_heads, heads_per_key, head_size;
    kiln_dim tokens, sequences, page_slots;
    kiln_dim capacity; /* the most positions that a sequence can have */
    bool has_one_page; /* for each sequence, as in a contiguous cache */
} kiln_paged;

kiln_paged kiln_paged_of(const kiln_group *group);
const kiln_operand *kiln_paged_operand(const kiln_group *group, int index);
/* How many elements of the cache one access may take, up to `most`. */
int kiln_paged_lanes(const kiln_group *group, int most);

/* Begins a kernel with everything that kernels/paged.cuh needs. It reads q, k and v `lanes`
 * elements at a time, and writes `written_lanes`. */
kiln_kernel *kiln_paged_begin(const kiln_target *target, const kiln_group *group, int lanes,
                              int written_lanes, kiln_program_builder *out);
/* Finishes it as paged_prepare.cu, which runs if `when` is 1 rather than 0. */
void kiln_paged_finish_prepare(kiln_kernel *kernel, int lanes, kiln_dim when, bool lists_tiles);
