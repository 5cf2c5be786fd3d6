#pragma once

#include "cuda/kernel.h"

/* Whether the fused kernel can run this attention node. */
bool kiln_attention_is_fused(const kiln_device *device, const kiln_node *attention);
