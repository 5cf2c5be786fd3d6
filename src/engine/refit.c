#include "engine/refit.h"

#include "base/dtype.h"
#include "engine/kept_network.h"

#include <inttypes.h>

static void set_option(kiln_config *config, const char *key, const char *value) {
    kiln_error error;
    if (kiln_config_set(config, key, value, &error)) kiln_raise(error.code, "%s", error.message);
}

static void inherit_fixed_value(kiln_config *config, const kiln_port *port, kiln_dtype dtype) {
    kiln_text text = {.arena = config->arena};
    for (int64_t i = 0; i < (int64_t)(port->fixed->size / kiln_dtype_size(dtype)); i++)
        if (kiln_dtype_is_float(dtype))
            kiln_append(&text, "%s%.17g", i ? "," : "",
                        kiln_load_float(dtype, port->fixed->data, i));
        else
            kiln_append(&text, "%s%" PRId64, i ? "," : "",
                        kiln_load_int(dtype, port->fixed->data, i));
    KILN_PUSH(config->arena, &config->fixed_inputs, {port->name, kiln_text_string(&text)});
}

static void inherit_named_sizes(kiln_config *config, const kiln_shape *shape) {
    for (int axis = 0; axis < shape->rank; axis++) {
        int index = kiln_dim_symbol_index(shape->dim[axis]);
        if (index < 0) continue;
        const kiln_symbol *size = kiln_symbol_at(kiln_dims_of(shape->dim[axis]), (size_t)index);
        bool is_wanted = size->max < INT32_MAX;
        KILN_EACH (known, &config->sizes) is_wanted &= strcmp(known->input, size->name) != 0;
        if (is_wanted)
            KILN_PUSH(config->arena, &config->sizes,
                      {size->name, 1, {{size->min}, {size->usual}, {size->max}}});
    }
}

static void inherit_inputs(kiln_config *config, const kiln_graph *graph) {
    memset(&config->shapes, 0, sizeof config->shapes);
    memset(&config->fixed_inputs, 0, sizeof config->fixed_inputs);
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const kiln_port *port = &graph->inputs.items[i];
        const kiln_value *value = graph->body.params.items[i];
        KILN_EACH (range, &port->ranges)
            KILN_PUSH(config->arena, &config->shapes, {port->name, value->shape.rank, *range});
        if (port->fixed) inherit_fixed_value(config, port, value->dtype);
        if (!port->ranges.count) inherit_named_sizes(config, &value->shape);
    }
    memset(&config->states, 0, sizeof config->states);
    KILN_EACH (state, &graph->states)
        KILN_PUSH(
            config->arena, &config->states,
            {graph->inputs.items[state->input].name, graph->outputs.items[state->output].name});
}

kiln_config kiln_refit_config(const kiln_engine *earlier, const kiln_config *given) {
    kiln_config config = *given;
    config.arena = kiln_scratch();
    config.optimization_level = 0;
    if (config.device == KILN_DEVICE_AUTO) set_option(&config, "device", earlier->device->id);
    set_option(&config, "precision", earlier->plan.precision);
    if (earlier->plan.graph->uses_sparsity && config.sparsity == KILN_SPARSITY_DISABLE)
        config.sparsity = KILN_SPARSITY_ENABLE;
    inherit_inputs(&config, earlier->plan.graph);
    kiln_recall_options(earlier, &config);
    memset(&config.targets, 0, sizeof config.targets);
    KILN_EACH (program, &earlier->plan.programs)
        if (strcmp((*program)->target, "cpu") != 0)
            set_option(&config, "target", (*program)->target);
    return config;
}

void kiln_check_same_network(const kiln_graph *earlier, const kiln_graph *graph) {
    bool same = earlier->sources.count == graph->sources.count;
    for (size_t i = 0; same && i < graph->sources.count; i++)
        same = !strcmp(earlier->sources.items[i]->type, graph->sources.items[i]->type);
    if (!same)
        kiln_raise(KILN_ERROR_ARGUMENT, "the model differs from the engine's by more than its "
                                        "weights, so it cannot be refitted; build it afresh");
}
