/* Each type of Caffe layer, in ONNX's operators. */
#include "base/dtype.h"
#include "base/numbers.h"
#include "formats/caffe/caffe.h"

#include <float.h>

typedef kiln_caffe_layer layer;

static kiln_text_field *setting(const layer *l, const char *name) {
    return kiln_text_next(l->settings, name, NULL);
}

static int64_t int_setting(const layer *l, const char *name, int64_t fallback) {
    const kiln_text_field *field = setting(l, name);
    return field ? kiln_text_int(field) : fallback;
}

static double real_setting(const layer *l, const char *name, double fallback) {
    const kiln_text_field *field = setting(l, name);
    return field ? kiln_text_real(field) : fallback;
}

static bool bool_setting(const layer *l, const char *name, bool fallback) {
    const kiln_text_field *field = setting(l, name);
    return field ? kiln_text_bool(field) : fallback;
}

/* The choices are in the order of their numbers, and end with NULL. */
static int choice_setting(const layer *l, const char *name, int fallback,
                          const char *const *choices) {
    const kiln_text_field *field = setting(l, name);
    if (!field) return fallback;
    const char *word = kiln_text_word(field);
    for (int i = 0; choices[i]; i++)
        if (!strcmp(word, choices[i]) || (word[0] == '0' + i && !word[1])) return i;
    kiln_refuse_layer(l->t, KILN_ERROR_UNSUPPORTED, "line %d: %s %s is not supported", field->line,
                      name, word);
}
#define CHOICES(...) ((const char *[]){__VA_ARGS__, NULL})

static int64_t positive_setting(const layer *l, const char *name, int64_t fallback) {
    int64_t number = int_setting(l, name, fallback);
    if (number < 1) kiln_refuse_layer(l->t, KILN_ERROR_MODEL, "it needs a %s of 1 or more", name);
    return number;
}

/* One of `count` places, where negative numbers count from the end. */
static int place(const layer *l, int64_t axis, int count) {
    if (axis < -count || axis >= count)
        kiln_refuse_layer(l->t, KILN_ERROR_MODEL, "its input has %d axes, so there is no axis %d",
                          l->in.items->rank, (int)axis);
    return (int)(axis < 0 ? axis + count : axis);
}

static int axis_setting(const layer *l, int64_t fallback) {
    return place(l, int_setting(l, "axis", fallback), l->in.items->rank);
}

typedef struct {
    size_t count;
    int64_t items[KILN_MAX_RANK];
} axis_list;

#define SPAN(list) ((kiln_int_span){(list).count, (list).items})

static void append(const layer *l, axis_list *list, int64_t value) {
    if (list->count == KILN_MAX_RANK)
        kiln_refuse_layer(l->t, KILN_ERROR_UNSUPPORTED, "it has more than %d axes", KILN_MAX_RANK);
    list->items[list->count++] = value;
}

static void fill_to(const layer *l, axis_list *list, int count, int64_t value) {
    while ((int)list->count < count) append(l, list, value);
}

static const char *put_axes(layer *l, int first, int end) {
    axis_list axes = {0};
    for (int i = first; i < end; i++) append(l, &axes, i);
    return kiln_put_ints(l->t, SPAN(axes));
}

/* A repeated setting that is given once for all axes, or once for each. */
static axis_list per_axis_setting(const layer *l, const char *name, int count, int64_t fallback) {
    axis_list list = {0};
    KILN_EACH_NAMED (field, l->settings, name) append(l, &list, kiln_text_int(field));
    if (list.count <= 1) fill_to(l, &list, count, list.count ? list.items[0] : fallback);
    if ((int)list.count != count)
        kiln_refuse_layer(l->t, KILN_ERROR_MODEL, "it has %zu of %s for %d axes", list.count, name,
                          count);
    return list;
}

static axis_list window_setting(const layer *l, const char *name, const char *stem,
                                int64_t fallback) {
    int count = l->in.items->rank - 2;
    if (count < 1) kiln_refuse_layer(l->t, KILN_ERROR_MODEL, "its input has no spatial axes");
    axis_list list = per_axis_setting(l, name, count, fallback);
    for (int i = 0; count == 2 && i < count; i++)
        list.items[i] =
            int_setting(l, kiln_format(kiln_scratch(), "%s_%c", stem, "hw"[i]), list.items[i]);
    return list;
}

static axis_list with_window(layer *l) {
    axis_list kernel = window_setting(l, "kernel_size", "kernel", 0),
              pads = window_setting(l, "pad", "pad", 0);
    axis_list strides = window_setting(l, "stride", "stride", 1);
    for (size_t i = 0; i < kernel.count; i++)
        if (kernel.items[i] < 1)
            kiln_refuse_layer(l->t, KILN_ERROR_MODEL, "it needs a kernel_size of 1 or more");
    kiln_with_ints(l->t, "kernel_shape", SPAN(kernel));
    kiln_with_ints(l->t, "strides", SPAN(strides));
    kiln_with_pads(l->t, SPAN(pads));
    return kernel;
}

/* These go on from the layer's result so far. */
static void apply(layer *l, const char *type) { l->out->name = KILN_PUT(l->t, type, l->out->name); }
static void combine(layer *l, const char *type, const char *operand) {
    l->out->name = KILN_PUT(l->t, type, l->out->name, operand);
}

static void combine_number(layer *l, const char *type, double number, double neutral) {
    if (number != neutral) combine(l, type, kiln_put_float(l->t, number));
}

static int64_t share_of(int64_t open_size, int64_t groups) {
    return open_size < 0 ? open_size : open_size / groups;
}

static void convolution(layer *l) {
    int64_t filters = positive_setting(l, "num_output", 0),
            groups = positive_setting(l, "group", 1);
    int64_t channels = kiln_caffe_open_size(l, axis_setting(l, 1), 2);
    if (axis_setting(l, 1) != 1)
        kiln_refuse_layer(l->t, KILN_ERROR_UNSUPPORTED, "the channels must be axis 1");
    axis_list shape = {2, {filters, share_of(channels, groups)}};
    if (!strcmp(l->variant, "ConvTranspose")) shape = (axis_list){2, {channels, filters / groups}};
    axis_list kernel = with_window(l),
              dilations = per_axis_setting(l, "dilation", (int)kernel.count, 1);
    for (size_t i = 0; i < kernel.count; i++) append(l, &shape, kernel.items[i]);
    kiln_with_ints(l->t, "dilations", SPAN(dilations));
    kiln_with_ints(l->t, "group", KILN_INTS(groups));
    const char *weights = kiln_caffe_weight(l, 0, SPAN(shape), 0);
    const char *bias =
        bool_setting(l, "bias_term", true) ? kiln_caffe_weight(l, 1, KILN_INTS(filters), 0) : "";
    l->out->name = KILN_PUT(l->t, l->variant, l->out->name, weights, bias);
    l->out->channels = filters;
}

/* With no padding, Caffe keeps a last window that starts past the input, which ONNX drops. Only a
 * stride longer than the kernel makes one. */
static void add_empty_windows(layer *l, const axis_list *kernel, double fill) {
    axis_list pads = window_setting(l, "pad", "pad", 0);
    axis_list strides = window_setting(l, "stride", "stride", 1);
    axis_list slack = {2}, steps = {2, {1, 1}}, before = {0};
    bool skips = false;
    for (size_t i = 0; i < kernel->count; i++) {
        if (pads.items[i]) return;
        skips |= strides.items[i] > kernel->items[i];
        append(l, &slack, 2 * strides.items[i] - kernel->items[i] - 1);
        append(l, &steps, strides.items[i]);
    }
    if (!skips) return;
    fill_to(l, &before, l->out->rank, 0);
    const char *sizes = KILN_PUT(l->t, "Shape", l->in.items->name);
    sizes = KILN_PUT(l->t, "Add", sizes, kiln_put_ints(l->t, SPAN(slack)));
    sizes = KILN_PUT(l->t, "Div", sizes, kiln_put_ints(l->t, SPAN(steps)));
    const char *after = KILN_PUT(l->t, "Sub", sizes, KILN_PUT(l->t, "Shape", l->out->name));
    const char *zeros = kiln_put_ints(l->t, SPAN(before)), *value = kiln_put_float(l->t, fill);
    kiln_with_ints(l->t, "axis", KILN_INTS(0));
    const char *amounts = KILN_PUT(l->t, "Concat", zeros, after);
    l->out->name = KILN_PUT(l->t, "Pad", l->out->name, amounts, value);
}

static void pooling(layer *l) {
    bool mean = choice_setting(l, "pool", 0, CHOICES("MAX", "AVE"));
    bool rounds_up =
        bool_setting(l, "ceil_mode", !choice_setting(l, "round_mode", 0, CHOICES("CEIL", "FLOOR")));
    if (bool_setting(l, "global_pooling", false)) {
        window_setting(l, "stride", "stride", 1);
        window_setting(l, "pad", "pad", 0);
        apply(l, mean ? "GlobalAveragePool" : "GlobalMaxPool");
        return;
    }
    axis_list kernel = with_window(l);
    kiln_with_ints(l->t, "ceil_mode", KILN_INTS(rounds_up));
    if (mean) kiln_with_ints(l->t, "count_include_pad", KILN_INTS(1));
    apply(l, mean ? "AveragePool" : "MaxPool");
    if (rounds_up) add_empty_windows(l, &kernel, mean ? 0 : -FLT_MAX);
}

/* Replaces axes first..end-1 by `sizes`, where 0 keeps a size and -1 takes what is left. */
static void reshape_axes(layer *l, int first, int end, kiln_int_span sizes) {
    axis_list front = {0};
    int kept = l->out->rank - end;
    fill_to(l, &front, first, 0);
    for (size_t i = 0; i < sizes.count; i++) append(l, &front, sizes.items[i]);
    const char *shape = kiln_put_ints(l->t, SPAN(front));
    if (kept) {
        kiln_with_ints(l->t, "start", KILN_INTS(end));
        const char *back = KILN_PUT(l->t, "Shape", l->out->name);
        kiln_with_ints(l->t, "axis", KILN_INTS(0));
        shape = KILN_PUT(l->t, "Concat", shape, back);
    }
    combine(l, "Reshape", shape);
    fill_to(l, &front, (int)front.count + kept, 0);
    l->out->rank = (int)front.count;
    l->out->channels = 0;
}

static void reshape(layer *l) {
    int rank = l->out->rank, first = place(l, int_setting(l, "axis", 0), rank + 1);
    int64_t count = int_setting(l, "num_axes", -1);
    axis_list sizes = {0};
    KILN_EACH_NAMED (size, setting(l, "shape"), "dim") append(l, &sizes, kiln_text_int(size));
    reshape_axes(l, first, count < 0 ? rank : place(l, first + count, rank + 1), SPAN(sizes));
}

static void flatten(layer *l) {
    int first = axis_setting(l, 1), last = place(l, int_setting(l, "end_axis", -1), l->out->rank);
    if (last < first)
        kiln_refuse_layer(l->t, KILN_ERROR_MODEL, "its end_axis comes before its axis");
    reshape_axes(l, first, last + 1, KILN_INTS(-1));
}

static void inner_product(layer *l) {
    int axis = axis_setting(l, 1);
    int64_t width = positive_setting(l, "num_output", 0),
            depth = kiln_caffe_open_size(l, axis, l->out->rank);
    reshape_axes(l, axis, l->out->rank, KILN_INTS(-1));
    if (bool_setting(l, "transpose", false)) {
        combine(l, "MatMul", kiln_caffe_weight(l, 0, KILN_INTS(depth, width), 0));
    } else {
        const char *weights = kiln_caffe_weight(l, 0, KILN_INTS(width, depth), 0);
        combine(l, "MatMul", KILN_PUT(l->t, "Transpose", weights));
    }
    if (bool_setting(l, "bias_term", true))
        combine(l, "Add", kiln_caffe_weight(l, 1, KILN_INTS(width), 0));
    l->out->channels = axis == 1 ? width : 0;
}

/* A weight that spans `count` axes from `axis` on, shaped to broadcast over the input. */
static const char *weight_along(layer *l, size_t index, int axis, int count, double typical) {
    const kiln_tensor *stored = kiln_caffe_stored(l, index);
    axis_list shape = {0};
    if (axis + count > l->out->rank || (stored && count > 1 && stored->rank != count))
        kiln_refuse_layer(l->t, KILN_ERROR_MODEL,
                          "its weight %zu does not span %d of its input's axes from axis %d", index,
                          count, axis);
    for (int i = 0; i < count; i++)
        append(l, &shape,
               stored && count > 1 ? stored->shape[i]
                                   : kiln_caffe_open_size(l, axis + i, axis + i + 1));
    fill_to(l, &shape, l->out->rank - axis, 1);
    return kiln_caffe_weight(l, index, SPAN(shape), typical);
}

/* Scale and Bias. */
static void scale(layer *l) {
    bool multiplies = !strcmp(l->variant, "Mul"), learned = l->in.count == 1;
    int rank = l->out->rank;
    int64_t count = int_setting(l, "num_axes", 1), given_axis = int_setting(l, "axis", 1);
    if (!learned) count = l->in.items[1].rank;
    int axis = count ? place(l, given_axis, rank) : 0;
    count = count < 0 ? rank - axis : place(l, axis + count, rank + 1) - axis;
    const char *operand =
        learned ? weight_along(l, 0, axis, (int)count, multiplies) : l->in.items[1].name;
    if (!learned && axis + count < rank) {
        const char *axes = put_axes(l, (int)count, rank - axis);
        operand = KILN_PUT(l->t, "Unsqueeze", operand, axes);
    }
    combine(l, l->variant, operand);
    if (multiplies && bool_setting(l, "bias_term", false))
        combine(l, "Add", weight_along(l, learned, axis, (int)count, 0));
}

static const char *mean_but_channels(layer *l, const char *x) {
    axis_list axes = {1, {0}};
    for (int i = 2; i < l->out->rank; i++) append(l, &axes, i);
    const char *list = kiln_put_ints(l->t, SPAN(axes));
    return KILN_PUT(l->t, "ReduceMean", x, list);
}

/* The stored mean and variance are sums, and the third weight is how much was summed. */
static const char *statistic(layer *l, size_t index) {
    const char *sum = weight_along(l, index, 1, 1, (double)index);
    const kiln_tensor *count = kiln_caffe_stored(l, 2);
    double total =
        count && kiln_tensor_count(count) ? kiln_load_float(KILN_FLOAT32, count->data, 0) : 1;
    const char *factor = kiln_put_float(l->t, total == 0 ? 0 : 1 / total);
    return KILN_PUT(l->t, "Mul", sum, factor);
}

static void batch_norm(layer *l) {
    bool stored = bool_setting(l, "use_global_stats", true);
    combine(l, "Sub", stored ? statistic(l, 0) : mean_but_channels(l, l->out->name));
    const char *variance =
        stored ? statistic(l, 1)
               : mean_but_channels(l, KILN_PUT(l->t, "Mul", l->out->name, l->out->name));
    const char *epsilon = kiln_put_float(l->t, real_setting(l, "eps", 1e-5));
    const char *padded = KILN_PUT(l->t, "Add", variance, epsilon),
               *deviation = KILN_PUT(l->t, "Sqrt", padded);
    combine(l, "Mul", KILN_PUT(l->t, "Reciprocal", deviation));
}

static void lrn(layer *l) {
    int64_t size = positive_setting(l, "local_size", 5);
    double alpha = real_setting(l, "alpha", 1), beta = real_setting(l, "beta", 0.75),
           k = real_setting(l, "k", 1);
    const char *x = l->out->name;
    if (size % 2 == 0) kiln_refuse_layer(l->t, KILN_ERROR_MODEL, "its local_size must be odd");
    if (!choice_setting(l, "norm_region", 0, CHOICES("ACROSS_CHANNELS", "WITHIN_CHANNEL"))) {
        kiln_with_ints(l->t, "size", KILN_INTS(size));
        kiln_with_float(l->t, "alpha", alpha);
        kiln_with_float(l->t, "beta", beta);
        kiln_with_float(l->t, "bias", k);
        apply(l, "LRN");
        return;
    }
    combine(l, "Mul", x);
    kiln_with_ints(l->t, "kernel_shape", KILN_INTS(size, size));
    kiln_with_pads(l->t, KILN_INTS(size / 2, size / 2));
    kiln_with_ints(l->t, "count_include_pad", KILN_INTS(1));
    apply(l, "AveragePool");
    combine_number(l, "Mul", alpha, 1);
    combine_number(l, "Add", 1, 0); /* Caffe ignores k here */
    combine_number(l, "Pow", -beta, 1);
    combine(l, "Mul", x);
}

static void plain(layer *l) {
    if (l->variant) apply(l, l->variant);
}

static void relu(layer *l) {
    double slope = real_setting(l, "negative_slope", 0);
    if (slope != 0) kiln_with_float(l->t, "alpha", slope);
    apply(l, slope != 0 ? "LeakyRelu" : "Relu");
}

static void prelu(layer *l) {
    combine(l, "PRelu", weight_along(l, 0, 1, !bool_setting(l, "channel_shared", false), 0.25));
}

static void elu(layer *l) {
    kiln_with_float(l->t, "alpha", real_setting(l, "alpha", 1));
    apply(l, "Elu");
}

static void clip(layer *l) {
    if (!setting(l, "min") || !setting(l, "max"))
        kiln_refuse_layer(l->t, KILN_ERROR_MODEL, "it needs a min and a max");
    const char *low = kiln_put_float(l->t, real_setting(l, "min", 0)),
               *high = kiln_put_float(l->t, real_setting(l, "max", 0));
    l->out->name = KILN_PUT(l->t, "Clip", l->out->name, low, high);
}

static void power(layer *l) {
    combine_number(l, "Mul", real_setting(l, "scale", 1), 1);
    combine_number(l, "Add", real_setting(l, "shift", 0), 0);
    combine_number(l, "Pow", real_setting(l, "power", 1), 1);
}

static void softmax(layer *l) {
    kiln_with_ints(l->t, "axis", KILN_INTS(axis_setting(l, 1)));
    apply(l, "Softmax");
}

static void eltwise(layer *l) {
    const char *type = CHOICES(
        "Mul", "Add", "Max")[choice_setting(l, "operation", 1, CHOICES("PROD", "SUM", "MAX"))];
    size_t count = 0;
    KILN_EACH_NAMED (coefficient, l->settings, "coeff") {
        double number = kiln_text_real(coefficient);
        if (count++ >= l->in.count || number == 1) continue;
        const char *factor = kiln_put_float(l->t, number), **term = &l->in.items[count - 1].name;
        *term = KILN_PUT(l->t, "Mul", *term, factor);
    }
    if (count && (count != l->in.count || strcmp(type, "Add") != 0))
        kiln_refuse_layer(l->t, KILN_ERROR_MODEL,
                          "only a sum takes coefficients, and then one for each bottom");
    l->out->name = l->in.items->name;
    for (size_t i = 1; i < l->in.count; i++) combine(l, type, l->in.items[i].name);
}

static void concat(layer *l) {
    int axis = axis_setting(l, int_setting(l, "concat_dim", 1));
    const char **parts = KILN_NEW(kiln_scratch(), const char *, l->in.count);
    for (size_t i = 0; i < l->in.count; i++) {
        int64_t channels = l->in.items[i].channels;
        parts[i] = l->in.items[i].name;
        if (i && axis == 1)
            l->out->channels =
                channels && l->out->channels ? kiln_min(l->out->channels + channels, INT32_MAX) : 0;
    }
    kiln_with_ints(l->t, "axis", KILN_INTS(axis));
    l->out->name = *kiln_put_many(l->t, "", "Concat", parts, l->in.count, 1);
}

static void slice(layer *l) {
    int axis = axis_setting(l, int_setting(l, "slice_dim", 1));
    const char *x = l->out->name, *axes = put_axes(l, axis, axis + 1);
    kiln_text_field *point = setting(l, "slice_point");
    for (size_t i = 0; i < l->out_count; i++) l->out[i].channels = 0;
    if (!point) {
        kiln_with_ints(l->t, "axis", KILN_INTS(axis));
        kiln_with_ints(l->t, "num_outputs", KILN_INTS((int64_t)l->out_count));
        const char *const *parts = kiln_put_many(l->t, "", "Split", &x, 1, l->out_count);
        for (size_t i = 0; i < l->out_count; i++) l->out[i].name = parts[i];
        return;
    }
    int64_t start = 0;
    for (size_t i = 0; i < l->out_count; i++) {
        int64_t end = point ? kiln_text_int(point) : INT64_MAX;
        if (end <= start || !point != (i + 1 == l->out_count))
            kiln_refuse_layer(l->t, KILN_ERROR_MODEL,
                              "it needs one rising slice_point between each two tops");
        const char *starts = kiln_put_ints(l->t, KILN_INTS(start)),
                   *ends = kiln_put_ints(l->t, KILN_INTS(end));
        l->out[i].name = KILN_PUT(l->t, "Slice", x, starts, ends, axes);
        start = end;
        if (point) point = kiln_text_next(l->settings, "slice_point", point);
    }
}

static void crop(layer *l) {
    int axis = axis_setting(l, 2), rank = l->out->rank;
    axis_list offsets = per_axis_setting(l, "offset", rank - axis, 0);
    const char *starts = kiln_put_ints(l->t, SPAN(offsets)), *axes = put_axes(l, axis, rank);
    kiln_with_ints(l->t, "start", KILN_INTS(axis));
    const char *sizes = KILN_PUT(l->t, "Shape", l->in.items[1].name),
               *ends = KILN_PUT(l->t, "Add", starts, sizes);
    l->out->name = KILN_PUT(l->t, "Slice", l->out->name, starts, ends, axes);
    l->out->channels = 0;
}

static void reduction(layer *l) {
    int operation = choice_setting(l, "operation", 1, CHOICES("", "SUM", "ASUM", "SUMSQ", "MEAN")),
        axis = axis_setting(l, 0);
    kiln_with_ints(l->t, "keepdims", KILN_INTS(0));
    combine(
        l,
        CHOICES("ReduceSum", "ReduceSum", "ReduceL1", "ReduceSumSquare", "ReduceMean")[operation],
        put_axes(l, axis, l->out->rank));
    combine_number(l, "Mul", real_setting(l, "coeff", 1), 1);
    l->out->rank = axis;
}

static void permute(layer *l) {
    axis_list order = {0};
    uint32_t named = 0;
    KILN_EACH_NAMED (field, l->settings, "order") {
        int axis = place(l, kiln_text_int(field), l->out->rank);
        append(l, &order, axis);
        named |= 1U << axis;
    }
    for (int axis = 0; axis < l->out->rank; axis++)
        if (!(named >> axis & 1)) append(l, &order, axis);
    kiln_with_ints(l->t, "perm", SPAN(order));
    apply(l, "Transpose");
    l->out->channels = 0;
}

const kiln_caffe_type kiln_caffe_types[] = {
    {"AbsVal", "", plain, 1, 1, 1, "Abs"},
    {"BatchNorm", "batch_norm_param", batch_norm, 1, 1, 1},
    {"Bias", "bias_param", scale, 1, 2, 1, "Add"},
    {"BNLL", "", plain, 1, 1, 1, "Softplus"},
    {"Clip", "clip_param", clip, 1, 1, 1},
    {"Concat", "concat_param", concat, 1, SIZE_MAX, 1},
    {"Convolution", "convolution_param", convolution, 1, 1, 1, "Conv"},
    {"Crop", "crop_param", crop, 2, 2, 1},
    {"Deconvolution", "convolution_param", convolution, 1, 1, 1, "ConvTranspose"},
    {"Dropout", "dropout_param", plain, 1, 1, 1},
    {"Eltwise", "eltwise_param", eltwise, 2, SIZE_MAX, 1},
    {"ELU", "elu_param", elu, 1, 1, 1},
    {"Flatten", "flatten_param", flatten, 1, 1, 1},
    {"InnerProduct", "inner_product_param", inner_product, 1, 1, 1},
    {"LRN", "lrn_param", lrn, 1, 1, 1},
    {"Permute", "permute_param", permute, 1, 1, 1},
    {"Pooling", "pooling_param", pooling, 1, 1, 1},
    {"Power", "power_param", power, 1, 1, 1},
    {"PReLU", "prelu_param", prelu, 1, 1, 1},
    {"Reduction", "reduction_param", reduction, 1, 1, 1},
    {"ReLU", "relu_param", relu, 1, 1, 1},
    {"Reshape", "reshape_param", reshape, 1, 1, 1},
    {"Scale", "scale_param", scale, 1, 2, 1, "Mul"},
    {"Sigmoid", "", plain, 1, 1, 1, "Sigmoid"},
    {"Silence", "", plain, 1, SIZE_MAX, 0},
    {"Slice", "slice_param", slice, 1, 1, SIZE_MAX},
    {"Softmax", "softmax_param", softmax, 1, 1, 1},
    {"SoftmaxLoss", "softmax_param", softmax, 1, 2, 1},
    {"SoftmaxWithLoss", "softmax_param", softmax, 1, 2, 1},
    {"Split", "", plain, 1, 1, SIZE_MAX},
    {"TanH", "", plain, 1, 1, 1, "Tanh"},
    {0},
};
