/* The calls that Triton makes to the CUDA runtime, over the driver's double. Preloaded, they show
 * the real server one card, so that it hands the back end GPU instances and GPU buffers. */
#include <stddef.h>
#include <string.h>

#include "../../hosts/shared/gpu.h"

#define EXPORT(name, ...)                                                                          \
    KILN_API int name(__VA_ARGS__);                                                                \
    int name(__VA_ARGS__)

/* Of cudaDeviceProp, in CUDA 12. */
enum { PROPERTIES_SIZE = 1032, MAJOR_OFFSET = 360 };
enum { NOT_SUPPORTED = 801 };

EXPORT(cudaGetDeviceCount, int *count) { return *count = host_gpu_count(), 0; }
EXPORT(cudaGetDevice, int *device) { return *device = 0, 0; }
EXPORT(cudaSetDevice, int device) { return device; }

EXPORT(cudaGetDeviceProperties_v2, char *properties, int device) {
    memset(properties, 0, PROPERTIES_SIZE);
    memcpy(properties + MAJOR_OFFSET, &(int){9}, sizeof(int));
    return device;
}

EXPORT(cudaMemGetInfo, size_t *unused, size_t *total) { return *unused = *total = 1 << 30, 0; }

EXPORT(cudaMalloc, void **data, size_t size) {
    kiln_error error;
    *data = host_gpu_allocate(0, size, &error);
    return *data ? 0 : NOT_SUPPORTED;
}

EXPORT(cudaFree, void *data) { return host_gpu_free(0, data), 0; }

EXPORT(cudaMemcpyAsync, void *to, const void *from, size_t size) {
    kiln_error error;
    return host_gpu_copy(0, to, from, size, &error) ? 0 : NOT_SUPPORTED;
}

EXPORT(cudaMemset, void *data, int value, size_t size) { return memset(data, value, size), 0; }
EXPORT(cudaStreamCreate, void **stream) { return *stream = NULL, 0; }
EXPORT(cudaStreamDestroy, void) { return 0; }
EXPORT(cudaStreamGetFlags, void *stream, unsigned *flags) { return *flags = stream != NULL, 0; }
EXPORT(cudaStreamSynchronize, void) { return 0; }
