#include "lower/plugins/plugin.h"

#include "base/numbers.h"
#include "config/plugins.h"
#include "lower/formula.h"
#include "lower/lowering.h"
#include "lower/plugins/stock.h"

/* A raise must not unwind through the plugin's frames, so each callback has a guard of its own. */
typedef struct {
    kiln_plugin_node node; /* first, so that callbacks can find the rest */
    kiln_graph *graph;
    kiln_text fields;
    kiln_error failure;
    kiln_call *call;
    size_t (*size_outputs)[KILN_MAX_RANK]; /* by output and axis: 1 + the one that holds it, or 0 */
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

static kiln_dim ceil_quotient(kiln_dim a, kiln_dim b) {
    return kiln_dim_div(kiln_dim_plus(kiln_dim_add(a, b), -1), b);
}

static kiln_status apply(describing *self, size_t op, kiln_extent a, kiln_extent b,
                         kiln_extent *result) {
    static kiln_dim (*const operations[])(kiln_dim, kiln_dim) = {
        kiln_dim_add, kiln_dim_sub,  kiln_dim_mul,   kiln_dim_div, kiln_dim_min,
        kiln_dim_max, ceil_quotient, kiln_dim_equal, kiln_dim_less};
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

static void range(kiln_extent extent, int64_t *min, int64_t *opt, int64_t *max) {
    *min = kiln_max(kiln_dim_lowest(extent), 0);
    *opt = kiln_dim_usual(extent);
    *max = kiln_dim_highest(extent);
}

static kiln_status read_element(describing *self, size_t input, size_t index, kiln_extent *result) {
    KILN_GUARD(&self->failure);
    kiln_dim_span sizes =
        kiln_sizes_in(self->call, kiln_input(self->call, input), -KILN_LARGEST_SIZE);
    if (index >= sizes.count)
        kiln_raise(KILN_ERROR_ARGUMENT, "input %zu has no element %zu", input, index);
    *result = sizes.items[index];
    return kiln_guard_leave();
}

static kiln_extent element(kiln_plugin_node *node, size_t input, size_t index) {
    kiln_extent result = NULL;
    read_element((describing *)node, input, index, &result);
    return result;
}

static void declare_size(kiln_plugin_node *node, size_t output, int32_t axis, size_t size_output) {
    describing *self = (describing *)node;
    size_t count = self->call->out_count;
    if (output < count && size_output < count && axis >= 0 && axis < KILN_MAX_RANK)
        self->size_outputs[output][axis] = 1 + size_output;
    else
        self->failure = (kiln_error){KILN_ERROR_ARGUMENT,
                                     "its plugin declares the size of an output that it lacks"};
}

/* The part of output `index` that the run has filled. */
static kiln_value *filled_part(const describing *self, kiln_value *const *out, size_t index) {
    kiln_builder *b = self->call->b;
    kiln_shape shape = out[index]->shape;
    for (int axis = 0; axis < shape.rank; axis++) {
        size_t place = self->size_outputs[index][axis];
        if (!place) continue;
        kiln_value *size = kiln_cast(b, as_scalar(b, out[place - 1]), KILN_INT64);
        kiln_dim bound = shape.dim[axis];
        shape.dim[axis] =
            *kiln_read_sizes(b, size, 0, kiln_min(kiln_dim_highest(bound), KILN_LARGEST_SIZE));
        kiln_require_at_most(b, shape.dim[axis], bound,
                             "the plugin's size must be within its bound");
    }
    if (kiln_shape_equal(&shape, &out[index]->shape)) return out[index];
    kiln_dim count = kiln_shape_product(b->graph->dims, &shape, 0, shape.rank);
    return kiln_reshape(b, kiln_slice(b, flatten(b, out[index]), 0, kiln_size(b, 0), count, 1),
                        &shape);
}

static kiln_value *as_wanted(kiln_call *c, kiln_value *x, const kiln_plugin_tensor *wanted) {
    kiln_shape shape = {wanted->rank};
    memcpy(shape.dim, wanted->shape, sizeof shape.dim);
    if (shape.rank != x->shape.rank) kiln_invalid(c, "its plugin wants an input of another rank");
    return kiln_broadcast(c->b, kiln_cast(c->b, x, kiln_checked_dtype(c, wanted->dtype)), &shape);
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
    describing self = {
        {c->layer, tensors, tensors + c->in_count, NULL, constant, combine, fixed_size, save_fields,
         plugin->table.user, c->scope->lowering->config->is_query,
         kiln_copy(c->arena, tensors, c->in_count, sizeof *tensors), range, element, declare_size},
        graph,
        .call = c,
        .size_outputs = kiln_alloc(c->arena, c->out_count, sizeof *self.size_outputs)};
    kiln_attrs attrs = {
        .plugin = {kiln_format(graph->arena, "%s", plugin->identity), .source = ""}};
    const char *refusal = NULL;
    if (plugin->source)
        attrs.plugin.source = kiln_describe_source_plugin(graph->arena, plugin, &self.node);
    else
        refusal = plugin->table.describe(&self.node);
    if (self.failure.code) kiln_reject(c->b, self.failure.code, "%s", self.failure.message);
    if (refusal) kiln_invalid(c, "its plugin refuses it: %s", refusal);

    for (size_t i = 0; i < c->in_count; i++)
        in[i] = as_wanted(c, in[i], &self.node.wanted_inputs[i]);
    attrs.plugin.fields = kiln_text_string(&self.fields);
    attrs.plugin.outputs = flatten_outputs(c, tensors + c->in_count);
    attrs.plugin.workspace =
        self.node.workspace_bytes ? self.node.workspace_bytes : kiln_size(c->b, 0);
    kiln_add_node(c->b, KILN_OP_PLUGIN, &attrs, in, c->in_count, out);
    for (size_t i = 0; i < c->out_count; i++) c->out[i].tensor = filled_part(&self, out, i);
    return NULL;
}

const kiln_operator *kiln_plugin_operator(kiln_arena *arena, const kiln_config *config,
                                          const kiln_network_layer *layer) {
    static const kiln_operator supplied = {"plugin", lower_plugin};
    if (kiln_match_plugin(arena, config, layer)) return &supplied;
    return kiln_stock_plugin(arena, layer);
}
