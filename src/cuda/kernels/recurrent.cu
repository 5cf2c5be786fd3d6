// One direction of an RNN, GRU or LSTM. A block, or a CLUSTER of them, runs all the steps of one
// batch row. In each step PARTNERS threads share each row of the recurrent product, and then a
// thread updates each unit. The state lies in WORKSPACE, where the whole cluster sees it.
#include "combine.cuh"

enum { THREADS = BLOCK * CLUSTER, GATES = IS_LSTM ? 4 : IS_GRU ? 3 : 1 };

DEVICE void sync_row() {
#if CLUSTER > 1
    sync_cluster();
#else
    __syncthreads();
#endif
}

DEVICE Value gate_input(const Params &p, int t, int b, int gate, int unit) {
    Value v[1];
    read_gates(p, t, b, gate * HIDDEN + unit, v);
    return v[0];
}

DEVICE Value extra(const Params &p, int row, int unit) {
    Value v[1];
    read_extra(p, row, unit, v);
    return v[0];
}

// products[row] = r[row] . state, for rows first..end-1.
DEVICE void multiply(const Params &p, int thread, int first, int end, const Value *state,
                     Value *products) {
    for (int base = first; base < end; base += THREADS / PARTNERS) {
        const int row = base + thread / PARTNERS;
        Value sum = 0;
        _Pragma("unroll 4") for (int k = thread % PARTNERS * LANES; k < HIDDEN;
                                 k += PARTNERS * LANES) {
            Value r[LANES], h[LANES];
            read_r(p, min(row, end - 1), k, r);
            load_lanes<LANES>(state + k, h);
            UNROLL
            for (int l = 0; l < LANES; l++) sum += r[l] * h[l];
        }
        UNROLL
        for (int step = 1; step < PARTNERS; step *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
        if (row < end && thread % PARTNERS == 0) products[row] = sum;
    }
    sync_row();
}

// `c` is an LSTM's cell, or a GRU's state after the reset gate.
DEVICE void step(const Params &p, int thread, int t, int b, Value *h, Value *c, Value *products) {
    const auto gate = [&](int g, int u) {
        return gate_input(p, t, b, g, u) + products[g * HIDDEN + u];
    };
    constexpr bool RESETS_FIRST = IS_GRU && !LINEAR_BEFORE_RESET;
    multiply(p, thread, 0, (RESETS_FIRST ? 2 : GATES) * HIDDEN, h, products);
    if (RESETS_FIRST) {
        for (int u = thread; u < HIDDEN; u += THREADS) c[u] = exact::sigmoid(gate(1, u)) * h[u];
        sync_row();
        multiply(p, thread, 2 * HIDDEN, 3 * HIDDEN, c, products);
    }
    for (int u = thread; u < HIDDEN; u += THREADS) {
        if (IS_LSTM) {
            const Value input = exact::sigmoid(gate(0, u) + extra(p, 0, u) * c[u]);
            const Value forget = exact::sigmoid(gate(2, u) + extra(p, 2, u) * c[u]);
            c[u] = forget * c[u] + input * exact::tanh(gate(3, u));
            h[u] = exact::sigmoid(gate(1, u) + extra(p, 1, u) * c[u]) * exact::tanh(c[u]);
        } else if (IS_GRU) {
            const Value update = exact::sigmoid(gate(0, u));
            const Value reset = RESETS_FIRST ? 1 : exact::sigmoid(gate(1, u));
            const Value recalled = reset * (products[2 * HIDDEN + u] + extra(p, 0, u));
            h[u] = (1 - update) * exact::tanh(gate_input(p, t, b, 2, u) + recalled) + update * h[u];
        } else {
            h[u] = exact::tanh(gate(0, u));
        }
    }
    sync_row();
}

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    const int b = blockIdx.x / CLUSTER, thread = thread_number() % THREADS;
    Value *const h = (Value *)WORKSPACE + (i64)b * (2 + GATES) * HIDDEN, *const c = h + HIDDEN;
    grid_wait();
    grid_release();
    int length[1];
    Value v[1];
    read_length(p, b, length);
    for (int u = thread; u < HIDDEN; u += THREADS) {
        read_h(p, b, u, v), h[u] = v[0];
        read_c(p, b, u, v), c[u] = v[0];
    }
    sync_row();
    NO_UNROLL
    for (int t = 0; t < STEPS; t++) {
        if (t < length[0]) step(p, thread, t, b, h, c, c + HIDDEN);
        for (int u = thread; u < HIDDEN; u += THREADS)
            v[0] = t < length[0] ? h[u] : 0, write_y(p, t, b, u, v);
    }
    for (int u = thread; u < HIDDEN; u += THREADS) {
        v[0] = h[u], write_h(p, b, u, v);
        if (IS_LSTM)
            v[0] = c[u];
        else
            read_c(p, b, u, v);
        write_c(p, b, u, v);
    }
}
