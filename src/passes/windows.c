/* Simplifies convolutions and pools. */
#include "passes/match.h"
#include "passes/rule.h"

#include <math.h>

enum { MOST_CHANNELS_SUMMED = 64 };

/* For a pad that only adds to the spatial axes: its fill and amounts. */
static bool spatial_padding(const kiln_node *pad, double *fill, kiln_dim *before, kiln_dim *after) {
    if (!pad || !kiln_value_is_uniform(pad->in[1], fill)) return false;
    const kiln_shape *inner = &pad->in[0]->shape, *outer = &pad->out[0]->shape;
    for (int axis = 0; axis < inner->rank; axis++) {
        kiln_dim first = pad->attrs.pad.before[axis];
        kiln_dim last = kiln_dim_sub(kiln_dim_sub(outer->dim[axis], inner->dim[axis]), first);
        if (axis < 2 && (!kiln_dim_is(first, 0) || !kiln_dim_is(last, 0))) return false;
        if (kiln_dim_lowest(first) < 0 || kiln_dim_lowest(last) < 0) return false;
        if (axis < 2) continue;
        before[axis - 2] = first;
        after[axis - 2] = last;
    }
    return true;
}

/* The fill must be zero, as the convolution's own padding is. */
static kiln_value *pad_into_conv(kiln_builder *b, const kiln_node *node) {
    const kiln_node *pad = kiln_made_by(node->in[0], KILN_OP_PAD);
    kiln_dim before[KILN_MAX_RANK], after[KILN_MAX_RANK];
    double fill;
    if (!spatial_padding(pad, &fill, before, after) || fill != 0) return NULL;
    kiln_attrs attrs = node->attrs;
    kiln_window *window = &attrs.conv.window;
    for (int i = 0; i < window->rank; i++) window->pad[i] = kiln_dim_add(window->pad[i], before[i]);
    return kiln_redo_as(b, node, &attrs, (kiln_value *[]){pad->in[0], node->in[1]});
}

static bool every_window_meets(const kiln_window *window, const kiln_shape *input) {
    for (int i = 0; i < window->rank; i++) {
        kiln_dim last_start = kiln_dim_sub(
            kiln_dim_times(kiln_dim_plus(window->out[i], -1), window->stride[i]), window->pad[i]);
        if (window->dilation[i] != 1 || kiln_dim_highest(window->pad[i]) >= window->size[i] ||
            !kiln_dim_is_at_most(kiln_dim_plus(last_start, 1), input->dim[2 + i]))
            return false;
    }
    return true;
}

/* The fill must add nothing to a sum, or never be a window's maximum. */
static kiln_value *pad_into_pool(kiln_builder *b, const kiln_node *node) {
    const kiln_node *pad = kiln_made_by(node->in[0], KILN_OP_PAD);
    kiln_dim before[KILN_MAX_RANK], after[KILN_MAX_RANK];
    double fill;
    if (!spatial_padding(pad, &fill, before, after)) return NULL;
    kiln_attrs attrs = node->attrs;
    kiln_pool_attrs *pool = &attrs.pool;
    for (int i = 0; i < pool->window.rank; i++) {
        pool->window.pad[i] = kiln_dim_add(pool->window.pad[i], before[i]);
        if (pool->combine != KILN_COMBINE_MEAN) continue;
        pool->counted_before[i] = kiln_dim_add(pool->counted_before[i], before[i]);
        pool->counted_after[i] = kiln_dim_add(pool->counted_after[i], after[i]);
    }
    bool never_wins = fill == -INFINITY || (fill <= 0 && kiln_made_by_unary(pad->in[0], KILN_RELU));
    bool unseen = pool->combine == KILN_COMBINE_MAX
                      ? never_wins && every_window_meets(&pool->window, &pad->in[0]->shape)
                      : fill == 0;
    return unseen ? kiln_redo_as(b, node, &attrs, pad->in) : NULL;
}

/* The window must be the whole axis, with no padding. */
static kiln_value *pool_of_whole_axes(kiln_builder *b, const kiln_node *node) {
    const kiln_window *window = &node->attrs.pool.window;
    uint32_t axes = 0;
    for (int i = 0; i < window->rank; i++) {
        kiln_dim size = node->in[0]->shape.dim[2 + i];
        if (kiln_window_passes_through(window, i, size)) continue;
        if (!kiln_dim_is(size, window->size[i]) || window->dilation[i] != 1 ||
            !kiln_dim_is(window->pad[i], 0) || !kiln_dim_is(window->out[i], 1))
            return NULL;
        axes |= 4u << i;
    }
    return axes ? kiln_reduce(b, node->attrs.pool.combine, node->in[0], axes) : node->in[0];
}

/* One pointwise filter is a weighted sum of channels, with no work for a matrix unit. The terms are
 * the same. */
static kiln_value *single_filter_as_sum(kiln_builder *b, const kiln_node *node) {
    kiln_value *x = node->in[0], *weights = node->in[1];
    const kiln_window *window = &node->attrs.conv.window;
    if (!kiln_is_real(x->dtype) || !kiln_dim_is(weights->shape.dim[0], 1) ||
        kiln_dim_highest(weights->shape.dim[1]) > MOST_CHANNELS_SUMMED ||
        weights->shape.dim[1] != x->shape.dim[1])
        return NULL;
    for (int i = 0; i < window->rank; i++)
        if (!kiln_window_passes_through(window, i, x->shape.dim[2 + i])) return NULL;
    return kiln_reduce(b, KILN_COMBINE_SUM, kiln_binary(b, KILN_MUL, x, weights), 1u << 1);
}

const kiln_rule kiln_window_rules[] = {{"pad-into-conv", KILN_OP_CONV, pad_into_conv},
                                       {"single-filter-as-sum", KILN_OP_CONV, single_filter_as_sum},
                                       {"pad-into-pool", KILN_OP_POOL, pad_into_pool},
                                       {"pool-of-whole-axes", KILN_OP_POOL, pool_of_whole_axes},
                                       {0}};
