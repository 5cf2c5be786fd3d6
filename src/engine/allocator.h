#pragma once

#include "config/config.h"
#include "runtime/device.h"

/* Has the device take its memory from the config's allocator, if there is one. */
kiln_device *kiln_use_allocator(kiln_arena *arena, kiln_device *device, const kiln_config *config);
