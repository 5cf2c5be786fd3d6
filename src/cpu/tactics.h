/* The forms of the CPU's tactics. */
#pragma once

#include "schedule/tactic.h"

typedef enum {
    KILN_CPU_NEST,
    KILN_CPU_TILES,
    KILN_CPU_MATRIX,
    KILN_CPU_PACKED,
    KILN_CPU_THIN,
    KILN_CPU_WINOGRAD,
    KILN_CPU_DEPTHWISE,
    KILN_CPU_POOL,
    KILN_CPU_ROWS,
    KILN_CPU_ATTENTION,
    KILN_CPU_MATRIX_ATTENTION,
    KILN_CPU_PAGED,
    KILN_CPU_CELLS,
    KILN_CPU_SCATTER,
    KILN_CPU_ARG_REDUCE,
    KILN_CPU_TOP_K,
    KILN_CPU_RUNNING_SUM,
    KILN_CPU_FFT,
    KILN_CPU_REFERENCE,
    KILN_CPU_FORM_COUNT
} kiln_cpu_form;

/* Their settings are fields of a kiln_cpu_offer. */
extern const kiln_tactic_form kiln_cpu_forms[KILN_CPU_FORM_COUNT];
