/* The public face of a context. */
#include "runtime/context.h"

#include "base/dtype.h"
#include "runtime/faults.h"
#include "runtime/layout.h"
#include "runtime/plugins.h"

static void list_inputs(kiln_context *context, const kiln_graph *graph) {
    for (size_t i = 0; i < graph->inputs.count; i++) {
        kiln_input input = {&graph->inputs.items[i], graph->body.params.items[i]};
        if (input.port->fixed && kiln_shape_is_constant(&input.value->shape)) {
            input.tensor = kiln_signature(input.value);
            input.tensor.data = (void *)input.port->fixed->data;
            input.bytes = kiln_tensor_bytes(&input.tensor);
        }
        KILN_PUSH(context->arena, &context->inputs, input);
    }
}

static void list_outputs(kiln_context *context, const kiln_graph *graph) {
    for (size_t i = 0; i < graph->outputs.count; i++) {
        kiln_output output = {&graph->outputs.items[i], graph->body.results.items[i]};
        output.tensor = kiln_signature(output.value);
        for (int axis = 0; axis < output.tensor.rank; axis++)
            output.is_late |= kiln_dim_is_late(output.value->shape.dim[axis]);
        KILN_PUSH(context->arena, &context->outputs, output);
    }
}

static void match_buffers(kiln_context *context, const kiln_program *program) {
    KILN_EACH (item, &program->buffers) {
        const kiln_buffer *buffer = *item;
        if (buffer->kind == KILN_BUFFER_INPUT)
            context->inputs.items[buffer->port].is_read = true;
        else if (buffer->kind == KILN_BUFFER_OUTPUT)
            context->outputs.items[buffer->port].buffer = buffer;
        else
            continue;
        KILN_PUSH(context->arena, &context->port_buffers, buffer);
    }
    KILN_EACH (step, &program->steps)
        if (step->kind == KILN_STEP_RESERVE && step->address.buffer->kind == KILN_BUFFER_OUTPUT)
            context->outputs.items[step->address.buffer->port].is_late = true;
}

kiln_status kiln_context_create(kiln_engine *engine, kiln_context **context, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(context);
    *context = NULL;
    KILN_REQUIRE(engine);
    const kiln_program *program = engine->program;
    kiln_device *device = engine->device;
    device->ops->enter(device, kiln_scratch());
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    kiln_context *fresh = KILN_NEW(arena, kiln_context, 1);
    *fresh = (kiln_context){arena, engine, device};
    fresh->symbol_count = kiln_symbol_count(program->dims);
    fresh->frame.symbols = fresh->symbols = KILN_NEW(arena, int64_t, fresh->symbol_count);
    fresh->frame.buffers = fresh->buffers =
        kiln_copy(arena, engine->weights, program->buffers.count, sizeof(char *));
    fresh->late = KILN_NEW(arena, kiln_room, program->buffers.count);
    list_inputs(fresh, engine->plan.graph);
    list_outputs(fresh, engine->plan.graph);
    match_buffers(fresh, program);
    fresh->queue = device->ops->open_queue(engine->executable, arena, &fresh->own_stream);
    if (device->ops->create_event) fresh->uploaded = device->ops->create_event(device, arena);
    kiln_create_fault_records(fresh);
    kiln_create_plugin_states(fresh);
    kiln_engine_retain(engine);
    kiln_arena_adopt(NULL, arena);
    *context = fresh;
    return kiln_guard_leave();
}

void kiln_context_release(kiln_context *context) {
    if (!context) return;
    kiln_engine *engine = context->engine;
    kiln_arena_destroy(context->arena);
    kiln_engine_release(engine);
}

static size_t find_port(const kiln_map *map, const kiln_port *ports, size_t count, const char *kind,
                        const char *name) {
    const kiln_port *port = kiln_map_get(map, name);
    if (port) return (size_t)(port - ports);
    kiln_text names = {.arena = kiln_scratch()};
    for (size_t i = 0; i < count; i++)
        kiln_append(&names, "%s\"%s\"", i ? ", " : "", ports[i].name);
    kiln_raise(KILN_ERROR_ARGUMENT, "the model has no %s \"%s\"; it has %s", kind, name,
               count ? names.data : "none");
}

static kiln_input *find_input(kiln_context *context, const char *name) {
    const kiln_engine *engine = context->engine;
    return &context->inputs.items[find_port(&engine->inputs, engine->plan.graph->inputs.items,
                                            context->inputs.count, "input", name)];
}

static kiln_output *find_output(kiln_context *context, const char *name) {
    const kiln_engine *engine = context->engine;
    return &context->outputs.items[find_port(&engine->outputs, engine->plan.graph->outputs.items,
                                             context->outputs.count, "output", name)];
}

static void check_memory(kiln_memory memory, const char *name) {
    if (memory != KILN_MEMORY_HOST && memory != KILN_MEMORY_DEVICE)
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "the memory of \"%s\" must be KILN_MEMORY_HOST or KILN_MEMORY_DEVICE", name);
}

static void check_signature(const kiln_input *input, const kiln_tensor *tensor) {
    const char *name = input->port->name, *given = kiln_dtype_name(tensor->dtype);
    kiln_tensor wanted = kiln_signature(input->value);
    if (tensor->dtype != wanted.dtype)
        kiln_raise(KILN_ERROR_ARGUMENT, "input \"%s\" must be %s, not %s", name,
                   kiln_dtype_name(wanted.dtype), given ? given : "an unknown type");
    if (tensor->rank < 0 || tensor->rank > KILN_MAX_RANK)
        kiln_raise(KILN_ERROR_ARGUMENT, "input \"%s\" must have rank %d, not %d", name, wanted.rank,
                   tensor->rank);
    bool fits = tensor->rank == wanted.rank;
    for (int axis = 0; fits && axis < wanted.rank; axis++)
        fits = wanted.shape[axis] < 0 ? tensor->shape[axis] >= 0
                                      : tensor->shape[axis] == wanted.shape[axis];
    if (fits) return;
    kiln_text shape = {.arena = kiln_scratch()};
    for (int axis = 0; axis < wanted.rank; axis++) {
        if (axis) kiln_append(&shape, " x ");
        kiln_dim_print(&shape, input->value->shape.dim[axis]);
    }
    kiln_raise(KILN_ERROR_ARGUMENT, "input \"%s\" must have shape %s, not %s", name,
               kiln_shape_is_constant(&input->value->shape)
                   ? kiln_sizes_text(wanted.shape, wanted.rank)
                   : shape.data,
               kiln_sizes_text(tensor->shape, tensor->rank));
}

kiln_status kiln_context_set_input(kiln_context *context, const char *name,
                                   const kiln_tensor *tensor, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(context);
    KILN_REQUIRE(name);
    KILN_REQUIRE(tensor);
    kiln_input *input = find_input(context, name);
    check_memory(tensor->memory, name);
    check_signature(input, tensor);
    input->bytes = kiln_tensor_bytes(tensor);
    if (!input->tensor.dtype ||
        memcmp(input->tensor.shape, tensor->shape, (size_t)tensor->rank * sizeof(int64_t)) != 0)
        context->placement = NULL;
    input->tensor = *tensor;
    if (context->has_late_sizes) context->placement = NULL;
    return kiln_guard_leave();
}

kiln_status kiln_context_set_output(kiln_context *context, const char *name, void *data,
                                    size_t capacity, kiln_memory memory, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(context);
    KILN_REQUIRE(name);
    kiln_output *output = find_output(context, name);
    check_memory(memory, name);
    output->tensor.data = output->destination = data;
    output->tensor.memory = memory;
    output->capacity = data ? capacity : 0;
    return kiln_guard_leave();
}

kiln_status kiln_context_get_output(kiln_context *context, const char *name, kiln_tensor *tensor,
                                    kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(context);
    KILN_REQUIRE(name);
    KILN_REQUIRE(tensor);
    const kiln_output *output = find_output(context, name);
    kiln_accept_shapes(context);
    *tensor = output->tensor;
    return kiln_guard_leave();
}

kiln_status kiln_context_arena_size(kiln_context *context, size_t *size, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(context);
    KILN_REQUIRE(size);
    kiln_accept_shapes(context);
    *size = context->placement->size;
    return kiln_guard_leave();
}

kiln_status kiln_context_set_arena(kiln_context *context, void *data, size_t size,
                                   kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(context);
    if ((uintptr_t)data % KILN_BUFFER_ALIGNMENT)
        kiln_raise(KILN_ERROR_ARGUMENT, "an arena must be aligned to %d bytes",
                   KILN_BUFFER_ALIGNMENT);
    context->lent_arena = (kiln_room){NULL, data, size};
    if (data) {
        kiln_arena_destroy(context->own_arena.arena);
        context->own_arena = (kiln_room){0};
    }
    return kiln_guard_leave();
}

static kiln_status run_guarded(kiln_context *context, bool waits, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(context);
    kiln_raise_any_fault(context, true);
    kiln_begin_run(context);
    kiln_run_steps(context);
    /* A device without events has finished already. */
    if (kiln_fetch_outputs(context) || waits || !context->device->ops->record) {
        kiln_deliver_outputs(context);
        kiln_raise_any_fault(context, false);
    }
    return kiln_guard_leave();
}

/* A bad index that led to a bad size is the cause to report. */
static kiln_status root_cause(kiln_context *context, kiln_status status, kiln_error *error) {
    kiln_error cause;
    kiln_guard guard;
    kiln_guard_enter(&guard, &cause);
    if (setjmp(guard.landing)) {
        if (error) *error = cause;
        return cause.code;
    }
    kiln_raise_any_fault(context, false);
    kiln_guard_leave();
    return status;
}

static kiln_status run_on(kiln_context *context, void *stream, bool waits, kiln_error *error) {
    kiln_device *device = context ? context->device : NULL;
    bool pushed = device && device->ops->push && device->ops->push(device);
    if (context) context->frame.stream = stream;
    kiln_status status = run_guarded(context, waits, error);
    if (context && status && status != KILN_ERROR_DATA) status = root_cause(context, status, error);
    if (pushed) device->ops->pop(device);
    return status;
}

kiln_status kiln_context_enqueue(kiln_context *context, void *stream, kiln_error *error) {
    return run_on(context, stream, false, error);
}

kiln_status kiln_context_wait(kiln_context *context, void *stream, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(context);
    context->device->ops->enter(context->device, kiln_scratch());
    context->frame.stream = stream;
    context->device->ops->wait(context->device, stream);
    kiln_raise_any_fault(context, false);
    return kiln_guard_leave();
}

kiln_status kiln_context_run(kiln_context *context, kiln_error *error) {
    return run_on(context, context ? context->own_stream : NULL, true, error);
}
