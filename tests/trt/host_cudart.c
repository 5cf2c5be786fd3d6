/* The CUDA runtime's calls that Polygraphy makes, over host memory, for an engine on the CPU. */
#include <stdlib.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

int cudaMalloc(void **memory, size_t size) { return !(*memory = malloc(size + 1)); }
int cudaFree(void *memory) { return free(memory), 0; }
int cudaMemcpy(void *to, const void *from, size_t size) { return memcpy(to, from, size), 0; }
int cudaMemcpyAsync(void *to, const void *from, size_t size) { return cudaMemcpy(to, from, size); }
int cudaStreamCreate(void **stream) { return cudaMalloc(stream, 0); }
int cudaStreamDestroy(void *stream) { return cudaFree(stream); }
int cudaStreamSynchronize(void) { return 0; }
