/* Sample inputs for a build: to calibrate INT8 or FP8, and to measure against a tolerance. */
#ifndef KILN_CALIBRATION_H
#define KILN_CALIBRATION_H

#include "kiln/config.h"

/* Gives the next batch. On entry `tensors[i]` has the type and usual shape of the input `names[i]`.
 * Set its data, and whatever else differs; the data must last until the next call. Returns 1 for a
 * batch, 0 when there are no more, or a negative number to cancel the build.
 * The build reads the batches once, on its own thread. It adds a missing first axis, and cuts or
 * repeats a batch whose first axis does not fit the model. */
typedef int32_t kiln_batch_fn(void *user, size_t count, const char *const *names,
                              kiln_tensor *tensors);

/* `expected` is the number of batches, for progress reports, or 0 if it is not known. */
KILN_API void kiln_config_set_calibration(kiln_config *config, kiln_batch_fn *next, void *user,
                                          int64_t expected);

#endif
