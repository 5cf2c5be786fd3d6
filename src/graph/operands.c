/* What shape rules ask of their operands: demands, run-time checks and broadcasting. */
#include "graph/primitive.h"

void kiln_reject(const kiln_builder *b, kiln_status code, const char *format, ...) {
    kiln_text text = {.arena = kiln_scratch()};
    if (b->origin.count) kiln_append(&text, "%s: ", kiln_origin_describe(text.arena, b->origin));
    va_list arguments;
    va_start(arguments, format);
    kiln_append_va(&text, format, arguments);
    va_end(arguments);
    kiln_raise(code, "%s", kiln_text_string(&text));
}

const char *kiln_shape_text(const kiln_shape *shape) {
    kiln_text text = {.arena = kiln_scratch()};
    kiln_shape_print(&text, shape);
    return kiln_text_string(&text);
}

static _Noreturn void reject_sizes(kiln_builder *b, kiln_dim x, kiln_dim y, const char *what) {
    kiln_text text = {.arena = kiln_scratch()};
    kiln_dim_print(&text, x);
    kiln_append(&text, " and ");
    kiln_dim_print(&text, y);
    kiln_reject(b, KILN_ERROR_MODEL, "%s, but they are %s", what, kiln_text_string(&text));
}

static bool is_below(kiln_dim x, kiln_dim y) { return kiln_dim_is(kiln_dim_less(x, y), 1); }

void kiln_require_equal(kiln_builder *b, kiln_dim x, kiln_dim y, const char *what) {
    if (x == y) return;
    if (is_below(x, y) || is_below(y, x)) reject_sizes(b, x, y, what);
    kiln_add_node(b, KILN_OP_CHECK, &(kiln_attrs){.check = {x, y, KILN_CHECK_EQUAL, what}}, NULL, 0,
                  NULL);
}

void kiln_require_at_most(kiln_builder *b, kiln_dim x, kiln_dim y, const char *what) {
    if (kiln_dim_is_at_most(x, y)) return;
    if (is_below(y, x)) reject_sizes(b, x, y, what);
    kiln_add_node(b, KILN_OP_CHECK, &(kiln_attrs){.check = {x, y, KILN_CHECK_AT_MOST, what}}, NULL,
                  0, NULL);
}

void kiln_demand_rank(kiln_builder *b, const kiln_value *x, int rank, const char *what) {
    KILN_DEMAND(b, x->shape.rank == rank, "%s must have %d axes, but has shape %s", what, rank,
                kiln_shape_text(&x->shape));
}

void kiln_demand_axis(kiln_builder *b, const kiln_value *x, int axis) {
    KILN_DEMAND(b, axis >= 0 && axis < x->shape.rank, "there is no axis %d in shape %s", axis,
                kiln_shape_text(&x->shape));
}

void kiln_demand_float(kiln_builder *b, const kiln_value *x, const char *what) {
    KILN_DEMAND(b, kiln_dtype_is_float(x->dtype), "%s needs a floating-point type, not %s", what,
                kiln_dtype_name(x->dtype));
}

void kiln_demand_dtype(kiln_builder *b, const kiln_value *x, kiln_dtype dtype, const char *what) {
    KILN_DEMAND(b, x->dtype == dtype, "%s must be %s, not %s", what, kiln_dtype_name(dtype),
                kiln_dtype_name(x->dtype));
}

void kiln_demand_same_dtype(kiln_builder *b, const kiln_value *x, const kiln_value *y) {
    KILN_DEMAND(b, x->dtype == y->dtype,
                "the operands must have one type, but are %s and %s; cast one of them",
                kiln_dtype_name(x->dtype), kiln_dtype_name(y->dtype));
}

kiln_dim kiln_plainer_size(kiln_dim x, kiln_dim y) {
    if (kiln_dim_is_constant(x)) return x;
    return kiln_dim_is_constant(y) || (kiln_dim_is_late(x) && !kiln_dim_is_late(y)) ? y : x;
}

kiln_dim kiln_has_elements(kiln_builder *b, const kiln_shape *shape) {
    kiln_dim any = kiln_size(b, 1);
    for (int i = 0; i < shape->rank; i++) any = kiln_dim_min(any, shape->dim[i]);
    return any;
}

kiln_value *kiln_conform(kiln_builder *b, kiln_value *x, const kiln_shape *shape,
                         const char *what) {
    KILN_DEMAND(b, x->shape.rank == shape->rank, "%s, but the shapes are %s and %s", what,
                kiln_shape_text(&x->shape), kiln_shape_text(shape));
    for (int i = 0; i < shape->rank; i++) {
        if (x->shape.dim[i] == shape->dim[i]) continue;
        kiln_require_equal(b, x->shape.dim[i], shape->dim[i], what);
        x = kiln_slice(b, x, i, kiln_size(b, 0), shape->dim[i], 1);
    }
    return x;
}

/* Whether, if they broadcast at all, the result is `x`. */
static bool prevails(kiln_dim x, kiln_dim y) {
    kiln_dim one = kiln_dim_constant(kiln_dims_of(x), 1);
    if (x == y || y == one) return true;
    if (x == one) return false;
    if (kiln_dim_is(kiln_dim_equal(x, one), 0)) return true;
    return kiln_dim_is_at_most(y, x) && kiln_dim_is_at_most(kiln_dim_min(x, one), y);
}

static kiln_dim broadcast_sizes(kiln_builder *b, kiln_dim x, kiln_dim y) {
    bool first = prevails(x, y), second = prevails(y, x);
    if (first && second) return kiln_plainer_size(x, y);
    if (first || second) return first ? x : y;
    /* 0 against 1 gives 0. */
    return kiln_dim_mul(kiln_dim_max(x, y), kiln_has_elements(b, &(kiln_shape){2, {x, y}}));
}

kiln_shape kiln_broadcast_shapes(kiln_builder *b, const kiln_shape *x, const kiln_shape *y) {
    kiln_shape shape = x->rank >= y->rank ? *x : *y;
    for (int back = 1; back <= x->rank && back <= y->rank; back++) {
        kiln_dim p = x->dim[x->rank - back], q = y->dim[y->rank - back];
        bool clash = p != q && kiln_dim_is_constant(p) && kiln_dim_is_constant(q) &&
                     !kiln_dim_is(p, 1) && !kiln_dim_is(q, 1);
        KILN_DEMAND(b, !clash, "shapes %s and %s do not broadcast together", kiln_shape_text(x),
                    kiln_shape_text(y));
        shape.dim[shape.rank - back] = broadcast_sizes(b, p, q);
    }
    return shape;
}

kiln_value *kiln_align(kiln_builder *b, kiln_value *x, const kiln_shape *shape) {
    int added = shape->rank - x->shape.rank;
    KILN_DEMAND(b, added >= 0, "shape %s does not broadcast to %s", kiln_shape_text(&x->shape),
                kiln_shape_text(shape));
    kiln_shape ranked = *shape, stretched = *shape;
    for (int i = 0; i < shape->rank; i++) {
        ranked.dim[i] = i < added ? kiln_size(b, 1) : x->shape.dim[i - added];
        if (kiln_dim_is(ranked.dim[i], 1)) stretched.dim[i] = ranked.dim[i];
    }
    x = kiln_reshape(b, x, &ranked);
    if (!kiln_shape_equal(&ranked, &stretched))
        kiln_add_node(b, KILN_OP_BROADCAST, &(kiln_attrs){.broadcast = {stretched}}, &x, 1, &x);
    return x;
}

kiln_shape kiln_align_operands(kiln_builder *b, kiln_node *node) {
    kiln_shape shape = node->in[0]->shape;
    for (size_t i = 1; i < node->in_count; i++)
        shape = kiln_broadcast_shapes(b, &shape, &node->in[i]->shape);
    for (size_t i = 0; i < node->in_count; i++) node->in[i] = kiln_align(b, node->in[i], &shape);
    return shape;
}

kiln_dtype kiln_product_dtype(kiln_builder *b, const kiln_value *x, const kiln_value *y) {
    if (x->dtype == KILN_UINT8 && y->dtype == KILN_INT8) return KILN_INT32;
    kiln_demand_same_dtype(b, x, y);
    KILN_DEMAND(b, x->dtype != KILN_BOOL, "bool tensors cannot be multiplied; cast them");
    if (x->dtype == KILN_INT8) return KILN_INT32;
    return x->dtype == KILN_FLOAT8_E4M3 || x->dtype == KILN_FLOAT8_E5M2 ? KILN_FLOAT32 : x->dtype;
}

bool kiln_identity_if_same_type(const kiln_node *node) {
    (void)node;
    return true;
}
