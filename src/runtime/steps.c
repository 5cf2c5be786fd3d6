/* Interprets a program's steps. */
#include "base/dtype.h"
#include "base/numbers.h"
#include "runtime/plugins.h"
#include "runtime/stop.h"

#include <inttypes.h>

/* Sizes were simplified, and kernels chosen, by each symbol's range. */
static void set_symbol(kiln_context *context, const kiln_step *step, size_t index, int64_t value) {
    const kiln_symbol *symbol = kiln_symbol_at(context->engine->program->dims, index);
    if (value < symbol->min || value > symbol->max)
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "%s: the data gives a size of %" PRId64 ", outside %" PRId64 " to %" PRId64,
                   kiln_origin_describe(kiln_scratch(), step->origin), value, symbol->min,
                   symbol->max);
    context->symbols[index] = value;
}

static void read_symbols(kiln_context *context, const kiln_step *step) {
    kiln_device *device = context->device;
    if (context->frame.is_captured)
        kiln_raise(KILN_ERROR_UNSUPPORTED,
                   "the run cannot be captured into a CUDA graph: the host must read a size or a "
                   "condition for %s; run it outside the graph, or fix the input that decides it",
                   kiln_origin_describe(kiln_scratch(), step->origin));
    const kiln_address *from = &step->read.from;
    const char *data = context->buffers[from->buffer->id];
    if (from->offset) data += kiln_dim_eval(from->offset, context->symbols);
    if (kiln_device_has(device, KILN_HAS_OWN_MEMORY)) {
        size_t bytes = step->read.count * kiln_dtype_size(step->read.dtype);
        char *pinned = kiln_reserve_pinned(context, &context->readback, bytes);
        device->ops->copy(device, KILN_COPY_TO_HOST, pinned, data, bytes, context->frame.stream);
        device->ops->wait(device, context->frame.stream);
        data = pinned;
    }
    for (uint32_t i = 0; i < step->read.count; i++)
        set_symbol(context, step, step->read.first_symbol + i,
                   kiln_load_int(step->read.dtype, data, i));
}

static void reserve(kiln_context *context, const kiln_step *step) {
    const kiln_buffer *buffer = step->reserve.at.buffer;
    kiln_output *output =
        buffer->kind == KILN_BUFFER_OUTPUT ? &context->outputs.items[buffer->port] : NULL;
    kiln_dim size = step->reserve.bytes ? step->reserve.bytes : buffer->bytes;
    int64_t bytes = kiln_dim_eval(size, context->symbols);
    context->buffers[buffer->id] =
        kiln_reserve(context, output ? &output->own : &context->late[buffer->id],
                     (size_t)kiln_max(bytes, 0), step->reserve.keeps_contents);
    if (output) output->address = output->own.data;
}

void kiln_run_launches(kiln_context *context, uint32_t first, uint32_t count) {
    const kiln_device_ops *ops = context->device->ops;
    uint32_t end = first + count;
    for (uint32_t index = first; context->plugins && index < end; index++) {
        if (!context->plugins[index]) continue;
        if (index > first) ops->run(context->queue, &context->frame, first, index - first);
        kiln_call_plugin(context, index);
        first = index + 1;
    }
    if (end > first) ops->run(context->queue, &context->frame, first, end - first);
}

static void run_segment(kiln_context *context, uint32_t first, uint32_t count) {
    if (context->run_segment) {
        context->run_segment(context->run_segment_user, context, first, count);
    } else if (context->placement->is_long) {
        for (uint32_t index = first; index < first + count; index++) {
            kiln_stop_if_asked(context);
            kiln_run_launches(context, index, 1);
        }
    } else {
        kiln_run_launches(context, first, count);
    }
}

/* Queued work cannot be stopped, so a run that waits anyway queues only so many turns ahead. */
static void end_turn(kiln_context *context, uint64_t turns) {
    enum { TURNS_AHEAD = 16 };
    kiln_device *device = context->device;
    if (context->waits && context->ended && turns % TURNS_AHEAD == 0) {
        device->ops->elapsed(device, NULL, context->ended);
        device->ops->record(device, context->ended, context->frame.stream);
    }
    kiln_stop_if_asked(context);
}

void kiln_run_steps(kiln_context *context) {
    const kiln_program *program = context->engine->program;
    uint64_t turns = 0;
    if (context->placement->is_skipped) return;
    for (size_t next = 0; next < program->steps.count;) {
        kiln_late_arena *late = context->late_arenas[next];
        const kiln_step *step = &program->steps.items[next++];
        switch (step->kind) {
        case KILN_STEP_SEGMENT:
            if (late) kiln_place_late_arena(context, late);
            run_segment(context, step->segment.first_launch, step->segment.count);
            break;
        case KILN_STEP_READ: read_symbols(context, step); break;
        case KILN_STEP_SET:
            set_symbol(context, step, step->set.symbol,
                       kiln_dim_eval(step->set.value, context->symbols));
            break;
        case KILN_STEP_JUMP:
            if (kiln_dim_eval(step->jump.unless, context->symbols)) break;
            if (step->jump.to_step < next) end_turn(context, ++turns);
            next = step->jump.to_step;
            break;
        case KILN_STEP_CHECK: kiln_test_check(context, step); break;
        case KILN_STEP_RESERVE:
            if (!late) reserve(context, step);
        }
    }
}
