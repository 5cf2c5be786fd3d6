/* The mean and deviation of each channel of a product's input. */
#pragma once

#include "quantize/ranges.h"

typedef struct {
    int axis;
    int64_t channels, rows;
    double *sums, *squares;
} kiln_moment_sums;

/* For the product's input. It has no channels if their number is open. */
kiln_moment_sums kiln_moments_begin(kiln_arena *arena, const kiln_node *product);
void kiln_moments_add(kiln_moment_sums *m, const kiln_tensor *tensor);
void kiln_record_moments(kiln_ranges *ranges, const char *name, const kiln_moment_sums *m);

typedef struct {
    float mean, deviation;
} kiln_moment;

/* One for each channel of the product's input, or NULL if none were recorded. */
kiln_moment *kiln_moments_of(kiln_arena *arena, const kiln_ranges *ranges,
                             const kiln_node *product);
