/* Measures the tensors that 8-bit layers would read. */
#pragma once

#include "quantize/ranges.h"
#include "runtime/device.h"

typedef struct kiln_calibration kiln_calibration;

/* Those tensors, each once. It names any that the model did not, the same way in every build. */
kiln_values kiln_tensors_to_calibrate(kiln_arena *arena, kiln_graph *graph);

kiln_calibration *kiln_calibration_begin(kiln_arena *arena, const kiln_graph *graph,
                                         kiln_values tensors, kiln_device *device,
                                         const kiln_config *config);
void kiln_calibration_add(kiln_calibration *calibration, const kiln_tensor *inputs,
                          const char *what);
void kiln_calibration_finish(kiln_calibration *calibration, kiln_calibration_method method,
                             double percentile, kiln_ranges *ranges);
