#include "graph/ops/elements.h"

#include <math.h>
#include <string.h>

enum { GATES, WEIGHTS, EXTRA, HIDDEN, CELL, LENGTHS };

static void infer(kiln_builder *b, kiln_node *node, kiln_type *out) {
    static const int gate_counts[] = {
        [KILN_CELL_RNN] = 1, [KILN_CELL_GRU] = 3, [KILN_CELL_LSTM] = 4};
    kiln_value **in = node->in;
    kiln_demand_float(b, in[GATES], "a recurrent layer");
    for (int i = WEIGHTS; i <= CELL; i++) kiln_demand_same_dtype(b, in[GATES], in[i]);
    kiln_demand_dtype(b, in[LENGTHS], KILN_INT32, "the sequence lengths");
    kiln_demand_rank(b, in[GATES], 3, "the input");
    kiln_demand_rank(b, in[WEIGHTS], 2, "the recurrent weights");
    kiln_dim steps = out->shape.dim[0], batch = out->shape.dim[1],
             width = in[WEIGHTS]->shape.dim[1];
    kiln_dim gates = kiln_dim_times(width, gate_counts[node->attrs.recurrent.cell]);
    kiln_shape shapes[] = {{3, {steps, batch, gates}},    {2, {gates, width}},
                           {2, {kiln_size(b, 3), width}}, {2, {batch, width}},
                           {2, {batch, width}},           {1, {batch}}};
    for (int i = GATES; i <= LENGTHS; i++)
        in[i] = kiln_conform(b, in[i], &shapes[i],
                             "a recurrent layer's sizes must match its batch and hidden size");
    out[0].shape.dim[2] = width;
    out[1] = out[2] = (kiln_type){out->dtype, shapes[HIDDEN]};
}

/* One step of one row of the batch. */
typedef struct {
    int64_t width;
    const kiln_number *gates, *weights, *extra;
    kiln_number *hidden, *cell, *next, *reset;
} step;

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

static double recurrence(const step *s, int gate, int64_t unit, const kiln_number *state) {
    const kiln_number *row = s->weights + (gate * s->width + unit) * s->width;
    double sum = 0;
    for (int64_t i = 0; i < s->width; i++) sum += row[i].real * state[i].real;
    return sum;
}

static double gate_input(const step *s, int gate, int64_t unit) {
    return s->gates[gate * s->width + unit].real + recurrence(s, gate, unit, s->hidden);
}

static void step_rnn(const step *s) {
    for (int64_t u = 0; u < s->width; u++) s->next[u].real = tanh(gate_input(s, 0, u));
}

static void step_gru(const step *s, bool linear_before_reset) {
    for (int64_t u = 0; u < s->width; u++)
        s->reset[u].real =
            sigmoid(gate_input(s, 1, u)) * (linear_before_reset ? 1 : s->hidden[u].real);
    for (int64_t u = 0; u < s->width; u++) {
        double update = sigmoid(gate_input(s, 0, u));
        double memory =
            recurrence(s, 2, u, linear_before_reset ? s->hidden : s->reset) + s->extra[u].real;
        if (linear_before_reset) memory *= s->reset[u].real;
        s->next[u].real = (1 - update) * tanh(s->gates[2 * s->width + u].real + memory) +
                          update * s->hidden[u].real;
    }
}

static void step_lstm(const step *s) {
    for (int64_t u = 0; u < s->width; u++) {
        double cell = s->cell[u].real;
        double input = sigmoid(gate_input(s, 0, u) + s->extra[u].real * cell);
        double forget = sigmoid(gate_input(s, 2, u) + s->extra[2 * s->width + u].real * cell);
        s->cell[u].real = cell = forget * cell + input * tanh(gate_input(s, 3, u));
        s->next[u].real =
            sigmoid(gate_input(s, 1, u) + s->extra[s->width + u].real * cell) * tanh(cell);
    }
}

static void evaluate(const kiln_evaluation *e) {
    const kiln_recurrent_attrs *attrs = &e->attrs->recurrent;
    int64_t steps = e->out->shape[0], batch = e->out->shape[1], width = e->out->shape[2];
    kiln_number *in[LENGTHS + 1], *y = KILN_NEW(e->arena, kiln_number, kiln_tensor_count(e->out));
    for (int i = GATES; i <= LENGTHS; i++) in[i] = kiln_numbers_load(e->arena, &e->in[i]);
    step s = {width, NULL, in[WEIGHTS], in[EXTRA], .reset = KILN_NEW(e->arena, kiln_number, width)};
    for (int64_t row = 0; row < batch; row++) {
        s.hidden = in[HIDDEN] + row * width;
        s.cell = in[CELL] + row * width;
        for (int64_t t = 0; t < kiln_min(steps, in[LENGTHS][row].whole); t++) {
            s.gates = in[GATES] + (t * batch + row) * e->in[GATES].shape[2];
            s.next = y + (t * batch + row) * width;
            if (attrs->cell == KILN_CELL_RNN)
                step_rnn(&s);
            else if (attrs->cell == KILN_CELL_GRU)
                step_gru(&s, attrs->linear_before_reset);
            else
                step_lstm(&s);
            memcpy(s.hidden, s.next, width * sizeof *y);
        }
    }
    kiln_numbers_store(&e->out[0], y);
    kiln_numbers_store(&e->out[1], in[HIDDEN]);
    kiln_numbers_store(&e->out[2], in[CELL]);
}

static int64_t cost(const kiln_node *node) {
    return kiln_dim_usual(node->in[WEIGHTS]->shape.dim[0]);
}

static const char *const cells[] = {"rnn", "gru", "lstm", NULL};

const kiln_primitive kiln_primitive_recurrent = {
    6,
    6,
    3,
    KILN_FIELDS(KILN_CHOICE_FIELD("cell", recurrent.cell, cells),
                KILN_FIELD("linear_before_reset", recurrent.linear_before_reset, BOOL, SINGLE)),
    infer,
    evaluate,
    NULL,
    cost};
