/* Joins self-attention to the product that gives its q, k and v. */
#pragma once

#include "schedule/schedule.h"

/* Where the back end's verdict depends on sizes, the run picks the whole or its parts. Otherwise
 * the whole is an optional fusion. */
void kiln_join_projections(kiln_arena *arena, const kiln_target *target,
                           const kiln_backend *backend, kiln_schedule *schedule);

/* The whole may be a copy with buffers of its own, so a part takes its views from it. What passes
 * between the parts lies in `between`, or with NULL where the schedule put it. */
kiln_group kiln_projection_part(kiln_arena *arena, const kiln_group *whole, size_t index,
                                kiln_buffer *between);

bool kiln_make_plain_projected(const kiln_target *target, const kiln_backend *backend,
                               const kiln_group *whole, kiln_program_builder *out);
