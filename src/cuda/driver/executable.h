/* A program's kernels, loaded, and what it takes to launch one. */
#pragma once

#include "cuda/driver/driver.h"

typedef struct {
    void *function;             /* NULL if its module has no code */
    const kiln_buffer *weights; /* the largest that it reads, if that is worth prefetching */
    uint32_t next_with_weights; /* wraps round */
    bool awaited;               /* by a launch in another stream */
    bool prefers_shared;        /* as the driver was last told */
} kiln_loaded_launch;

struct kiln_executable {
    kiln_device *device;
    const kiln_program *program;
    kiln_loaded_launch *launches;
    size_t parameter_bytes; /* enough for any launch */
};

kiln_executable *kiln_cuda_load(kiln_device *device, kiln_arena *arena,
                                const kiln_program *program);

/* Tells the driver of changes to the modules' `prefers_shared`, which only the tuner makes. */
void kiln_cuda_update_carveouts(const kiln_executable *executable);

/* Works out launch `index` for a frame, writing its arguments to `*parameters`, which is aligned to
 * 64 bytes. False if the launch is skipped. */
bool kiln_cuda_prepare(const kiln_executable *executable, uint32_t index, const kiln_frame *frame,
                       void **parameters, kiln_cu_kernel_node *kernel);

/* Raises, naming the launch's node, unless `result` is success. */
void kiln_cuda_check_launch(const kiln_executable *executable, uint32_t index, int result,
                            const char *action);
