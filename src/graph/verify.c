/* Checks what no single shape rule can: that values and symbols are set once, before their use. */
#include "graph/dim_node.h"
#include "graph/tables.h"

typedef enum { UNSET, IN_SCOPE, OUT_OF_SCOPE } standing;

typedef struct {
    kiln_builder b; /* for its origin */
    kiln_arena *arena;
    uint8_t *values, *symbols;
    KILN_LIST(uint8_t *) open; /* the standings that end with a region */
    uint32_t *checked, epoch;  /* for each dimension, when it was last found in scope */
} verifying;

#define VERIFY(v, condition, what)                                                                 \
    ((condition)                                                                                   \
         ? (void)0                                                                                 \
         : kiln_reject(&(v)->b, KILN_ERROR_INTERNAL, "the graph is inconsistent: %s", what))

static void enter(verifying *v, uint8_t *state) {
    VERIFY(v, *state == UNSET, "a value or a size is set twice");
    *state = IN_SCOPE;
    KILN_PUSH(v->arena, &v->open, state);
}

static void use_dim(verifying *v, kiln_dim dim) {
    if (v->checked[dim->id] == v->epoch) return;
    v->checked[dim->id] = v->epoch;
    if (dim->kind == KILN_DIM_SYMBOL) {
        VERIFY(v, v->symbols[dim->constant] == IN_SCOPE, "a size is used where it is not set");
    } else if (dim->a) {
        use_dim(v, dim->a);
        use_dim(v, dim->b);
    } else {
        for (size_t i = 0; i < dim->count; i++) use_dim(v, dim->terms[i].product);
    }
}

static void define_symbol(verifying *v, kiln_dim dim) {
    VERIFY(v, dim->kind == KILN_DIM_SYMBOL && dim->late,
           "a size that is set in a run is no late symbol");
    enter(v, &v->symbols[dim->constant]);
}

static void define(verifying *v, const kiln_value *value, const kiln_node *producer) {
    VERIFY(v,
           value->id < v->b.graph->value_count && value->producer == producer && !value->constant,
           "a value does not know its producer");
    enter(v, &v->values[value->id]);
    for (int i = 0; i < value->shape.rank; i++) use_dim(v, value->shape.dim[i]);
}

static void use(verifying *v, const kiln_value *value) {
    if (!value->constant) {
        VERIFY(v, value->id < v->b.graph->value_count && v->values[value->id] == IN_SCOPE,
               "a value is used where it is not set");
        return;
    }
    VERIFY(v, kiln_shape_is_constant(&value->shape), "a constant has an open size");
    kiln_tensor tensor = kiln_tensor_of(value->dtype, &value->shape, NULL);
    VERIFY(v, kiln_tensor_bytes(&tensor) == value->constant->size,
           "a constant's elements are missing");
}

static void define_changes(verifying *v, const kiln_value *value, const kiln_value *x,
                           const kiln_value *y) {
    for (int i = 0; i < value->shape.rank; i++)
        if (value->shape.dim[i] != x->shape.dim[i] || value->shape.dim[i] != y->shape.dim[i])
            define_symbol(v, value->shape.dim[i]);
}

static void verify_nodes(verifying *v, const kiln_region *region);

static void verify_region(verifying *v, const kiln_node *node, const kiln_region *region) {
    size_t outer = v->open.count;
    if (node->op == KILN_OP_LOOP) define_symbol(v, node->attrs.loop.iteration);
    for (size_t i = 0; i < region->params.count; i++) {
        define_changes(v, region->params.items[i], node->in[1 + i], region->results.items[1 + i]);
        define(v, region->params.items[i], NULL);
    }
    verify_nodes(v, region);
    while (v->open.count > outer) *v->open.items[--v->open.count] = OUT_OF_SCOPE;
    v->epoch++;
    v->b.origin = node->origin;
}

/* A stacked result keeps the sizes that the body set, as they were on every turn. */
static void keep_symbols(verifying *v, kiln_dim dim) {
    if (!dim->late || v->checked[dim->id] == v->epoch) return;
    v->checked[dim->id] = v->epoch;
    if (dim->kind == KILN_DIM_SYMBOL) {
        VERIFY(v, v->symbols[dim->constant] != UNSET, "a size is used where it is not set");
        if (v->symbols[dim->constant] == IN_SCOPE) return;
        v->symbols[dim->constant] = UNSET;
        define_symbol(v, dim);
    } else if (dim->a) {
        keep_symbols(v, dim->a);
        keep_symbols(v, dim->b);
    } else {
        for (size_t i = 0; i < dim->count; i++) keep_symbols(v, dim->terms[i].product);
    }
}

static void verify_control(verifying *v, const kiln_node *node) {
    if (node->op == KILN_OP_LOOP) use_dim(v, node->attrs.loop.trip_limit);
    for (int r = 0; r < 2 && node->regions[r]; r++) verify_region(v, node, node->regions[r]);
    kiln_value **results = node->regions[0]->results.items;
    size_t carried = node->in_count - 1;
    for (size_t i = 0; i < node->out_count; i++) {
        const kiln_value *out = node->out[i];
        if (node->op == KILN_OP_IF)
            define_changes(v, out, results[i], node->regions[1]->results.items[i]);
        else if (i < carried)
            define_changes(v, out, node->in[1 + i], results[1 + i]);
        else if (i == carried)
            define_symbol(v, out->shape.dim[0]);
        else
            VERIFY(v, out->shape.dim[0] == node->out[carried]->shape.dim[0],
                   "stacked results differ in length");
        for (int d = 1; node->op == KILN_OP_LOOP && i >= carried && d < out->shape.rank; d++)
            keep_symbols(v, out->shape.dim[d]);
    }
}

static void verify_attrs(verifying *v, const kiln_node *node) {
    KILN_EACH_FIELD (field, node->op) {
        for (size_t i = 0; field->type == KILN_FIELD_DIM && i < kiln_field_length(field, node); i++)
            (node->op == KILN_OP_READ_SIZES ? define_symbol
                                            : use_dim)(v, kiln_field_get(field, node, i).dim);
    }
}

static void verify_nodes(verifying *v, const kiln_region *region) {
    KILN_EACH (item, &region->nodes) {
        const kiln_node *node = *item;
        v->b.origin = node->origin;
        for (size_t i = 0; i < node->in_count; i++) use(v, node->in[i]);
        (node->regions[0] ? verify_control : verify_attrs)(v, node);
        for (size_t i = 0; i < node->out_count; i++) define(v, node->out[i], node);
    }
    KILN_EACH (result, &region->results) use(v, *result);
}

void kiln_graph_verify(const kiln_graph *graph) {
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    verifying v = {{(kiln_graph *)graph},
                   arena,
                   KILN_NEW(arena, uint8_t, graph->value_count),
                   KILN_NEW(arena, uint8_t, kiln_symbol_count(graph->dims)),
                   .checked = KILN_NEW(arena, uint32_t, graph->dims->count),
                   .epoch = 1};
    KILN_EACH (param, &graph->body.params) {
        for (int i = 0; i < (*param)->shape.rank; i++) {
            kiln_dim size = (*param)->shape.dim[i];
            if (kiln_dim_is_constant(size)) continue;
            VERIFY(&v, size->kind == KILN_DIM_SYMBOL && !size->late,
                   "an input's size is neither a constant nor a symbol");
            v.symbols[size->constant] = IN_SCOPE;
        }
        define(&v, *param, NULL);
    }
    KILN_EACH (port, &graph->inputs)
        if (port->present) v.symbols[port->present->constant] = IN_SCOPE;
    verify_nodes(&v, &graph->body);
    KILN_EACH (port, &graph->outputs) {
        if (port->present) use_dim(&v, port->present);
        if (port->rank) use_dim(&v, port->rank);
    }
    kiln_arena_destroy(arena);
}
