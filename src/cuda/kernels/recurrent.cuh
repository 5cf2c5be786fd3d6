// One unit of an RNN, GRU or LSTM.
#pragma once
#include "combine.cuh"

enum { GATES = IS_LSTM ? 4 : IS_GRU ? 3 : 1 };
// The last gate's product is then of the state after the reset gate, and must wait for that.
constexpr bool RESETS_FIRST = IS_GRU && !LINEAR_BEFORE_RESET;

struct Gates {
    Value of[GATES];

    DEVICE void read(const Params &p, int t, int b, int unit) {
        UNROLL
        for (int g = 0; g < GATES; g++) {
            Value v[1];
            read_gates(p, t, b, g * HIDDEN + unit, v);
            of[g] = v[0];
        }
    }
};

struct Cell {
    Value extra[3][1];

    // Errors add up over the steps, so even 16-bit cells avoid the hardware's coarse tanh.
#if IS_NARROW
    static DEVICE float sigmoid(float x) {
        return approximate_reciprocal(1 + approximate_exp2(x * -LOG2_E));
    }
    static DEVICE float tanh(float x) { return fmaf(sigmoid(2 * x), 2, -1); }
#else
    static DEVICE Value sigmoid(Value x) { return exact::sigmoid(x); }
    static DEVICE Value tanh(Value x) { return exact::tanh(x); }
#endif

    Cell() = default;
    DEVICE Cell(const Params &p, int unit) {
        UNROLL
        for (int i = 0; i < 3; i++) read_extra(p, i, unit, extra[i]);
    }

    static DEVICE Value reset(const Gates &inputs, const Gates &products) {
        return sigmoid(inputs.of[1 % GATES] + products.of[1 % GATES]);
    }

    // Returns the next `h`. Only an LSTM has a `c`.
    DEVICE Value advance(const Gates &inputs, const Gates &products, Value h, Value &c) const {
        const auto gate = [&](int g) { return inputs.of[g] + products.of[g]; };
#if IS_LSTM
        const Value input = sigmoid(gate(0) + extra[0][0] * c);
        const Value forget = sigmoid(gate(2) + extra[2][0] * c);
        c = forget * c + input * tanh(gate(3));
        return sigmoid(gate(1) + extra[1][0] * c) * tanh(c);
#elif IS_GRU
        const Value update = sigmoid(gate(0));
        const Value recalled =
            (RESETS_FIRST ? 1 : reset(inputs, products)) * (products.of[2] + extra[0][0]);
        return (1 - update) * tanh(inputs.of[2] + recalled) + update * h;
#else
        return tanh(gate(0));
#endif
    }
};
