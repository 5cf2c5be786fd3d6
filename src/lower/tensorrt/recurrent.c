/* RNNv2, TensorRT's stack of recurrent layers until version 10. */
#include "lower/tensorrt/domain.h"

enum { RELU, TANH, LSTM, GRU };
enum {
    GATE_INPUT,
    GATE_OUTPUT,
    GATE_FORGET,
    GATE_UPDATE,
    GATE_RESET,
    GATE_CELL,
    GATE_HIDDEN,
    GATES
};

/* After these inputs, each layer and direction has four for each of TensorRT's gates. */
enum { DATA, HIDDEN_STATE, CELL_STATE, LENGTHS, FIRST_WEIGHT };
enum { W, R, W_BIAS, R_BIAS, KINDS };

static const struct {
    const char *type;
    size_t count;
    int gates[4]; /* in ONNX's order */
} cells[] = {
    [RELU] = {"RNN", 1, {GATE_INPUT}},
    [TANH] = {"RNN", 1, {GATE_INPUT}},
    [LSTM] = {"LSTM", 4, {GATE_INPUT, GATE_OUTPUT, GATE_FORGET, GATE_CELL}},
    [GRU] = {"GRU", 3, {GATE_UPDATE, GATE_RESET, GATE_HIDDEN}},
};

typedef struct {
    kiln_call *c;
    int operation, directions;
    kiln_dim width, batch;
    kiln_dtype dtype;
} stack;

static kiln_value *identity_matrix(const stack *s) {
    kiln_builder *b = s->c->b;
    kiln_value *row = kiln_iota_along(b, KILN_INT32, s->width, 0, 2);
    return kiln_cast(b, equal(b, row, kiln_iota(b, KILN_INT32, s->width)), s->dtype);
}

/* [directions, gates * width, columns]. A weight that was not set is zero. */
static kiln_value *weights_of(const stack *s, int layer, int kind, kiln_dim columns) {
    kiln_call *c = s->c;
    kiln_builder *b = c->b;
    kiln_value *parts[8];
    size_t count = 0;
    bool is_skipped = layer == 0 && kind == W && kiln_trt_enum(c, "input_mode", 0, 2);
    for (int way = 0; way < s->directions; way++) {
        for (size_t i = 0; i < cells[s->operation].count; i++) {
            size_t gate =
                (size_t)(layer * s->directions + way) * GATES + cells[s->operation].gates[i];
            kiln_value *given =
                kiln_trt_weights(c, FIRST_WEIGHT + gate * KINDS + kind, kiln_input(c, DATA));
            parts[count++] = is_skipped ? identity_matrix(s)
                             : given    ? kiln_reshape(b, given, SHAPE(s->width, columns))
                                        : filled(b, s->dtype, SHAPE(s->width, columns), 0);
        }
    }
    kiln_dim rows = kiln_dim_times(s->width, (int64_t)cells[s->operation].count);
    return kiln_reshape(b, kiln_concat(b, parts, count, 0),
                        SHAPE(kiln_size(b, s->directions), rows, columns));
}

/* An input's index axes as one, of the whole batch. It has `trailing` other axes. */
static kiln_value *batched(const stack *s, size_t index, int trailing) {
    kiln_call *c = s->c;
    if (!kiln_optional_input(c, index)) return NULL;
    kiln_shape whole = kiln_input(c, DATA)->shape, shape = {1, {s->batch}};
    whole.rank += trailing - 2;
    kiln_value *x = kiln_input_of_rank(c, index, whole.rank, whole.rank);
    for (int axis = whole.rank - trailing; axis < whole.rank; axis++)
        shape.dim[shape.rank++] = whole.dim[axis] = size_of(x, axis);
    return kiln_reshape(c->b, kiln_broadcast(c->b, x, &whole), &shape);
}

static kiln_value *state_of(const stack *s, size_t index, int64_t layer) {
    kiln_value *all = batched(s, index, 2);
    return all ? slice_k(s->c->b, all, 1, layer * s->directions, s->directions) : NULL;
}

static const kiln_lowered *run_layer(const stack *s, int layer, kiln_value *x) {
    static const char *const relus[] = {"Relu", "Relu"};
    kiln_builder *b = s->c->b;
    kiln_dim one = kiln_size(b, 1);
    kiln_value *w = weights_of(s, layer, W, size_of(x, 2)), *r = weights_of(s, layer, R, s->width);
    kiln_value *bias = weights_of(s, layer, W_BIAS, one);
    bias = kiln_squeeze(b, kiln_join(b, bias, weights_of(s, layer, R_BIAS, one), 1), 2);
    kiln_value *lengths = batched(s, LENGTHS, 0), *h = state_of(s, HIDDEN_STATE, layer);
    kiln_value *cell = s->operation == LSTM ? state_of(s, CELL_STATE, layer) : NULL;
    const char *direction = s->directions == 2 ? "bidirectional" : "forward";
    return ONNX_ALL(s->c, cells[s->operation].type, (x, w, r, bias, lengths, h, cell),
                    INT("layout", 1), INT("linear_before_reset", s->operation == GRU),
                    STRING("direction", direction),
                    {"activations", KILN_ATTRIBUTE_STRINGS, s->operation == RELU ? 2 : 0, relus});
}

static kiln_value *lower_rnn(kiln_call *c) {
    enum { MOST_LAYERS = 256 };
    kiln_builder *b = c->b;
    kiln_shape shape = kiln_input_of_rank(c, DATA, 2, KILN_MAX_RANK)->shape;
    stack s = {c,
               kiln_trt_enum(c, "op", TANH, KILN_COUNT(cells)),
               1 + kiln_trt_enum(c, "direction", 0, 2),
               kiln_size(b, kiln_count_attribute(c, "hidden_size", 0)),
               kiln_shape_product(b->graph->dims, &shape, 0, shape.rank - 2),
               kiln_input(c, DATA)->dtype};
    int64_t layers = kiln_count_attribute(c, "num_layers", 1);
    if (layers > MOST_LAYERS) kiln_unsupported(c, "the limit is %d layers", MOST_LAYERS);
    kiln_value *results[3] = {batched(&s, DATA, 2)};
    int count = s.operation == LSTM ? 3 : 2;
    for (int layer = 0; layer < layers; layer++) {
        const kiln_lowered *out = run_layer(&s, layer, results[0]);
        kiln_value *y = out[0].tensor;
        results[0] = kiln_reshape(b, y, SHAPE(s.batch, size_of(y, 1), size_between(b, y, 2, 4)));
        for (int i = 1; i < count; i++)
            results[i] = layer ? kiln_join(b, results[i], out[i].tensor, 1) : out[i].tensor;
    }
    for (int i = 0; i < count; i++) {
        shape.dim[shape.rank - 2] = size_of(results[i], 1);
        shape.dim[shape.rank - 1] = size_of(results[i], 2);
        c->out[i].tensor = kiln_reshape(b, results[i], &shape);
    }
    return NULL;
}

const kiln_operator kiln_trt_recurrent_operators[] = {
    {"trt.RNN", lower_rnn},
    {0},
};
