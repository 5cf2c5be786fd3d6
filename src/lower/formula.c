#include "lower/formula.h"

kiln_value *kiln_list(kiln_builder *b, kiln_dtype dtype, const void *elements, size_t count) {
    return kiln_constant(b, &(kiln_tensor){dtype, 1, {(int64_t)count}, (void *)elements});
}

kiln_value *kiln_size_value(kiln_builder *b, kiln_dtype dtype, kiln_dim size) {
    return kiln_cast(b, kiln_sizes(b, KILN_INT64, &(kiln_shape){0}, &size), dtype);
}

kiln_value *kiln_with_size(kiln_builder *b, kiln_binary_function function, kiln_value *x,
                           kiln_dim size) {
    return kiln_binary(b, function, x, kiln_size_value(b, x->dtype, size));
}

kiln_value *kiln_apply(kiln_builder *b, kiln_op op, const kiln_attrs *attrs, kiln_value *const *in,
                       size_t count) {
    kiln_value *result;
    kiln_add_node(b, op, attrs, in, count, &result);
    return result;
}

kiln_value *kiln_along(kiln_builder *b, kiln_value *x, int axis, int rank) {
    if (rank > KILN_MAX_RANK)
        kiln_reject(b, KILN_ERROR_UNSUPPORTED, "it needs more than the limit of %d axes",
                    KILN_MAX_RANK);
    kiln_shape shape = {rank};
    for (int i = 0; i < rank; i++)
        shape.dim[i] = i == axis ? kiln_element_count(b, x) : kiln_size(b, 1);
    return kiln_reshape(b, x, &shape);
}

kiln_value *kiln_iota_along(kiln_builder *b, kiln_dtype dtype, kiln_dim count, int axis, int rank) {
    return kiln_along(b, kiln_iota(b, dtype, count), axis, rank);
}

kiln_value *kiln_is_inside(kiln_builder *b, kiln_value *x, kiln_dim size) {
    kiln_value *above = at_most(b, kiln_scalar(b, x->dtype, 0), x);
    return both(b, above, kiln_with_size(b, KILN_LESS_EQUAL, x, kiln_dim_plus(size, -1)));
}

kiln_value *kiln_clamp_inside(kiln_builder *b, kiln_value *x, kiln_dim size) {
    return kiln_with_size(b, KILN_MIN, maximum_k(b, x, 0), kiln_dim_plus(size, -1));
}

kiln_value *kiln_move_axis(kiln_builder *b, kiln_value *x, int from, int to) {
    int order[KILN_MAX_RANK] = {0};
    for (int axis = 0, next = 0; axis < x->shape.rank; axis++) {
        if (next == from) next++;
        order[axis] = axis == to ? from : next++;
    }
    return kiln_transpose(b, x, order);
}

kiln_value *kiln_drop_axes(kiln_builder *b, kiln_value *x, uint32_t axes) {
    kiln_shape shape = {0};
    for (int axis = 0; axis < x->shape.rank; axis++)
        if (!(axes >> axis & 1)) shape.dim[shape.rank++] = size_of(x, axis);
    return kiln_reshape(b, x, &shape);
}

kiln_value *kiln_reverse(kiln_builder *b, kiln_value *x, int axis) {
    return kiln_slice(b, x, axis, kiln_dim_plus(size_of(x, axis), -1), size_of(x, axis), -1);
}

kiln_value *kiln_join(kiln_builder *b, kiln_value *first, kiln_value *second, int axis) {
    return kiln_concat(b, (kiln_value *[]){first, second}, 2, axis);
}

kiln_value *kiln_pad_axis(kiln_builder *b, kiln_value *x, int axis, kiln_dim before, kiln_dim size,
                          double fill) {
    kiln_dim befores[KILN_MAX_RANK], afters[KILN_MAX_RANK];
    for (int i = 0; i < KILN_MAX_RANK; i++) befores[i] = afters[i] = kiln_size(b, 0);
    befores[axis] = before;
    afters[axis] = kiln_dim_sub(size, kiln_dim_add(before, size_of(x, axis)));
    return kiln_pad(b, x, befores, afters, kiln_scalar(b, x->dtype, fill));
}

kiln_value *kiln_arg_reduce(kiln_builder *b, kiln_value *x, int axis, bool largest, bool last) {
    return kiln_apply(b, KILN_OP_ARG_REDUCE, &(kiln_attrs){.arg_reduce = {axis, largest, last}}, &x,
                      1);
}

kiln_value *kiln_cumulative(kiln_builder *b, kiln_combine combine, kiln_value *x, int axis) {
    return kiln_apply(b, KILN_OP_CUMULATIVE, &(kiln_attrs){.cumulative = {combine, axis}}, &x, 1);
}

kiln_value *kiln_scatter_rows(kiln_builder *b, kiln_combine combine, kiln_value *x,
                              kiln_value *indices, kiln_value *updates) {
    kiln_value *in[] = {x, indices, updates};
    return kiln_apply(b, KILN_OP_SCATTER, &(kiln_attrs){.scatter = {combine}}, in, 3);
}
