#include "cuda/driver/driver.h"

#include "base/library.h"
#include "base/threads.h"

#include <stdio.h>
#include <string.h>

kiln_cuda_driver kiln_cu;
static char load_failure[512];

static const char *describe(int result) {
    const char *text = NULL;
    kiln_cu.cuGetErrorString(result, &text);
    return text ? text : "unknown error";
}

#define ENTRY_ROW(name, since, parameters) {#name, since, &kiln_cu.name},
static const struct {
    const char *name;
    int since;
    void *slot;
} entry_points[] = {KILN_CUDA_ENTRY_POINTS(ENTRY_ROW)};

static bool resolve(kiln_library *library, size_t index) {
    bool found = kiln_library_find(library, entry_points[index].name, entry_points[index].slot);
    if (!found)
        snprintf(load_failure, sizeof load_failure, "%s lacks %s; reinstall the NVIDIA driver",
                 kiln_libraries.cuda_driver, entry_points[index].name);
    return found;
}

static void load_once(void) {
    kiln_error why_not;
    kiln_library *library = kiln_library_open(kiln_libraries.cuda_driver, &why_not);
    if (!library) {
        snprintf(
            load_failure, sizeof load_failure,
            "no NVIDIA driver was found (%.400s); install one, or in a container pass --gpus all",
            why_not.message);
        return;
    }
    if (!resolve(library, 0)) return;
    if (!kiln_cu.cuDriverGetVersion(&kiln_cu.version) && kiln_cu.version < KILN_OLDEST_DRIVER) {
        snprintf(load_failure, sizeof load_failure,
                 "the NVIDIA driver is for CUDA %d.%d; install driver 520 (CUDA 11.8) or newer",
                 kiln_cu.version / 1000, kiln_cu.version % 1000 / 10);
        return;
    }
    for (size_t i = 1; i < KILN_COUNT(entry_points); i++)
        if (entry_points[i].since <= kiln_cu.version && !resolve(library, i)) return;
    int result = kiln_cu.cuInit(0);
    if (result == KILN_CUDA_ERROR_NO_DEVICE)
        snprintf(load_failure, sizeof load_failure,
                 "the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES");
    else if (result)
        snprintf(load_failure, sizeof load_failure,
                 "the NVIDIA driver did not start: %s (%d); `kiln doctor` looks for the cause",
                 describe(result), result);
}

void kiln_cuda_load_driver(void) {
    static kiln_once once;
    kiln_call_once(&once, load_once);
    if (*load_failure) kiln_raise(KILN_ERROR_DEVICE, "%s", load_failure);
}

void kiln_cuda_check(int result, const char *action) {
    if (!result) return;
    if (result == KILN_CUDA_ERROR_OUT_OF_MEMORY)
        kiln_raise(KILN_ERROR_MEMORY, "out of GPU memory (%s); free some, or use smaller shapes",
                   action);
    bool is_fault =
        result == KILN_CUDA_ERROR_ILLEGAL_ADDRESS ||
        (result >= KILN_CUDA_ERROR_HARDWARE_STACK_ERROR && result <= KILN_CUDA_ERROR_LAUNCH_FAILED);
    kiln_raise(KILN_ERROR_DEVICE, "CUDA failed in %s: %s (%d)%s", action, describe(result), result,
               is_fault ? "; the process must restart before it can use the GPU again" : "");
}

kiln_thread_state kiln_cuda_push(void *context) {
    kiln_thread_state before = {.capture_mode = KILN_CU_STREAM_CAPTURE_MODE_RELAXED};
    void *current = NULL;
    kiln_cu.cuCtxGetCurrent(&current);
    before.had_other_context = current != context && !kiln_cu.cuCtxPushCurrent_v2(context);
    kiln_cu.cuThreadExchangeStreamCaptureMode(&before.capture_mode);
    return before;
}

void kiln_cuda_pop(kiln_thread_state before) {
    void *context;
    kiln_cu.cuThreadExchangeStreamCaptureMode(&before.capture_mode);
    if (before.had_other_context) kiln_cu.cuCtxPopCurrent_v2(&context);
}

typedef struct {
    void *context, *handle;
    int (*destroy)(void *);
} owned_handle;

static void destroy_handle(void *resource) {
    const owned_handle *owned = resource;
    if (!owned->handle) return;
    kiln_thread_state before = kiln_cuda_push(owned->context);
    owned->destroy(owned->handle);
    kiln_cuda_pop(before);
}

void **kiln_cuda_owned(const kiln_device *device, kiln_arena *arena, int (*destroy)(void *)) {
    owned_handle *owned = KILN_NEW(arena, owned_handle, 1);
    *owned = (owned_handle){.context = device->state, .destroy = destroy};
    kiln_arena_defer(arena, destroy_handle, owned);
    return &owned->handle;
}
