/* Runs trials on random data, in memory that all of them share. */
#pragma once

#include "builder/trial.h"

typedef struct kiln_stopwatch kiln_stopwatch;

/* Fills device memory with plausible elements. */
void kiln_upload_random(kiln_device *device, kiln_dtype dtype, char *to, int64_t size);

/* The device must be entered. Weights are cold if the network's are too many for a GPU's L2. */
kiln_stopwatch *kiln_stopwatch_create(kiln_arena *arena, kiln_device *device,
                                      bool has_cold_weights);

/* Places the trial's weights and activations for these shapes, until the next call. */
void kiln_stopwatch_prepare(kiln_stopwatch *watch, kiln_trial *trial, const int64_t *symbols);

/* Microseconds for one run, from enough repeats of one that takes about `expected_us`. A
 * `careful` measurement takes longer. Infinite if the instance fails. */
double kiln_stopwatch_time(kiln_stopwatch *watch, kiln_instance *instance, double expected_us,
                           bool careful);

/* Runs both, and says how a sample of the first's results differs from the second's; else NULL. */
const char *kiln_stopwatch_compare(kiln_stopwatch *watch, kiln_instance *instance,
                                   kiln_instance *reference);
