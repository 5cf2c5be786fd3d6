/* A short way to add each of the common primitives. */
#include "graph/tables.h"

static kiln_value *add(kiln_builder *b, kiln_op op, const kiln_attrs *attrs, kiln_value *const *in,
                       size_t count) {
    kiln_value *out;
    kiln_add_node(b, op, attrs, in, count, &out);
    return out;
}

static void demand_rank_fits(kiln_builder *b, int rank) {
    if (rank < 0 || rank > KILN_MAX_RANK)
        kiln_reject(b, KILN_ERROR_UNSUPPORTED, "a tensor has %d axes, and Kiln takes at most %d",
                    rank, KILN_MAX_RANK);
}

kiln_dim kiln_size(kiln_builder *b, int64_t value) {
    return kiln_dim_constant(b->graph->dims, value);
}

kiln_shape kiln_shape_of_ints(kiln_builder *b, int rank, const int64_t *sizes) {
    demand_rank_fits(b, rank);
    kiln_shape shape = {rank};
    for (int i = 0; i < rank; i++) shape.dim[i] = kiln_size(b, sizes[i]);
    return shape;
}

kiln_dim kiln_element_count(kiln_builder *b, const kiln_value *x) {
    return kiln_shape_product(b->graph->dims, &x->shape, 0, x->shape.rank);
}

kiln_value *kiln_parameter(kiln_builder *b, kiln_dtype dtype, const kiln_shape *shape) {
    kiln_type type = {dtype, *shape};
    kiln_demand_type(b, &type);
    kiln_value *value = kiln_value_create(b->graph, &type);
    KILN_PUSH(b->graph->arena, &b->region->params, value);
    return value;
}

kiln_value *kiln_sizes(kiln_builder *b, kiln_dtype dtype, const kiln_shape *shape,
                       const kiln_dim *values) {
    size_t count = kiln_dim_usual(kiln_shape_product(b->graph->dims, shape, 0, shape->rank));
    return add(b, KILN_OP_SIZES, &(kiln_attrs){.sizes = {dtype, *shape, {count, values}}}, NULL, 0);
}

kiln_value *kiln_iota(kiln_builder *b, kiln_dtype dtype, kiln_dim count) {
    return add(b, KILN_OP_IOTA, &(kiln_attrs){.iota = {dtype, count}}, NULL, 0);
}

kiln_value *kiln_unary(kiln_builder *b, kiln_unary_function function, kiln_value *x) {
    return add(b, KILN_OP_UNARY, &(kiln_attrs){.unary = {function}}, &x, 1);
}

kiln_value *kiln_binary(kiln_builder *b, kiln_binary_function function, kiln_value *x,
                        kiln_value *y) {
    return add(b, KILN_OP_BINARY, &(kiln_attrs){.binary = {function}}, (kiln_value *[]){x, y}, 2);
}

kiln_value *kiln_binary_scalar(kiln_builder *b, kiln_binary_function function, kiln_value *x,
                               double y) {
    return kiln_binary(b, function, x, kiln_scalar(b, x->dtype, y));
}

kiln_value *kiln_select(kiln_builder *b, kiln_value *condition, kiln_value *x, kiln_value *y) {
    return add(b, KILN_OP_SELECT, NULL, (kiln_value *[]){condition, x, y}, 3);
}

kiln_value *kiln_cast(kiln_builder *b, kiln_value *x, kiln_dtype dtype) {
    return add(b, KILN_OP_CAST, &(kiln_attrs){.cast = {dtype}}, &x, 1);
}

kiln_value *kiln_bitcast(kiln_builder *b, kiln_value *x, kiln_dtype dtype) {
    return add(b, KILN_OP_BITCAST, &(kiln_attrs){.bitcast = {dtype}}, &x, 1);
}

kiln_value *kiln_quantize(kiln_builder *b, kiln_value *x, kiln_value *scale, kiln_value *zero) {
    return add(b, KILN_OP_QUANTIZE, NULL, (kiln_value *[]){x, scale, zero}, 3);
}

kiln_value *kiln_dequantize(kiln_builder *b, kiln_value *q, kiln_value *scale, kiln_value *zero,
                            kiln_dtype dtype) {
    return add(b, KILN_OP_DEQUANTIZE, &(kiln_attrs){.dequantize = {dtype}},
               (kiln_value *[]){q, scale, zero}, 3);
}

kiln_value *kiln_reshape(kiln_builder *b, kiln_value *x, const kiln_shape *shape) {
    demand_rank_fits(b, shape->rank);
    if (kiln_shape_equal(&x->shape, shape)) return x;
    return add(b, KILN_OP_RESHAPE, &(kiln_attrs){.reshape = {*shape}}, &x, 1);
}

kiln_value *kiln_unsqueeze(kiln_builder *b, kiln_value *x, int axis) {
    demand_rank_fits(b, x->shape.rank + 1);
    if (axis != x->shape.rank) kiln_demand_axis(b, x, axis);
    kiln_shape shape = {x->shape.rank + 1};
    for (int i = 0; i < x->shape.rank; i++) shape.dim[i + (i >= axis)] = x->shape.dim[i];
    shape.dim[axis] = kiln_size(b, 1);
    return kiln_reshape(b, x, &shape);
}

kiln_value *kiln_squeeze(kiln_builder *b, kiln_value *x, int axis) {
    kiln_demand_axis(b, x, axis);
    kiln_require_equal(b, x->shape.dim[axis], kiln_size(b, 1),
                       "a squeezed axis's size must equal 1");
    kiln_shape shape = {x->shape.rank - 1};
    for (int i = 0; i < shape.rank; i++) shape.dim[i] = x->shape.dim[i + (i >= axis)];
    return kiln_reshape(b, x, &shape);
}

kiln_value *kiln_transpose(kiln_builder *b, kiln_value *x, const int *from) {
    kiln_attrs attrs = {0};
    for (int i = 0; i < x->shape.rank; i++) attrs.transpose.from[i] = from[i];
    return add(b, KILN_OP_TRANSPOSE, &attrs, &x, 1);
}

kiln_value *kiln_swap_axes(kiln_builder *b, kiln_value *x, int first, int second) {
    kiln_demand_axis(b, x, first);
    kiln_demand_axis(b, x, second);
    int from[KILN_MAX_RANK] = {0, 1, 2, 3, 4, 5, 6, 7};
    from[first] = second;
    from[second] = first;
    return kiln_transpose(b, x, from);
}

static kiln_value *with_rank(kiln_builder *b, kiln_value *x, int rank) {
    int added = rank - x->shape.rank;
    if (added <= 0) return x;
    kiln_shape shape = {rank};
    for (int i = 0; i < rank; i++)
        shape.dim[i] = i < added ? kiln_size(b, 1) : x->shape.dim[i - added];
    return kiln_reshape(b, x, &shape);
}

kiln_value *kiln_broadcast(kiln_builder *b, kiln_value *x, const kiln_shape *shape) {
    x = with_rank(b, x, shape->rank);
    return add(b, KILN_OP_BROADCAST, &(kiln_attrs){.broadcast = {*shape}}, &x, 1);
}

kiln_value *kiln_slice(kiln_builder *b, kiln_value *x, int axis, kiln_dim start, kiln_dim count,
                       int64_t step) {
    kiln_demand_axis(b, x, axis);
    kiln_attrs attrs = {.slice.shape = x->shape};
    for (int i = 0; i < x->shape.rank; i++) {
        attrs.slice.start[i] = i == axis ? start : kiln_size(b, 0);
        attrs.slice.step[i] = i == axis ? step : 1;
    }
    attrs.slice.shape.dim[axis] = count;
    return add(b, KILN_OP_SLICE, &attrs, &x, 1);
}

kiln_value *kiln_pad(kiln_builder *b, kiln_value *x, const kiln_dim *before, const kiln_dim *after,
                     kiln_value *fill) {
    kiln_attrs attrs = {.pad.shape = x->shape};
    for (int i = 0; i < x->shape.rank; i++) {
        attrs.pad.before[i] = before[i];
        attrs.pad.shape.dim[i] = kiln_dim_add(x->shape.dim[i], kiln_dim_add(before[i], after[i]));
    }
    return add(b, KILN_OP_PAD, &attrs, (kiln_value *[]){x, fill}, 2);
}

kiln_value *kiln_concat(kiln_builder *b, kiln_value *const *parts, size_t count, int axis) {
    return add(b, KILN_OP_CONCAT, &(kiln_attrs){.concat = {axis}}, parts, count);
}

kiln_value *kiln_gather(kiln_builder *b, kiln_value *x, kiln_value *indices, int axis) {
    return add(b, KILN_OP_GATHER, &(kiln_attrs){.gather = {axis}}, (kiln_value *[]){x, indices}, 2);
}

kiln_value *kiln_reduce(kiln_builder *b, kiln_combine combine, kiln_value *x, uint32_t axes) {
    return add(b, KILN_OP_REDUCE, &(kiln_attrs){.reduce = {combine, axes}}, &x, 1);
}

kiln_value *kiln_matmul(kiln_builder *b, kiln_value *x, kiln_value *y) {
    KILN_DEMAND(b, x->shape.rank && y->shape.rank, "a scalar cannot be multiplied as a matrix");
    bool row = x->shape.rank == 1, column = y->shape.rank == 1;
    if (column) y = kiln_unsqueeze(b, y, 1);
    int rank = (int)kiln_max(x->shape.rank, y->shape.rank);
    x = with_rank(b, x, rank);
    y = with_rank(b, y, rank);
    kiln_value *product = add(b, KILN_OP_MATMUL, NULL, (kiln_value *[]){x, y}, 2);
    if (row) product = kiln_squeeze(b, product, rank - 2);
    return column ? kiln_squeeze(b, product, product->shape.rank - 1) : product;
}

/* One spatial axis becomes the width of an image one row high. */
static kiln_window as_row(kiln_builder *b, const kiln_window *line) {
    return (kiln_window){2,
                         {1, line->size[0]},
                         {1, line->stride[0]},
                         {1, line->dilation[0]},
                         {kiln_size(b, 0), line->pad[0]},
                         {kiln_size(b, 1), line->out[0]}};
}

kiln_value *kiln_conv(kiln_builder *b, kiln_value *x, kiln_value *w, const kiln_conv_attrs *attrs) {
    if (x->shape.rank != 3)
        return add(b, KILN_OP_CONV, &(kiln_attrs){.conv = *attrs}, (kiln_value *[]){x, w}, 2);
    kiln_demand_rank(b, w, 3, "the weights");
    kiln_conv_attrs row = *attrs;
    row.window = as_row(b, &attrs->window);
    x = kiln_unsqueeze(b, x, 2);
    return kiln_squeeze(b, kiln_conv(b, x, kiln_unsqueeze(b, w, 2), &row), 2);
}

kiln_value *kiln_pool(kiln_builder *b, kiln_value *x, const kiln_pool_attrs *attrs) {
    if (x->shape.rank != 3) return add(b, KILN_OP_POOL, &(kiln_attrs){.pool = *attrs}, &x, 1);
    kiln_pool_attrs row = {as_row(b, &attrs->window),
                           attrs->combine,
                           {NULL, attrs->counted_before[0]},
                           {NULL, attrs->counted_after[0]}};
    return kiln_squeeze(b, kiln_pool(b, kiln_unsqueeze(b, x, 2), &row), 2);
}

kiln_value *kiln_softmax(kiln_builder *b, kiln_value *x, int axis, bool log) {
    return add(b, KILN_OP_SOFTMAX, &(kiln_attrs){.softmax = {axis, log}}, &x, 1);
}

kiln_value *kiln_norm(kiln_builder *b, kiln_value *x, uint32_t axes, double epsilon,
                      bool centered) {
    return add(b, KILN_OP_NORM, &(kiln_attrs){.norm = {axes, epsilon, centered}}, &x, 1);
}
