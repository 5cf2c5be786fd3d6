/* Compounds: neighbouring groups that run as one kernel while they have few rows. */
#pragma once

#include "schedule/schedule.h"

/* Adds a task for each compound that the back end takes, and the conditions that choose between it
 * and its parts. */
void kiln_add_compounds(kiln_arena *arena, const kiln_target *target, const kiln_backend *backend,
                        kiln_schedule *schedule);

/* A compound's plain tactic: that of each part in turn. */
bool kiln_make_plain_parts(const kiln_target *target, const kiln_backend *backend,
                           const kiln_group *compound, kiln_program_builder *out);
