#include "cuda/product/product.h"

#include "base/dtype.h"
#include "base/numbers.h"

bool kiln_is_pointwise_conv(const kiln_node *conv) {
    const kiln_window *window = &conv->attrs.conv.window;
    for (int i = 0; i < window->rank; i++)
        if (window->size[i] != 1 || window->stride[i] != 1 || !kiln_dim_is(window->pad[i], 0) ||
            window->out[i] != conv->in[0]->shape.dim[2 + i])
            return false;
    return true;
}

bool kiln_is_depthwise(const kiln_node *conv) {
    int64_t groups = conv->attrs.conv.groups;
    return conv->attrs.conv.window.rank == 2 && groups > 1 &&
           kiln_dim_is(conv->in[0]->shape.dim[1], groups) &&
           kiln_dim_is(conv->out[0]->shape.dim[1], groups);
}

bool kiln_is_stem(const kiln_node *conv) {
    const kiln_conv_attrs *attrs = &conv->attrs.conv;
    const kiln_value *x = conv->in[0];
    return attrs->window.rank == 2 && attrs->groups == 1 && conv->in[1]->constant &&
           (x->dtype == KILN_FLOAT16 || x->dtype == KILN_BFLOAT16) &&
           kiln_dim_highest(x->shape.dim[1]) <= 4;
}

/* The fewest that make whole tiles of a useful width. The last merged group may be short. */
static int64_t groups_to_merge(const kiln_product *product) {
    int64_t channel_bytes = kiln_dim_usual(product->channels) * product->element_bytes;
    int64_t filters = kiln_dim_usual(product->filters) / product->groups, merged = 1;
    int64_t tile = product->type == KILN_FLOAT32 && !product->tf32 ? 2 : 16;
    while (merged < product->groups &&
           (merged * channel_bytes % 16 || merged * filters % tile || merged * filters < 2 * tile))
        merged++;
    return merged;
}

static kiln_window single_position(kiln_dims *dims) {
    kiln_dim zero = kiln_dim_constant(dims, 0), one = kiln_dim_constant(dims, 1);
    return (kiln_window){2, {1, 1}, {1, 1}, {1, 1}, {zero, zero}, {one, one}};
}

static void copy_axis(kiln_window *to, int at, const kiln_window *from, int axis) {
    to->size[at] = from->size[axis], to->stride[at] = from->stride[axis];
    to->dilation[at] = from->dilation[axis];
    to->pad[at] = from->pad[axis], to->out[at] = from->out[axis];
}

static bool describe_conv(kiln_product *product) {
    const kiln_conv_attrs *attrs = &product->anchor->attrs.conv;
    const kiln_shape *x = &product->anchor->in[0]->shape, *w = &product->anchor->in[1]->shape;
    const kiln_window *window = &attrs->window;
    if (!product->packs_weights && attrs->groups > 1) return false;
    product->is_volume = window->rank == 3;
    if (product->is_volume) {
        copy_axis(&product->across_planes, 0, window, 0);
        product->in_z = x->dim[2];
    }
    for (int i = 0; i < 2; i++) copy_axis(&product->window, i, window, window->rank - 2 + i);
    product->tf32 &= attrs->tf32;
    product->groups = attrs->groups;
    product->row_rank = 1 + window->rank;
    product->column_axis = 1;
    product->images = kiln_dim_mul(x->dim[0], product->across_planes.out[0]);
    product->in_y = x->dim[x->rank - 2], product->in_x = x->dim[x->rank - 1];
    product->rows = x->dim[0], product->filters = w->dim[0], product->channels = w->dim[1];
    for (int i = 0; i < window->rank; i++) {
        product->row_axes[1 + i] = 2 + i;
        product->taps *= window->size[i];
        product->rows = kiln_dim_mul(product->rows, window->out[i]);
    }
    product->is_pointwise = kiln_is_pointwise_conv(product->anchor);
    product->merged = groups_to_merge(product);
    product->merged_groups = kiln_ceil_div(product->groups, product->merged);
    return true;
}

static void describe_matmul(kiln_product *product) {
    const kiln_shape *b = &product->anchor->in[1]->shape, *result = &product->anchor->out[0]->shape;
    kiln_dims *dims = kiln_dims_of(b->dim[0]);

    int rank = result->rank;
    product->packs_weights &= kiln_dim_is(kiln_shape_product(dims, b, 0, rank - 2), 1);
    product->tf32 &= product->anchor->attrs.matmul.tf32;
    product->batch_rank = product->packs_weights ? 0 : rank - 2;
    for (int axis = product->batch_rank; axis < rank - 1; axis++)
        product->row_axes[product->row_rank++] = axis;
    product->column_axis = rank - 1;
    product->batches = kiln_shape_product(dims, result, 0, product->batch_rank);
    product->rows = product->images =
        kiln_shape_product(dims, result, product->batch_rank, rank - 1);
    product->filters = b->dim[rank - 1], product->channels = b->dim[rank - 2];
}

bool kiln_product_of(const kiln_group *group, kiln_product *product) {
    const kiln_node *anchor = group->anchor;
    if (!anchor || (anchor->op != KILN_OP_CONV && anchor->op != KILN_OP_MATMUL)) return false;
    kiln_dtype type = anchor->in[1]->dtype, input_type = anchor->in[0]->dtype;
    if (type != KILN_FLOAT32 && type != KILN_FLOAT16 && type != KILN_BFLOAT16 &&
        type != KILN_INT8 && type != KILN_FLOAT8_E4M3)
        return false;
    if (input_type != type && !(input_type == KILN_UINT8 && type == KILN_INT8)) return false;
    kiln_window single = single_position(kiln_dims_of(anchor->out[0]->shape.dim[0]));
    kiln_dim one = single.out[0];
    *product = (kiln_product){
        .group = group,
        .anchor = anchor,
        .is_conv = anchor->op == KILN_OP_CONV,
        .tf32 = type == KILN_FLOAT32,
        .type = type,
        .input_type = input_type,
        .element_bytes = (int)kiln_dtype_size(type),
        .input = kiln_group_input(group, anchor->in[0]),
        .weights = kiln_group_input(group, anchor->in[1]),
        .batches = one,
        .groups = 1,
        .taps = 1,
        .merged_groups = 1,
        .merged = 1,
        .window = single,
        .across_planes = single,
        .in_z = one,
        .in_y = one,
        .in_x = one,
        .is_pointwise = true,
    };
    product->packs_weights = product->weights && product->weights->view.constant &&
                             kiln_shape_is_constant(&anchor->in[1]->shape);
    if (!product->is_conv)
        describe_matmul(product);
    else if (!describe_conv(product))
        return false;
    const kiln_dim sizes[] = {product->rows, product->filters, product->channels,
                              product->in_z, product->in_y,    product->in_x};
    for (size_t i = 0; i < KILN_COUNT(sizes); i++)
        if (kiln_dim_is(sizes[i], 0)) return false;
    return true;
}

int64_t kiln_product_width(const kiln_product *product) {
    return kiln_dim_usual(product->channels) * product->merged;
}

int64_t kiln_product_group_filters(const kiln_product *product) {
    return kiln_dim_usual(product->filters) / product->groups * product->merged;
}

kiln_dim kiln_product_pitch(const kiln_product *product, const kiln_operand *operand) {
    if (!operand) return NULL;
    int64_t aligned = 16 / (int64_t)kiln_dtype_size(operand->value->dtype);
    kiln_dim pitch;
    if (!kiln_view_is_aligned(operand, product->column_axis, aligned) ||
        !kiln_view_merges(operand, product->row_axes, product->row_rank, &pitch))
        return NULL;
    if (kiln_dim_usual(pitch) > 0) return pitch;
    const kiln_shape *shape = &operand->value->shape;
    for (int i = 0; i < product->row_rank; i++)
        if (!kiln_dim_is(shape->dim[product->row_axes[i]], 1)) return NULL;
    return kiln_dim_times(kiln_dim_ceil_div(shape->dim[product->column_axis], aligned), aligned);
}

bool kiln_is_same_for_all_rows(const kiln_product *product, const kiln_operand *operand) {
    for (int i = 0; i < product->row_rank; i++)
        if (!kiln_dim_is(operand->view.stride[product->row_axes[i]], 0)) return false;
    return true;
}

bool kiln_has_column_constants(const kiln_product *product) {
    KILN_EACH (input, &product->group->inputs)
        if (input->view.constant && input != product->weights &&
            !kiln_is_same_for_all_rows(product, input))
            return false;
    return true;
}

static double stored_bytes(const kiln_operand *operand, const int64_t *symbols) {
    double bytes = (double)kiln_dtype_size(operand->value->dtype);
    for (int axis = 0; axis < operand->value->shape.rank; axis++)
        if (!kiln_dim_is(operand->view.stride[axis], 0))
            bytes *= (double)kiln_dim_eval(operand->value->shape.dim[axis], symbols);
    return bytes;
}

kiln_product_load kiln_product_load_at(const kiln_target *target, const kiln_product *product,
                                       const int64_t *symbols) {
    const double bytes_per_us = target->costs.bytes_per_us;
    kiln_product_load load = {
        .batches = (double)kiln_dim_eval(product->batches, symbols),
        .rows = (double)kiln_dim_eval(product->rows, symbols),
        .filters = (double)kiln_dim_eval(product->filters, symbols),
        .depth = (double)kiln_dim_eval(product->channels, symbols) *
                 (double)(product->merged * product->taps),
        .epilogue_cycles = 0.03,
    };
    /* Weights wait in L2, unless the kernels before have too few rows to fetch them meanwhile. */
    KILN_EACH (input, &product->group->inputs) {
        double bytes = stored_bytes(input, symbols);
        if (!input->view.constant || load.rows <= (bytes > 16 << 20 ? 64 : 16))
            load.memory_us += bytes / bytes_per_us;
    }
    KILN_EACH (output, &product->group->outputs)
        load.memory_us += stored_bytes(output, symbols) / bytes_per_us;
    KILN_EACH (node, &product->group->nodes) {
        bool costly = (*node)->op == KILN_OP_UNARY && (*node)->attrs.unary.function != KILN_RELU;
        load.epilogue_cycles += costly ? 0.06 : 0.008;
    }
    return load;
}
