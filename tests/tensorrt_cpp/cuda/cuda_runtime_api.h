/* A stand-in for the CUDA runtime over host memory, for engines on the CPU. */
#pragma once

#include <cstdlib>
#include <cstring>

typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;
enum cudaError_t { cudaSuccess, cudaErrorMemoryAllocation = 2 };
enum cudaMemcpyKind { cudaMemcpyDefault = 4 };

#ifdef _WIN32
inline void *allocate_aligned(size_t size) { return _aligned_malloc(size, 256); }
inline void free_aligned(void *memory) { _aligned_free(memory); }
#else
inline void *allocate_aligned(size_t size) { return aligned_alloc(256, size); }
inline void free_aligned(void *memory) { free(memory); }
#endif

inline cudaError_t cudaMalloc(void **memory, size_t size) {
    *memory = allocate_aligned((size / 256 + 1) * 256);
    return *memory ? cudaSuccess : cudaErrorMemoryAllocation;
}
inline cudaError_t cudaFree(void *memory) { return free_aligned(memory), cudaSuccess; }
inline cudaError_t cudaMemcpy(void *to, const void *from, size_t size, cudaMemcpyKind) {
    return size ? memcpy(to, from, size) : to, cudaSuccess;
}
inline cudaError_t cudaStreamCreate(cudaStream_t *stream) { return *stream = nullptr, cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
