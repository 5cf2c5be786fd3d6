/* Pushes movement nodes down into the loads of a term. */
#pragma once

#include "cpu/term.h"

/* The result of a reshape, transpose, broadcast, slice or gather. */
const kiln_term *kiln_term_moved(kiln_cpu_maker *m, const kiln_node *node);

/* The term, of that shape, from position `start` on. */
const kiln_term *kiln_term_shifted(kiln_cpu_maker *m, const kiln_term *term,
                                   const kiln_shape *shape, const kiln_dim *start);

/* A value of one element, at every position of any shape. */
const kiln_term *kiln_term_repeated(kiln_cpu_maker *m, const kiln_value *value);
