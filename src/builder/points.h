/* The shapes at which a graph is tuned, each as a value for every symbol. */
#pragma once

#include "schedule/schedule.h"

enum { KILN_MOST_POINTS = KILN_MOST_VARIANTS };

typedef struct {
    int count; /* the usual shapes come first */
    const int64_t *symbols[KILN_MOST_POINTS];
    int first_rung, first_corner;
} kiln_points;

/* Each profile's opt, its ends, and shapes half-way to them. Then the rungs, which give the large
 * linear layers 1, 2, 4 and so on rows. Then each profile's corners, which are the first with one
 * size at its least. `usual` may be NULL, for the symbols' own. */
kiln_points kiln_tuning_points(kiln_arena *arena, const kiln_graph *graph,
                               const kiln_schedule *schedule, const int64_t *usual);

/* The open count of rows of a group that multiplies them by large weights, or NULL. While the rows
 * are few, reading the weights takes all the time, and a tile that is too short reads them twice.
 */
kiln_dim kiln_rows_on_rungs(const kiln_group *group);

/* Up to these rows, such a group's winner runs at no more than it was chosen for. */
int64_t kiln_last_tight_rung(const kiln_group *group);

/* For each task, a bit for each point at which every check that guards the task holds. */
uint32_t *kiln_valid_points(kiln_arena *arena, const kiln_schedule *schedule,
                            const kiln_points *points);
