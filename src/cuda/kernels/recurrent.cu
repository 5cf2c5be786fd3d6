// One direction of an RNN, GRU or LSTM of any size. A block runs all the steps of one batch row. In
// each step PARTNERS threads share each row of the recurrent product, and then a thread updates
// each unit. The state lies in WORKSPACE.
#include "recurrent.cuh"

// products[row] = r[row] . state, for rows first..end-1.
DEVICE void multiply(const Params &p, int first, int end, const Value *state, Value *products) {
    const int partner = threadIdx.x % PARTNERS;
    for (int base = first; base < end; base += BLOCK / PARTNERS) {
        const int row = base + threadIdx.x / PARTNERS;
        Value sum = 0;
#pragma unroll 4
        for (int k = partner * LANES; k < HIDDEN; k += PARTNERS * LANES) {
            Value r[LANES], h[LANES];
            read_r(p, min(row, end - 1), k, r);
            load_lanes<LANES>(state + k, h);
            UNROLL
            for (int l = 0; l < LANES; l++) sum += r[l] * h[l];
        }
        UNROLL
        for (int step = 1; step < PARTNERS; step *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
        if (row < end && partner == 0) products[row] = sum;
    }
    __syncthreads();
}

// `c` is an LSTM's cell, or a GRU's state after the reset gate.
DEVICE void step(const Params &p, int t, int b, Value *h, Value *c, Value *products) {
    const auto each_unit = [&](auto visit) {
        for (int u = threadIdx.x; u < HIDDEN; u += BLOCK) {
            Gates inputs, sums;
            inputs.read(p, t, b, u);
            UNROLL
            for (int g = 0; g < GATES; g++) sums.of[g] = products[g * HIDDEN + u];
            visit(u, inputs, sums);
        }
        __syncthreads();
    };
    multiply(p, 0, (RESETS_FIRST ? 2 : GATES) * HIDDEN, h, products);
    if (RESETS_FIRST) {
        each_unit(
            [&](int u, Gates inputs, Gates sums) { c[u] = Cell::reset(inputs, sums) * h[u]; });
        multiply(p, 2 * HIDDEN, 3 * HIDDEN, c, products);
    }
    each_unit([&](int u, Gates inputs, Gates sums) {
        h[u] = Cell(p, u).advance(inputs, sums, h[u], c[u]);
    });
}

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    const int b = blockIdx.x;
    Value *const h = (Value *)WORKSPACE + (i64)b * (2 + GATES) * HIDDEN, *const c = h + HIDDEN;
    grid_wait();
    grid_release();
    int length[1];
    Value v[1];
    read_length(p, b, length);
    for (int u = threadIdx.x; u < HIDDEN; u += BLOCK) {
        read_h(p, b, u, v), h[u] = v[0];
        read_c(p, b, u, v), c[u] = v[0];
    }
    __syncthreads();
    NO_UNROLL
    for (int t = 0; t < STEPS; t++) {
        if (t < length[0]) step(p, t, b, h, c, c + HIDDEN);
        for (int u = threadIdx.x; u < HIDDEN; u += BLOCK)
            v[0] = t < length[0] ? h[u] : 0, write_y(p, t, b, u, v);
    }
    for (int u = threadIdx.x; u < HIDDEN; u += BLOCK) {
        v[0] = h[u], write_h(p, b, u, v);
        if (IS_LSTM)
            v[0] = c[u];
        else
            read_c(p, b, u, v);
        write_c(p, b, u, v);
    }
}
