/* Runs of pointwise nodes that one vector loop computes, with the same roundings. */
#pragma once

#include "cpu/term.h"

/* The term with its last few nodes fused, or else the term itself. */
const kiln_term *kiln_term_fuse(kiln_cpu_maker *m, const kiln_term *term);
