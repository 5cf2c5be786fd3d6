// One direction of an RNN, GRU or LSTM, with its weights kept on chip. A CLUSTER of blocks runs all
// the steps of ROWS batch rows, and PARTNERS threads share each unit. A thread's weights come in
// CHUNKS of four columns: HELD in registers, STORED in shared memory, and the rest read at each
// step.
#include "recurrent.cuh"

constexpr int SWEEP = 4 * PARTNERS, WIDTH = CHUNKS * SWEEP;

// Every block has the whole state: as it is, as it will be, and after a GRU's reset gate.
using State = float[ROWS][WIDTH];
struct Shared {
    State states[3];
    float stored[STORED + !STORED][GATES][STORED ? BLOCK : 1][4];
};
DEVICE Shared &shared() { return *(Shared *)dynamic_shared(); }

DEVICE void sync_units() {
#if CLUSTER > 1
    sync_cluster();
#else
    __syncthreads();
#endif
}

DEVICE void publish(float *to, float value) {
#if CLUSTER > 1
    UNROLL
    for (int rank = 0; rank < CLUSTER; rank++) *in_peer(to, rank) = value;
#else
    *to = value;
#endif
}

struct Weights {
    int unit;
    float held[HELD][GATES][4];

    static DEVICE int column(int chunk) { return chunk * SWEEP + threadIdx.x % PARTNERS * 4; }

    DEVICE void read(const Params &p, int chunk, int gate, float (&to)[4]) const {
        to[0] = to[1] = to[2] = to[3] = 0;
        if (WIDTH == HIDDEN || column(chunk) < HIDDEN)
            read_r(p, gate * HIDDEN + unit, column(chunk), to);
    }

    DEVICE Weights(const Params &p, int unit) : unit(unit) {
        UNROLL
        for (int i = 0; i < (HELD + STORED) * GATES; i++) {
            const int chunk = i / GATES, gate = i % GATES;
            float r[4];
            read(p, chunk, gate, chunk < HELD ? held[chunk][gate] : r);
            if (chunk >= HELD) store_lanes<4>(shared().stored[chunk - HELD][gate][threadIdx.x], r);
        }
    }

    // Gates FIRST..END-1 of the unit. Each partner gets the sums of one batch row.
    template <int FIRST, int END>
    DEVICE void multiply(const Params &p, const State &state, Gates &products) const {
        float sums[ROWS][GATES] = {};
        const auto add_chunk = [&](int chunk, auto fetch) {
            float h[ROWS][4], r[4];
            UNROLL
            for (int row = 0; row < ROWS; row++) load_lanes<4>(&state[row][column(chunk)], h[row]);
            UNROLL
            for (int g = FIRST; g < END; g++) {
                fetch(g, r);
                UNROLL
                for (int i = 0; i < 4 * ROWS; i++) sums[i / 4][g] += r[i % 4] * h[i / 4][i % 4];
            }
        };
#pragma unroll 2
        for (int chunk = HELD + STORED; chunk < CHUNKS; chunk++)
            add_chunk(chunk, [&](int g, float(&r)[4]) { read(p, chunk, g, r); });
#pragma unroll 2
        for (int chunk = 0; chunk < STORED; chunk++)
            add_chunk(HELD + chunk, [&](int g, float(&r)[4]) {
                load_lanes<4>(shared().stored[chunk][g][threadIdx.x], r);
            });
        UNROLL
        for (int chunk = 0; chunk < HELD; chunk++)
            add_chunk(chunk, [&](int g, float(&r)[4]) {
                UNROLL
                for (int l = 0; l < 4; l++) r[l] = held[chunk][g][l];
            });
        UNROLL
        for (int i = ROWS * FIRST; i < ROWS * END; i++) {
            float sum = sums[i % ROWS][i / ROWS];
            UNROLL
            for (int step = 1; step < PARTNERS; step *= 2)
                sum += __shfl_xor_sync(ALL_LANES, sum, step);
            if (i % ROWS == 0 || threadIdx.x % ROWS == i % ROWS) products.of[i / ROWS] = sum;
        }
    }
};

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    const int wanted_unit = (blockIdx.x % CLUSTER * BLOCK + threadIdx.x) / PARTNERS;
    const int row = threadIdx.x % ROWS, wanted_b = blockIdx.x / CLUSTER * ROWS + row;
    const int unit = min(wanted_unit, HIDDEN - 1), b = min(wanted_b, BATCH - 1);
    const bool leads = threadIdx.x % PARTNERS < ROWS && wanted_unit < HIDDEN && wanted_b < BATCH;
    State *const states = shared().states;
    for (int i = threadIdx.x; i < 3 * ROWS * WIDTH; i += BLOCK) ((float *)states)[i] = 0;
    grid_wait();
    grid_release();

    const Weights weights(p, unit);
    const Cell cell(p, unit);
    int length[1];
    float h[1], c[1];
    read_length(p, b, length), read_h(p, b, unit, h), read_c(p, b, unit, c);
    Gates upcoming;
    if (STEPS > 0) upcoming.read(p, 0, b, unit);
    sync_units();
    if (leads) publish(&states[0][row][unit], h[0]);
    sync_units();

    NO_UNROLL
    for (int t = 0; t < STEPS; t++) {
        const Gates inputs = upcoming;
        upcoming.read(p, min(t + 1, STEPS - 1), b, unit);
        Gates products;
        weights.multiply<0, RESETS_FIRST ? 2 : GATES>(p, states[t % 2], products);
        if constexpr (RESETS_FIRST) {
            if (leads) publish(&states[2][row][unit], Cell::reset(inputs, products) * h[0]);
            sync_units();
            weights.multiply<2, GATES>(p, states[2], products);
        }
        float y[1] = {};
        if (leads && t < length[0]) y[0] = h[0] = cell.advance(inputs, products, h[0], c[0]);
        if (leads) publish(&states[(t + 1) % 2][row][unit], h[0]);
        sync_units();
        // After the barrier, which would otherwise wait for this store.
        if (leads) write_y(p, t, b, unit, y);
    }
    if (leads) write_h(p, b, unit, h), write_c(p, b, unit, c);
}
