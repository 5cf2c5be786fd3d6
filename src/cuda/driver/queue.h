/* Launching segments: straight into a stream, or as cached CUDA graphs. */
#pragma once

#include "cuda/driver/executable.h"

/* kiln_device_ops' `open_queue`, `run` and `time`. */
kiln_queue *kiln_cuda_open_queue(kiln_executable *executable, kiln_arena *arena, void **stream);
void kiln_cuda_run(kiln_queue *queue, const kiln_frame *frame, uint32_t first, uint32_t count);
double kiln_cuda_time(kiln_queue *queue, const kiln_frame *frame, uint32_t first, uint32_t count,
                      int repeats);
