/* A host's tensors on a GPU. They belong to no engine, so this goes to the driver itself, and works
 * in each card's primary context, as the CUDA runtime does. */
#ifndef KILN_HOSTS_GPU_H
#define KILN_HOSTS_GPU_H

#include "support.h"

enum { HOST_MOST_GPUS = 64 };

/* 0 if there is no driver. It makes no context. */
int host_gpu_count(void);

void *host_gpu_allocate(int gpu, size_t size, kiln_error *error);
void host_gpu_free(int gpu, void *data);

/* Queues a copy on the default stream. Either end may be host memory, or another card's. */
bool host_gpu_copy(int gpu, void *to, const void *from, size_t size, kiln_error *error);

/* A NULL stream is the default one. */
bool host_gpu_wait(int gpu, void *stream, kiln_error *error);

#endif
