/* Intel's AMX, whose state makes each signal's frame larger, so that a process must ask for it. */
#pragma once

#include <stdbool.h>

/* Asks, and says whether the processor has it for BF16 and INT8 and the system agreed. */
bool kiln_claim_matrix_unit(void);

/* For that function. */
bool kiln_system_grants_matrix_unit(void);
