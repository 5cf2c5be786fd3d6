/* What other families need of families/moments.c. */
#pragma once

#include "cuda/kernel.h"

/* Emits write(p, row, 0, v), which takes the two moments of a row. */
void kiln_emit_moment_writer(kiln_kernel *kernel, const kiln_node *moments);

/* Adds the launch that gives a pair's moments. Its convolution has left those of each two channels
 * in each of `tiles` tiles, image by image. */
void kiln_join_moments_of_tiles(const kiln_target *target, const kiln_group *pair,
                                const kiln_view *of_tiles, kiln_dim tiles,
                                kiln_program_builder *out);
