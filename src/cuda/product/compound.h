/* A linear layer together with what a compound joins to it: a norm before, and a gate beside. */
#pragma once

#include "cuda/product/linear.h"

typedef struct {
    kiln_linear linear, sibling;
    int matrices; /* 2 with a sibling */
    const kiln_node *norm;
} kiln_compound;

/* A lone product counts too. The weights are described by the parts, whose packing they share. */
bool kiln_compound_of(const kiln_target *target, const kiln_group *group, kiln_compound *compound);

/* Emits read_row() for 8 lanes. With a norm that gives the norm's input, and there are also
 * NORM_EPSILON, NORM_IS_CENTERED and the preloaded map after_norm(). */
void kiln_emit_compound_input(kiln_kernel *kernel, const kiln_compound *compound);
