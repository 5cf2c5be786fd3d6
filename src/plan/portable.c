/* The portable section. Its reader adds each node through the builder, which validates it. */
#include "graph/tables.h"
#include "plan/codec.h"

enum { MAX_REGION_DEPTH = 128, MAX_PROFILES = 1024 };

typedef struct {
    kiln_codec *c;
    kiln_graph *graph;
    kiln_values values; /* in the order of their definitions */
    uint32_t *numbers;  /* a writer's, by id: one more than the place in `values` */
    int depth;
} coder;

static void code_region(coder *g, kiln_region *region);

static void define(coder *g, kiln_value *value, const char *name) {
    KILN_PUSH(g->c->work, &g->values, value);
    if (!g->c->reading)
        g->numbers[value->id] = (uint32_t)g->values.count;
    else if (name)
        value->name = name;
}

/* `value` is NULL when reading, here and below. */
static kiln_type code_type(kiln_codec *c, const kiln_value *value) {
    kiln_type type = value ? (kiln_type){value->dtype, value->shape} : (kiln_type){0};
    KILN_CODE(c, dtype, type.dtype);
    KILN_CODE(c, below, type.shape.rank, KILN_MAX_RANK + 1);
    for (int i = 0; i < type.shape.rank; i++) KILN_CODE(c, dim, type.shape.dim[i]);
    return type;
}

static const char *code_name(kiln_codec *c, const kiln_value *value) {
    return kiln_code_maybe_string(c, value ? value->name : NULL);
}

static void demand_fills(kiln_builder *b, const kiln_type *type, const kiln_blob *blob) {
    KILN_VALID(kiln_shape_is_constant(&type->shape), "a constant's shape");
    kiln_demand_type(b, type);
    kiln_tensor tensor = kiln_tensor_of(type->dtype, &type->shape, NULL);
    KILN_VALID(kiln_tensor_bytes(&tensor) == blob->size, "a constant's size");
}

/* A constant is defined where it is first used. */
static kiln_value *code_use(coder *g, kiln_builder *b, kiln_value *value) {
    kiln_codec *c = g->c;
    size_t number = kiln_code_below(c, value ? g->numbers[value->id] : 0, g->values.count + 1);
    if (number) return g->values.items[number - 1];
    KILN_ASSERT(!value || value->constant);
    kiln_type type = code_type(c, value);
    kiln_blob *blob = kiln_code_blob(c, value ? value->constant : NULL);
    if (!value) {
        demand_fills(b, &type, blob);
        value = kiln_constant_over(g->graph, &type, blob);
    }
    define(g, value, code_name(c, value));
    return value;
}

static kiln_item code_item(kiln_codec *c, kiln_item item) {
    KILN_CODE(c, below, item.kind, KILN_ITEM_TEXT + 1);
    switch (item.kind) {
    case KILN_ITEM_WHOLE: KILN_CODE(c, int, item.whole); break;
    case KILN_ITEM_REAL: KILN_CODE(c, real, item.real); break;
    case KILN_ITEM_DIM: KILN_CODE(c, dim, item.dim); break;
    case KILN_ITEM_TEXT: KILN_CODE(c, string, item.text); break;
    }
    return item;
}

static void write_attrs(kiln_codec *c, const kiln_node *node) {
    KILN_EACH_FIELD (field, node->op) {
        kiln_code_maybe_string(c, field->name);
        size_t length = kiln_code_count(c, kiln_field_length(field, node));
        for (size_t i = 0; i < length; i++) code_item(c, kiln_field_get(field, node, i));
    }
    kiln_code_maybe_string(c, NULL);
}

/* An absent number is 0, which lets a later release add attributes; anything else must be there. */
static void read_attrs(kiln_codec *c, kiln_node *node) {
    const kiln_field *fields = kiln_primitive_of(node->op)->fields;
    uint32_t given = 0;
    for (const char *name; (name = kiln_code_maybe_string(c, NULL));) {
        const kiln_field *field = fields;
        while (field && field->name && strcmp(field->name, name) != 0) field++;
        size_t count = kiln_code_count(c, 0);
        kiln_item *items = KILN_NEW(c->work, kiln_item, count);
        for (size_t i = 0; i < count; i++) items[i] = code_item(c, items[i]);
        if (!field || !field->name || !kiln_field_set(c->work, field, node, items, count))
            kiln_raise(KILN_ERROR_UNSUPPORTED, "its %s has an unknown kind of \"%s\"",
                       kiln_op_name(node->op), name);
        given |= 1U << (field - fields);
    }
    KILN_EACH_FIELD (field, node->op)
        KILN_VALID(field->type <= KILN_FIELD_REAL || given >> (field - fields) & 1,
                   "a primitive's list of attributes");
}

static kiln_op code_op(kiln_codec *c, kiln_op op) {
    const char *name = kiln_code_string(c, kiln_op_name(op));
    for (op = 0; op < KILN_OP_MOMENTS; op++)
        if (!strcmp(kiln_op_name(op), name)) return op;
    kiln_raise(KILN_ERROR_UNSUPPORTED, "it uses the primitive \"%s\"", name);
}

static void code_control(coder *g, kiln_builder *b, kiln_node *node) {
    kiln_codec *c = g->c;
    for (int r = 0; r < (node->op == KILN_OP_IF ? 2 : 1); r++) {
        if (c->reading) node->regions[r] = kiln_region_create(b);
        code_region(g, node->regions[r]);
    }
    KILN_VALID(node->out_count <= node->regions[0]->results.count, "a count of results");
    kiln_type *types = KILN_NEW(c->work, kiln_type, node->out_count);
    for (size_t i = 0; i < node->out_count; i++) types[i] = code_type(c, node->out[i]);
    if (c->reading) kiln_add_control(b, node, types, node->out);
}

static void restore_primitive(kiln_builder *b, const kiln_node *node) {
    kiln_value *out[KILN_MAX_RESULTS + 1] = {0};
    kiln_add_node(b, node->op, &node->attrs, node->in, node->in_count, out);
    size_t count = 0;
    while (out[count]) count++;
    KILN_VALID(count == node->out_count, "a count of results");
    memcpy(node->out, out, count * sizeof(kiln_value *));
}

static void code_node(coder *g, kiln_region *region, kiln_node *node) {
    kiln_codec *c = g->c;
    if (c->reading)
        node->op = code_op(c, 0);
    else
        code_op(c, node->op);
    kiln_code_origin(c, &node->origin);
    kiln_builder b = {g->graph, region, node->origin};
    KILN_CODE(c, count, node->in_count);
    if (c->reading) node->in = KILN_NEW(c->work, kiln_value *, node->in_count);
    for (size_t i = 0; i < node->in_count; i++) {
        kiln_value *operand = code_use(g, &b, node->in[i]);
        if (c->reading) node->in[i] = operand;
    }
    if (c->reading)
        read_attrs(c, node);
    else
        write_attrs(c, node);
    KILN_CODE(c, count, node->out_count);
    if (c->reading) node->out = KILN_NEW(c->work, kiln_value *, node->out_count);
    if (node->op == KILN_OP_IF || node->op == KILN_OP_LOOP)
        code_control(g, &b, node);
    else if (c->reading)
        restore_primitive(&b, node);
    for (size_t i = 0; i < node->out_count; i++)
        define(g, node->out[i], code_name(c, node->out[i]));
}

static void code_region(coder *g, kiln_region *region) {
    kiln_codec *c = g->c;
    kiln_builder b = {g->graph, region};
    KILN_VALID(++g->depth <= MAX_REGION_DEPTH, "the depth of the control flow");
    for (size_t i = 0, count = kiln_code_count(c, region->params.count); i < count; i++) {
        kiln_value *param = c->reading ? NULL : region->params.items[i];
        kiln_type type = code_type(c, param);
        if (!param) param = kiln_parameter(&b, type.dtype, &type.shape);
        define(g, param, code_name(c, param));
    }
    for (size_t i = 0, count = kiln_code_count(c, region->nodes.count); i < count; i++)
        code_node(g, region, c->reading ? &(kiln_node){0} : region->nodes.items[i]);
    KILN_CODE_EACH (c, result, &region->results) {
        kiln_value *value = code_use(g, &b, *result);
        if (c->reading) *result = value;
    }
    g->depth--;
}

static void code_range(kiln_codec *c, kiln_range *range, const kiln_shape *shape) {
    for (int i = 0; i < shape->rank; i++) {
        KILN_CODE(c, int, range->min[i]);
        KILN_CODE(c, int, range->opt[i]);
        KILN_CODE(c, int, range->max[i]);
        KILN_VALID(0 <= range->min[i] && range->min[i] <= range->opt[i] &&
                       range->opt[i] <= range->max[i],
                   "an input's range");
    }
}

static void code_inputs(coder *g) {
    kiln_codec *c = g->c;
    kiln_graph *graph = g->graph;
    size_t profiles = 0;
    for (size_t i = 0; i < graph->body.params.count; i++) {
        kiln_port *port = kiln_codec_item(c, &graph->inputs, i, sizeof *port);
        const kiln_value *param = graph->body.params.items[i];
        KILN_CODE(c, string, port->name);
        KILN_CODE_EACH (c, range, &port->ranges) {
            KILN_VALID(port->ranges.count <= MAX_PROFILES, "the number of profiles");
            code_range(c, range, &param->shape);
        }
        if (!profiles) profiles = port->ranges.count;
        KILN_VALID(!port->ranges.count || port->ranges.count == profiles, "the number of profiles");
        if (!kiln_code_bool(c, port->fixed)) continue;
        KILN_CODE(c, blob, port->fixed);
        if (!c->reading) continue;
        demand_fills(&(kiln_builder){graph, &graph->body}, &(kiln_type){param->dtype, param->shape},
                     port->fixed);
        /* Each run reads it, and no run may depend on the file. */
        kiln_blob copy = {kiln_copy(c->arena, port->fixed->data, port->fixed->size, 1),
                          port->fixed->size};
        port->fixed = kiln_copy(c->arena, &copy, 1, sizeof copy);
    }
}

static bool has_traits(const kiln_port *port) {
    return port->fallback || port->flags || port->present || port->rank;
}

static const kiln_tensor *code_default(coder *g, const kiln_tensor *value,
                                       const kiln_value *param) {
    kiln_codec *c = g->c;
    kiln_tensor tensor = value ? *value : (kiln_tensor){param->dtype, param->shape.rank};
    for (int axis = 0; axis < tensor.rank; axis++) {
        KILN_CODE(c, int, tensor.shape[axis]);
        kiln_dim size = param->shape.dim[axis];
        KILN_VALID(tensor.shape[axis] >= 0 &&
                       (!kiln_dim_is_constant(size) || kiln_dim_is(size, tensor.shape[axis])),
                   "the shape of a default");
    }
    kiln_bytes bytes =
        kiln_code_bytes(c, (kiln_bytes){tensor.data, value ? kiln_tensor_bytes(value) : 0});
    if (!c->reading) return value;
    KILN_VALID(bytes.size == kiln_tensor_bytes(&tensor), "the size of a default");
    tensor.data = kiln_copy(c->arena, bytes.data, bytes.size, 1);
    return kiln_copy(c->arena, &tensor, 1, sizeof tensor);
}

static bool goes_on(const kiln_codec *c) { return c->in.size && *(const char *)c->in.data; }

/* If no port has any, the section ends here, or has only its padding of zeros. */
static void code_traits(coder *g) {
    kiln_codec *c = g->c;
    kiln_graph *graph = g->graph;
    bool any = c->reading ? goes_on(c) : graph->states.count;
    KILN_EACH (port, &graph->inputs) any |= has_traits(port);
    KILN_EACH (port, &graph->outputs) any |= has_traits(port);
    if (!any) return;
    kiln_code_bool(c, true);
    for (size_t i = 0; i < graph->inputs.count; i++) {
        kiln_port *port = &graph->inputs.items[i];
        KILN_CODE(c, below, port->flags, KILN_PORT_SEQUENCE_ITEM + 1);
        KILN_CODE(c, maybe_dim, port->present);
        KILN_VALID(!port->present || (kiln_dim_symbol_index(port->present) >= 0 &&
                                      !kiln_dim_is_late(port->present)),
                   "an optional input");
        if (!kiln_code_bool(c, port->fallback)) continue;
        const kiln_tensor *value = code_default(g, port->fallback, graph->body.params.items[i]);
        if (c->reading) port->fallback = value;
    }
    KILN_EACH (port, &graph->outputs) {
        KILN_CODE(c, below, port->flags, KILN_PORT_SEQUENCE_ITEM + 1);
        KILN_CODE(c, maybe_dim, port->present);
        KILN_CODE(c, maybe_dim, port->rank);
    }
}

/* It may end before these, too. */
static void code_states(coder *g) {
    kiln_codec *c = g->c;
    kiln_graph *graph = g->graph;
    if (!(c->reading ? goes_on(c) : graph->states.count)) return;
    KILN_CODE_EACH (c, state, &graph->states) {
        KILN_CODE(c, below, state->input, graph->inputs.count);
        KILN_CODE(c, below, state->output, graph->outputs.count);
        KILN_CODE(c, below, state->kind, KILN_STATE_APPENDED + 1);
        KILN_CODE(c, below, state->axis, KILN_MAX_RANK);
        KILN_CODE(c, maybe_dim, state->added);
        KILN_VALID(kiln_state_is_sound(graph, state), "a state");
        for (const kiln_state *other = graph->states.items; other != state; other++)
            KILN_VALID(other->input != state->input && other->output != state->output, "a state");
    }
}

void kiln_code_portable(kiln_codec *c, kiln_plan *plan) {
    kiln_graph *graph = plan->graph;
    coder g = {c, graph, .numbers = KILN_NEW(c->work, uint32_t, graph->value_count)};
    KILN_ASSERT(graph->inputs.count == graph->body.params.count &&
                graph->outputs.count == graph->body.results.count);
    KILN_CODE(c, string, plan->precision);
    KILN_CODE_EACH (c, entry, &graph->metadata) {
        KILN_CODE(c, string, entry->key);
        KILN_CODE(c, string, entry->value);
    }
    KILN_CODE_EACH (c, source, &graph->sources) KILN_CODE(c, source, *source);
    code_region(&g, &graph->body);
    code_inputs(&g);
    for (size_t i = 0; i < graph->body.results.count; i++) {
        kiln_port *port = kiln_codec_item(c, &graph->outputs, i, sizeof *port);
        KILN_CODE(c, string, port->name);
    }
    code_traits(&g);
    code_states(&g);
}
