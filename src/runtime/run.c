/* Starting runs, and waiting for them. */
#include "runtime/capture.h"
#include "runtime/faults.h"
#include "runtime/seed.h"
#include "runtime/session.h"
#include "runtime/stop.h"

enum { PER_THREAD_STREAM = 2 }; /* one handle, but another stream in each thread */

/* Its stream may be gone, or be in a capture by now, so the event stands for it. */
void kiln_await_queued_run(kiln_context *context) {
    if (context->is_queued) context->device->ops->elapsed(context->device, NULL, context->ended);
    context->is_queued = false;
    context->frame.stream = context->own_stream;
}

/* Has the stream follow the context's last run, whose memory the next one uses. */
static void take_stream(kiln_context *context, void *stream) {
    kiln_device *device = context->device;
    if (context->is_queued &&
        (stream != context->queued_on || (uintptr_t)stream == PER_THREAD_STREAM))
        device->ops->follow(device, context->ended, stream);
    context->frame.stream = stream;
}

static void leave_queued(kiln_context *context) {
    if (context->frame.is_captured) return;
    context->device->ops->record(context->device, context->ended, context->frame.stream);
    context->is_queued = true;
    context->queued_on = context->frame.stream;
}

static kiln_status run_guarded(kiln_context *context, void *stream, kiln_error *error) {
    KILN_GUARD(error);
    kiln_device *device = context->device;
    uint64_t capture = device->ops->capture_of ? device->ops->capture_of(device, stream) : 0;
    if (capture)
        kiln_await_queued_run(context);
    else
        take_stream(context, stream);
    kiln_raise_any_fault(context, true);
    if (context->is_cancelled) kiln_stop_if_asked(context);
    kiln_free_retired(context);
    if (context->session) kiln_prepare_session(context, capture);
    if (capture) {
        kiln_accept_shapes(context);
        context->frame.stream = stream;
        kiln_join_capture(context, capture);
    }
    kiln_begin_run(context);
    kiln_draw_seed(context);
    if (context->session) context->session->is_changing = !capture;
    kiln_run_steps(context);
    /* A device without events has finished already. */
    if (kiln_fetch_outputs(context) || context->waits || !context->ended) {
        kiln_deliver_outputs(context);
        context->is_queued = false;
        kiln_raise_any_fault(context, false);
    } else {
        leave_queued(context);
    }
    if (context->session) kiln_advance_session(context);
    return kiln_guard_leave();
}

/* A failed run may have queued some of its work. A bad index there that led to a bad size is the
 * cause to report. */
static kiln_status wind_up(kiln_context *context, kiln_error *cause) {
    KILN_GUARD(cause);
    kiln_device *device = context->device;
    if (context->ended) {
        if (device->ops->capture_of(device, context->frame.stream)) return kiln_guard_leave();
        take_stream(context, context->frame.stream);
        leave_queued(context);
        if (context->waits) kiln_await_queued_run(context);
    }
    kiln_raise_any_fault(context, false);
    return kiln_guard_leave();
}

static kiln_status refuse_null(const char *function, kiln_error *error) {
    KILN_GUARD(error);
    kiln_raise(KILN_ERROR_ARGUMENT, "%s: context is NULL", function);
}

static kiln_status run_on(kiln_context *context, void *stream, bool waits, kiln_error *error) {
    const kiln_device_ops *ops = context->device->ops;
    kiln_thread_state before = ops->push ? ops->push(context->device) : (kiln_thread_state){0};
    context->waits = waits;
    context->frame.stream = context->own_stream;
    kiln_status status = run_guarded(context, stream, error);
    kiln_error cause;
    if (status && status != KILN_ERROR_DATA && wind_up(context, &cause) == KILN_ERROR_DATA &&
        status != KILN_ERROR_CANCELLED) {
        status = cause.code;
        if (error) *error = cause;
    }
    context->waits = context->frame.is_captured = false;
    if (context->session) {
        if (context->session->is_changing) kiln_spoil_session(context);
        context->session->is_running = context->session->is_changing = false;
    }
    if (ops->pop) ops->pop(before);
    return status;
}

kiln_status kiln_context_enqueue(kiln_context *context, void *stream, kiln_error *error) {
    return context ? run_on(context, stream, false, error) : refuse_null(__func__, error);
}

kiln_status kiln_context_run(kiln_context *context, kiln_error *error) {
    return context ? run_on(context, context->own_stream, true, error)
                   : refuse_null(__func__, error);
}

kiln_status kiln_context_wait(kiln_context *context, void *stream, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(context);
    context->device->ops->enter(context->device, kiln_scratch());
    context->device->ops->wait(context->device, stream);
    kiln_await_queued_run(context);
    kiln_raise_any_fault(context, false);
    return kiln_guard_leave();
}

kiln_status kiln_context_drain(kiln_context *context, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(context);
    context->device->ops->enter(context->device, kiln_scratch());
    kiln_await_queued_run(context);
    kiln_raise_any_fault(context, true);
    return kiln_guard_leave();
}

kiln_status kiln_context_query(kiln_context *context, kiln_context_state *state,
                               kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(context);
    KILN_REQUIRE(state);
    kiln_device *device = context->device;
    device->ops->enter(device, kiln_scratch());
    *state = KILN_CONTEXT_RUNNING;
    if (!context->is_queued || device->ops->has_passed(device, context->ended)) {
        *state = context->graphs ? KILN_CONTEXT_CAPTURED : KILN_CONTEXT_IDLE;
        kiln_await_queued_run(context);
        kiln_raise_any_fault(context, true);
    }
    return kiln_guard_leave();
}

static kiln_status find_capture(kiln_device *device, void *stream, uint64_t *capture) {
    KILN_GUARD(NULL);
    *capture = device->ops->capture_of(device, stream);
    return kiln_guard_leave();
}

uint64_t kiln_engine_capture_id(const kiln_engine *engine, void *stream) {
    const kiln_device_ops *ops = engine->device->ops;
    if (!ops->capture_of) return 0;
    uint64_t capture = 0;
    kiln_thread_state before = ops->push(engine->device);
    find_capture(engine->device, stream, &capture);
    ops->pop(before);
    return capture;
}
