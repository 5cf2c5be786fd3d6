/* One step of a recurrent cell, with the gates in ONNX's order. */
#include "cpu/kernels/functions.h"

#define GATE(base, index) load_some((base) + (index)*size + i, n)

static void rnn(const float *sums, int64_t size, float *h) {
    EACH_VECTOR(size, store_some(h + i, n, vec_tanh(GATE(sums, 0))));
}

static void lstm(const float *sums, const float *peepholes, int64_t size, float *h, float *c) {
    for (int64_t i = 0; i < size; i += LANES) {
        int64_t n = size - i;
        vec cell = GATE(c, 0);
        vec input = vec_sigmoid(multiply_add(GATE(peepholes, 0), cell, GATE(sums, 0)));
        vec forget = vec_sigmoid(multiply_add(GATE(peepholes, 2), cell, GATE(sums, 2)));
        cell = multiply_add(forget, cell, input * vec_tanh(GATE(sums, 3)));
        vec output = vec_sigmoid(multiply_add(GATE(peepholes, 1), cell, GATE(sums, 1)));
        store_some(c + i, n, cell);
        store_some(h + i, n, output * vec_tanh(cell));
    }
}

static void gru_reset(const float *sums, const float *recurrent, int64_t size, const float *h,
                      float *reset_h) {
    EACH_VECTOR(size, store_some(reset_h + i, n,
                                 times_sigmoid(GATE(h, 0), GATE(sums, 1) + GATE(recurrent, 1))));
}

static void gru(const float *sums, const float *recurrent, const float *bias, bool resets_product,
                int64_t size, float *h) {
    for (int64_t i = 0; i < size; i += LANES) {
        int64_t n = size - i;
        vec update = vec_sigmoid(GATE(sums, 0) + GATE(recurrent, 0));
        vec product = GATE(recurrent, 2) + GATE(bias, 0);
        if (resets_product) product *= vec_sigmoid(GATE(sums, 1) + GATE(recurrent, 1));
        vec candidate = vec_tanh(GATE(sums, 2) + product);
        store_some(h + i, n, multiply_add(1 - update, candidate, update * GATE(h, 0)));
    }
}

const kiln_cell_kernels FOR_ISA(kiln_cell) = {rnn, lstm, gru_reset, gru};
