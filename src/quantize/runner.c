#include "quantize/runner.h"

#include "builder/compile.h"
#include "runtime/context.h"
#include "runtime/plugins.h"

static void release_engine(void *engine) { kiln_engine_release(engine); }
static void release_context(void *context) { kiln_context_release(context); }

kiln_runner kiln_runner_start(kiln_arena *arena, const kiln_graph *graph, kiln_device *device,
                              const kiln_config *config) {
    kiln_config untimed = *kiln_config_or_defaults(NULL);
    untimed.optimization_level = 0;
    untimed.threads = device->threads;

    kiln_engine *engine = kiln_engine_create(arena);
    kiln_graph *own = engine->plan.graph = kiln_graph_clone(engine->arena, graph);
    own->states.count = 0; /* samples give the state, and the outputs may be others */
    kiln_graph_prune(own);
    engine->device = device;
    kiln_arena *visit = kiln_arena_create(arena);
    device->ops->enter(device, visit);
    kiln_program *program = kiln_compile(engine->arena, own, device, &untimed, NULL);
    kiln_arena_destroy(visit);
    kiln_engine_start(engine, program);
    kiln_bind_plugins(engine, config);
    kiln_arena_defer(arena, release_engine, kiln_engine_publish(engine));

    kiln_runner runner = {own};
    kiln_error error;
    if (kiln_context_create(engine, &runner.context, &error))
        kiln_raise(error.code, "%s", error.message);
    kiln_arena_defer(arena, release_context, runner.context);
    runner.context->repeats_noise = true;
    return runner;
}

static kiln_status run(const kiln_runner *runner, const kiln_tensor *inputs, kiln_tensor *outputs,
                       kiln_error *error) {
    const kiln_graph *graph = runner->graph;
    kiln_context *context = runner->context;
    kiln_status status = KILN_OK;
    for (size_t i = 0; i < graph->inputs.count && !status; i++)
        status = kiln_context_set_input(context, graph->inputs.items[i].name, &inputs[i], error);
    if (!status) status = kiln_context_run(context, error);
    for (size_t i = 0; i < graph->outputs.count && !status; i++)
        status = kiln_context_get_output(context, graph->outputs.items[i].name, &outputs[i], error);
    return status;
}

void kiln_runner_run(const kiln_runner *runner, const kiln_tensor *inputs, kiln_tensor *outputs,
                     const char *what) {
    kiln_error error;
    if (run(runner, inputs, outputs, &error)) kiln_raise(error.code, "%s: %s", what, error.message);
}

bool kiln_runner_survives(const kiln_runner *runner, const kiln_tensor *inputs,
                          kiln_tensor *outputs, const char *what) {
    kiln_error error;
    kiln_status status = run(runner, inputs, outputs, &error);
    if (status && status != KILN_ERROR_DATA) kiln_raise(status, "%s: %s", what, error.message);
    return !status;
}
