/* Values that cannot go far below zero, as after ReLU or SiLU, need few codes there. */
#pragma once

#include "graph/graph.h"

/* How far below zero an element can be; infinite if nothing bounds it. */
double kiln_depth_below_zero(const kiln_value *value);

/* The zero point of UINT8 codes from -depth to range. Negative if INT8 would do about as well. */
double kiln_zero_point_for(double range, double depth);

/* A plan rounds the input of a padded layer about zero, because a GPU pads only with the code 0.
 * For a device that pads with any, this gives such optional pairs a zero point and finer steps. */
void kiln_use_idle_codes(kiln_graph *graph);
