/* The CUDA driver, loaded at run time. */
#pragma once

#include "cuda/driver/entry_points.h"
#include "runtime/device.h"

#define KILN_OLDEST_DRIVER 11080

#define KILN_CUDA_MEMBER(name, since, parameters) int(*name) parameters; /* NOLINT */
typedef struct {
    int version;
    KILN_CUDA_ENTRY_POINTS(KILN_CUDA_MEMBER)
} kiln_cuda_driver;

/* Filled by the first kiln_cuda_load_driver, which raises if there is no usable driver. */
extern kiln_cuda_driver kiln_cu;
void kiln_cuda_load_driver(void);

/* Raises unless `result` is success. */
void kiln_cuda_check(int result, const char *action);
#define KILN_CU(name, ...) kiln_cuda_check(kiln_cu.name(__VA_ARGS__), #name)

/* Makes a context current until the pop. Meanwhile a stream capture, this thread's or another's,
 * does not forbid us to allocate, free or wait: none of that belongs in the caller's graph. */
kiln_thread_state kiln_cuda_push(void *context);
void kiln_cuda_pop(kiln_thread_state before);

/* A handle that `destroy` ends, in the device's context, when the arena dies, unless it is NULL
 * then. The driver fills the slot after it is made, so that no failure can leak the handle. */
void **kiln_cuda_owned(const kiln_device *device, kiln_arena *arena, int (*destroy)(void *));
