/* A program's weights, packed and placed on its device. */
#pragma once

#include "runtime/device.h"

/* Makes one allocation for every weight buffer, and releases the pages of mapped constants. Returns
 * addresses by buffer id, NULL for the other kinds. The device must be entered. */
char **kiln_place_weights(kiln_arena *arena, kiln_device *device, const kiln_program *program);
