/* The user's sample inputs, read once, checked, and cut to fit the model. */
#pragma once

#include "config/config.h"
#include "runtime/device.h"

/* `inputs` has a host tensor for each of the graph's inputs, which lasts for this call. */
typedef void kiln_sample_fn(void *user, const kiln_tensor *inputs, const char *what);

/* Reports its progress as `stage`. Having no sample at all is an error. */
void kiln_read_samples(const kiln_graph *graph, const kiln_config *config, kiln_device *device,
                       const char *stage, kiln_sample_fn *visit, void *user);
