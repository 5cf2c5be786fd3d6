/* A prologue that a wgmma kernel applies to each tile in shared memory: pointwise arithmetic on one
 * stored input and on vectors that vary only by channel and image. */
#pragma once

#include "cuda/product/product.h"

typedef struct {
    const kiln_operand *source, *vectors[KILN_MAX_SCALING_VECTORS];
    int vector_count;
} kiln_scaling;

/* Whether a convolution is one whose time such a prologue hardly adds to. */
bool kiln_scaling_pays(const kiln_target *target, const kiln_node *anchor, bool is_widened);

/* False if the product's prologue is of another kind. */
bool kiln_scaling_of(const kiln_product *product, kiln_scaling *scaling);

/* The most images that a tile of rows can touch; 1 if no vector varies by image. */
int kiln_scaling_images(const kiln_product *product, const kiln_scaling *scaling, int tile_m);

/* Defines SCALING_VECTORS and, if there are any, SCALING_IMAGES, VECTOR_MAP(i), BY_IMAGE(i) and
 * apply_scaling(x, vectors). */
void kiln_scaling_emit(kiln_kernel *kernel, const kiln_product *product,
                       const kiln_scaling *scaling, int tile_m, int step_bytes);
