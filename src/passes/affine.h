/* Integer tensors whose elements follow from their positions, as indices made from ranges do. */
#pragma once

#include "graph/build.h"

/* Element (i0, i1, ...) is offset + i0 * step[0] + i1 * step[1] + ...; an axis of size 1 has step
 * 0. */
typedef struct {
    kiln_shape shape;
    kiln_dim offset, step[KILN_MAX_RANK];
} kiln_affine;

bool kiln_affine_of(kiln_builder *b, const kiln_value *value, kiln_affine *affine);

/* For `x < y` or `x <= y`: a form that is at least 0 exactly where the comparison holds. */
bool kiln_affine_margin(kiln_builder *b, const kiln_node *comparison, kiln_affine *margin);

/* The least and greatest elements. False where a step's sign is unknown. */
bool kiln_affine_bounds(const kiln_affine *affine, kiln_dim *least, kiln_dim *greatest);
