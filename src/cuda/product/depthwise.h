/* What the kernels that include kernels/depthwise.cuh share. */
#pragma once

#include "cuda/product/product.h"

/* A thread's patch of outputs. */
typedef struct {
    int lanes, tile_y, tile_x;
} kiln_depthwise_patch;

/* The inputs that so many outputs read along an axis. */
int64_t kiln_depthwise_span(const kiln_window *window, int axis, int outputs);
bool kiln_depthwise_fits(const kiln_product *product, const kiln_depthwise_patch *t);
/* Of one thread, for one patch. */
double kiln_depthwise_instructions(const kiln_product *product, const kiln_depthwise_patch *t);

/* Defines all but the input, and finishes a kernel whose block and grid are set. If `whole` is an
 * excitation, a block has `runs` runs of channels in one of an image's `parts`, and its kernel
 * follows. */
void kiln_depthwise_finish(kiln_kernel *kernel, const char *file, const kiln_product *product,
                           const kiln_depthwise_patch *t, const kiln_group *whole, int runs,
                           int64_t parts);

/* Whether an excitation or an expansion that has a depthwise convolution suits these kernels. */
bool kiln_depthwise_squeezes(const kiln_target *target, const kiln_group *group);
bool kiln_expansion_fits(const kiln_target *target, const kiln_group *group);
