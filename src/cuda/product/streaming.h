/* The family that runs compounds of a few rows. */
#pragma once

#include "cuda/product/compound.h"

extern const kiln_cuda_family kiln_cuda_streaming;

/* kiln_backend's `compound_rows`. */
int64_t kiln_streaming_compound_rows(const kiln_target *target, const kiln_group *compound);
