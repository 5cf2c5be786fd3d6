/* The running half of a back end: memory, streams and launches. */
#pragma once

#include "program/program.h"
#include "target/target.h"

typedef struct kiln_device kiln_device;
typedef struct kiln_executable kiln_executable; /* a program's loaded code; shared by threads */
typedef struct kiln_queue kiln_queue;           /* one context's stream and cached CUDA graphs */

/* What a launch needs to know of a run. */
typedef struct kiln_frame {
    const int64_t *symbols;
    char *const *buffers; /* by buffer id */
    void *stream;
    kiln_fault_record *faults;     /* NULL while kernels are only timed */
    bool is_captured;              /* the stream is being captured into a graph of the caller's */
    const struct kiln_frame *next; /* in a timing, that of the next repeat, if it differs */
} kiln_frame;

static inline kiln_fault_record *kiln_record_of(const kiln_frame *frame,
                                                const kiln_argument *fault) {
    return frame->faults ? frame->faults + kiln_dim_usual(fault->size) : NULL;
}

/* What entering a device changes in the calling thread. */
typedef struct {
    bool had_other_context;
    int capture_mode;
} kiln_thread_state;

typedef void kiln_callback(void *user);

typedef enum { KILN_COPY_TO_DEVICE, KILN_COPY_TO_HOST, KILN_COPY_ON_DEVICE } kiln_copy_kind;

/* What these make belongs to `arena`. */
typedef struct {
    /* Makes the device's CUDA context current until the arena dies. */
    void (*enter)(kiln_device *device, kiln_arena *arena);
    void *(*allocate)(kiln_device *device, kiln_arena *arena, size_t size);
    void *(*allocate_pinned)(kiln_device *device, kiln_arena *arena, size_t size);
    size_t (*free_memory)(kiln_device *device);
    void (*copy)(kiln_device *device, kiln_copy_kind kind, void *to, const void *from, size_t size,
                 void *stream);
    void (*wait)(kiln_device *device, void *stream);

    kiln_executable *(*load)(kiln_device *device, kiln_arena *arena, const kiln_program *program);
    /* Also makes a stream for the queue's owner. */
    kiln_queue *(*open_queue)(kiln_executable *executable, kiln_arena *arena, void **stream);
    void (*run)(kiln_queue *queue, const kiln_frame *frame, uint32_t first, uint32_t count);
    /* Microseconds for one pass over the launches, from `repeats` passes run back to back. */
    double (*time)(kiln_queue *queue, const kiln_frame *frame, uint32_t first, uint32_t count,
                   int repeats);

    /* The rest are NULL on a device whose calls finish before they return. */

    /* As `enter`, for a run, which allocates nothing. */
    kiln_thread_state (*push)(kiln_device *device);
    void (*pop)(kiln_thread_state before);
    /* One that does not wait for the default stream. */
    void *(*create_stream)(kiln_device *device, kiln_arena *arena);
    void *(*create_event)(kiln_device *device, kiln_arena *arena);
    /* An event that keeps no time, and so costs less. */
    void *(*create_fence)(kiln_device *device, kiln_arena *arena);
    void (*record)(kiln_device *device, void *event, void *stream);
    /* Waits for `end`. Milliseconds since `start`, or 0 if that is NULL. */
    double (*elapsed)(kiln_device *device, void *start, void *end);
    bool (*has_passed)(kiln_device *device, void *event);
    /* Later work on the stream follows the event. */
    void (*follow)(kiln_device *device, void *event, void *stream);

    /* The number of the capture that the stream is in, or 0. */
    uint64_t (*capture_of)(kiln_device *device, void *stream);
    /* Both are for a stream that is being captured, and call back on a thread where the device may
     * not be used: the first once no copy of the graph is left, or if it fails; the second in each
     * replay. */
    void (*call_after_graph)(kiln_device *device, void *stream, kiln_callback *call, void *user);
    void (*call_in_graph)(kiln_device *device, void *stream, kiln_callback *call, void *user);
} kiln_device_ops;

struct kiln_device {
    const kiln_device_ops *ops;
    const char *id; /* "cpu", "cuda:0" */
    const kiln_target *target;
    int threads; /* on the host */
    void *state; /* the back end's own */
};

static inline bool kiln_device_has(const kiln_device *device, kiln_feature feature) {
    return kiln_target_has(device->target, feature);
}

/* `threads` 0 means every core. */
kiln_device *kiln_cpu_open(kiln_arena *arena, int threads);
/* Raises an error that says why the GPU cannot be used, and the remedy. A negative ordinal means
 * the card of the caller's current context, else the first. */
kiln_device *kiln_cuda_open(kiln_arena *arena, int ordinal);
/* For its cooperative grids, and its clusters above the portable size. The driver is asked about
 * those, which depend on how the card's multiprocessors are grouped and on how many this context
 * has. */
bool kiln_cuda_has_room_for(kiln_device *device, const kiln_program *program);
