/* Compounds for any count of rows: a product with its gate's product or with the moments of its
 * result, and the layers of a mobile network's block. */
#pragma once

#include "schedule/schedule.h"

/* Each that the back end runs quickly takes the place of its parts. */
void kiln_join_groups(kiln_arena *arena, const kiln_target *target, const kiln_backend *backend,
                      kiln_schedule *schedule);

/* Adds an optional task for each chain that the back end runs quickly. */
void kiln_offer_chains(kiln_arena *arena, const kiln_target *target, const kiln_backend *backend,
                       kiln_schedule *schedule);

/* The whole may be a copy with buffers of its own. This is a part with those views. */
kiln_group kiln_part_within(kiln_arena *arena, const kiln_group *whole, size_t index);

/* The plain tactic: the plain kernel of each part, with workspace between them. */
bool kiln_make_plain_joined(const kiln_target *target, const kiln_backend *backend,
                            const kiln_group *whole, kiln_program_builder *out);
