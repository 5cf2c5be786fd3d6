#include "gpu.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#define DRIVER_FUNCTIONS(F)                                                                        \
    F(cuInit, unsigned)                                                                            \
    F(cuGetErrorString, int, const char **)                                                        \
    F(cuDeviceGetCount, int *)                                                                     \
    F(cuDeviceGet, int *, int)                                                                     \
    F(cuDevicePrimaryCtxRetain, void **, int)                                                      \
    F(cuCtxPushCurrent_v2, void *)                                                                 \
    F(cuCtxPopCurrent_v2, void **)                                                                 \
    F(cuMemAlloc_v2, void **, size_t)                                                              \
    F(cuMemFree_v2, void *)                                                                        \
    F(cuMemcpyAsync, void *, const void *, size_t, void *)                                         \
    F(cuStreamSynchronize, void *)

#define MEMBER(name, ...) int (*name)(__VA_ARGS__); /* NOLINT */
static struct { DRIVER_FUNCTIONS(MEMBER) } driver;

static int gpu_count;

static void load_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW), *found;
    if (!library) return;
#define BIND(name, ...)                                                                            \
    found = dlsym(library, #name);                                                                 \
    if (!found) return;                                                                            \
    memcpy(&driver.name, &found, sizeof found);
    DRIVER_FUNCTIONS(BIND)
    int count;
    if (!driver.cuInit(0) && !driver.cuDeviceGetCount(&count))
        gpu_count = count < HOST_MOST_GPUS ? count : HOST_MOST_GPUS;
}

int host_gpu_count(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_driver);
    return gpu_count;
}

static bool check(int result, int gpu, kiln_error *error) {
    if (!result) return true;
    const char *reason = NULL;
    driver.cuGetErrorString(result, &reason);
    host_fail(error, "cuda:%d: %s", gpu, reason ? reason : "an unknown error");
    error->code = KILN_ERROR_DEVICE;
    return false;
}

static bool enter(int gpu, kiln_error *error) {
    static void *_Atomic retained[HOST_MOST_GPUS];
    if (gpu < 0 || gpu >= host_gpu_count()) return host_fail(error, "there is no cuda:%d", gpu);
    void *context = retained[gpu];
    int card;
    if (!context && !(check(driver.cuDeviceGet(&card, gpu), gpu, error) &&
                      check(driver.cuDevicePrimaryCtxRetain(&context, card), gpu, error)))
        return false;
    retained[gpu] = context;
    return check(driver.cuCtxPushCurrent_v2(context), gpu, error);
}

static bool leave(int result, int gpu, kiln_error *error) {
    void *context;
    driver.cuCtxPopCurrent_v2(&context);
    return check(result, gpu, error);
}

void *host_gpu_allocate(int gpu, size_t size, kiln_error *error) {
    void *data = NULL;
    bool ok = enter(gpu, error) && leave(driver.cuMemAlloc_v2(&data, size ? size : 1), gpu, error);
    return ok ? data : NULL;
}

void host_gpu_free(int gpu, void *data) {
    kiln_error ignored;
    if (data && enter(gpu, &ignored)) leave(driver.cuMemFree_v2(data), gpu, &ignored);
}

bool host_gpu_copy(int gpu, void *to, const void *from, size_t size, kiln_error *error) {
    return !size ||
           (enter(gpu, error) && leave(driver.cuMemcpyAsync(to, from, size, NULL), gpu, error));
}

bool host_gpu_wait(int gpu, void *stream, kiln_error *error) {
    return enter(gpu, error) && leave(driver.cuStreamSynchronize(stream), gpu, error);
}
