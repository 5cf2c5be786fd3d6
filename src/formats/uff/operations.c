/* Each UFF operation, in ONNX's operators. Tensors keep TensorFlow's order of axes. */
#include "base/dtype.h"
#include "formats/uff/uff.h"

enum { FURTHER_AXES = INT32_MAX };

static const char *input(const kiln_uff_node *n, size_t index) { return n->inputs.items[index]; }

static const kiln_tensor *constant_input(const kiln_uff_node *n, size_t index) {
    const kiln_tensor *tensor = kiln_map_get(n->constants, input(n, index));
    if (!tensor)
        kiln_refuse_layer(n->t, KILN_ERROR_UNSUPPORTED, "its input \"%s\" must be a constant",
                          input(n, index));
    return tensor;
}

static const char *as_int64(kiln_uff_node *n, const char *x) {
    kiln_with_ints(n->t, "to", KILN_INTS(KILN_INT64));
    return KILN_PUT(n->t, "Cast", x);
}

/* Occurrence `index` of a nested message; empty if there is none. */
static kiln_bytes nested(kiln_bytes message, uint32_t number, size_t index) {
    KILN_EACH_FIELD (field, message) {
        if (field.number == number && !index--) return kiln_wire_bytes(&field);
    }
    return (kiln_bytes){0};
}

/* Each axis's place in the order of batch or filters, channels, then space. Empty if not given. */
static kiln_wire_ints stated_order(kiln_uff_node *n, size_t index) {
    const kiln_wire_field *orders = kiln_uff_value(n, "inputs_orders", KILN_UFF_ORDERS);
    kiln_bytes order = orders
                           ? nested(nested(nested(kiln_wire_bytes(orders), 1, index), 1, 0), 2, 0)
                           : (kiln_bytes){0};
    return kiln_wire_repeated_ints(kiln_scratch(), order, 1);
}

typedef struct {
    size_t rank;
    int64_t place[KILN_MAX_RANK], axis[KILN_MAX_RANK]; /* each the other's inverse */
} layout;

static layout layout_of(kiln_uff_node *n, size_t index, size_t rank) {
    kiln_wire_ints stated = stated_order(n, index);
    layout order = {rank};
    bool valid = rank >= 2 && rank <= KILN_MAX_RANK;
    size_t at = 0;
    for (size_t i = 0; valid && i < rank; i++) {
        if (at < stated.count && stated.items[at] == FURTHER_AXES && rank - i < stated.count - at)
            at++;
        bool counts_on = at >= stated.count || stated.items[at] == FURTHER_AXES;
        if (!counts_on)
            order.place[i] = stated.items[at++];
        else if (i)
            order.place[i] = order.place[i - 1] + 1;
        valid = order.place[i] >= 0 && order.place[i] < (int64_t)rank;
        if (valid) order.axis[order.place[i]] = (int64_t)i;
    }
    for (size_t i = 0; valid && i < rank; i++) valid = order.place[order.axis[i]] == (int64_t)i;
    if (!valid)
        kiln_refuse_layer(n->t, KILN_ERROR_UNSUPPORTED,
                          "the order of input %zu does not suit %zu axes", index, rank);
    return order;
}

static const char *permuted(kiln_uff_node *n, const char *x, size_t rank, const int64_t *axes) {
    kiln_with_ints(n->t, "perm", (kiln_int_span){rank, axes});
    return KILN_PUT(n->t, "Transpose", x);
}

static const char *channels_first(kiln_uff_node *n, size_t index, size_t rank) {
    layout order = layout_of(n, index, rank);
    return permuted(n, input(n, index), rank, order.axis);
}

static const char *as_first_input(kiln_uff_node *n, const char *x, size_t rank) {
    layout order = layout_of(n, 0, rank);
    return permuted(n, x, rank, order.place);
}

static void pass_ints(kiln_uff_node *n, const char *field, const char *attribute) {
    kiln_int_span values = kiln_uff_ints(n, field);
    if (values.count) kiln_with_ints(n->t, attribute, values);
}

static bool pads_to_same(kiln_uff_node *n) {
    const char *padding = kiln_uff_string(n, "implicit_padding");
    if (*padding && strcmp(padding, "same") != 0 && strcmp(padding, "valid") != 0)
        kiln_refuse_layer(n->t, KILN_ERROR_UNSUPPORTED, "the padding \"%s\" is not supported",
                          padding);
    return !strcmp(padding, "same");
}

static void with_window(kiln_uff_node *n) {
    pass_ints(n, "strides", "strides");
    pass_ints(n, "dilation", "dilations");
    if (pads_to_same(n))
        kiln_with_string(n->t, "auto_pad", "SAME_UPPER");
    else if (kiln_uff_ints(n, "padding").count)
        kiln_with_pads(n->t, kiln_uff_ints(n, "padding"));
}

static size_t convolved_rank(kiln_uff_node *n) {
    size_t spatial = kiln_uff_ints(n, "strides").count;
    return 2 + (spatial ? spatial : 2);
}

static const char *conv(kiln_uff_node *n) {
    size_t rank = convolved_rank(n);
    const char *x = channels_first(n, 0, rank), *w = channels_first(n, 1, rank);
    with_window(n);
    return as_first_input(n, KILN_PUT(n->t, "Conv", x, w), rank);
}

/* The gradient of a convolution, whose kernel it takes, with the shape that the third input gives.
 */
static const char *conv_transpose(kiln_uff_node *n) {
    size_t rank = convolved_rank(n);
    const char *x = channels_first(n, 0, rank), *w = channels_first(n, 1, rank);
    const kiln_tensor *shape = constant_input(n, 2);
    layout order = layout_of(n, 0, rank);
    int64_t count = kiln_tensor_count(shape), sizes[KILN_MAX_RANK];
    if (count != (int64_t)rank && count != (int64_t)rank - 2)
        kiln_refuse_layer(n->t, KILN_ERROR_MODEL, "its output shape has the wrong length");
    for (size_t i = 2; i < rank; i++)
        sizes[i - 2] = kiln_load_int(shape->dtype, shape->data,
                                     count == (int64_t)rank ? order.axis[i] : (int64_t)i - 2);
    with_window(n);
    if (pads_to_same(n)) kiln_with_ints(n->t, "output_shape", (kiln_int_span){rank - 2, sizes});
    const char *y = KILN_PUT(n->t, "ConvTranspose", x, w);
    /* Without padding, rows that no window reached are zeros at the end. */
    kiln_with_ints(n->t, "start", KILN_INTS(2));
    const char *made = KILN_PUT(n->t, "Shape", y),
               *wanted = kiln_put_ints(n->t, (kiln_int_span){rank - 2, sizes});
    const char *missing = KILN_PUT(n->t, "Sub", wanted, made),
               *none =
                   kiln_put_ints(n->t, (kiln_int_span){rank + 2, (int64_t[KILN_MAX_RANK + 2]){0}});
    kiln_with_ints(n->t, "axis", KILN_INTS(0));
    const char *pads = KILN_PUT(n->t, "Concat", none, missing);
    return as_first_input(n, KILN_PUT(n->t, "Pad", y, pads), rank);
}

/* `pairs` holds each function's name and then its operator, and ends with NULL. */
static const char *operator_for(kiln_uff_node *n, const char *const *pairs) {
    const char *function = kiln_uff_string(n, "func");
    for (; *pairs; pairs += 2)
        if (!strcmp(pairs[0], function)) return pairs[1];
    kiln_refuse_layer(n->t, KILN_ERROR_UNSUPPORTED, "the function \"%s\" is not supported",
                      function);
}
#define OPERATOR_FOR(n, ...) operator_for(n, (const char *[]){__VA_ARGS__, NULL})

static const char *pool(kiln_uff_node *n) {
    size_t rank = 2 + kiln_uff_ints(n, "kernel").count;
    const char *x = channels_first(n, 0, rank),
               *type = OPERATOR_FOR(n, "max", "MaxPool", "avg", "AveragePool");
    pass_ints(n, "kernel", "kernel_shape");
    with_window(n);
    return as_first_input(n, KILN_PUT(n->t, type, x), rank);
}

static const char *fully_connected(kiln_uff_node *n) {
    layout order = layout_of(n, 1, 2);
    const char *w = permuted(n, input(n, 1), 2, (int64_t[]){order.axis[1], order.axis[0]});
    return KILN_PUT(n->t, "MatMul", input(n, 0), w);
}

static const char *batch_norm(kiln_uff_node *n) {
    const kiln_wire_field *epsilon = kiln_uff_value(n, "epsilon", KILN_UFF_REAL);
    const char *x = channels_first(n, 0, 4);
    kiln_with_float(n->t, "epsilon", epsilon ? kiln_wire_double(epsilon) : 0);
    return as_first_input(
        n,
        KILN_PUT(n->t, "BatchNormalization", x, input(n, 1), input(n, 2), input(n, 3), input(n, 4)),
        4);
}

static const char *binary(kiln_uff_node *n) {
    const char *type = OPERATOR_FOR(n, "add", "Add", "sub", "Sub", "mul", "Mul", "div", "Div",
                                    "min", "Min", "max", "Max", "pow", "Pow");
    return KILN_PUT(n->t, type, input(n, 0), input(n, 1));
}

static const char *unary(kiln_uff_node *n) {
    const char *x = input(n, 0), *function = kiln_uff_string(n, "func");
    if (!strcmp(function, "square")) return KILN_PUT(n->t, "Mul", x, x);
    if (!strcmp(function, "rsqrt")) x = KILN_PUT(n->t, "Sqrt", x);
    if (!strcmp(function, "relu6")) {
        const char *low = kiln_put_float(n->t, 0), *high = kiln_put_float(n->t, 6);
        return KILN_PUT(n->t, "Clip", x, low, high);
    }
    const char *type =
        OPERATOR_FOR(n, "rsqrt", "Reciprocal", "sqrt", "Sqrt", "neg", "Neg", "abs", "Abs", "exp",
                     "Exp", "log", "Log", "sin", "Sin", "cos", "Cos", "floor", "Floor", "ceil",
                     "Ceil", "relu", "Relu", "tanh", "Tanh", "sigmoid", "Sigmoid", "elu", "Elu",
                     "selu", "Selu", "softplus", "Softplus", "softsign", "Softsign");
    return KILN_PUT(n->t, type, x);
}

static const char *reduce(kiln_uff_node *n) {
    const char *type = OPERATOR_FOR(n, "mean", "ReduceMean", "sum", "ReduceSum", "prod",
                                    "ReduceProd", "min", "ReduceMin", "max", "ReduceMax");
    const char *axes = kiln_put_ints(n->t, kiln_uff_ints(n, "axes"));
    kiln_with_ints(n->t, "keepdims", KILN_INTS(kiln_uff_int(n, "keepdims", 0)));
    return KILN_PUT(n->t, type, input(n, 0), axes);
}

/* The converter writes axis 0 for the channels. */
static const char *softmax(kiln_uff_node *n) {
    kiln_wire_ints order = stated_order(n, 0);
    int64_t axis = kiln_uff_int(n, "axis", 0);
    if (!axis) axis = order.count > 2 && order.items[1] == 1 ? 1 : -1;
    kiln_with_ints(n->t, "axis", KILN_INTS(axis));
    return KILN_PUT(n->t, "Softmax", input(n, 0));
}

static const char *plain(kiln_uff_node *n) { return KILN_PUT(n->t, n->variant, input(n, 0)); }

static const char *along_axis(kiln_uff_node *n) {
    kiln_with_ints(n->t, "axis", KILN_INTS(kiln_uff_int(n, "axis", 0)));
    return *kiln_put_many(n->t, "", n->variant, n->inputs.items, n->inputs.count, 1);
}

static const char *stack(kiln_uff_node *n) {
    const char *axes = kiln_put_ints(n->t, KILN_INTS(kiln_uff_int(n, "axis", 0)));
    KILN_EACH (part, &n->inputs) *part = KILN_PUT(n->t, "Unsqueeze", *part, axes);
    return along_axis(n);
}

static const char *reshape(kiln_uff_node *n) {
    const char *shape = as_int64(n, input(n, 1));
    return KILN_PUT(n->t, "Reshape", input(n, 0), shape);
}

static const char *shape_of(kiln_uff_node *n) {
    const char *shape = KILN_PUT(n->t, "Shape", input(n, 0));
    kiln_with_ints(n->t, "to", KILN_INTS(KILN_INT32));
    return KILN_PUT(n->t, "Cast", shape);
}

static const char *squeeze(kiln_uff_node *n) {
    kiln_int_span axes = kiln_uff_ints(n, "axis");
    const char *list = axes.count ? kiln_put_ints(n->t, axes) : "";
    return KILN_PUT(n->t, "Squeeze", input(n, 0), list);
}

static const char *transpose(kiln_uff_node *n) {
    pass_ints(n, "permutation", "perm");
    return KILN_PUT(n->t, "Transpose", input(n, 0));
}

static const char *strided_slice(kiln_uff_node *n) {
    const kiln_tensor *given[] = {constant_input(n, 1), constant_input(n, 2), constant_input(n, 3)};
    int64_t from_edge = kiln_uff_int(n, "begin_mask", 0), to_edge = kiln_uff_int(n, "end_mask", 0);
    int64_t shrinks = kiln_uff_int(n, "shrink_axis_mask", 0), count = kiln_tensor_count(given[0]);
    if (count > KILN_MAX_RANK || kiln_tensor_count(given[1]) != count ||
        kiln_tensor_count(given[2]) != count)
        kiln_refuse_layer(n->t, KILN_ERROR_MODEL,
                          "it needs a begin, an end and a stride for each sliced axis");
    int64_t starts[KILN_MAX_RANK], ends[KILN_MAX_RANK], steps[KILN_MAX_RANK], shrunk[KILN_MAX_RANK];
    size_t shrunk_count = 0;
    for (int i = 0; i < count; i++) {
        int64_t start = kiln_load_int(given[0]->dtype, given[0]->data, i);
        steps[i] = kiln_load_int(given[2]->dtype, given[2]->data, i);
        starts[i] = from_edge >> i & 1 ? -(steps[i] < 0) : start;
        ends[i] = kiln_load_int(given[1]->dtype, given[1]->data, i);
        if (to_edge >> i & 1) ends[i] = steps[i] < 0 ? INT64_MIN : INT64_MAX;
        if (!(shrinks >> i & 1)) continue;
        starts[i] = start;
        ends[i] = start == -1 || start == INT64_MAX ? INT64_MAX : start + 1;
        steps[i] = 1;
        shrunk[shrunk_count++] = i;
    }
    const char *first = kiln_put_ints(n->t, (kiln_int_span){count, starts}),
               *last = kiln_put_ints(n->t, (kiln_int_span){count, ends});
    const char *strides = kiln_put_ints(n->t, (kiln_int_span){count, steps});
    const char *y = KILN_PUT(n->t, "Slice", input(n, 0), first, last, "", strides);
    if (!shrunk_count) return y;
    const char *axes = kiln_put_ints(n->t, (kiln_int_span){shrunk_count, shrunk});
    return KILN_PUT(n->t, "Squeeze", y, axes);
}

static const struct {
    const char *name;
    const char *(*translate)(kiln_uff_node *node);
    size_t min_in, max_in;
    const char *variant;
} operations[] = {
    {"Activation", unary, 1, 1},
    {"BatchNorm", batch_norm, 5, 5},
    {"Binary", binary, 2, 2},
    {"Concat", along_axis, 1, SIZE_MAX, "Concat"},
    {"Conv", conv, 2, 2},
    {"ConvTranspose", conv_transpose, 3, 3},
    {"Flatten", plain, 1, 1, "Flatten"},
    {"FullyConnected", fully_connected, 2, 2},
    {"GatherV2", along_axis, 2, 2, "Gather"},
    {"Identity", plain, 1, 1, "Identity"},
    {"Pool", pool, 1, 1},
    {"Reduce", reduce, 1, 1},
    {"Reshape", reshape, 2, 2},
    {"Shape", shape_of, 1, 1},
    {"Softmax", softmax, 1, 1},
    {"Squeeze", squeeze, 1, 1},
    {"Stack", stack, 1, SIZE_MAX, "Concat"},
    {"StridedSlice", strided_slice, 4, 4},
    {"Transpose", transpose, 1, 1},
    {"Unary", unary, 1, 1},
};

const char *kiln_uff_translate(kiln_uff_node *node) {
    for (size_t i = 0; i < KILN_COUNT(operations); i++) {
        if (strcmp(operations[i].name, node->operation) != 0) continue;
        if (node->inputs.count < operations[i].min_in || node->inputs.count > operations[i].max_in)
            kiln_refuse_layer(node->t, KILN_ERROR_MODEL, "it cannot have %zu inputs",
                              node->inputs.count);
        node->variant = operations[i].variant;
        return operations[i].translate(node);
    }
    return NULL;
}
