#include "runtime/engine.h"

#include "runtime/capture.h"
#include "runtime/weights.h"

kiln_engine *kiln_engine_create(kiln_arena *parent) {
    kiln_collect_contexts();
    kiln_arena *arena = kiln_arena_create(parent);
    kiln_engine *engine = KILN_NEW(arena, kiln_engine, 1);
    engine->arena = engine->inputs.arena = engine->outputs.arena = arena;
    engine->references = 1;
    return engine;
}

static void list_kernels(kiln_engine *engine) {
    const kiln_program *program = engine->program;
    kiln_kernel_info *info = engine->kernels =
        KILN_NEW(engine->arena, kiln_kernel_info, program->layers.count);
    KILN_EACH (layer, &program->layers) {
        kiln_text name = {.arena = engine->arena};
        for (size_t i = 0; i < layer->origin.count; i++)
            kiln_append(&name, "%s%s", i ? " + " : "", layer->origin.items[i]->name);
        *info++ = (kiln_kernel_info){name.length ? name.data : layer->operations, layer->operations,
                                     layer->tactic, layer->precision};
    }
}

void kiln_engine_start(kiln_engine *engine, const kiln_program *program) {
    kiln_device *device = engine->device;
    engine->program = program;
    KILN_EACH (port, &engine->plan.graph->inputs) kiln_map_put(&engine->inputs, port->name, port);
    KILN_EACH (port, &engine->plan.graph->outputs) kiln_map_put(&engine->outputs, port->name, port);
    list_kernels(engine);
    kiln_arena *visit = kiln_arena_create(kiln_scratch());
    device->ops->enter(device, visit);
    engine->executable = device->ops->load(device, engine->arena, program);
    engine->weights = kiln_place_weights(engine->arena, device, program);
    kiln_arena_destroy(visit);
}

kiln_engine *kiln_engine_publish(kiln_engine *engine) {
    kiln_arena_adopt(NULL, engine->arena);
    return engine;
}

kiln_engine *kiln_engine_retain(kiln_engine *engine) {
    engine->references++;
    return engine;
}

void kiln_engine_release(kiln_engine *engine) {
    if (engine && --engine->references == 0) kiln_arena_destroy(engine->arena);
}

const char *kiln_engine_device(const kiln_engine *engine) { return engine->device->id; }
const char *kiln_engine_device_name(const kiln_engine *engine) {
    return engine->device->target->processor;
}

const char *kiln_engine_target(const kiln_engine *engine, size_t index) {
    return index < engine->plan.programs.count ? engine->plan.programs.items[index]->target : NULL;
}

kiln_tensor kiln_signature(const kiln_value *value) {
    kiln_tensor tensor = {value->dtype, value->shape.rank};
    for (int axis = 0; axis < tensor.rank; axis++) {
        kiln_dim dim = value->shape.dim[axis];
        tensor.shape[axis] = kiln_dim_is_constant(dim) ? kiln_dim_usual(dim) : -1;
    }
    return tensor;
}

const char *kiln_engine_input(const kiln_engine *engine, size_t index, kiln_tensor *signature) {
    const kiln_graph *graph = engine->plan.graph;
    if (index >= graph->inputs.count || graph->inputs.items[index].fallback) return NULL;
    const kiln_port *port = &graph->inputs.items[index];
    if (signature) *signature = kiln_signature(graph->body.params.items[index]);
    if (signature && port->fixed) signature->data = (void *)port->fixed->data;
    return port->name;
}

const char *kiln_engine_output(const kiln_engine *engine, size_t index, kiln_tensor *signature) {
    const kiln_graph *graph = engine->plan.graph;
    if (index >= graph->outputs.count) return NULL;
    if (signature) *signature = kiln_signature(graph->body.results.items[index]);
    return graph->outputs.items[index].name;
}

static uint32_t flags_of(const kiln_port *port) {
    return port->flags | (port->present ? KILN_PORT_OPTIONAL : 0) |
           (port->rank ? KILN_PORT_RANK_VARIES : 0);
}

uint32_t kiln_engine_input_flags(const kiln_engine *engine, size_t index) {
    const kiln_graph *graph = engine->plan.graph;
    return index < graph->inputs.count ? flags_of(&graph->inputs.items[index]) : 0;
}

uint32_t kiln_engine_output_flags(const kiln_engine *engine, size_t index) {
    const kiln_graph *graph = engine->plan.graph;
    return index < graph->outputs.count ? flags_of(&graph->outputs.items[index]) : 0;
}

const char *kiln_engine_default(const kiln_engine *engine, size_t index, kiln_tensor *value) {
    KILN_EACH (port, &engine->plan.graph->inputs) {
        if (!port->fallback || index--) continue;
        if (value) *value = *port->fallback;
        return port->name;
    }
    return NULL;
}

const kiln_range *kiln_port_range(const kiln_port *port, size_t profile) {
    size_t count = port->ranges.count;
    return count ? &port->ranges.items[profile < count ? profile : count - 1] : NULL;
}

size_t kiln_profile_count(const kiln_graph *graph) {
    size_t count = 1;
    KILN_EACH (port, &graph->inputs)
        if (port->ranges.count > count) count = port->ranges.count;
    return count;
}

int32_t kiln_engine_input_range(const kiln_engine *engine, size_t index, size_t profile,
                                int64_t *min, int64_t *opt, int64_t *max) {
    const kiln_graph *graph = engine->plan.graph;
    kiln_tensor signature;
    if (!kiln_engine_input(engine, index, &signature) || profile >= kiln_profile_count(graph))
        return 0;
    const kiln_range *range = kiln_port_range(&graph->inputs.items[index], profile);
    size_t bytes = (size_t)signature.rank * sizeof *min;
    if (min) memcpy(min, range ? range->min : signature.shape, bytes);
    for (int axis = 0; opt && axis < signature.rank; axis++)
        opt[axis] = range ? range->opt[axis]
                          : kiln_dim_usual(graph->body.params.items[index]->shape.dim[axis]);
    if (max) memcpy(max, range ? range->max : signature.shape, bytes);
    return 1;
}

const kiln_kernel_info *kiln_engine_kernel(const kiln_engine *engine, size_t index) {
    return index < engine->program->layers.count ? &engine->kernels[index] : NULL;
}

struct kiln_allocation {
    kiln_arena *arena;
    kiln_engine *engine;
};

kiln_status kiln_allocation_create(kiln_engine *engine, size_t size, kiln_allocation **allocation,
                                   void **data, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(allocation);
    *allocation = NULL;
    KILN_REQUIRE(engine);
    KILN_REQUIRE(data);
    kiln_device *device = engine->device;
    device->ops->enter(device, kiln_scratch());
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    *data = device->ops->allocate(device, arena, size);
    *allocation = KILN_NEW(arena, kiln_allocation, 1);
    **allocation = (kiln_allocation){arena, kiln_engine_retain(engine)};
    kiln_arena_adopt(NULL, arena);
    return kiln_guard_leave();
}

void kiln_allocation_release(kiln_allocation *allocation) {
    if (!allocation) return;
    kiln_engine *engine = allocation->engine;
    kiln_arena_destroy(allocation->arena);
    kiln_engine_release(engine);
}

kiln_status kiln_engine_copy(const kiln_engine *engine, void *to, const void *from, size_t size,
                             void *stream, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(engine);
    if (size) KILN_REQUIRE(to), KILN_REQUIRE(from);
    kiln_device *device = engine->device;
    device->ops->enter(device, kiln_scratch());
    device->ops->copy(device, KILN_COPY_ON_DEVICE, to, from, size, stream);
    device->ops->wait(device, stream);
    return kiln_guard_leave();
}

kiln_status kiln_engine_record_event(const kiln_engine *engine, void *event, void *stream,
                                     kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(engine);
    KILN_REQUIRE(event);
    kiln_device *device = engine->device;
    device->ops->enter(device, kiln_scratch());
    if (device->ops->record) device->ops->record(device, event, stream);
    return kiln_guard_leave();
}
