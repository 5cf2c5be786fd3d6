/* A depthwise convolution and the pointwise one after it, in one kernel. */
#pragma once

#include "cuda/kernel.h"

bool kiln_separable_fits(const kiln_target *target, const kiln_group *group);
