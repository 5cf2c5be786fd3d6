/* Stock plugins that are a standard operator or two under another name. */
#include "lower/plugins/stock.h"

/* For both spatial axes. mmdeploy may write a padding twice, once for each end. */
static void pair_field(kiln_call *c, const char *name, int64_t fallback, int64_t *pair) {
    kiln_ints list = kiln_ints_attribute(c, name);
    if (list.count == 3 || list.count > 4)
        kiln_invalid(c, "attribute \"%s\" needs a value for each of two axes", name);
    pair[0] = list.count ? list.items[0] : fallback;
    pair[1] = list.count ? list.items[list.count / 2] : fallback;
}

static kiln_value *deform_conv(kiln_call *c) {
    bool modulated = c->variant;
    int64_t stride[2], pad[2], dilation[2];
    pair_field(c, "stride", 1, stride);
    pair_field(c, "padding", 0, pad);
    pair_field(c, "dilation", 1, dilation);
    int64_t groups = kiln_int_attribute(c, "groups", kiln_int_attribute(c, "group", 1));
    int64_t offset_groups =
        kiln_int_attribute(c, "deform_groups", kiln_int_attribute(c, "deformable_group", 1));
    kiln_value *mask = modulated ? kiln_input(c, 2) : NULL;
    kiln_value *bias = modulated ? kiln_optional_input(c, 4) : NULL;
    return kiln_delegate(c, "DeformConv",
                         OPERANDS(kiln_input_of_rank(c, 0, 4, 4), kiln_input(c, 2 + modulated),
                                  kiln_input(c, 1), bias, mask),
                         ATTRIBUTES(WITH_INTS("strides", stride[0], stride[1]),
                                    WITH_INTS("pads", pad[0], pad[1], pad[0], pad[1]),
                                    WITH_INTS("dilations", dilation[0], dilation[1]),
                                    WITH_INTS("group", groups),
                                    WITH_INTS("offset_group", offset_groups)));
}

static kiln_value *masked_conv(kiln_call *c) {
    kiln_builder *b = c->b;
    int64_t stride[2], pad[2];
    pair_field(c, "stride", 1, stride);
    pair_field(c, "padding", 0, pad);
    kiln_value *y = kiln_delegate(
        c, "Conv", OPERANDS(kiln_input(c, 0), kiln_input(c, 2), kiln_optional_input(c, 3)),
        ATTRIBUTES(WITH_INTS("strides", stride[0], stride[1]),
                   WITH_INTS("pads", pad[0], pad[1], pad[0], pad[1])));
    kiln_value *mask = widened(b, kiln_unsqueeze(b, kiln_input_of_rank(c, 1, 3, 3), 1));
    return select_k(b, negation(b, at_most_k(b, mask, 0)), y, 0);
}

/* Each pixel's channels are a window about it, which is laid on the whole map. */
static kiln_value *psa_mask(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 4, 4), *tap = NULL,
               *inside = kiln_scalar(b, KILN_BOOL, 1);
    bool collects = !kiln_int_attribute(c, "psa_type", 0);
    kiln_shape window = kiln_shape_in(c, kiln_weights_field(c, "mask_size", KILN_INT64, true), 1);
    if (window.rank != 2) kiln_invalid(c, "mask_size must have a height and a width");
    kiln_require_equal(b, size_of(x, 1), kiln_dim_mul(window.dim[0], window.dim[1]),
                       "there must be a channel for each place in the mask");
    kiln_value *pixel[2];
    for (int i = 0; i < 2; i++) {
        pixel[i] = kiln_iota_along(b, KILN_INT32, size_of(x, 2 + i), collects ? 2 + i : i, 4);
        kiln_value *at =
            sub(b, kiln_iota_along(b, KILN_INT32, size_of(x, 2 + i), collects ? i : 2 + i, 4),
                pixel[i]);
        at = kiln_with_size(b, KILN_ADD, at,
                            kiln_dim_floor_div(kiln_dim_plus(window.dim[i], -1), 2));
        inside = both(b, inside, kiln_is_inside(b, at, window.dim[i]));
        tap = i ? add(b, kiln_with_size(b, KILN_MUL, tap, window.dim[1]), at) : at;
    }
    for (int i = 0; i < 2; i++)
        tap = add(b, kiln_with_size(b, KILN_MUL, tap, size_of(x, 2 + i)), pixel[i]);
    kiln_value *y = kiln_reshape(b, x, SHAPE(size_of(x, 0), size_between(b, x, 1, 4)));
    y = select_k(b, inside, kiln_gather(b, y, select_k(b, inside, tap, 0), 1), 0);
    return kiln_reshape(
        b, y, SHAPE(size_of(x, 0), size_between(b, x, 2, 4), size_of(x, 2), size_of(x, 3)));
}

static const char *numbered_choice(kiln_call *c, const char *name, const char *const choices[3]) {
    int64_t number = kiln_int_attribute(c, name, 0);
    if (number < 0 || number > 2) kiln_invalid(c, "attribute \"%s\" must be 0, 1 or 2", name);
    return choices[number];
}

static kiln_value *grid_sampler(kiln_call *c) {
    const char *mode =
        numbered_choice(c, "interpolation_mode", (const char *[]){"linear", "nearest", "cubic"});
    const char *padding =
        numbered_choice(c, "padding_mode", (const char *[]){"zeros", "border", "reflection"});
    return kiln_delegate(c, "GridSample", kiln_inputs_with(c, kiln_input(c, 0)),
                         ATTRIBUTES(WITH_TEXT("mode", mode), WITH_TEXT("padding_mode", padding)));
}

static kiln_value *resize_image(kiln_call *c, const float *factors, const char *mode,
                                const char *rule) {
    kiln_value *scales = kiln_list(c->b, KILN_FLOAT32, (float[]){1, 1, factors[0], factors[1]}, 4);
    return kiln_delegate(c, "Resize", OPERANDS(kiln_input_of_rank(c, 0, 4, 4), NULL, scales),
                         ATTRIBUTES(WITH_TEXT("mode", mode), WITH_TEXT("nearest_mode", "floor"),
                                    WITH_TEXT("coordinate_transformation_mode", rule)));
}

static kiln_value *bicubic(kiln_call *c) {
    return resize_image(c, kiln_floats_field(c, "scale_factor", 2), "cubic",
                        kiln_int_attribute(c, "align_corners", 0) ? "align_corners" : "half_pixel");
}

static kiln_value *resize_nearest(kiln_call *c) {
    float scale = (float)kiln_float_attribute(c, "scale", 2);
    return resize_image(c, (float[]){scale, scale}, "nearest", "asymmetric");
}

static kiln_value *input_or_field(kiln_call *c, size_t index, const char *name) {
    kiln_value *given = kiln_optional_input(c, index);
    return given ? given : kiln_weights_field(c, name, KILN_FLOAT32, true);
}

static kiln_value *instance_norm(kiln_call *c) {
    kiln_value *scale = input_or_field(c, 1, "scales"), *bias = input_or_field(c, 2, "bias");
    kiln_value *y = kiln_delegate(c, "InstanceNormalization",
                                  OPERANDS(kiln_input(c, 0), scale, bias), NO_ATTRIBUTES);
    if (!kiln_int_attribute(c, "relu", 0)) return y;
    double slope = kiln_float_attribute(c, "alpha", 0);
    return kiln_delegate(c, "LeakyRelu", OPERANDS(y), ATTRIBUTES(WITH_FLOAT("alpha", slope)));
}

static kiln_value *group_norm(kiln_call *c) {
    double epsilon = kiln_float_attribute(c, "eps", kiln_float_attribute(c, "epsilon", 1e-5F));
    kiln_value *scale = flatten(c->b, kiln_input(c, 1)), *bias = flatten(c->b, kiln_input(c, 2));
    return kiln_delegate(c, "GroupNormalization", OPERANDS(kiln_input(c, 0), scale, bias),
                         ATTRIBUTES(WITH_FLOAT("epsilon", epsilon)));
}

/* The standard operator of the same name. */
static kiln_value *namesake(kiln_call *c) {
    return kiln_delegate(c, c->layer->type, kiln_inputs_with(c, kiln_input(c, 0)), NO_ATTRIBUTES);
}

static kiln_value *identity(kiln_call *c) { return kiln_input(c, 0); }

static kiln_value *flatten_concat(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_values parts = {0};
    kiln_dim one = kiln_size(b, 1);
    if (kiln_int_attribute(c, "axis", 1) != 1 || kiln_int_attribute(c, "ignoreBatch", 0))
        kiln_unsupported(c, "only axis 1 is supported, without ignoreBatch");
    for (size_t i = 0; !i || i < c->in_count; i++) {
        kiln_value *x = kiln_input_of_rank(c, i, 2, KILN_MAX_RANK);
        KILN_PUSH(c->arena, &parts,
                  kiln_reshape(
                      b, x, SHAPE(size_of(x, 0), size_between(b, x, 1, x->shape.rank), one, one)));
    }
    return kiln_concat(b, parts.items, parts.count, 1);
}

/* Darknet's: SpaceToDepth, on the same bytes seen as an image that is `stride` times as large. */
static kiln_value *reorg(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 4, 4);
    int64_t stride = kiln_count_attribute(c, "stride", 0);
    kiln_dim batch = size_of(x, 0), channels = size_of(x, 1), height = size_of(x, 2),
             width = size_of(x, 3);
    kiln_value *y =
        kiln_reshape(b, x,
                     SHAPE(batch, kiln_dim_floor_div(channels, stride * stride),
                           kiln_dim_times(height, stride), kiln_dim_times(width, stride)));
    y = kiln_delegate(c, "SpaceToDepth", OPERANDS(y), ATTRIBUTES(WITH_INTS("blocksize", stride)));
    return kiln_reshape(b, y,
                        SHAPE(batch, kiln_dim_times(channels, stride * stride),
                              kiln_dim_floor_div(height, stride),
                              kiln_dim_floor_div(width, stride)));
}

/* Anchors for each pixel of a map, whose height and width are the lengths of two inputs. */
static kiln_value *grid_priors(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *base = kiln_input_of_rank(c, 0, 2, 2), *anchors = widened(b, base);
    for (int i = 0; i < 2; i++) {
        kiln_dim size = size_of(kiln_input_of_rank(c, 1 + (size_t)i, 1, KILN_MAX_RANK), 0);
        float stride = (float)kiln_count_attribute(c, i ? "stride_w" : "stride_h", 1);
        float x = i ? stride : 0, y = stride - x;
        kiln_value *steps =
            kiln_cast(b, kiln_list(b, KILN_FLOAT32, (float[]){x, y, x, y}, 4), anchors->dtype);
        anchors = add(b, anchors, mul(b, kiln_iota_along(b, anchors->dtype, size, i, 4), steps));
    }
    anchors = kiln_reshape(b, anchors, SHAPE(size_between(b, anchors, 0, 3), kiln_size(b, 4)));
    return kiln_cast(b, anchors, base->dtype);
}

static kiln_value *corner_pool(kiln_call *c) {
    enum { TOP, BOTTOM, LEFT, RIGHT };
    kiln_builder *b = c->b;
    int64_t mode = kiln_int_attribute(c, "mode", TOP);
    if (mode < TOP || mode > RIGHT) kiln_invalid(c, "its mode must be from 0 to 3");
    int axis = mode < LEFT ? 2 : 3;
    kiln_value *x = kiln_input_of_rank(c, 0, 4, 4);
    if (mode == BOTTOM || mode == RIGHT) return kiln_cumulative(b, KILN_COMBINE_MAX, x, axis);
    return kiln_reverse(b, kiln_cumulative(b, KILN_COMBINE_MAX, kiln_reverse(b, x, axis), axis),
                        axis);
}

/* Each output pixel weighs the window around its source by a kernel of its own. */
static kiln_value *carafe(kiln_call *c) {
    enum { WIDEST = 31 };
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 4, 4), *masks = kiln_input_of_rank(c, 1, 4, 4);
    int64_t size = kiln_count_attribute(c, "kernel_size", 0),
            groups = kiln_count_attribute(c, "group_size", 1);
    if (size > WIDEST || size % 2 == 0)
        kiln_invalid(c, "its kernel's size must be odd, and at most %d", WIDEST);
    kiln_dim scale = kiln_size(
        b, (int64_t)fmin(fmax(kiln_float_attribute(c, "scale_factor", 1), 1), KILN_LARGEST_SIZE));
    kiln_dim batch = size_of(x, 0), height = size_of(x, 2), width = size_of(x, 3),
             one = kiln_size(b, 1);
    kiln_shape result = {
        4, {batch, size_of(x, 1), kiln_dim_mul(height, scale), kiln_dim_mul(width, scale)}};
    kiln_dim planes = kiln_dim_times(batch, groups);
    masks = kiln_reshape(b, masks,
                         SHAPE(planes, kiln_size(b, size * size), height, scale, width, scale));
    x = kiln_reshape(
        b, x, SHAPE(planes, kiln_dim_floor_div(size_of(x, 1), groups), height, one, width, one));
    for (int axis = 2; axis <= 4; axis += 2)
        x = kiln_pad_axis(b, x, axis, kiln_size(b, size / 2),
                          kiln_dim_plus(size_of(x, axis), size - 1), 0);
    kiln_value *sum = NULL;
    for (int64_t tap = 0; tap < size * size; tap++) {
        kiln_value *term = kiln_slice(b, x, 2, kiln_size(b, tap / size), height, 1);
        term = kiln_slice(b, term, 4, kiln_size(b, tap % size), width, 1);
        term = mul(b, term, slice_k(b, masks, 1, tap, 1));
        sum = sum ? add(b, sum, term) : term;
    }
    return kiln_reshape(b, sum, &result);
}

const kiln_operator kiln_stock_layers[] = {
    {"FlattenConcat_TRT", flatten_concat},
    {"GridPriorsTRT", grid_priors},
    {"GroupNormalizationPlugin", group_norm},
    {"InstanceNormalization_TRT", instance_norm},
    {"MMCVCARAFE", carafe},
    {"MMCVCARAFENaive", carafe},
    {"MMCVCornerPool", corner_pool},
    {"MMCVDeformConv2d", deform_conv, false},
    {"MMCVInstanceNormalization", instance_norm},
    {"MMCVMaskedConv2d", masked_conv},
    {"MMCVModulatedDeformConv2d", deform_conv, true},
    {"MMCVPSAMask", psa_mask},
    {"ModulatedDeformConv2d", deform_conv, true},
    {"Reorg_TRT", reorg},
    {"ResizeNearest_TRT", resize_nearest},
    {"ScatterElements", namesake},
    {"ScatterND", namesake},
    {"TRTBicubicInterpolate", bicubic},
    {"TRTInstanceNormalization", instance_norm},
    {"grid_sampler", grid_sampler},
    {"mmdeploy.Mark", identity},
    {0},
};
