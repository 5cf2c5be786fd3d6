/* The scheduler's side of kiln_program_builder. */
#pragma once

#include "base/map.h"
#include "schedule/backend.h"

struct kiln_program_builder {
    kiln_program *program;
    kiln_map modules, weights;
    uint32_t layer; /* given to each launch that is added, */
    kiln_dim when;  /* and so is this, if not NULL */
};

/* Starts an empty program in `arena`. */
kiln_program_builder *kiln_program_begin(kiln_arena *arena, kiln_dims *dims,
                                         const kiln_target *target);

bool kiln_program_has(const kiln_program *program, const kiln_buffer *buffer);

/* Makes the buffer part of the program, and keeps it alive for the next launch. */
void kiln_use_buffer(kiln_program_builder *out, kiln_buffer *buffer);

/* A buffer that is in no program yet: in the arena, or late if its size is. */
kiln_buffer *kiln_temporary_buffer(kiln_arena *arena, kiln_dim bytes);

/* Copies a whole constant, in its own order. */
kiln_pack kiln_pack_whole(const kiln_blob *blob, kiln_dtype from_type, kiln_dtype to_type);
