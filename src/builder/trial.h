/* A group cut out of its network, with buffers of its own, so that its tactics can be run alone. */
#pragma once

#include "runtime/device.h"
#include "schedule/program_builder.h"

/* A tactic, made for the trial. */
typedef struct {
    kiln_tactic tactic;
    const char *name;
    kiln_program program; /* its launches, over the buffers of the whole trial */
    const char *failure;
    kiln_queue *queue;
    void *stream;
} kiln_instance;

typedef struct {
    const kiln_target *target;
    kiln_device *device; /* NULL if it can only be compiled */
    const kiln_backend *backend;
    kiln_group group; /* no buffer is both read and written, unless it is in place */
    kiln_program_builder *builder;
    KILN_LIST(kiln_instance *) instances;
} kiln_trial;

kiln_trial *kiln_trial_create(kiln_arena *arena, const kiln_target *target, kiln_device *device,
                              const kiln_backend *backend, kiln_dims *dims, const kiln_group *group,
                              kiln_origin origin);

/* Makes the tactic's launches, unless it has been made. */
kiln_instance *kiln_trial_instance(kiln_trial *trial, kiln_tactic tactic);

/* Why the instance cannot run, once its modules have been compiled; NULL if it can. */
const char *kiln_instance_failure(const kiln_instance *instance);

/* Runs the instance once and waits, or with `repeats` times it, loading it into `arena` the first
 * time. A failure that the device survives is kept in the instance, and the result is then 0. */
double kiln_instance_run(kiln_trial *trial, kiln_instance *instance, kiln_arena *arena,
                         const kiln_frame *frame, int repeats);

/* Forgets the loaded code, before its arena dies. */
void kiln_trial_unload(kiln_trial *trial);

/* Data */

/* Plausible elements, the same for the same seed. Wide integers are small, to serve as indices. */
void kiln_fill_random(kiln_dtype dtype, void *data, int64_t count, uint64_t seed);

/* A byte that makes an unwritten element stand out: NaN, for a float. */
int kiln_poison_byte(kiln_dtype dtype);

/* An operand's place in its buffer, at given shapes. */
typedef struct {
    int rank;
    int64_t count, offset, size[KILN_MAX_RANK], stride[KILN_MAX_RANK];
} kiln_places;

kiln_places kiln_places_of(const kiln_operand *operand, const int64_t *symbols);
/* Where the element with this row-major index lies. */
int64_t kiln_places_at(const kiln_places *places, int64_t index);

/* Compares two computations of one of a group's outputs, allowing for the rounding that the group's
 * types permit. Returns NULL if they agree, and else says how they differ. */
const char *kiln_compare_results(kiln_arena *arena, const kiln_group *group, kiln_dtype dtype,
                                 const double *got, const double *wanted, int64_t count);
