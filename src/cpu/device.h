/* The CPU device's own state. */
#pragma once

#include "cpu/launch.h"

typedef struct {
    kiln_pool_threads *pool;
} kiln_cpu_state;
