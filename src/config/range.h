#pragma once

#include "kiln/types.h"

/* An input's sizes in one profile. */
typedef struct {
    int64_t min[KILN_MAX_RANK], opt[KILN_MAX_RANK], max[KILN_MAX_RANK];
} kiln_range;
