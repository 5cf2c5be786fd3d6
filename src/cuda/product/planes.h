/* The host's half of kernels/planes.cuh: a tile's patch of the image, in shared memory. */
#pragma once

#include "cuda/product/product.h"

typedef struct {
    int tile_y, tile_x; /* of outputs */
    int patch_y, patch_x, chunks, plane_bytes, bytes;
} kiln_patch_planes;

/* False unless the input's pixels are a few whole chunks, which the target can copy in the
 * background, and the window is compact. */
bool kiln_fits_planes(const kiln_target *target, const kiln_product *product);
kiln_patch_planes kiln_planes_for_tile(const kiln_product *product, int tile_y, int tile_x);
kiln_dim kiln_plane_tiles(const kiln_product *product, const kiln_patch_planes *planes);

/* Defines the product, its `input` and the planes, and launches blocks that share out the tiles. */
void kiln_define_planes(kiln_kernel *kernel, const kiln_product *product, const kiln_operand *input,
                        const kiln_patch_planes *planes, int blocks_per_sm);
