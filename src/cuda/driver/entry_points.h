/* What we use of the CUDA driver and NVRTC, declared here so that building Kiln needs no CUDA
 * header. Handles and device addresses are `void *`. tests/driver checks all this against NVIDIA's.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define KILN_CUDA_CONSTANTS(X)                                                                     \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2)                                                                 \
    X(CUDA_ERROR_NO_DEVICE, 100)                                                                   \
    X(CUDA_ERROR_NOT_READY, 600)                                                                   \
    X(CUDA_ERROR_ILLEGAL_ADDRESS, 700)                                                             \
    X(CUDA_ERROR_HARDWARE_STACK_ERROR, 714)                                                        \
    X(CUDA_ERROR_LAUNCH_FAILED, 719)                                                               \
    X(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                                                \
    X(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 38)                                                       \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                                            \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                                            \
    X(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97)                                   \
    X(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)                                          \
    X(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 9)                                       \
    X(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 14)                                     \
    X(CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 2)                                                          \
    X(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, 4)                                                    \
    X(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6)                                    \
    X(CU_STREAM_NON_BLOCKING, 1)                                                                   \
    X(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, 1)                                                      \
    X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                                           \
    X(CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, 1)                                                        \
    X(CU_GRAPH_USER_OBJECT_MOVE, 1)                                                                \
    X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)                                                      \
    X(CU_EVENT_DISABLE_TIMING, 2)                                                                  \
    X(CU_TENSOR_MAP_DATA_TYPE_UINT8, 0)                                                            \
    X(CU_TENSOR_MAP_DATA_TYPE_UINT16, 1)                                                           \
    X(CU_TENSOR_MAP_DATA_TYPE_UINT32, 2)                                                           \
    X(CU_TENSOR_MAP_DATA_TYPE_UINT64, 4)                                                           \
    X(CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 6)                                                          \
    X(CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 7)                                                          \
    X(CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 9)                                                         \
    X(CU_TENSOR_MAP_DATA_TYPE_TFLOAT32, 11)                                                        \
    X(CU_TENSOR_MAP_SWIZZLE_NONE, 0)                                                               \
    X(CU_TENSOR_MAP_SWIZZLE_32B, 1)                                                                \
    X(CU_TENSOR_MAP_SWIZZLE_64B, 2)                                                                \
    X(CU_TENSOR_MAP_SWIZZLE_128B, 3)                                                               \
    X(CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 2)

#define KILN_CUDA_CONSTANT(name, value) KILN_##name = (value),
enum { KILN_CUDA_CONSTANTS(KILN_CUDA_CONSTANT) };

typedef struct {
    int id;
    union {
        unsigned numbers[16];
        void *pointer;
    } value;
} kiln_cu_launch_attribute;

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    kiln_cu_launch_attribute *attributes;
    unsigned attribute_count;
} kiln_cu_launch_config;

typedef struct {
    void *function;
    unsigned grid[3], block[3], shared_bytes;
    void **parameters, **extra;
} kiln_cu_kernel_node;

typedef void kiln_cu_host_function(void *);

/* By exported name, each of which keeps its signature for ever, with the driver that brought it. */
#define KILN_CUDA_ENTRY_POINTS(X)                                                                  \
    X(cuDriverGetVersion, 0, (int *))                                                              \
    X(cuInit, 0, (unsigned))                                                                       \
    X(cuGetErrorString, 0, (int, const char **))                                                   \
    X(cuDeviceGetCount, 0, (int *))                                                                \
    X(cuDeviceGet, 0, (int *, int))                                                                \
    X(cuDeviceGetName, 0, (char *, int, int))                                                      \
    X(cuDeviceGetAttribute, 0, (int *, int, int))                                                  \
    X(cuDevicePrimaryCtxRetain, 0, (void **, int))                                                 \
    X(cuCtxGetCurrent, 0, (void **))                                                               \
    X(cuCtxGetDevice, 0, (int *))                                                                  \
    X(cuCtxPushCurrent_v2, 0, (void *))                                                            \
    X(cuCtxPopCurrent_v2, 0, (void **))                                                            \
    X(cuMemAlloc_v2, 0, (void **, size_t))                                                         \
    X(cuMemGetInfo_v2, 0, (size_t *, size_t *))                                                    \
    X(cuMemFree_v2, 0, (void *))                                                                   \
    X(cuMemHostAlloc, 0, (void **, size_t, unsigned))                                              \
    X(cuMemFreeHost, 0, (void *))                                                                  \
    X(cuMemcpyAsync, 0, (void *, const void *, size_t, void *))                                    \
    X(cuPointerGetAttribute, 0, (void *, int, const void *))                                       \
    X(cuStreamCreate, 0, (void **, unsigned))                                                      \
    X(cuStreamDestroy_v2, 0, (void *))                                                             \
    X(cuStreamSynchronize, 0, (void *))                                                            \
    X(cuStreamWaitEvent, 0, (void *, void *, unsigned))                                            \
    X(cuStreamBeginCapture_v2, 0, (void *, int))                                                   \
    X(cuStreamEndCapture, 0, (void *, void **))                                                    \
    X(cuStreamGetCaptureInfo_v2, 0, (void *, int *, uint64_t *, void **, void ***, size_t *))      \
    X(cuThreadExchangeStreamCaptureMode, 0, (int *))                                               \
    X(cuEventCreate, 0, (void **, unsigned))                                                       \
    X(cuEventDestroy_v2, 0, (void *))                                                              \
    X(cuEventRecord, 0, (void *, void *))                                                          \
    X(cuEventQuery, 0, (void *))                                                                   \
    X(cuEventSynchronize, 0, (void *))                                                             \
    X(cuEventElapsedTime, 0, (float *, void *, void *))                                            \
    X(cuModuleLoadData, 0, (void **, const void *))                                                \
    X(cuModuleUnload, 0, (void *))                                                                 \
    X(cuModuleGetFunction, 0, (void **, void *, const char *))                                     \
    X(cuFuncSetAttribute, 0, (void *, int, int))                                                   \
    X(cuOccupancyMaxActiveClusters, 0, (int *, void *, const kiln_cu_launch_config *))             \
    X(cuLaunchKernelEx, 0, (const kiln_cu_launch_config *, void *, void **, void **))              \
    X(cuLaunchHostFunc, 0, (void *, kiln_cu_host_function *, void *))                              \
    X(cuUserObjectCreate, 0, (void **, void *, kiln_cu_host_function *, unsigned, unsigned))       \
    X(cuUserObjectRelease, 0, (void *, unsigned))                                                  \
    X(cuGraphRetainUserObject, 0, (void *, void *, unsigned, unsigned))                            \
    X(cuGraphDestroy, 0, (void *))                                                                 \
    X(cuGraphInstantiateWithFlags, 0, (void **, void *, unsigned long long))                       \
    X(cuGraphExecDestroy, 0, (void *))                                                             \
    X(cuGraphExecKernelNodeSetParams, 0, (void *, void *, const kiln_cu_kernel_node *))            \
    X(cuGraphLaunch, 0, (void *, void *))                                                          \
    X(cuTensorMapEncodeTiled, 12000,                                                               \
      (void *, int, unsigned, void *, const uint64_t *, const uint64_t *, const unsigned *,        \
       const unsigned *, int, int, int, int))                                                      \
    X(cuTensorMapEncodeIm2col, 12000,                                                              \
      (void *, int, unsigned, void *, const uint64_t *, const uint64_t *, const int *,             \
       const int *, unsigned, unsigned, const unsigned *, int, int, int, int))

#define KILN_NVRTC_ERROR_COMPILATION 6

#define KILN_NVRTC_ENTRY_POINTS(X)                                                                 \
    X(int, nvrtcVersion, (int *, int *))                                                           \
    X(const char *, nvrtcGetErrorString, (int))                                                    \
    X(int, nvrtcGetNumSupportedArchs, (int *))                                                     \
    X(int, nvrtcGetSupportedArchs, (int *))                                                        \
    X(int, nvrtcCreateProgram,                                                                     \
      (void **, const char *, const char *, int, const char *const *, const char *const *))        \
    X(int, nvrtcDestroyProgram, (void **))                                                         \
    X(int, nvrtcCompileProgram, (void *, int, const char *const *))                                \
    X(int, nvrtcGetProgramLogSize, (void *, size_t *))                                             \
    X(int, nvrtcGetProgramLog, (void *, char *))                                                   \
    X(int, nvrtcGetCUBINSize, (void *, size_t *))                                                  \
    X(int, nvrtcGetCUBIN, (void *, char *))
