/* Places arena buffers by lifetime. */
#pragma once

#include "program/program.h"

#define KILN_BUFFER_ALIGNMENT 256

/* Rounded up to the alignment. Raises for a size that no machine has. */
int64_t kiln_padded_size(int64_t bytes);

/* Gives each an offset, from its padded size, and returns the bytes that hold them all. */
int64_t kiln_lay_out_buffers(const kiln_program *program, const kiln_buffer *const *buffers,
                             const int64_t *sizes, size_t count, int64_t *offsets);

/* Fills `offsets`, by buffer id, for the arena buffers, and returns the arena's size. */
int64_t kiln_lay_out_arena(const kiln_program *program, const int64_t *symbols, int64_t *offsets);
