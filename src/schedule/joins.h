/* Compounds for any count of rows: a product with its gate's product or with the moments of its
 * result, and the layers of a mobile network's block. */
#pragma once

#include "schedule/schedule.h"

/* Each that the back end runs quickly takes the place of its parts. */
void kiln_join_groups(kiln_arena *arena, const kiln_target *target, const kiln_backend *backend,
                      kiln_schedule *schedule);

/* The plain tactic: the plain kernel of each part, with workspace between them. */
bool kiln_make_plain_joined(const kiln_target *target, const kiln_backend *backend,
                            const kiln_group *whole, kiln_program_builder *out);
