/* TensorRT's convolutions, pools and other layers over images. */
#include "lower/tensorrt/domain.h"

#include "base/numbers.h"

enum { ROUND_DOWN, ROUND_UP, SAME_UPPER, SAME_LOWER, CAFFE_ROUND_DOWN, CAFFE_ROUND_UP, MODES };

typedef struct {
    size_t rank;
    int mode;
    int64_t size[3], stride[3], dilation[3];
    int64_t pads[6]; /* those before, then those after */
} window;

static void read_sizes(kiln_call *c, const char *name, size_t rank, int64_t fallback, int64_t *to) {
    enum { LARGEST = 1 << 24 };
    kiln_ints given = kiln_ints_attribute(c, name);
    if (given.count && given.count != rank)
        kiln_invalid(c, "its %s has %zu values for a window of %zu axes", name, given.count, rank);
    for (size_t i = 0; i < rank; i++) {
        to[i] = given.count ? given.items[i] : fallback;
        if (to[i] > LARGEST || to[i] < (fallback ? 1 : -LARGEST))
            kiln_invalid(c, "its %s cannot be %lld", name, (long long)to[i]);
    }
}

static window window_of(kiln_call *c, const char *size_name) {
    window w = {kiln_ints_attribute(c, size_name).count,
                kiln_trt_enum(c, "padding_mode", ROUND_DOWN, MODES)};
    if (w.rank < 1 || w.rank > 3) kiln_invalid(c, "its %s must have 1 to 3 values", size_name);
    read_sizes(c, size_name, w.rank, 1, w.size);
    read_sizes(c, "stride", w.rank, 1, w.stride);
    read_sizes(c, "dilation", w.rank, 1, w.dilation);
    read_sizes(c, "pre_padding", w.rank, 0, w.pads);
    read_sizes(c, "post_padding", w.rank, 0, w.pads + w.rank);
    return w;
}

static bool keeps_size(const window *w) { return w->mode == SAME_UPPER || w->mode == SAME_LOWER; }

static const char *auto_pad(const window *w) {
    return w->mode == SAME_UPPER ? "SAME_UPPER" : w->mode == SAME_LOWER ? "SAME_LOWER" : "NOTSET";
}

/* Input 0 with one batch axis, however many it has before its channels. */
static kiln_value *images_in(kiln_call *c, size_t spatial_axes) {
    kiln_value *x = kiln_input(c, 0);
    int leading = x->shape.rank - (int)spatial_axes - 1;
    if (leading < 1)
        kiln_invalid(c, "its input has %d axes, but needs %zu, the batch among them%s",
                     x->shape.rank, spatial_axes + 2,
                     leading ? "" : "; a program with an implicit batch needs `kiln sdk 8`");
    kiln_shape shape = {1, {size_between(c->b, x, 0, leading)}};
    for (int axis = leading; axis < x->shape.rank; axis++)
        shape.dim[shape.rank++] = size_of(x, axis);
    return kiln_reshape(c->b, x, &shape);
}

static kiln_value *with_batch_axes(kiln_call *c, kiln_value *y) {
    kiln_shape shape = kiln_input(c, 0)->shape;
    for (int axis = 1; axis < y->shape.rank; axis++)
        shape.dim[shape.rank - axis] = size_of(y, -axis);
    return kiln_reshape(c->b, y, &shape);
}

/* Applies the window's padding to `x` itself: all of it, or only what is negative and so crops. */
static kiln_value *pad_first(kiln_builder *b, kiln_value *x, window *w, bool all) {
    for (size_t i = 0; i < w->rank && !keeps_size(w); i++) {
        int64_t *before = &w->pads[i], *after = &w->pads[w->rank + i];
        int64_t front = all ? *before : kiln_min(*before, 0),
                back = all ? *after : kiln_min(*after, 0);
        int axis = 2 + (int)i;
        x = kiln_pad_axis(b, x, axis, kiln_size(b, front),
                          kiln_dim_plus(size_of(x, axis), front + back), 0);
        *before -= front;
        *after -= back;
    }
    return x;
}

/* Unlike ONNX's ceil_mode, this keeps a last window that starts past the input. */
static void round_up(window *w) {
    for (size_t i = 0; i < w->rank; i++) w->pads[w->rank + i] += w->stride[i] - 1;
}

static void pad_as_caffe_does(window *w) {
    if (w->mode >= CAFFE_ROUND_DOWN) memcpy(w->pads + w->rank, w->pads, w->rank * sizeof *w->pads);
}

/* Input 1 as [maps, -1, taps...], or with the first two exchanged. */
static kiln_value *kernel_in(kiln_call *c, const kiln_value *x, const window *w, int64_t maps,
                             bool maps_are_first) {
    kiln_value *kernel = kiln_trt_weights(c, 1, x);
    if (!kernel) kiln_invalid(c, "it has no kernel weights");
    int64_t count = kiln_fixed_size(c, kiln_element_count(c->b, kernel), "the kernel's size"),
            known = maps, sizes[5];
    for (size_t i = 0; i < w->rank; i++) known = kiln_checked_mul(known, sizes[2 + i] = w->size[i]);
    if (known < 1 || count % known)
        kiln_invalid(c, "its %lld kernel weights do not fit its output maps and kernel size",
                     (long long)count);
    sizes[!maps_are_first] = maps;
    sizes[maps_are_first] = count / known;
    kiln_shape shape = kiln_shape_of_ints(c->b, 2 + (int)w->rank, sizes);
    return kiln_reshape(c->b, kernel, &shape);
}

static kiln_value *bias_in(kiln_call *c, const kiln_value *x, int64_t count) {
    kiln_value *bias = kiln_trt_weights(c, 2, x);
    if (!bias) return NULL;
    kiln_require_equal(c->b, kiln_element_count(c->b, bias), kiln_size(c->b, count),
                       "it must have one bias for each output channel, or none");
    return flatten(c->b, bias);
}

static kiln_value *lower_convolution(kiln_call *c) {
    window w = window_of(c, "kernel_size");
    int64_t maps = kiln_count_attribute(c, "num_output_maps", 0);
    pad_as_caffe_does(&w);
    kiln_value *x = pad_first(c->b, images_in(c, w.rank), &w, false);
    if (w.mode == ROUND_UP || w.mode == CAFFE_ROUND_UP) round_up(&w);
    kiln_value *kernel = kernel_in(c, x, &w, maps, true), *bias = bias_in(c, x, maps);
    return with_batch_axes(c, ONNX(c, "Conv", (x, kernel, bias), INTS("strides", w.rank, w.stride),
                                   INTS("dilations", w.rank, w.dilation),
                                   INT("group", kiln_count_attribute(c, "num_groups", 1)),
                                   STRING("auto_pad", auto_pad(&w)),
                                   INTS("pads", keeps_size(&w) ? 0 : 2 * w.rank, w.pads)));
}

static kiln_value *lower_deconvolution(kiln_call *c) {
    window w = window_of(c, "kernel_size");
    int64_t maps = kiln_count_attribute(c, "num_output_maps", 0), grown[3];
    int64_t groups = kiln_count_attribute(c, "num_groups", 1);
    for (size_t i = 0; i < w.rank; i++) {
        int64_t *before = &w.pads[i], *after = &w.pads[w.rank + i];
        if (keeps_size(&w)) { /* a kernel shorter than the stride does not grow the output */
            int64_t total = kiln_max((w.size[i] - 1) * w.dilation[i] + 1 - w.stride[i], 0);
            *before = (total + (w.mode == SAME_LOWER)) / 2;
            *after = total - *before;
        }
        grown[i] = kiln_max(-*after, 0);
        *after += grown[i];
    }
    kiln_value *x = images_in(c, w.rank);
    kiln_value *kernel = kernel_in(c, x, &w, maps % groups ? 0 : maps / groups, false);
    kiln_value *bias = bias_in(c, x, maps);
    return with_batch_axes(
        c, ONNX(c, "ConvTranspose", (x, kernel, bias), INTS("strides", w.rank, w.stride),
                INTS("dilations", w.rank, w.dilation), INT("group", groups),
                INTS("pads", 2 * w.rank, w.pads), INTS("output_padding", w.rank, grown)));
}

static kiln_value *pool(kiln_call *c, window w, bool averages) {
    bool counts_padding = averages && !kiln_int_attribute(c, "average_count_excludes_padding", 1);
    /* What rounding up adds never counts. */
    bool is_padded_first = counts_padding && w.mode == ROUND_UP;
    kiln_value *x = pad_first(c->b, images_in(c, w.rank), &w, is_padded_first);
    if (w.mode == ROUND_UP) round_up(&w);
    return ONNX(c, averages ? "AveragePool" : "MaxPool", (x), INTS("kernel_shape", w.rank, w.size),
                INTS("strides", w.rank, w.stride), STRING("auto_pad", auto_pad(&w)),
                INTS("pads", keeps_size(&w) ? 0 : 2 * w.rank, w.pads),
                INT("ceil_mode", w.mode == CAFFE_ROUND_UP),
                INT("count_include_pad", counts_padding && !is_padded_first));
}

static kiln_value *lower_pooling(kiln_call *c) {
    enum { MAX, AVERAGE, BLEND };
    window w = window_of(c, "window_size");
    pad_as_caffe_does(&w);
    int operation = kiln_trt_enum(c, "op", MAX, BLEND + 1);
    kiln_value *y = pool(c, w, operation == AVERAGE);
    if (operation == BLEND) {
        double share = kiln_float_attribute(c, "blend_factor", 0);
        y = mul_k(c->b, y, 1 - share);
        y = add(c->b, y, mul_k(c->b, pool(c, w, true), share));
    }
    return with_batch_axes(c, y);
}

static kiln_value *lower_fully_connected(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 3 + kiln_trt_batch_axes(c), KILN_MAX_RANK);
    int64_t outputs = kiln_count_attribute(c, "num_output_channels", 0);
    int channels = x->shape.rank - 3;
    kiln_value *kernel = kernel_in(c, x, &(window){0}, outputs, true);
    kiln_value *bias = bias_in(c, x, outputs);
    kiln_value *rows = kiln_reshape(
        b, x, SHAPE(size_between(b, x, 0, channels), size_between(b, x, channels, channels + 3)));
    kiln_shape shape = x->shape;
    shape.dim[channels] = kiln_size(b, outputs);
    shape.dim[channels + 1] = shape.dim[channels + 2] = kiln_size(b, 1);
    return kiln_reshape(b, ONNX(c, "Gemm", (rows, kernel, bias), INT("transB", 1)), &shape);
}

static kiln_value *lower_lrn(kiln_call *c) {
    kiln_value *x = images_in(c, 2);
    return with_batch_axes(c, ONNX(c, "LRN", (x),
                                   INT("size", kiln_count_attribute(c, "window_size", 0)),
                                   FLOAT("alpha", kiln_float_attribute(c, "alpha", 1e-4)),
                                   FLOAT("beta", kiln_float_attribute(c, "beta", 0.75)),
                                   FLOAT("bias", kiln_float_attribute(c, "k", 1))));
}

static kiln_value *lower_padding(kiln_call *c) {
    window w = {kiln_ints_attribute(c, "pre_padding").count};
    if (w.rank < 1 || w.rank > 3) kiln_invalid(c, "its pre_padding must have 1 to 3 values");
    read_sizes(c, "pre_padding", w.rank, 0, w.pads);
    read_sizes(c, "post_padding", w.rank, 0, w.pads + w.rank);
    kiln_value *x = kiln_input_of_rank(c, 0, (int)w.rank, KILN_MAX_RANK);
    kiln_dim before[KILN_MAX_RANK], after[KILN_MAX_RANK];
    for (int axis = 0; axis < x->shape.rank; axis++) {
        int i = axis - (x->shape.rank - (int)w.rank);
        before[axis] = kiln_size(c->b, i < 0 ? 0 : w.pads[i]);
        after[axis] = kiln_size(c->b, i < 0 ? 0 : w.pads[w.rank + i]);
    }
    return kiln_pad(c->b, x, before, after, kiln_scalar(c->b, x->dtype, 0));
}

const kiln_operator kiln_trt_windows_operators[] = {
    {"trt.Convolution", lower_convolution},
    {"trt.Deconvolution", lower_deconvolution},
    {"trt.FullyConnected", lower_fully_connected},
    {"trt.LRN", lower_lrn},
    {"trt.Padding", lower_padding},
    {"trt.Pooling", lower_pooling},
    {0},
};
