/* What the back end and the pool family share with the kernel for a stem and its pooling. */
#pragma once

#include "cuda/kernel.h"

bool kiln_pooled_stem_fits(const kiln_target *target, const kiln_group *group);

/* Whether a maximum may read the image's edge for a tap outside it, since the window holds that. */
bool kiln_pool_repeats_edges(const kiln_node *pool);
