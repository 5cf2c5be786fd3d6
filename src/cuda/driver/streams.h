/* Waiting, events, and the caller's stream captures: these are kiln_device_ops' of the same names.
 */
#pragma once

#include "cuda/driver/driver.h"

void kiln_cuda_wait(kiln_device *device, void *stream);
void *kiln_cuda_create_stream(kiln_device *device, kiln_arena *arena);
void *kiln_cuda_create_event(kiln_device *device, kiln_arena *arena);
void *kiln_cuda_create_fence(kiln_device *device, kiln_arena *arena);
void kiln_cuda_record(kiln_device *device, void *event, void *stream);
double kiln_cuda_elapsed(kiln_device *device, void *start, void *end);
bool kiln_cuda_has_passed(kiln_device *device, void *event);
void kiln_cuda_follow(kiln_device *device, void *event, void *stream);

uint64_t kiln_cuda_capture_of(kiln_device *device, void *stream);
void kiln_cuda_call_after_graph(kiln_device *device, void *stream, kiln_callback *call, void *user);
void kiln_cuda_call_in_graph(kiln_device *device, void *stream, kiln_callback *call, void *user);
