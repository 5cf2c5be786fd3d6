#include "runtime/plugins.h"

#include "config/config.h"
#include "config/plugins.h"

#include <stdlib.h>

struct kiln_plugin_state {
    const kiln_plugin *table;
    kiln_plugin_call call;
    kiln_tensor *tensors; /* the inputs, then the outputs */
};

static const char *source_plugin_in(const kiln_region *region) {
    KILN_EACH (item, &region->nodes) {
        const kiln_node *node = *item;
        if (node->op == KILN_OP_PLUGIN && *node->attrs.plugin.source)
            return node->attrs.plugin.name;
        for (size_t i = 0; i < KILN_COUNT(node->regions) && node->regions[i]; i++) {
            const char *name = source_plugin_in(node->regions[i]);
            if (name) return name;
        }
    }
    return NULL;
}

const char *kiln_first_source_plugin(const kiln_graph *graph) {
    return source_plugin_in(&graph->body);
}

static const char *node_of(const kiln_engine *engine, const kiln_launch *launch) {
    return kiln_origin_describe(kiln_scratch(),
                                engine->program->layers.items[launch->layer].origin);
}

static const kiln_plugin *find_table(const kiln_engine *engine, const kiln_config *config,
                                     const kiln_launch *launch) {
    bool calls_cuda = engine->device->target->backend == KILN_BACKEND_CUDA;
    const char *source_plugin = calls_cuda ? NULL : kiln_first_source_plugin(engine->plan.graph);
    const kiln_plugin_entry *entry = kiln_find_plugin(config, launch->plugin);
    bool runs_here = entry && (calls_cuda ? entry->table.run_cuda : entry->table.run_cpu);
    if (!runs_here && !calls_cuda && config->targets.count)
        return NULL; /* it is built to be saved */
    if (source_plugin)
        kiln_raise(KILN_ERROR_UNSUPPORTED, "the plugin \"%s\" is CUDA source, so it needs a GPU",
                   source_plugin);
    if (!entry || entry->source)
        kiln_raise(
            KILN_ERROR_UNSUPPORTED,
            "%s needs the plugin \"%s\"; name its library with --plugin, or register its creator",
            node_of(engine, launch), launch->plugin);
    if (!runs_here)
        kiln_raise(KILN_ERROR_UNSUPPORTED,
                   "%s: the plugin \"%s\" has no %s; choose the other device",
                   node_of(engine, launch), launch->plugin, calls_cuda ? "run_cuda" : "run_cpu");
    return kiln_copy(engine->arena, &entry->table, 1, sizeof entry->table);
}

void kiln_bind_plugins(kiln_engine *engine, const kiln_config *config) {
    const kiln_program *program = engine->program;
    const kiln_plugin **tables = NULL;
    KILN_EACH (launch, &program->launches) {
        if (!launch->plugin) continue;
        if (!tables) tables = KILN_NEW(engine->arena, const kiln_plugin *, program->launches.count);
        tables[launch - program->launches.items] = find_table(engine, config, launch);
    }
    engine->plugins = tables;
}

static void check(const kiln_context *context, const kiln_launch *launch, const char *failure) {
    if (failure)
        kiln_raise(KILN_ERROR_ARGUMENT, "%s: its plugin failed: %s",
                   node_of(context->engine, launch), failure);
}

static void destroy_state(void *resource) {
    const kiln_plugin_state *state = resource;
    if (state->table->destroy) state->table->destroy(state->call.state);
}

static void create_state(kiln_context *context, const kiln_launch *launch,
                         kiln_plugin_state *state) {
    const char *digits = launch->plugin_fields;
    size_t size = strlen(digits) / 2;
    unsigned char *fields = kiln_alloc(context->arena, size, 1);
    for (size_t i = 0; i < size; i++)
        fields[i] = (unsigned char)strtol((char[]){digits[2 * i], digits[2 * i + 1], 0}, NULL, 16);
    state->call = (kiln_plugin_call){fields, size};
    state->tensors = KILN_NEW(context->arena, kiln_tensor, launch->arguments.count / 3);
    const kiln_plugin *table = state->table;
    if (!table->create && !table->attach) return;
    void **made = &state->call.state;
    check(context, launch,
          table->attach ? table->attach(table->user, fields, size, made)
                        : table->create(fields, size, made));
    kiln_arena_defer(context->arena, destroy_state, state);
}

void kiln_create_plugin_states(kiln_context *context) {
    const kiln_engine *engine = context->engine;
    const kiln_program *program = engine->program;
    KILN_EACH (launch, &program->launches) {
        if (!launch->plugin) continue;
        size_t index = (size_t)(launch - program->launches.items);
        if (!engine->plugins || !engine->plugins[index])
            kiln_raise(KILN_ERROR_UNSUPPORTED, "%s: the plugin \"%s\" cannot run on %s",
                       node_of(engine, launch), launch->plugin, engine->device->id);
        if (!context->plugins)
            context->plugins =
                KILN_NEW(context->arena, kiln_plugin_state *, program->launches.count);
        context->plugins[index] = KILN_NEW(context->arena, kiln_plugin_state, 1);
        context->plugins[index]->table = engine->plugins[index];
        create_state(context, launch, context->plugins[index]);
    }
}

typedef struct {
    const kiln_context *context;
    const kiln_argument *next, *end;
} cursor;

static int64_t next_size(cursor *at) {
    KILN_ASSERT(at->next < at->end && at->next->size);
    return kiln_dim_eval(at->next++->size, at->context->symbols);
}

static void *next_address(cursor *at) {
    KILN_ASSERT(at->next < at->end && at->next->address.buffer);
    kiln_address address = at->next++->address;
    return at->context->buffers[address.buffer->id] +
           kiln_dim_eval(address.offset, at->context->symbols);
}

void kiln_call_plugin(kiln_context *context, uint32_t launch_index) {
    const kiln_launch *launch = &context->engine->program->launches.items[launch_index];
    if (launch->when && !kiln_dim_eval(launch->when, context->symbols)) return;
    kiln_plugin_state *state = context->plugins[launch_index];
    kiln_plugin_call *call = &state->call;
    cursor at = {context, launch->arguments.items,
                 launch->arguments.items + launch->arguments.count};
    call->input_count = (size_t)next_size(&at);
    call->workspace = next_address(&at);
    size_t count = 0;
    while (at.next < at.end) {
        kiln_tensor tensor = {.data = next_address(&at), .memory = KILN_MEMORY_DEVICE};
        tensor.dtype = (kiln_dtype)next_size(&at);
        tensor.rank = (int32_t)next_size(&at);
        KILN_ASSERT(tensor.rank <= KILN_MAX_RANK);
        for (int axis = 0; axis < tensor.rank; axis++) tensor.shape[axis] = next_size(&at);
        state->tensors[count++] = tensor;
    }
    call->inputs = state->tensors;
    call->outputs = state->tensors + call->input_count;
    call->output_count = count - call->input_count;
    call->stream = context->frame.stream;
    check(context, launch,
          context->device->target->backend == KILN_BACKEND_CUDA ? state->table->run_cuda(call)
                                                                : state->table->run_cpu(call));
}
