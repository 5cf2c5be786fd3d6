/* The CPU device's own state. */
#pragma once

#include "cpu/isa.h"
#include "cpu/launch.h"
#include "runtime/device.h"

typedef struct {
    const kiln_isa *isa;
    kiln_pool_threads *pool;
} kiln_cpu_state;
