/* Pushes movement nodes down into the loads of a term. */
#pragma once

#include "cpu/term.h"

/* The result of a reshape, transpose, broadcast, slice or gather. */
const kiln_term *kiln_term_moved(kiln_cpu_maker *m, const kiln_node *node);

/* A reshape that merges axes which its loads cannot follow leaves the term over the finer shape.
 * These let other terms and views join it there, or store it so that it is over its value's shape
 * again. */
const kiln_shape *kiln_term_arguments(kiln_cpu_maker *m, const kiln_node *pointwise,
                                      const kiln_term **arguments);
kiln_view kiln_view_refined(kiln_cpu_maker *m, const kiln_shape *shape, const kiln_shape *fine,
                            kiln_view view);
const kiln_term *kiln_term_coarse(kiln_cpu_maker *m, const kiln_value *value);

/* The term, of that shape, from position `start` on. */
const kiln_term *kiln_term_shifted(kiln_cpu_maker *m, const kiln_term *term,
                                   const kiln_shape *shape, const kiln_dim *start);

/* A value of one element, at every position of any shape. */
const kiln_term *kiln_term_repeated(kiln_cpu_maker *m, const kiln_value *value);
