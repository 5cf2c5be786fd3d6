/* A launch on the CPU is a function over a struct of plain numbers and pointers. `make` says which
 * fields hold symbolic sizes and addresses, and each queue keeps a copy with those filled in. */
#pragma once

#include "cpu/pool.h"
#include "schedule/backend.h"

/* What a running kernel works with. */
typedef struct {
    kiln_pool_threads *pool;
    int threads, lanes;
    const int64_t *symbols;
    kiln_arena *arena; /* for the reference evaluation, on the calling thread; rewound after use */
    char *scratch;     /* scratch_pitch bytes for each thread */
    size_t scratch_pitch;
} kiln_cpu_workers;

typedef struct {
    /* Optional: works out the fields that follow from the sizes, whenever those change. */
    void (*prepare)(void *parameters, const kiln_cpu_workers *workers);
    void (*run)(const void *parameters, const kiln_cpu_workers *workers);
    size_t scratch_bytes; /* for each thread */
    void *parameters;
    size_t parameter_bytes;
    KILN_LIST(size_t) fields; /* where in the parameters each argument of the launch goes */
} kiln_cpu_kernel;

/* A launch being made. */
typedef struct {
    kiln_program_builder *out;
    kiln_arena *arena; /* the program's */
    kiln_cpu_kernel *kernel;
    kiln_launch launch;
} kiln_cpu_launch;

/* Returns the zeroed parameters. */
void *kiln_cpu_begin(kiln_cpu_launch *launch, kiln_program_builder *out, size_t parameter_bytes);
void kiln_cpu_set_size(kiln_cpu_launch *launch, int64_t *field, kiln_dim size);
/* `field` is a pointer among the parameters. */
void kiln_cpu_set_address(kiln_cpu_launch *launch, void *field, kiln_address address);
/* The field is NULL while kernels are only timed. */
void kiln_cpu_set_fault(kiln_cpu_launch *launch, kiln_fault_record **field,
                        const kiln_node *validate);
/* Reports the first element that breaks the rule. `step` and `bound_step` are 0 or 1. */
void kiln_cpu_validate(kiln_validity rule, const int64_t *x, int64_t step, const int64_t *bound,
                       int64_t bound_step, int64_t count, kiln_fault_record *record);
void kiln_cpu_finish(kiln_cpu_launch *launch, void (*run)(const void *, const kiln_cpu_workers *));

/* Zeroed, and aligned as a buffer is. */
void *kiln_cpu_allocate(kiln_arena *arena, size_t size);

kiln_dim kiln_cpu_constant(kiln_program_builder *out, int64_t value);
kiln_address kiln_cpu_view_address(const kiln_view *view, kiln_dtype dtype);
/* Workspace for a tensor, with its axes in `order` from the outermost; NULL for row-major. */
kiln_view kiln_cpu_temporary(kiln_program_builder *out, const kiln_shape *shape, kiln_dtype dtype,
                             const int *order);

enum { KILN_CPU_ALIGNMENT = 256 };

typedef void kiln_cpu_task(const void *parameters, int64_t index, void *scratch);
void kiln_cpu_spread(const kiln_cpu_workers *workers, int64_t count, kiln_cpu_task *task,
                     const void *parameters);
