/* An engine as JSON. Sizes that depend on the inputs are given for their usual shapes. */
#include "base/json.h"
#include "runtime/engine.h"
#include "runtime/layout.h"
#include "runtime/plugins.h"

struct kiln_description {
    kiln_arena *arena;
    const char *json;
};

static void write_sizes(kiln_json *json, const char *key, const int64_t *sizes, int rank) {
    kiln_json_open(json, key, '[');
    for (int axis = 0; axis < rank; axis++) kiln_json_int(json, NULL, sizes[axis]);
    kiln_json_close(json, ']');
}

static void write_port(kiln_json *json, const kiln_port *port, const kiln_value *value) {
    kiln_tensor signature = kiln_signature(value);
    kiln_json_open(json, NULL, '{');
    kiln_json_string(json, "name", port->name);
    kiln_json_string(json, "dtype", kiln_dtype_name(value->dtype));
    write_sizes(json, "shape", signature.shape, signature.rank);
    int64_t usual[KILN_MAX_RANK];
    for (int axis = 0; axis < signature.rank; axis++)
        usual[axis] = kiln_dim_usual(value->shape.dim[axis]);
    write_sizes(json, "usual", usual, signature.rank);
    kiln_json_open(json, "dimensions", '[');
    for (int axis = 0; axis < signature.rank; axis++) {
        kiln_text text = {.arena = kiln_scratch()};
        kiln_dim_print(&text, value->shape.dim[axis]);
        kiln_json_string(json, NULL, text.data);
    }
    kiln_json_close(json, ']');
    if (port->fixed) kiln_json_bool(json, "fixed", true);
    if (port->fallback) kiln_json_bool(json, "has_default", true);
    if (port->present) kiln_json_bool(json, "optional", true);
    if (port->rank) kiln_json_bool(json, "rank_varies", true);
    if (port->flags) kiln_json_bool(json, "in_sequence", true);
    if (port->ranges.count) kiln_json_open(json, "profiles", '[');
    KILN_EACH (range, &port->ranges) {
        kiln_json_open(json, NULL, '{');
        write_sizes(json, "min", range->min, signature.rank);
        write_sizes(json, "opt", range->opt, signature.rank);
        write_sizes(json, "max", range->max, signature.rank);
        kiln_json_close(json, '}');
    }
    if (port->ranges.count) kiln_json_close(json, ']');
    kiln_json_close(json, '}');
}

static void write_ports(kiln_json *json, const char *key, const kiln_port *ports,
                        const kiln_values *values) {
    kiln_json_open(json, key, '[');
    for (size_t i = 0; i < values->count; i++) write_port(json, &ports[i], values->items[i]);
    kiln_json_close(json, ']');
}

static void write_states(kiln_json *json, const kiln_graph *graph) {
    static const char *const kinds[] = {"replaced", "updated", "filled", "appended"};
    kiln_json_open(json, "state", '[');
    KILN_EACH (state, &graph->states) {
        kiln_json_open(json, NULL, '{');
        kiln_json_string(json, "input", graph->inputs.items[state->input].name);
        kiln_json_string(json, "output", graph->outputs.items[state->output].name);
        kiln_json_string(json, "kind", kinds[state->kind]);
        kiln_json_close(json, '}');
    }
    kiln_json_close(json, ']');
}

static void write_source(kiln_json *json, const kiln_source *source) {
    kiln_json_open(json, NULL, '{');
    kiln_json_string(json, "name", source->name);
    kiln_json_string(json, "type", source->type);
    kiln_json_close(json, '}');
}

typedef KILN_LIST(int64_t) id_list;

/* For each layer, the buffers that its launches touch. */
static id_list *buffers_by_layer(const kiln_program *program) {
    id_list *lists = KILN_NEW(kiln_scratch(), id_list, program->layers.count);
    const id_list **listed_in = KILN_NEW(kiln_scratch(), const id_list *, program->buffers.count);
    KILN_EACH (launch, &program->launches)
        KILN_EACH (argument, &launch->arguments) {
            const kiln_buffer *buffer = argument->address.buffer;
            if (!buffer || listed_in[buffer->id] == &lists[launch->layer]) continue;
            listed_in[buffer->id] = &lists[launch->layer];
            KILN_PUSH(kiln_scratch(), &lists[launch->layer], buffer->id);
        }
    return lists;
}

static void write_kernels(kiln_json *json, const kiln_engine *engine) {
    const kiln_program *program = engine->program;
    const id_list *buffers = buffers_by_layer(program);
    kiln_json_open(json, "kernels", '[');
    for (size_t i = 0; i < program->layers.count; i++) {
        const kiln_layer *layer = &program->layers.items[i];
        kiln_json_open(json, NULL, '{');
        kiln_json_string(json, "name", engine->kernels[i].name);
        kiln_json_open(json, "layers", '[');
        for (size_t j = 0; j < layer->origin.count; j++) write_source(json, layer->origin.items[j]);
        kiln_json_close(json, ']');
        kiln_json_string(json, "operations", layer->operations);
        kiln_json_string(json, "tactic", layer->tactic);
        kiln_json_string(json, "precision", kiln_dtype_name(layer->precision));
        kiln_json_int(json, "flops", layer->flops ? kiln_dim_usual(layer->flops) : 0);
        kiln_json_int(json, "bytes", layer->bytes ? kiln_dim_usual(layer->bytes) : 0);
        if (layer->tuned_us > 0) kiln_json_float(json, "tuned_us", layer->tuned_us);
        kiln_json_open(json, "reads_from", '[');
        KILN_EACH (source, &layer->reads_from) kiln_json_int(json, NULL, *source);
        kiln_json_close(json, ']');
        write_sizes(json, "buffers", buffers[i].items, (int)buffers[i].count);
        kiln_json_close(json, '}');
    }
    kiln_json_close(json, ']');
}

static void write_folded_layers(kiln_json *json, const kiln_engine *engine) {
    kiln_map running = {.arena = kiln_scratch()};
    KILN_EACH (layer, &engine->program->layers)
        for (size_t i = 0; i < layer->origin.count; i++)
            kiln_map_put(&running, layer->origin.items[i]->name, layer);
    kiln_json_open(json, "folded_layers", '[');
    KILN_EACH (source, &engine->plan.graph->sources)
        if (!kiln_map_get(&running, (*source)->name)) write_source(json, *source);
    kiln_json_close(json, ']');
}

static int64_t layer_at(const kiln_program *program, size_t launch) {
    size_t count = program->launches.count;
    return count ? program->launches.items[launch < count ? launch : count - 1].layer : 0;
}

static void write_memory(kiln_json *json, const kiln_engine *engine) {
    static const char *const kinds[] = {"input", "output", "weight", "arena", "late"};
    const kiln_program *program = engine->program;
    const kiln_graph *graph = engine->plan.graph;
    size_t symbol_count = kiln_symbol_count(program->dims);
    int64_t *symbols = KILN_NEW(kiln_scratch(), int64_t, symbol_count);
    for (size_t i = 0; i < symbol_count; i++) symbols[i] = kiln_symbol_at(program->dims, i)->usual;
    int64_t *offsets = KILN_NEW(kiln_scratch(), int64_t, program->buffers.count), weight_bytes = 0;
    kiln_json_int(json, "arena_bytes", kiln_lay_out_arena(program, symbols, offsets));
    kiln_json_open(json, "buffers", '[');
    KILN_EACH (item, &program->buffers) {
        const kiln_buffer *buffer = *item;
        int64_t bytes = buffer->bytes ? kiln_dim_usual(buffer->bytes) : 0;
        kiln_json_open(json, NULL, '{');
        kiln_json_string(json, "kind", kinds[buffer->kind]);
        kiln_json_int(json, "bytes", bytes);
        if (buffer->kind == KILN_BUFFER_WEIGHT) weight_bytes += bytes;
        if (buffer->kind == KILN_BUFFER_INPUT)
            kiln_json_string(json, "name", graph->inputs.items[buffer->port].name);
        if (buffer->kind == KILN_BUFFER_OUTPUT)
            kiln_json_string(json, "name", graph->outputs.items[buffer->port].name);
        if (buffer->kind == KILN_BUFFER_ARENA) {
            kiln_json_int(json, "offset", offsets[buffer->id]);
            kiln_json_int(json, "first_kernel", layer_at(program, buffer->first_launch));
            kiln_json_int(json, "last_kernel", layer_at(program, buffer->last_launch));
        }
        kiln_json_close(json, '}');
    }
    kiln_json_close(json, ']');
    KILN_EACH (launch, &program->launches) weight_bytes += launch->closure_weight_bytes;
    kiln_json_int(json, "weight_bytes", weight_bytes);
}

static const char *write_engine(const kiln_engine *engine) {
    const kiln_graph *graph = engine->plan.graph;
    kiln_json json = {.text.arena = kiln_scratch()};
    kiln_json_open(&json, NULL, '{');
    kiln_json_string(&json, "version", kiln_version());
    kiln_json_string(&json, "device", engine->device->id);
    kiln_json_string(&json, "device_name", engine->device->target->processor);
    kiln_json_string(&json, "target", engine->program->target);
    kiln_json_open(&json, "targets", '[');
    KILN_EACH (program, &engine->plan.programs) kiln_json_string(&json, NULL, (*program)->target);
    kiln_json_close(&json, ']');
    kiln_json_string(&json, "precision", engine->plan.precision);
    kiln_json_bool(&json, "holds_plugin_source", kiln_first_source_plugin(graph));
    write_ports(&json, "inputs", graph->inputs.items, &graph->body.params);
    write_ports(&json, "outputs", graph->outputs.items, &graph->body.results);
    write_states(&json, graph);
    write_kernels(&json, engine);
    write_folded_layers(&json, engine);
    write_memory(&json, engine);
    kiln_json_open(&json, "metadata", '{');
    KILN_EACH (entry, &graph->metadata) kiln_json_string(&json, entry->key, entry->value);
    kiln_json_close(&json, '}');
    kiln_json_close(&json, '}');
    return json.text.data;
}

kiln_status kiln_engine_describe(const kiln_engine *engine, const char **json, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(engine);
    KILN_REQUIRE(json);
    if (!engine->description) {
        kiln_arena *arena = kiln_arena_create(kiln_scratch());
        kiln_description *fresh = KILN_NEW(arena, kiln_description, 1), *none = NULL;
        *fresh = (kiln_description){arena, kiln_format(arena, "%s", write_engine(engine))};
        /* Only the thread that wins this ever touches the engine's arena again. */
        if (atomic_compare_exchange_strong(&((kiln_engine *)engine)->description, &none, fresh))
            kiln_arena_adopt(engine->arena, arena);
    }
    *json = engine->description->json;
    return kiln_guard_leave();
}
