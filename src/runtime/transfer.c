/* Gives every buffer an address for a run, and moves inputs in and outputs out. */
#include "base/dtype.h"
#include "base/numbers.h"
#include "graph/tables.h"
#include "runtime/session.h"

enum {
    PORT_ALIGNMENT = 16,
    STAGING_CHUNK = 1 << 20 /* the GPU fetches one while the host fills the next */
};

static void copy(const kiln_context *context, kiln_copy_kind kind, void *to, const void *from,
                 size_t size) {
    context->device->ops->copy(context->device, kind, to, from, size, context->frame.stream);
}

static bool is_across_the_bus(const kiln_context *context, const kiln_tensor *tensor) {
    return kiln_device_has(context->device, KILN_HAS_OWN_MEMORY) &&
           tensor->memory == KILN_MEMORY_HOST;
}

static bool overlap(const void *a, size_t a_size, const void *b, size_t b_size) {
    return (uintptr_t)a < (uintptr_t)b + b_size && (uintptr_t)b < (uintptr_t)a + a_size;
}

/* As when a recurrent state is fed back in. A late output reaches its destination only after the
 * last kernel. */
static bool is_overwritten(const kiln_context *context, const kiln_input *input) {
    KILN_EACH (output, &context->outputs)
        if (overlap(input->tensor.data, input->bytes, output->own.data, output->own.capacity) ||
            (output->destination && !output->is_late &&
             overlap(input->tensor.data, input->bytes, output->destination, output->bytes)))
            return true;
    return false;
}

static void verify_fixed(kiln_context *context, const kiln_input *input) {
    const kiln_blob *fixed = input->port->fixed;
    const void *given = input->tensor.data;
    if (kiln_device_has(context->device, KILN_HAS_OWN_MEMORY) &&
        input->tensor.memory == KILN_MEMORY_DEVICE) {
        given = kiln_reserve_pinned(context, &context->readback, input->bytes);
        copy(context, KILN_COPY_TO_HOST, context->readback.data, input->tensor.data, input->bytes);
        context->device->ops->wait(context->device, context->frame.stream);
    }
    if (input->bytes == fixed->size && (!fixed->size || !memcmp(given, fixed->data, fixed->size)))
        return;
    kiln_text value = {.arena = kiln_scratch()};
    int64_t count = (int64_t)(fixed->size / kiln_dtype_size(input->tensor.dtype));
    for (int64_t i = 0; i < kiln_min(count, KILN_MAX_RANK); i++)
        kiln_append(&value, "%s%.9g", i ? "," : "",
                    kiln_load_float(input->tensor.dtype, fixed->data, i));
    kiln_raise(
        KILN_ERROR_ARGUMENT,
        "input \"%s\" was fixed to %s%s when the engine was built; give that, or build again",
        input->port->name, kiln_text_string(&value), count > KILN_MAX_RANK ? ",..." : "");
}

static void upload(kiln_context *context, kiln_input *input) {
    char *pinned = kiln_reserve_pinned(context, &input->staging, input->bytes);
    context->is_uploading = true;
    for (size_t done = 0; done < input->bytes; done += STAGING_CHUNK) {
        size_t size = (size_t)kiln_min((int64_t)(input->bytes - done), STAGING_CHUNK);
        memcpy(pinned + done, (const char *)input->tensor.data + done, size);
        copy(context, KILN_COPY_TO_DEVICE, input->address + done, pinned + done, size);
    }
}

static void send_input(kiln_context *context, kiln_input *input) {
    char *data = input->tensor.data;
    if (!data && input->bytes)
        kiln_raise(KILN_ERROR_ARGUMENT, "input \"%s\" has a shape but no data", input->port->name);
    if (input->port->fixed) verify_fixed(context, input);
    if (!input->is_read || kiln_state_is_in_place(context, input)) return;
    bool is_default = input->port->fallback && data == input->port->fallback->data;
    if (is_default && input->holds_default) return;
    input->holds_default = false;
    if (!input->tensor.dtype) { /* nothing needs its elements, but a copy may pass over them */
        kiln_tensor absent =
            kiln_tensor_of(input->value->dtype, &input->value->shape, context->symbols);
        input->address = kiln_reserve(context, &input->own, kiln_tensor_bytes(&absent), false);
        return;
    }
    bool is_remote = is_across_the_bus(context, &input->tensor);
    if (!is_remote && input->bytes && (uintptr_t)data % PORT_ALIGNMENT == 0 &&
        !is_overwritten(context, input)) {
        input->address = data;
        return;
    }
    input->address = kiln_reserve(context, &input->own, input->bytes, false);
    if (!input->bytes) return;
    if (is_remote)
        upload(context, input);
    else
        copy(context, KILN_COPY_ON_DEVICE, input->address, data, input->bytes);
    input->holds_default = is_default && !context->frame.is_captured;
}

static void send_inputs(kiln_context *context) {
    kiln_device *device = context->device;
    if (context->is_uploading) device->ops->elapsed(device, NULL, context->uploaded);
    context->is_uploading = false;
    KILN_EACH (input, &context->inputs) send_input(context, input);
    if (context->is_uploading)
        device->ops->record(device, context->uploaded, context->frame.stream);
}

void kiln_resend_inputs(kiln_context *context) {
    KILN_EACH (input, &context->inputs)
        if (input->is_read && input->bytes && is_across_the_bus(context, &input->tensor))
            copy(context, KILN_COPY_TO_DEVICE, input->address, input->staging.data, input->bytes);
}

static void check_capacity(const kiln_output *output) {
    if (output->destination && output->capacity < output->bytes)
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "output \"%s\" of shape %s needs %zu bytes, but was given %zu",
                   output->port->name, kiln_sizes_text(output->tensor.shape, output->tensor.rank),
                   output->bytes, output->capacity);
}

bool kiln_is_written_directly(const kiln_context *context, const kiln_output *output) {
    return !output->is_late && output->destination &&
           (uintptr_t)output->destination % PORT_ALIGNMENT == 0 &&
           !is_across_the_bus(context, &output->tensor);
}

static void place_output(kiln_context *context, kiln_output *output) {
    size_t bytes = output->bytes;
    if (output->is_late) {
        kiln_dim bound = output->buffer ? output->buffer->bytes : NULL;
        bytes =
            bound && !kiln_dim_is_late(bound) ? (size_t)kiln_dim_eval(bound, context->symbols) : 0;
    } else {
        check_capacity(output);
    }
    output->address = kiln_is_written_directly(context, output)
                          ? output->destination
                          : kiln_reserve(context, &output->own, bytes, false);
}

static void place_arena(kiln_context *context) {
    const kiln_placement *placement = context->placement;
    char *base = context->lent_arena.data;
    if (base && context->lent_arena.capacity < placement->size)
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "these shapes need an arena of %zu bytes, but %zu were lent", placement->size,
                   context->lent_arena.capacity);
    if (!base) base = kiln_reserve(context, &context->own_arena, placement->size, false);
    if (base == context->placed_at) return;
    KILN_EACH (buffer, &context->engine->program->buffers)
        if ((*buffer)->kind == KILN_BUFFER_ARENA)
            context->buffers[(*buffer)->id] = base + placement->offsets[(*buffer)->id];
    context->placed_at = base;
}

void kiln_begin_run(kiln_context *context) {
    if (context->session && !context->session->is_running)
        kiln_raise(
            KILN_ERROR_ARGUMENT,
            "a session cannot be timed or checked, which would spoil its state; use a context");
    kiln_accept_shapes(context);
    context->next_stop_call = 0;
    memcpy(context->symbols, context->placement->symbols, context->symbol_count * sizeof(int64_t));
    place_arena(context);
    send_inputs(context); /* first, as an input may lie in an output's buffer, which may grow */
    KILN_EACH (output, &context->outputs) place_output(context, output);
    kiln_bring_states(context);
    KILN_EACH (item, &context->port_buffers) {
        const kiln_buffer *buffer = *item;
        context->buffers[buffer->id] = buffer->kind == KILN_BUFFER_INPUT
                                           ? context->inputs.items[buffer->port].address
                                           : context->outputs.items[buffer->port].address;
    }
}

static void settle_late_output(kiln_context *context, kiln_output *output) {
    context->has_late_sizes = true;
    for (int axis = 0; axis < output->tensor.rank; axis++)
        output->tensor.shape[axis] =
            kiln_max(0, kiln_dim_eval(output->value->shape.dim[axis], context->symbols));
    output->bytes = kiln_tensor_bytes(&output->tensor);
    KILN_ASSERT(output->bytes <= output->own.capacity);
}

bool kiln_fetch_outputs(kiln_context *context) {
    bool any_remote = false;
    /* All first, so that a caller who gave too little memory can ask for every shape. */
    KILN_EACH (output, &context->outputs)
        if (output->is_late) settle_late_output(context, output);
    KILN_EACH (output, &context->outputs) {
        check_capacity(output);
        char *kept = output->address;
        if (is_across_the_bus(context, &output->tensor)) {
            kept = kiln_reserve_pinned(context, &output->staging, output->bytes);
            copy(context, KILN_COPY_TO_HOST, kept, output->address, output->bytes);
            any_remote = true;
        } else if (output->destination && output->destination != kept) {
            copy(context, KILN_COPY_ON_DEVICE, output->destination, kept, output->bytes);
        }
        output->tensor.data = output->destination ? output->destination : kept;
    }
    return any_remote;
}

void kiln_deliver_outputs(kiln_context *context) {
    context->device->ops->wait(context->device, context->frame.stream);
    context->is_uploading = false;
    KILN_EACH (output, &context->outputs)
        if (output->destination && is_across_the_bus(context, &output->tensor))
            memcpy(output->destination, output->staging.data, output->bytes);
}
