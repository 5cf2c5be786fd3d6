/* The family that runs compounds of more rows than streaming takes. */
#pragma once

#include "cuda/product/compound.h"

extern const kiln_cuda_family kiln_cuda_pipelined;

/* Up to how many rows it should run the group; 0 if it cannot. */
int64_t kiln_pipelined_rows(const kiln_target *target, const kiln_group *group);
