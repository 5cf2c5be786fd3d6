/* Making contexts, and binding their tensors. */
#include "runtime/context.h"

#include "base/dtype.h"
#include "runtime/capture.h"
#include "runtime/faults.h"
#include "runtime/layout.h"
#include "runtime/plugins.h"
#include "runtime/seed.h"

/* An input that the build fixed, or that has a default, need not be set. */
static void unset_input(kiln_input *input) {
    input->tensor = input->port->fallback ? *input->port->fallback : (kiln_tensor){0};
    if (input->port->fixed && kiln_shape_is_constant(&input->value->shape)) {
        input->tensor = kiln_signature(input->value);
        input->tensor.data = (void *)input->port->fixed->data;
    }
    input->bytes = input->tensor.dtype ? kiln_tensor_bytes(&input->tensor) : 0;
}

static void list_inputs(kiln_context *context, const kiln_graph *graph) {
    for (size_t i = 0; i < graph->inputs.count; i++) {
        kiln_input input = {&graph->inputs.items[i], graph->body.params.items[i]};
        unset_input(&input);
        input.state = kiln_state_of_input(graph, i);
        input.is_read = input.state && input.state->kind != KILN_STATE_REPLACED;
        KILN_PUSH(context->arena, &context->inputs, input);
    }
}

static void list_outputs(kiln_context *context, const kiln_graph *graph) {
    for (size_t i = 0; i < graph->outputs.count; i++) {
        kiln_output output = {&graph->outputs.items[i], graph->body.results.items[i]};
        output.tensor = kiln_signature(output.value);
        output.is_late = kiln_form_is_late(output.port);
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
        if (step->kind == KILN_STEP_RESERVE && step->reserve.at.buffer->kind == KILN_BUFFER_OUTPUT)
            context->outputs.items[step->reserve.at.buffer->port].is_late = true;
}

static void list_arena_sizes(kiln_context *context, const kiln_program *program) {
    kiln_map listed = {.arena = kiln_scratch()};
    KILN_EACH (item, &program->buffers) {
        kiln_dim size = (*item)->bytes;
        if ((*item)->kind != KILN_BUFFER_ARENA || kiln_dim_is_constant(size)) continue;
        void **slot = kiln_map_slot(&listed, (const void *)&size, sizeof(void *));
        if (!*slot) KILN_PUSH(context->arena, &context->arena_sizes, size);
        *slot = context;
    }
}

kiln_status kiln_context_create(kiln_engine *engine, kiln_context **context, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(context);
    *context = NULL;
    KILN_REQUIRE(engine);
    kiln_collect_contexts();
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
    fresh->late = KILN_NEW(arena, kiln_dynamic_buffer, program->buffers.count);
    fresh->late_arenas = kiln_find_late_arenas(arena, program, engine->device);
    list_inputs(fresh, engine->plan.graph);
    list_outputs(fresh, engine->plan.graph);
    match_buffers(fresh, program);
    list_arena_sizes(fresh, program);
    fresh->queue = device->ops->open_queue(engine->executable, arena, &fresh->own_stream);
    if (device->ops->create_fence) {
        fresh->uploaded = device->ops->create_fence(device, arena);
        fresh->ended = device->ops->create_fence(device, arena);
    }
    kiln_create_seed(fresh);
    kiln_create_fault_records(fresh);
    kiln_create_plugin_states(fresh);
    kiln_engine_retain(engine);
    kiln_arena_adopt(NULL, arena);
    *context = fresh;
    return kiln_guard_leave();
}

void kiln_context_release(kiln_context *context) {
    kiln_collect_contexts();
    if (context) kiln_abandon_context(context);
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

void kiln_check_signature(const kiln_input *input, const kiln_tensor *tensor) {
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

static bool same_shape(const kiln_tensor *a, const kiln_tensor *b) {
    return a->dtype == b->dtype && a->rank == b->rank &&
           !memcmp(a->shape, b->shape, (size_t)a->rank * sizeof(int64_t));
}

static void set_input(kiln_context *context, kiln_input *input, const kiln_tensor *tensor) {
    if (input->is_owned)
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "the session keeps input \"%s\"; change it with kiln_session_set_state",
                   input->port->name);
    check_memory(tensor->memory, input->port->name);
    if (!input->tensor.dtype || !same_shape(&input->tensor, tensor)) {
        kiln_check_signature(input, tensor);
        input->bytes = kiln_tensor_bytes(tensor);
        context->placement = NULL;
    }
    input->tensor = *tensor;
    if (context->has_late_sizes) context->placement = NULL;
}

static void leave_out(kiln_context *context, kiln_input *input) {
    kiln_tensor before = input->tensor;
    if (!input->is_owned) unset_input(input);
    if (!same_shape(&before, &input->tensor) || context->has_late_sizes) context->placement = NULL;
}

static void set_output(kiln_output *output, void *data, size_t capacity, kiln_memory memory) {
    if (output->is_owned && data)
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "the session keeps output \"%s\"; read it with kiln_session_get_state",
                   output->port->name);
    if (output->is_owned) return;
    check_memory(memory, output->port->name);
    output->tensor.data = output->destination = data;
    output->tensor.memory = memory;
    output->capacity = data ? capacity : 0;
}

kiln_status kiln_context_set_input(kiln_context *context, const char *name,
                                   const kiln_tensor *tensor, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(context);
    KILN_REQUIRE(name);
    KILN_REQUIRE(tensor);
    kiln_input *input = find_input(context, name);
    if (!tensor->dtype && (input->port->present || input->port->fallback))
        leave_out(context, input);
    else
        set_input(context, input, tensor);
    return kiln_guard_leave();
}

kiln_status kiln_context_set_output(kiln_context *context, const char *name, void *data,
                                    size_t capacity, kiln_memory memory, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(context);
    KILN_REQUIRE(name);
    set_output(find_output(context, name), data, capacity, memory);
    return kiln_guard_leave();
}

static void check_count(const char *kind, const void *tensors, size_t given, size_t wanted) {
    if (given != wanted || (given && !tensors))
        kiln_raise(KILN_ERROR_ARGUMENT, "the model has %zu %s%s, but %zu tensors were given",
                   wanted, kind, wanted == 1 ? "" : "s", tensors ? given : 0);
}

static size_t capacity_of(const kiln_output *output, const kiln_tensor *given) {
    bool fits =
        given->dtype == output->tensor.dtype && given->rank >= 0 && given->rank <= KILN_MAX_RANK;
    for (int axis = 0; fits && axis < given->rank; axis++) fits = given->shape[axis] >= 0;
    if (!fits)
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "the tensor for output \"%s\" must be %s, with no open size", output->port->name,
                   kiln_dtype_name(output->tensor.dtype));
    return kiln_tensor_bytes(given);
}

kiln_status kiln_context_bind(kiln_context *context, const kiln_tensor *inputs, size_t input_count,
                              const kiln_tensor *outputs, size_t output_count, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(context);
    size_t wanted = context->inputs.count;
    while (wanted > input_count && context->inputs.items[wanted - 1].port->fallback) wanted--;
    check_count("input", inputs, input_count, wanted);
    if (output_count) check_count("output", outputs, output_count, context->outputs.count);
    for (size_t i = 0; i < context->inputs.count; i++) {
        if (i < input_count && inputs[i].dtype)
            set_input(context, &context->inputs.items[i], &inputs[i]);
        else
            leave_out(context, &context->inputs.items[i]);
    }
    for (size_t i = 0; i < output_count; i++) {
        kiln_output *output = &context->outputs.items[i];
        const kiln_tensor *given = &outputs[i];
        set_output(output, given->data, given->data ? capacity_of(output, given) : 0,
                   given->memory);
    }
    return kiln_guard_leave();
}

kiln_status kiln_context_get_outputs(kiln_context *context, kiln_tensor *outputs, size_t count,
                                     kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(context);
    check_count("output", outputs, count, context->outputs.count);
    kiln_accept_shapes(context);
    for (size_t i = 0; i < count; i++)
        outputs[i] = kiln_as_given(context, &context->outputs.items[i]);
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
    *tensor = kiln_as_given(context, output);
    return kiln_guard_leave();
}

kiln_status kiln_context_output_bound(kiln_context *context, const char *name, size_t *size,
                                      kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(context);
    KILN_REQUIRE(name);
    KILN_REQUIRE(size);
    const kiln_output *output = find_output(context, name);
    kiln_accept_shapes(context);
    double elements = 1;
    for (int axis = 0; axis < output->tensor.rank; axis++) {
        kiln_dim dim = output->value->shape.dim[axis];
        elements *=
            (double)(kiln_dim_is_late(dim) ? kiln_dim_highest(dim) : output->tensor.shape[axis]);
    }
    *size = (size_t)(elements < INT32_MAX ? elements : INT32_MAX) *
            kiln_dtype_size(output->tensor.dtype);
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
    context->lent_arena = (kiln_dynamic_buffer){NULL, data, size};
    if (data) kiln_retire(context, &context->own_arena);
    return kiln_guard_leave();
}
