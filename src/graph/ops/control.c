/* If and loop. The interpreter runs them. */
#include "graph/tables.h"

const kiln_primitive kiln_primitive_if = {1, 1};

const kiln_primitive kiln_primitive_loop = {
    1, SIZE_MAX, 0,
    KILN_FIELDS(KILN_FIELD("trip_limit", loop.trip_limit, DIM, SINGLE),
                KILN_FIELD("iteration", loop.iteration, DIM, SINGLE))};

kiln_region *kiln_region_create(kiln_builder *b) {
    kiln_region *region = KILN_NEW(b->graph->arena, kiln_region, 1);
    region->parent = b->region;
    return region;
}

static bool is_late_symbol(kiln_dim size) {
    return kiln_dim_symbol_index(size) >= 0 && kiln_dim_is_late(size);
}

/* Whether a size that is `x` or `y` may be given as `size`. */
static bool covers(kiln_dim size, kiln_dim x, kiln_dim y) {
    return (size == x && size == y) || is_late_symbol(size);
}

static kiln_dim late_either(kiln_builder *b, kiln_dim x, kiln_dim y) {
    kiln_symbol symbol = {NULL, kiln_max(kiln_min(kiln_dim_lowest(x), kiln_dim_lowest(y)), 0),
                          kiln_max(kiln_dim_highest(x), kiln_dim_highest(y)),
                          kiln_max(kiln_dim_usual(x), kiln_dim_usual(y)), true};
    return kiln_dim_new_symbol(b->graph->dims, symbol);
}

static void demand_alike(kiln_builder *b, const kiln_value *x, kiln_dtype dtype,
                         const kiln_shape *shape, const char *what) {
    KILN_DEMAND(b, x->dtype == dtype, "%s must have one type, but are %s and %s", what,
                kiln_dtype_name(x->dtype), kiln_dtype_name(dtype));
    if (x->shape.rank != shape->rank)
        kiln_reject(b, KILN_ERROR_UNSUPPORTED,
                    "%s must have the same number of axes, but have shapes %s and %s", what,
                    kiln_shape_text(&x->shape), kiln_shape_text(shape));
}

static void demand_condition(kiln_builder *b, const kiln_value *condition) {
    kiln_demand_dtype(b, condition, KILN_BOOL, "the condition");
    kiln_demand_rank(b, condition, 0, "the condition");
}

static void demand_covered(kiln_builder *b, kiln_dtype dtype, const kiln_shape *shape,
                           const kiln_value *x, const kiln_value *y) {
    demand_alike(b, x, dtype, shape, "the values that meet here");
    demand_alike(b, y, dtype, shape, "the values that meet here");
    for (int i = 0; i < shape->rank; i++)
        KILN_DEMAND(b, covers(shape->dim[i], x->shape.dim[i], y->shape.dim[i]),
                    "shape %s does not cover %s and %s", kiln_shape_text(shape),
                    kiln_shape_text(&x->shape), kiln_shape_text(&y->shape));
}

static void validate_if(kiln_builder *b, const kiln_node *node, const kiln_type *types) {
    for (int r = 0; r < 2; r++)
        KILN_DEMAND(b,
                    node->in_count == 1 && node->regions[r] && !node->regions[r]->params.count &&
                        node->regions[r]->results.count == node->out_count,
                    "each of the two branches must take nothing and give %zu results",
                    node->out_count);
    for (size_t i = 0; i < node->out_count; i++)
        demand_covered(b, types[i].dtype, &types[i].shape, node->regions[0]->results.items[i],
                       node->regions[1]->results.items[i]);
}

static kiln_type stacked(kiln_builder *b, const kiln_value *scan, kiln_dim turns) {
    if (scan->shape.rank == KILN_MAX_RANK)
        kiln_reject(b, KILN_ERROR_UNSUPPORTED, "a stacked result would have more than %d axes",
                    KILN_MAX_RANK);
    kiln_type type = {scan->dtype, {scan->shape.rank + 1, {turns}}};
    for (int i = 0; i < scan->shape.rank; i++) type.shape.dim[i + 1] = scan->shape.dim[i];
    return type;
}

static void validate_loop(kiln_builder *b, const kiln_node *node, const kiln_type *types) {
    const kiln_region *body = node->regions[0];
    size_t carried = node->in_count - 1;
    KILN_DEMAND(b,
                body && !node->regions[1] && body->params.count == carried &&
                    node->out_count >= carried && body->results.count == node->out_count + 1 &&
                    is_late_symbol(node->attrs.loop.iteration),
                "the loop's body does not match its inputs and results");
    demand_condition(b, body->results.items[0]);
    for (size_t i = 0; i < carried; i++) {
        const kiln_value *param = body->params.items[i], *next = body->results.items[1 + i];
        demand_covered(b, param->dtype, &param->shape, node->in[1 + i], next);
        demand_covered(b, types[i].dtype, &types[i].shape, node->in[1 + i], next);
    }
    for (size_t i = carried; i < node->out_count; i++) {
        KILN_DEMAND(b, types[i].shape.rank && is_late_symbol(types[i].shape.dim[0]),
                    "a stacked result needs a late length");
        kiln_type expected = stacked(b, body->results.items[1 + i], types[i].shape.dim[0]);
        KILN_DEMAND(b,
                    expected.dtype == types[i].dtype &&
                        kiln_shape_equal(&expected.shape, &types[i].shape),
                    "a stacked result does not match the loop's body");
    }
}

void kiln_add_control(kiln_builder *b, const kiln_node *draft, const kiln_type *types,
                      kiln_value **out) {
    KILN_DEMAND(b, draft->in_count, "the condition is missing");
    demand_condition(b, draft->in[0]);
    (draft->op == KILN_OP_IF ? validate_if : validate_loop)(b, draft, types);
    kiln_append_node(b, draft, types, out);
    /* Afterwards, since a size may be one that the node's regions read. */
    for (size_t i = 0; i < draft->out_count; i++) kiln_demand_type(b, &types[i]);
}

void kiln_if(kiln_builder *b, kiln_value *condition, kiln_region *then_region,
             kiln_region *else_region, kiln_value **out) {
    size_t count = then_region->results.count;
    KILN_DEMAND(b, count == else_region->results.count,
                "the branches must give as many results, but give %zu and %zu", count,
                else_region->results.count);
    kiln_type *types = KILN_NEW(b->graph->tables->arena, kiln_type, count);
    for (size_t i = 0; i < count; i++) {
        const kiln_value *x = then_region->results.items[i], *y = else_region->results.items[i];
        demand_alike(b, x, y->dtype, &y->shape, "the branches' results");
        types[i] = (kiln_type){x->dtype, x->shape};
        for (int d = 0; d < x->shape.rank; d++)
            if (x->shape.dim[d] != y->shape.dim[d])
                types[i].shape.dim[d] = late_either(b, x->shape.dim[d], y->shape.dim[d]);
    }
    condition = kiln_reshape(b, condition, &(kiln_shape){0});
    kiln_node draft = {.op = KILN_OP_IF,
                       .in_count = 1,
                       .out_count = count,
                       .in = &condition,
                       .regions = {then_region, else_region}};
    kiln_add_control(b, &draft, types, out);
}

/* Where the parameter has no late symbol of its own, both ends must keep to its size. */
static kiln_type settle_carried(kiln_builder *b, kiln_builder *inside, const kiln_value *param,
                                kiln_value **first, kiln_value **next) {
    const char *what = "a carried value's sizes must be equal from turn to turn";
    demand_alike(b, *first, param->dtype, &param->shape, "a carried value's turns");
    demand_alike(b, *next, param->dtype, &param->shape, "a carried value's turns");
    kiln_type result = {param->dtype, param->shape};
    kiln_shape first_shape = param->shape, next_shape = param->shape;
    for (int d = 0; d < param->shape.rank; d++) {
        kiln_dim size = param->shape.dim[d];
        if (size == (*first)->shape.dim[d] || !is_late_symbol(size)) continue;
        first_shape.dim[d] = (*first)->shape.dim[d];
        next_shape.dim[d] = (*next)->shape.dim[d];
        result.shape.dim[d] = late_either(b, size, size);
    }
    *first = kiln_conform(b, *first, &first_shape, what);
    *next = kiln_conform(inside, *next, &next_shape, what);
    return result;
}

static bool is_always_true(const kiln_value *condition) {
    double truth;
    return kiln_value_is_uniform(condition, &truth) && truth != 0;
}

void kiln_loop(kiln_builder *b, const kiln_control_attrs *attrs, kiln_value *condition,
               kiln_value *const *carried, kiln_region *body, kiln_value **out) {
    size_t count = body->params.count;
    KILN_DEMAND(b, body->results.count > count,
                "the loop's body must give a condition and %zu carried values", count);
    kiln_builder inside = {b->graph, body, b->origin};
    kiln_value **results = body->results.items,
               **in = KILN_NEW(b->graph->tables->arena, kiln_value *, count + 1);
    kiln_node draft = {.op = KILN_OP_LOOP,
                       .attrs.loop = *attrs,
                       .in_count = count + 1,
                       .out_count = body->results.count - 1,
                       .in = in,
                       .regions = {body}};
    if (!attrs->trip_limit) draft.attrs.loop.trip_limit = kiln_size(b, INT64_MAX);
    in[0] = kiln_reshape(b, condition, &(kiln_shape){0});
    results[0] = kiln_reshape(&inside, results[0], &(kiln_shape){0});

    kiln_type *types = KILN_NEW(b->graph->tables->arena, kiln_type, draft.out_count);
    for (size_t i = 0; i < count; i++) {
        in[1 + i] = carried[i];
        types[i] = settle_carried(b, &inside, body->params.items[i], &in[1 + i], &results[1 + i]);
    }
    kiln_dim limit = kiln_dim_max(draft.attrs.loop.trip_limit, kiln_size(b, 0)), turns = NULL;
    if (draft.out_count > count)
        turns = kiln_dim_new_symbol(b->graph->dims,
                                    (kiln_symbol){NULL, 0, kiln_dim_highest(limit),
                                                  kiln_min(kiln_dim_usual(limit), 256), true});
    for (size_t i = count; i < draft.out_count; i++) types[i] = stacked(b, results[1 + i], turns);
    kiln_add_control(b, &draft, types, out);

    /* A loop that never stops early has a length that is known before it runs. */
    if (!is_always_true(in[0]) || !is_always_true(results[0]) || kiln_dim_lowest(limit) > INT32_MAX)
        return;
    for (size_t i = count; i < draft.out_count; i++)
        out[i] = kiln_slice(b, out[i], 0, kiln_size(b, 0), limit, 1);
}
