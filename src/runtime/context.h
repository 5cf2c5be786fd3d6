/* A context: one run's shapes, addresses and memory. */
#pragma once

#include "runtime/late.h"

typedef struct {
    const kiln_port *port;
    const kiln_value *value;
    kiln_tensor tensor; /* its dtype is 0 until it is set */
    size_t bytes;
    bool holds_default; /* in `own`, so that it is sent only once */
    bool is_read;       /* by any launch or step */
    char *address;      /* where kernels find it: the caller's data, or `own` */
    kiln_dynamic_buffer own, staging;
    const kiln_state *state; /* NULL if it is none */
    bool is_owned;           /* by a session */
} kiln_input;

typedef struct {
    const kiln_port *port;
    const kiln_value *value;
    kiln_tensor tensor; /* as the caller sees it; with late sizes of -1 before the run */
    size_t bytes;
    void *destination; /* the caller's; NULL if the context keeps it */
    size_t capacity;
    const kiln_buffer *buffer;
    bool is_late;  /* the run decides its size */
    char *address; /* where kernels write it: `destination`, or `own` */
    kiln_dynamic_buffer own, staging;
    bool is_owned; /* by a session */
} kiln_output;

/* The arena's layout for one set of input shapes. */
typedef struct {
    uint64_t last_use; /* 0 if the entry is free */
    int64_t *symbols, *offsets;
    size_t size;
    bool is_skipped; /* an empty batch gives only empty outputs */
    bool is_long;    /* on the host, so it is worth asking between kernels whether to stop */
} kiln_placement;

typedef struct kiln_plugin_state kiln_plugin_state;

typedef void kiln_segment_fn(void *user, kiln_context *context, uint32_t first, uint32_t count);

struct kiln_context {
    kiln_arena *arena;
    kiln_engine *engine;
    kiln_device *device;
    kiln_queue *queue;
    void *own_stream;

    kiln_frame frame; /* over `symbols` and `buffers` */
    int64_t *symbols;
    size_t symbol_count;
    char **buffers;
    KILN_LIST(kiln_input) inputs;
    KILN_LIST(kiln_output) outputs;
    KILN_LIST(const kiln_buffer *) port_buffers;

    KILN_LIST(kiln_dim) arena_sizes; /* the distinct open ones of its buffers */
    kiln_placement placements[16];
    const kiln_placement *placement; /* NULL until the inputs' shapes have been accepted */
    bool has_late_sizes; /* outputs show the last run's, which a new input makes stale */
    uint64_t clock;
    kiln_dynamic_buffer own_arena, lent_arena;
    char *placed_at;           /* the arena that `buffers` points into; NULL if they are stale */
    kiln_dynamic_buffer *late; /* by buffer id */
    kiln_late_arena **late_arenas; /* by step */
    kiln_dynamic_buffer readback;

    void *uploaded; /* an event: the inputs have left the staging area */
    bool is_uploading;

    bool waits;     /* for the run that is being started */
    void *ended;    /* an event after the last run, if that `is_queued` */
    bool is_queued; /* it returned before it had ended */
    void *queued_on;

    atomic_long graphs; /* of the caller's, that hold a run */
    uint64_t last_capture;
    kiln_arena *retired; /* memory that only those graphs use */
    kiln_context *next_abandoned;

    kiln_dynamic_buffer seed, seed_staging;
    bool repeats_noise; /* for runs that are compared */

    atomic_bool is_cancelled;
    kiln_stop_fn *should_stop;
    void *should_stop_user;
    double next_stop_call; /* on the clock; 0 until the run first asks */

    kiln_plugin_state **plugins; /* by launch; NULL if it calls none */

    struct kiln_session *session; /* NULL unless it owns its state */

    kiln_segment_fn *run_segment; /* if set, called in place of kiln_run_launches */
    void *run_segment_user;
};

/* Raises unless the input may have the tensor's type and shape. */
void kiln_check_signature(const kiln_input *input, const kiln_tensor *tensor);

/* Checks the inputs' shapes, and works out the symbols, the outputs' shapes and the arena's layout.
 * Does nothing if no shape has changed. */
void kiln_accept_shapes(kiln_context *context);

/* Whether only the run can tell the output's rank, or whether it is there. */
bool kiln_form_is_late(const kiln_port *port);
/* An output as the caller is told of it: of this run's rank, or absent. */
kiln_tensor kiln_as_given(const kiln_context *context, const kiln_output *output);

/* Raises if the step's relation does not hold. */
void kiln_test_check(const kiln_context *context, const kiln_step *step);

/* The stages of a run on `frame.stream`, with the device entered. `begin` sends the inputs. */
void kiln_begin_run(kiln_context *context);
void kiln_resend_inputs(kiln_context *context);
void kiln_run_steps(kiln_context *context);
/* True if any output is on its way to the host, and needs kiln_deliver_outputs. */
bool kiln_fetch_outputs(kiln_context *context);
void kiln_deliver_outputs(kiln_context *context);

/* Whether kernels write the output at its destination. */
bool kiln_is_written_directly(const kiln_context *context, const kiln_output *output);
/* Waits for the last run, and goes back to the context's own stream. */
void kiln_await_queued_run(kiln_context *context);

/* Part of a segment: the device runs its kernels, and plugins are called between them. */
void kiln_run_launches(kiln_context *context, uint32_t first, uint32_t count);

/* Such as "1x3x224x224", in the guard's scratch arena. */
const char *kiln_sizes_text(const int64_t *sizes, int rank);
