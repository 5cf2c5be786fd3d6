/* RNN, GRU and LSTM. Ordinary cells use the primitive, and unusual ones a loop. */
#include "lower/operators/operators.h"

enum { INPUT, WEIGHTS, RECURRENCE, BIAS, LENGTHS, INITIAL_H, INITIAL_C, PEEPHOLES };
enum { FORWARD, REVERSE, BIDIRECTIONAL };
enum { OUT_Y, OUT_H, OUT_C, OUT_COUNT };

static const struct {
    int gate_count, activation_count;
    const char *activations[3];
} cells[] = {
    [KILN_CELL_RNN] = {1, 1, {"Tanh"}},
    [KILN_CELL_GRU] = {3, 2, {"Sigmoid", "Tanh"}},
    [KILN_CELL_LSTM] = {4, 3, {"Sigmoid", "Tanh", "Tanh"}},
};

/* One direction, with the primitive's operands. */
typedef struct {
    kiln_recurrent_attrs attrs;
    int64_t width;
    kiln_value *gates, *r, *extra, *h, *c, *lengths;
    kiln_activation activations[3];
    double clip; /* 0 for none */
    bool couples_gates, ordinary;
} direction;

static kiln_value *gate_of(kiln_builder *b, const direction *d, kiln_value *x, int gate) {
    return slice_k(b, x, x->shape.rank - 1, gate * d->width, d->width);
}

static kiln_value *activate(kiln_builder *b, const direction *d, int which, kiln_value *x) {
    return kiln_activate(b, d->activations[which],
                         d->clip > 0 ? clamp_k(b, x, -d->clip, d->clip) : x);
}

static kiln_value *gru_step(kiln_builder *b, const direction *d, kiln_value *input, kiln_value *h) {
    kiln_value *r = kiln_swap_axes(b, d->r, 0, 1), *recurrent = kiln_matmul(b, h, r),
               *sums = add(b, input, recurrent);
    kiln_value *update = activate(b, d, 0, gate_of(b, d, sums, 0)),
               *reset = activate(b, d, 0, gate_of(b, d, sums, 1));
    kiln_value *bias = pick(b, d->extra, 0, 0), *r_hidden = gate_of(b, d, r, 2);
    kiln_value *memory = d->attrs.linear_before_reset
                             ? mul(b, reset, add(b, gate_of(b, d, recurrent, 2), bias))
                             : add(b, kiln_matmul(b, mul(b, reset, h), r_hidden), bias);
    kiln_value *fresh = activate(b, d, 1, add(b, gate_of(b, d, input, 2), memory));
    return add(b, fresh, mul(b, update, sub(b, h, fresh)));
}

static kiln_value *lstm_gate(kiln_builder *b, const direction *d, kiln_value *sums, int gate,
                             kiln_value *c) {
    kiln_value *peek = mul(b, pick(b, d->extra, 0, gate), c);
    return activate(b, d, 0, add(b, gate_of(b, d, sums, gate), peek));
}

static kiln_value *lstm_step(kiln_builder *b, const direction *d, kiln_value *sums,
                             kiln_value **c) {
    enum { INPUT_GATE, OUTPUT_GATE, FORGET_GATE, CELL_GATE };
    kiln_value *admit = lstm_gate(b, d, sums, INPUT_GATE, *c);
    kiln_value *kept =
        mul(b, *c, d->couples_gates ? one_minus(b, admit) : lstm_gate(b, d, sums, FORGET_GATE, *c));
    *c = add(b, kept, mul(b, admit, activate(b, d, 1, gate_of(b, d, sums, CELL_GATE))));
    kiln_value *shown = lstm_gate(b, d, sums, OUTPUT_GATE, *c);
    return mul(b, shown, kiln_activate(b, d->activations[2], *c));
}

/* Carries h and c, and scans y. */
static kiln_value *turn(void *user, kiln_builder *b, kiln_value *time, kiln_value *const *carried,
                        kiln_value **next) {
    const direction *d = user;
    kiln_value *h = carried[0], *c = carried[1], *input = kiln_gather(b, d->gates, time, 0);
    if (d->attrs.cell == KILN_CELL_GRU) {
        h = gru_step(b, d, input, h);
    } else {
        kiln_value *sums = add(b, input, kiln_matmul(b, h, kiln_swap_axes(b, d->r, 0, 1)));
        h = d->attrs.cell == KILN_CELL_LSTM ? lstm_step(b, d, sums, &c) : activate(b, d, 0, sums);
    }
    kiln_value *running = less(b, time, kiln_unsqueeze(b, kiln_cast(b, d->lengths, KILN_INT64), 1));
    next[0] = kiln_select(b, running, h, carried[0]);
    next[1] = kiln_select(b, running, c, carried[1]);
    next[2] = select_k(b, running, h, 0);
    return NULL;
}

static void run_forwards(kiln_call *c, direction *d, kiln_value **out) {
    if (d->ordinary) {
        kiln_value *in[] = {d->gates, d->r, d->extra, d->h, d->c, d->lengths};
        kiln_add_node(c->b, KILN_OP_RECURRENT, &(kiln_attrs){.recurrent = d->attrs}, in,
                      KILN_COUNT(in), out);
        return;
    }
    kiln_value **results =
        kiln_repeat(c, &(kiln_loop_body){turn, d, size_of(d->gates, 0), NULL, 2, 1},
                    (kiln_value *[]){d->h, d->c});
    out[OUT_H] = results[0];
    out[OUT_C] = results[1];
    out[OUT_Y] = results[2];
}

static void choose_activations(kiln_call *c, direction *d, int index, kiln_floats *alphas,
                               kiln_floats *betas) {
    const kiln_attribute *given = kiln_attribute_of(c, "activations", KILN_ATTRIBUTE_STRINGS);
    int count = cells[c->variant].activation_count;
    d->clip = kiln_float_attribute(c, "clip", 0);
    d->couples_gates = kiln_int_attribute(c, "input_forget", 0);
    d->ordinary = d->clip <= 0 && !d->couples_gates;
    for (int i = 0; i < count; i++) {
        const char *usual = cells[c->variant].activations[i];
        size_t place = (size_t)index * count + i;
        const char *name =
            given && place < given->count ? ((const char *const *)given->values)[place] : usual;
        d->activations[i] = kiln_activation_named(c, name, alphas, betas);
        d->ordinary &=
            d->activations[i].kind == kiln_activation_named(c, usual, alphas, betas).kind;
    }
}

static bool batch_is_first(kiln_call *c) { return kiln_int_attribute(c, "layout", 0); }

static kiln_value *initial_state(kiln_call *c, size_t input, int index, const kiln_value *x,
                                 kiln_dim width) {
    const kiln_shape *shape = SHAPE(size_of(x, 1), width);
    if (!kiln_optional_input(c, input)) return filled(c->b, x->dtype, shape, 0);
    return kiln_broadcast(
        c->b, pick(c->b, kiln_input_of_rank(c, input, 3, 3), batch_is_first(c), index), shape);
}

/* Both halves of the bias join the input's projection, but for a GRU's hidden gate. */
static void project(kiln_call *c, direction *d, int index, kiln_value *x) {
    kiln_builder *b = c->b;
    kiln_dim width = kiln_size(b, d->width), three = kiln_size(b, 3), zero = kiln_size(b, 0);
    d->gates = kiln_matmul(
        b, x, kiln_swap_axes(b, pick(b, kiln_input_of_rank(c, WEIGHTS, 3, 3), 0, index), 0, 1));
    d->extra =
        kiln_optional_input(c, PEEPHOLES)
            ? kiln_reshape(b, pick(b, kiln_input(c, PEEPHOLES), 0, index), SHAPE(three, width))
            : filled(b, x->dtype, SHAPE(three, width), 0);
    if (!kiln_optional_input(c, BIAS)) return;
    int64_t all = d->width * cells[c->variant].gate_count;
    kiln_value *biases = pick(b, kiln_input_of_rank(c, BIAS, 2, 2), 0, index),
               *recurrent = slice_k(b, biases, 0, all, all);
    if (c->variant == KILN_CELL_GRU) {
        d->extra =
            kiln_pad_axis(b, kiln_unsqueeze(b, gate_of(b, d, recurrent, 2), 0), 0, zero, three, 0);
        recurrent = kiln_pad_axis(b, slice_k(b, recurrent, 0, 0, 2 * d->width), 0, zero,
                                  kiln_size(b, all), 0);
    }
    d->gates = add(b, d->gates, add(b, slice_k(b, biases, 0, 0, all), recurrent));
}

static kiln_value *reverse_in_time(kiln_call *c, kiln_value *x) {
    kiln_value *lengths = kiln_optional_input(c, LENGTHS);
    return lengths ? kiln_reverse_sequences(c->b, x, lengths) : kiln_reverse(c->b, x, 0);
}

static void run_direction(kiln_call *c, direction *d, int index, bool backwards, kiln_value **out) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_move_axis(b, kiln_input_of_rank(c, INPUT, 3, 3), batch_is_first(c), 0);
    kiln_value *lengths = kiln_optional_input(c, LENGTHS);
    if (!lengths) lengths = kiln_size_value(b, KILN_INT32, size_of(x, 0));
    lengths = kiln_validated(b, KILN_VALID_POSITION, lengths, kiln_dim_plus(size_of(x, 0), 1));
    d->lengths = kiln_broadcast(b, kiln_cast(b, lengths, KILN_INT32), SHAPE(size_of(x, 1)));
    d->r = pick(b, kiln_input_of_rank(c, RECURRENCE, 3, 3), 0, index);
    d->width = kiln_fixed_size(c, size_of(d->r, 1), "the hidden size");
    d->h = initial_state(c, INITIAL_H, index, x, size_of(d->r, 1));
    d->c = initial_state(c, INITIAL_C, index, x, size_of(d->r, 1));
    project(c, d, index, backwards ? reverse_in_time(c, x) : x);
    run_forwards(c, d, out);
    if (backwards) out[OUT_Y] = reverse_in_time(c, out[OUT_Y]);
}

static kiln_value *lower_recurrent(kiln_call *c) {
    kiln_builder *b = c->b;
    int way = kiln_choice_attribute(c, "direction", "forward|reverse|bidirectional");
    kiln_floats alphas = kiln_floats_attribute(c, "activation_alpha"),
                betas = kiln_floats_attribute(c, "activation_beta");
    for (int index = 0; index < (way == BIDIRECTIONAL ? 2 : 1); index++) {
        direction d = {{c->variant, kiln_int_attribute(c, "linear_before_reset", 0)}};
        kiln_value *out[OUT_COUNT];
        choose_activations(c, &d, index, &alphas, &betas);
        run_direction(c, &d, index, way == REVERSE || index == 1, out);
        if (batch_is_first(c)) out[OUT_Y] = kiln_swap_axes(b, out[OUT_Y], 0, 1);
        for (int i = 0; i < OUT_COUNT; i++) {
            int axis = (i == OUT_Y) + batch_is_first(c);
            kiln_value *part = kiln_unsqueeze(b, out[i], axis);
            c->out[i].tensor = index ? kiln_join(b, c->out[i].tensor, part, axis) : part;
        }
    }
    return NULL;
}

/* Its weights are [directions, inputs, gates], with a scale for each direction or each gate. */
static kiln_value *float_weights(kiln_call *c, size_t index, size_t scale_index) {
    kiln_builder *b = c->b;
    kiln_value *w = kiln_swap_axes(b, kiln_input_of_rank(c, index, 3, 3), 1, 2), *parameters[2];
    for (size_t i = 0; i < 2; i++) {
        parameters[i] = widened(b, kiln_input_of_rank(c, scale_index + i, 1, 2));
        while (parameters[i]->shape.rank < 3)
            parameters[i] = kiln_unsqueeze(b, parameters[i], parameters[i]->shape.rank);
    }
    return mul(b, sub(b, widened(b, w), parameters[1]), parameters[0]);
}

/* It runs in floats, so the activations are not rounded as ONNX Runtime rounds them. */
static kiln_value *lower_quantized_lstm(kiln_call *c) {
    enum { WEIGHT_SCALE = PEEPHOLES + 1, RECURRENCE_SCALE = WEIGHT_SCALE + 2 };
    c->in[WEIGHTS].tensor = float_weights(c, WEIGHTS, WEIGHT_SCALE);
    c->in[RECURRENCE].tensor = float_weights(c, RECURRENCE, RECURRENCE_SCALE);
    return lower_recurrent(c);
}

const kiln_operator kiln_recurrent_operators[] = {
    {"GRU", lower_recurrent, KILN_CELL_GRU},
    {"LSTM", lower_recurrent, KILN_CELL_LSTM},
    {"RNN", lower_recurrent, KILN_CELL_RNN},
    {"com.microsoft.DynamicQuantizeLSTM", lower_quantized_lstm, KILN_CELL_LSTM},
    {0},
};
