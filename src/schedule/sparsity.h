#pragma once

#include "schedule/schedule.h"

/* Sets `has_sparse_weights` in each of the schedule's groups. */
void kiln_find_sparse_weights(kiln_schedule *schedule);
