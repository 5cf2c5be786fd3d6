/* Runs of pointwise nodes that one vector loop computes, with the same roundings. */
#pragma once

#include "cpu/term.h"

/* The term with its last few nodes fused, or else the term itself. */
const kiln_term *kiln_term_fuse(kiln_cpu_maker *m, const kiln_term *term);

/* NaN if it is no number. */
float kiln_term_as_number(const kiln_term *term);
/* Whether it is that primitive between FP32 and bytes, with one scale and one zero, and those. */
bool kiln_term_is_uniform(const kiln_term *term, kiln_op op, float *scale, float *zero);
