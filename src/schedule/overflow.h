/* Which of the values that a schedule rounds to FP16 must be checked for overflow. */
#pragma once

#include "schedule/schedule.h"

/* Fills each group's `overflows`, in `arena`. */
void kiln_find_overflows(kiln_arena *arena, const kiln_graph *graph, kiln_schedule *schedule);
