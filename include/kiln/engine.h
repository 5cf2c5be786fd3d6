/* Engines and contexts. An engine is immutable and may be shared between threads. A context holds
 * one run's shapes, addresses and arena, and belongs to one thread at a time. */
#ifndef KILN_ENGINE_H
#define KILN_ENGINE_H

#include "kiln/config.h"
#include "kiln/network.h"
#include "kiln/types.h"

typedef struct kiln_engine kiln_engine;
typedef struct kiln_context kiln_context;

/* Optimises and tunes a network. Here and below, a NULL config means the defaults. */
KILN_API kiln_status kiln_build(const kiln_network *network, const kiln_config *config,
                                kiln_engine **engine, kiln_error *error);

/* Builds a plan's network anew for the config's device and targets. Its other targets are kept. */
KILN_API kiln_status kiln_rebuild(const char *plan_path, const kiln_config *config,
                                  kiln_engine **engine, kiln_error *error);

/* Builds a network that differs from `earlier`'s only in its weights, with that engine's tactics
 * and code: it times nothing and needs no NVRTC. The precision, shapes and targets are `earlier`'s;
 * give any other options, such as layers' precisions and plugins, again. */
KILN_API kiln_status kiln_refit(const kiln_engine *earlier, const kiln_network *network,
                                const kiln_config *config, kiln_engine **engine, kiln_error *error);

/* A plan built with the option refittable keeps its network. This gives a copy, whose constants
 * can be replaced by name for kiln_refit. */
KILN_API int32_t kiln_engine_is_refittable(const kiln_engine *engine);
KILN_API kiln_status kiln_engine_network(const kiln_engine *engine, kiln_network **network,
                                         kiln_error *error);

/* Whether the file begins as a plan does. */
KILN_API int32_t kiln_is_plan(const char *path);

/* Writes a plan. The file is replaced whole or not at all, and never if it is a model, plugin or
 * cache that the engine was made from. Saving fails if a file that holds its weights has changed.
 */
KILN_API kiln_status kiln_engine_save(const kiln_engine *engine, const char *path,
                                      kiln_error *error);

/* Copies the plan into `data` if `*size` bytes hold it, and sets `*size` to the plan's size. */
KILN_API kiln_status kiln_engine_save_bytes(const kiln_engine *engine, void *data, size_t *size,
                                            kiln_error *error);

/* Takes the next `size` bytes of a plan of `total`, which last only until it returns. Returning
 * non-zero cancels the save. */
typedef int32_t kiln_write_fn(void *user, const void *data, size_t size, size_t total);

/* Passes the plan to `write` part by part, in order and with no copy. After a failure, discard what
 * was written. */
KILN_API kiln_status kiln_engine_save_stream(const kiln_engine *engine, kiln_write_fn *write,
                                             void *user, kiln_error *error);

/* Builds straight to a plan. With no engine made, the weights are never packed beside it. */
KILN_API kiln_status kiln_build_plan(const kiln_network *network, const kiln_config *config,
                                     kiln_write_fn *write, void *user, kiln_error *error);

/* Opens a plan on the config's device, rebuilding it if it holds no program for that device. */
KILN_API kiln_status kiln_engine_load(const char *path, const kiln_config *config,
                                      kiln_engine **engine, kiln_error *error);
KILN_API kiln_status kiln_engine_load_bytes(const void *data, size_t size,
                                            const kiln_config *config, kiln_engine **engine,
                                            kiln_error *error);
/* The same with no copy, if `data` is aligned to 16 bytes. It must stay as it is until
 * kiln_engine_release; contexts that outlive that call do not read it. */
KILN_API kiln_status kiln_engine_load_borrowed(const void *data, size_t size,
                                               const kiln_config *config, kiln_engine **engine,
                                               kiln_error *error);
KILN_API void kiln_engine_release(kiln_engine *engine);

/* "cpu" or "cuda:N". */
KILN_API const char *kiln_engine_device(const kiln_engine *engine);

/* The processor's product name. */
KILN_API const char *kiln_engine_device_name(const kiln_engine *engine);

/* What the plan's program `index` is for, such as "cpu" or "sm_90"; NULL past the last. */
KILN_API const char *kiln_engine_target(const kiln_engine *engine, size_t index);

/* The engine as JSON: device, signature, kernels, arena and metadata. The engine owns the text. */
KILN_API kiln_status kiln_engine_describe(const kiln_engine *engine, const char **json,
                                          kiln_error *error);

/* The value of a key in the plan's metadata, or NULL. */
KILN_API const char *kiln_engine_metadata(const kiln_engine *engine, const char *key);

/* The name of input or output `index`, or NULL past the last. Fills `signature` if not NULL.
 * An input that the build fixed has its value as the signature's data, and need not be set. */
KILN_API const char *kiln_engine_input(const kiln_engine *engine, size_t index,
                                       kiln_tensor *signature);
KILN_API const char *kiln_engine_output(const kiln_engine *engine, size_t index,
                                        kiln_tensor *signature);

/* Its KILN_PORT_ flags. */
KILN_API uint32_t kiln_engine_input_flags(const kiln_engine *engine, size_t index);
KILN_API uint32_t kiln_engine_output_flags(const kiln_engine *engine, size_t index);

/* Inputs that have a default are listed apart, so that code that sets every input leaves them be.
 * Gives the name of number `index`, or NULL past the last, and fills `value` if it is not NULL. */
KILN_API const char *kiln_engine_default(const kiln_engine *engine, size_t index,
                                         kiln_tensor *value);

/* Fills the smallest, usual and largest sizes of input `index` in a profile, `rank` of each. For an
 * open size with no range they are -1, the builder's guess, and -1. Returns 0 past the last
 * profile; there is always a first. */
KILN_API int32_t kiln_engine_input_range(const kiln_engine *engine, size_t index, size_t profile,
                                         int64_t *min, int64_t *opt, int64_t *max);

/* What a group of fused layers became. Later releases may add members at the end. */
typedef struct {
    const char *name;       /* the model's layers that it stands for, joined by " + " */
    const char *operations; /* the primitives that it computes */
    const char *tactic;
    kiln_dtype precision;
} kiln_kernel_info;

/* Kernel `index` in running order, or NULL past the last. */
KILN_API const kiln_kernel_info *kiln_engine_kernel(const kiln_engine *engine, size_t index);

/* Memory on an engine's device, aligned to 256 bytes, for callers that do not use CUDA themselves.
 * Releasing it waits for the work that is queued on the device. */
typedef struct kiln_allocation kiln_allocation;
KILN_API kiln_status kiln_allocation_create(kiln_engine *engine, size_t size,
                                            kiln_allocation **allocation, void **data,
                                            kiln_error *error);
KILN_API void kiln_allocation_release(kiln_allocation *allocation);

/* A hash of the caller's memory on the config's device, which tells whether weights that were built
 * into an engine have been written since. It serves one thread at a time, and on a GPU needs NVRTC.
 * `start` reads the memory after the work on `stream`. `finish` waits for that, and gives a value
 * to compare with those that the same object gave before. */
typedef struct kiln_fingerprint kiln_fingerprint;
KILN_API kiln_status kiln_fingerprint_create(const kiln_config *config, const void *const *data,
                                             const size_t *sizes, size_t count,
                                             kiln_fingerprint **fingerprint, kiln_error *error);
KILN_API kiln_status kiln_fingerprint_start(kiln_fingerprint *fingerprint, void *stream,
                                            kiln_error *error);
/* Together these are `start`, but the read runs beside what is queued on `stream` between them. */
KILN_API kiln_status kiln_fingerprint_mark(kiln_fingerprint *fingerprint, void *stream,
                                           kiln_error *error);
KILN_API kiln_status kiln_fingerprint_start_at_mark(kiln_fingerprint *fingerprint,
                                                    kiln_error *error);
KILN_API kiln_status kiln_fingerprint_finish(kiln_fingerprint *fingerprint, uint64_t *value,
                                             kiln_error *error);
KILN_API void kiln_fingerprint_release(kiln_fingerprint *fingerprint);

/* The N of the "cuda:N" whose memory holds `data`, or -1 if the driver knows no such address. */
KILN_API kiln_status kiln_gpu_of(const void *data, int32_t *ordinal, kiln_error *error);

/* Copies within or between host and device memory after the work on `stream`, and waits. */
KILN_API kiln_status kiln_engine_copy(const kiln_engine *engine, void *to, const void *from,
                                      size_t size, void *stream, kiln_error *error);

/* Records a CUevent or cudaEvent_t on `stream`. A CPU engine does nothing. */
KILN_API kiln_status kiln_engine_record_event(const kiln_engine *engine, void *event, void *stream,
                                              kiln_error *error);

KILN_API kiln_status kiln_context_create(kiln_engine *engine, kiln_context **context,
                                         kiln_error *error);
KILN_API void kiln_context_release(kiln_context *context);

/* Binds an input's shape and data, which must stay valid until the run ends. With NULL data only
 * the shape is set, so that output shapes can be asked for. A dtype of 0 leaves out an optional
 * input, or restores a default. */
KILN_API kiln_status kiln_context_set_input(kiln_context *context, const char *name,
                                            const kiln_tensor *tensor, kiln_error *error);

/* Says where an output goes. With NULL data the context keeps it, in `memory`, until the next run.
 * An output that is never set is kept in host memory. */
KILN_API kiln_status kiln_context_set_output(kiln_context *context, const char *name, void *data,
                                             size_t capacity, kiln_memory memory,
                                             kiln_error *error);

/* An output's type, shape and address for the inputs now set. Before the run, a size that the data
 * decides is -1, and an output that the context keeps has no address. An optional that is absent
 * has a dtype of 0. */
KILN_API kiln_status kiln_context_get_output(kiln_context *context, const char *name,
                                             kiln_tensor *tensor, kiln_error *error);

/* Binds every input and output, in the engine's order; those with defaults may follow the other
 * inputs. An input whose dtype is 0 is not given. An output has the capacity of the shape given;
 * one with NULL data is kept by the context, and only its `memory` counts. With an `output_count`
 * of 0 the outputs stay as they were. */
KILN_API kiln_status kiln_context_bind(kiln_context *context, const kiln_tensor *inputs,
                                       size_t input_count, const kiln_tensor *outputs,
                                       size_t output_count, kiln_error *error);

/* kiln_context_get_output for all of them, in the engine's order. */
KILN_API kiln_status kiln_context_get_outputs(kiln_context *context, kiln_tensor *outputs,
                                              size_t count, kiln_error *error);

/* The most bytes that an output can take for the inputs now set, whatever their data. */
KILN_API kiln_status kiln_context_output_bound(kiln_context *context, const char *name,
                                               size_t *size, kiln_error *error);

/* Bytes of device memory that intermediate tensors take for the inputs now set. */
KILN_API kiln_status kiln_context_arena_size(kiln_context *context, size_t *size,
                                             kiln_error *error);

/* Lends the context an arena, aligned to 256 bytes, in place of its own; NULL ends the loan. */
KILN_API kiln_status kiln_context_set_arena(kiln_context *context, void *data, size_t size,
                                            kiln_error *error);

/* Starts a run on `stream`, a CUstream or cudaStream_t that a CPU engine ignores. It returns before
 * the run ends, unless an output is in host memory. It follows the context's last run, on whatever
 * stream. If the stream is being captured, the graph keeps the context's memory alive. */
KILN_API kiln_status kiln_context_enqueue(kiln_context *context, void *stream, kiln_error *error);

/* Waits for the work on `stream`, and gives any KILN_ERROR_DATA of the context's runs so far. One
 * that is not collected here fails a later run instead, before that starts. */
KILN_API kiln_status kiln_context_wait(kiln_context *context, void *stream, kiln_error *error);

/* Runs on the context's own stream, and waits for the result. */
KILN_API kiln_status kiln_context_run(kiln_context *context, kiln_error *error);

/* As kiln_context_wait, but waits only for the context's own runs, wherever they were queued. */
KILN_API kiln_status kiln_context_drain(kiln_context *context, kiln_error *error);

typedef int32_t kiln_context_state;
enum {
    KILN_CONTEXT_IDLE = 0,
    KILN_CONTEXT_RUNNING = 1, /* its last run is still queued or under way */
    KILN_CONTEXT_CAPTURED = 2 /* a CUDA graph of the caller's holds a run, and may replay it */
};

/* Does not wait. Unless the context is running, it also gives any KILN_ERROR_DATA so far. */
KILN_API kiln_status kiln_context_query(kiln_context *context, kiln_context_state *state,
                                        kiln_error *error);

/* A number for the capture that `stream` is in, which no other has; 0 if it is in none. */
KILN_API uint64_t kiln_engine_capture_id(const kiln_engine *engine, void *stream);

/* Ends the run under way with KILN_ERROR_CANCELLED, or else the next before it starts. Any thread
 * may call it, and so may a signal handler. Kernels that have started or are queued run on. */
KILN_API void kiln_context_cancel(kiln_context *context);

/* A run that lasts over 0.1 s calls `should_stop` about that often, on the thread that started it,
 * and is cancelled if that returns non-zero. It may be NULL. */
typedef int32_t kiln_stop_fn(void *user);
KILN_API void kiln_context_set_stop(kiln_context *context, kiln_stop_fn *should_stop, void *user);

#endif
