/* Finds whether a nest's outputs are one chain, as in kernels/chain.h. */
#pragma once

#include "cpu/nest.h"

typedef struct {
    kiln_link links[KILN_LONGEST_CHAIN];
    const kiln_term *terms[KILN_LONGEST_CHAIN]; /* that each loads or stores; or NULL */
    int count;                                  /* 0 if they are not */
} kiln_chain;

/* The links' places are left to the caller. Work that is all in FP32 is never a chain, and so
 * keeps the roundings of its nodes. */
kiln_chain kiln_find_chain(const kiln_cpu_maker *m, const kiln_nest_output *outputs, size_t count);
