#include "lower/plugins/plugin.h"

#include "config/plugins.h"
#include "lower/lowering.h"

/* A raise must not unwind through the plugin's frames, so each callback has a guard of its own. */
typedef struct {
    kiln_plugin_node node; /* first, so that callbacks can find the rest */
    kiln_graph *graph;
    kiln_text fields;
    kiln_error failure;
} describing;

static kiln_status make_constant(describing *self, int64_t value, kiln_extent *result) {
    KILN_GUARD(&self->failure);
    *result = kiln_dim_constant(self->graph->dims, value);
    return kiln_guard_leave();
}

static kiln_extent constant(kiln_plugin_node *node, int64_t value) {
    kiln_extent result = NULL;
    make_constant((describing *)node, value, &result);
    return result;
}

static kiln_status apply(describing *self, size_t op, kiln_extent a, kiln_extent b,
                         kiln_extent *result) {
    static kiln_dim (*const operations[])(kiln_dim, kiln_dim) = {
        kiln_dim_add, kiln_dim_sub, kiln_dim_mul, kiln_dim_div, kiln_dim_min, kiln_dim_max};
    KILN_GUARD(&self->failure);
    if (op >= KILN_COUNT(operations) || !a || !b)
        kiln_raise(KILN_ERROR_ARGUMENT, "`combine` needs a kiln_extent_op and two extents");
    *result = operations[op](a, b);
    return kiln_guard_leave();
}

static kiln_extent combine(kiln_plugin_node *node, kiln_extent_op op, kiln_extent a,
                           kiln_extent b) {
    kiln_extent result = NULL;
    apply((describing *)node, (size_t)op, a, b, &result);
    return result;
}

static int64_t fixed_size(kiln_extent extent) {
    return extent && kiln_dim_is_constant(extent) ? kiln_dim_usual(extent) : -1;
}

static kiln_status write_fields(describing *self, const unsigned char *fields, size_t size) {
    KILN_GUARD(&self->failure);
    self->fields = (kiln_text){.arena = self->graph->arena};
    for (size_t i = 0; i < size; i++) kiln_append(&self->fields, "%02x", fields[i]);
    return kiln_guard_leave();
}

static void save_fields(kiln_plugin_node *node, const void *fields, size_t size) {
    write_fields((describing *)node, fields, size);
}

static kiln_dim_span flatten_outputs(kiln_call *c, const kiln_plugin_tensor *outputs) {
    kiln_arena *arena = c->b->graph->arena;
    KILN_LIST(kiln_dim) list = {0};
    for (size_t i = 0; i < c->out_count; i++) {
        const kiln_plugin_tensor *output = &outputs[i];
        bool whole =
            kiln_dtype_size(output->dtype) && output->rank >= 0 && output->rank <= KILN_MAX_RANK;
        for (int axis = 0; whole && axis < output->rank; axis++) whole = output->shape[axis];
        if (!whole) kiln_invalid(c, "its plugin gives no type and shape for output %zu", i);
        KILN_PUSH(arena, &list, kiln_size(c->b, output->dtype));
        KILN_PUSH(arena, &list, kiln_size(c->b, output->rank));
        for (int axis = 0; axis < output->rank; axis++) {
            kiln_require_at_most(c->b, kiln_size(c->b, 0), output->shape[axis],
                                 "the plugin's output must have no negative size");
            KILN_PUSH(arena, &list, output->shape[axis]);
        }
    }
    return (kiln_dim_span){list.count, list.items};
}

static kiln_value *lower_plugin(kiln_call *c) {
    const kiln_plugin_entry *plugin =
        kiln_match_plugin(c->arena, c->scope->lowering->config, c->layer);
    kiln_graph *graph = c->b->graph;
    kiln_value **in = KILN_NEW(c->arena, kiln_value *, c->in_count + c->out_count);
    kiln_value **out = in + c->in_count;
    kiln_plugin_tensor *tensors =
        KILN_NEW(c->arena, kiln_plugin_tensor, c->in_count + c->out_count);
    for (size_t i = 0; i < c->in_count; i++) {
        in[i] = kiln_optional_input(c, i);
        if (!in[i]) in[i] = kiln_constant(c->b, &(kiln_tensor){KILN_FLOAT32, 1, {0}, ""});
        tensors[i] = (kiln_plugin_tensor){in[i]->dtype, in[i]->shape.rank};
        memcpy(tensors[i].shape, in[i]->shape.dim, sizeof tensors[i].shape);
    }
    describing self = {{c->layer, tensors, tensors + c->in_count, NULL, constant, combine,
                        fixed_size, save_fields},
                       graph};
    kiln_attrs attrs = {
        .plugin = {kiln_format(graph->arena, "%s", plugin->identity), .source = ""}};
    const char *refusal = NULL;
    if (plugin->source)
        attrs.plugin.source = kiln_describe_source_plugin(graph->arena, plugin, &self.node);
    else
        refusal = plugin->table.describe(&self.node);
    if (self.failure.code) kiln_reject(c->b, self.failure.code, "%s", self.failure.message);
    if (refusal) kiln_invalid(c, "its plugin refuses it: %s", refusal);

    attrs.plugin.fields = kiln_text_string(&self.fields);
    attrs.plugin.outputs = flatten_outputs(c, tensors + c->in_count);
    attrs.plugin.workspace =
        self.node.workspace_bytes ? self.node.workspace_bytes : kiln_size(c->b, 0);
    kiln_add_node(c->b, KILN_OP_PLUGIN, &attrs, in, c->in_count, out);
    for (size_t i = 0; i < c->out_count; i++) c->out[i].tensor = out[i];
    return NULL;
}

const kiln_operator *kiln_plugin_operator(kiln_arena *arena, const kiln_config *config,
                                          const kiln_network_layer *layer) {
    static const kiln_operator supplied = {"plugin", lower_plugin};
    if (kiln_match_plugin(arena, config, layer)) return &supplied;
    for (const kiln_operator *stock = kiln_stock_plugins; stock->type; stock++)
        if (!strcmp(stock->type, layer->type)) return stock;
    return NULL;
}
