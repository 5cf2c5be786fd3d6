/* Places arena buffers by lifetime. */
#pragma once

#include "program/program.h"

#define KILN_BUFFER_ALIGNMENT 256

/* Rounded up to the alignment. Raises for a size that no machine has. */
int64_t kiln_padded_size(int64_t bytes);

/* Fills `offsets`, by buffer id, for the arena buffers, and returns the arena's size. */
int64_t kiln_lay_out_arena(const kiln_program *program, const int64_t *symbols, int64_t *offsets);
