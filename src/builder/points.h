/* The shapes at which a graph is tuned, each as a value for every symbol. */
#pragma once

#include "schedule/schedule.h"

enum { KILN_MOST_POINTS = KILN_MOST_VARIANTS };

typedef struct {
    int count; /* the usual shapes come first */
    const int64_t *symbols[KILN_MOST_POINTS];
    int first_corner;
} kiln_points;

/* Each profile's opt, its ends, and shapes half-way to them; then its corners, which are those with
 * one size at its least. `usual` may be NULL, for the symbols' own. */
kiln_points kiln_tuning_points(kiln_arena *arena, const kiln_graph *graph, const int64_t *usual);

/* For each task, a bit for each point at which every check that guards the task holds. */
uint32_t *kiln_valid_points(kiln_arena *arena, const kiln_schedule *schedule,
                            const kiln_points *points);
