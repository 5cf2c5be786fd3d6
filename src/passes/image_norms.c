/* Takes away the passes of a group or instance norm between convolutions of large images. The first
 * can sum its results and their squares, and the second scale and shift each patch that it reads.
 */
#include "base/dtype.h"
#include "passes/match.h"
#include "passes/rule.h"

enum { MOST_STEPS = 4, SHORTEST_SIDE = 32, LARGE_IMAGES = 1 << 21 };

/* activation(steps(norm(x))), where each step multiplies by or adds one number for each channel. */
typedef struct {
    const kiln_node *norm, *activation, *steps[MOST_STEPS]; /* the last step first */
    int step_count;
    kiln_value *x;
} image_norm;

static kiln_value *before_reshape(kiln_value *value) {
    const kiln_node *reshape = kiln_solely_made_by(value, KILN_OP_RESHAPE);
    return reshape ? reshape->in[0] : value;
}

/* Where the pixels begin in a reshape of the image that keeps them apart from channels, or 0. */
static int first_pixel_axis(const kiln_shape *shape, const kiln_shape *image) {
    kiln_dims *dims = kiln_dims_of(image->dim[0]);
    for (int axis = 2; axis < shape->rank && shape->dim[0] == image->dim[0]; axis++)
        if (kiln_shape_product(dims, shape, axis, shape->rank) ==
            kiln_shape_product(dims, image, 2, 4))
            return axis;
    return 0;
}

/* The operand of a sum or product that has one number for each channel, or -1. */
static int vector_side(const kiln_value *value, const kiln_shape *image) {
    const kiln_node *node = kiln_made_by_binary(value, KILN_MUL);
    if (!node) node = kiln_made_by_binary(value, KILN_ADD);
    int first = first_pixel_axis(&value->shape, image);
    for (int side = 0; node && first && side < 2; side++) {
        const kiln_shape *shape = &node->in[side]->shape;
        if (kiln_dim_is(kiln_shape_product(kiln_dims_of(image->dim[0]), shape, first, shape->rank),
                        1) &&
            kiln_same_shape(node->in[!side], value))
            return side;
    }
    return -1;
}

static bool describe(kiln_value *input, image_norm *it) {
    const kiln_shape *image = &input->shape;
    kiln_value *at = before_reshape(input);
    *it = (image_norm){.activation = kiln_solely_made_by(at, KILN_OP_UNARY)};
    if (it->activation) at = before_reshape(it->activation->in[0]);
    while (it->step_count < MOST_STEPS && kiln_is_sole(at) && vector_side(at, image) >= 0) {
        const kiln_node *step = it->steps[it->step_count++] = at->producer;
        at = before_reshape(step->in[!vector_side(at, image)]);
    }
    it->norm = kiln_solely_made_by(at, KILN_OP_NORM);
    if (!it->norm || at->shape.rank < 3 || at->shape.dim[0] != image->dim[0] ||
        !kiln_dim_is_constant(at->shape.dim[1]) ||
        !kiln_dim_is_multiple_of(image->dim[1], kiln_dim_usual(at->shape.dim[1])) ||
        it->norm->attrs.norm.axes != (1u << at->shape.rank) - 4 ||
        !(it->norm->attrs.norm.epsilon > 0))
        return false;
    it->x = it->norm->in[0];
    return true;
}

static bool reads_large_patches(const kiln_node *conv) {
    const kiln_window *window = &conv->attrs.conv.window;
    const kiln_value *x = conv->in[0];
    if (window->rank != 2 || conv->attrs.conv.groups != 1 || !conv->in[1]->constant ||
        kiln_dtype_size(x->dtype) != 2 || !kiln_dim_is_multiple_of(x->shape.dim[1], 8) ||
        kiln_usual_count(&x->shape) < LARGE_IMAGES)
        return false;
    for (int i = 0; i < 2; i++)
        if (window->stride[i] != 1 || window->dilation[i] != 1 || window->size[i] < 3 ||
            window->size[i] > 5 || !kiln_dim_is_constant(x->shape.dim[2 + i]) ||
            kiln_dim_usual(window->out[i]) < SHORTEST_SIDE)
            return false;
    return true;
}

/* In FP32, as [images or 1, groups, channels of a group]. */
static kiln_value *vector_of(kiln_builder *b, const kiln_node *step, const kiln_shape *image,
                             const kiln_shape *grouped) {
    kiln_value *vector = step->in[vector_side(step->out[0], image)];
    kiln_shape whole = step->out[0]->shape;
    for (int axis = first_pixel_axis(&whole, image); axis < whole.rank; axis++)
        whole.dim[axis] = kiln_size(b, 1);
    whole.dim[0] = vector->shape.dim[0];
    vector = kiln_reshape(b, kiln_broadcast(b, vector, &whole),
                          &(kiln_shape){3, {whole.dim[0], grouped->dim[1], grouped->dim[2]}});
    return kiln_cast(b, vector, KILN_FLOAT32);
}

static kiln_value *by_channel(kiln_builder *b, kiln_value *vector, const kiln_shape *grouped) {
    const kiln_dim *size = grouped->dim;
    kiln_dim one = kiln_size(b, 1);
    vector = kiln_broadcast(b, vector, &(kiln_shape){3, {size[0], size[1], size[2]}});
    return kiln_reshape(b, vector,
                        &(kiln_shape){4, {size[0], kiln_dim_mul(size[1], size[2]), one, one}});
}

/* In 16 bits the variance of FP32 sums is no worse than the rounding of x has left it. */
static kiln_value *dissolve_image_norm(kiln_builder *b, const kiln_node *node) {
    image_norm it;
    if (!reads_large_patches(node) || !describe(node->in[0], &it)) return NULL;
    kiln_builder own = {b->graph, b->region, it.norm->origin};
    const kiln_shape *image = &node->in[0]->shape;
    kiln_dim images = image->dim[0], groups = it.x->shape.dim[1];
    kiln_shape grouped = {
        5, {images, groups, kiln_dim_div(image->dim[1], groups), image->dim[2], image->dim[3]}};
    const kiln_node *split = kiln_made_by(it.x, KILN_OP_RESHAPE);
    kiln_value *x = kiln_reshape(&own, split ? split->in[0] : it.x, image), *mean, *scale;
    kiln_value *moments = kiln_moments(&own, kiln_reshape(&own, x, &grouped), 7u << 2);
    moments = kiln_unsqueeze(&own, moments, 2);
    kiln_statistics(&own, it.norm, moments, KILN_FLOAT32, &mean, &scale);

    kiln_value *shift = kiln_scalar(&own, KILN_FLOAT32, 0);
    while (it.step_count--) {
        const kiln_node *step = it.steps[it.step_count];
        kiln_value *vector = vector_of(&own, step, image, &grouped);
        if (step->attrs.binary.function == KILN_MUL)
            scale = kiln_binary(&own, KILN_MUL, scale, vector);
        shift = kiln_binary(&own, step->attrs.binary.function, shift, vector);
    }
    if (mean) shift = kiln_binary(&own, KILN_SUB, shift, kiln_binary(&own, KILN_MUL, mean, scale));
    scale = by_channel(&own, scale, &grouped);
    shift = by_channel(&own, shift, &grouped);
    kiln_value *y = kiln_binary(&own, KILN_MUL, kiln_cast(&own, x, KILN_FLOAT32), scale);
    y = kiln_cast(&own, kiln_binary(&own, KILN_ADD, y, shift), x->dtype);
    return kiln_redo_over(b, node, it.activation ? kiln_redo_over(b, it.activation, y) : y);
}

const kiln_rule kiln_image_norm_rules[] = {
    {"dissolve-image-norm", KILN_OP_CONV, dissolve_image_norm, KILN_RULE_REGROUPS}, {0}};
