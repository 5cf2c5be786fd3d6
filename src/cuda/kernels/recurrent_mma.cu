// One direction of a 16-bit RNN, GRU or LSTM on tensor cores. A TEAM of blocks runs all the steps
// of ROWS batch rows, and each block has UNITS of the units. A warp multiplies every gate of 16
// units over one of SPLIT shares of the state, in CHUNKS of 32 columns: HELD in registers, STORED
// in shared memory, and the rest read at each step. Threads then add up the shares, a cell at a
// time. A recurrence can magnify rounding, so the state is multiplied as two halves: its value in
// 16 bits, and what that leaves over.
#include "product.cuh"
#include "recurrent.cuh"

constexpr int UNIT_TILES = UNITS / 16, WARPS = UNIT_TILES * SPLIT, BLOCK = 32 * WARPS;
constexpr int CELLS = (UNITS * ROWS + BLOCK - 1) / BLOCK;

DEVICE int first_unit() { return blockIdx.x % TEAM * UNITS; }

// A thread takes eight neighbouring columns of both operands, whose order a sum does not mind.
DEVICE int own_share() { return threadIdx.x / 32 / UNIT_TILES; }
DEVICE int own_unit(int half) {
    return threadIdx.x / 32 % UNIT_TILES * 16 + half * 8 + threadIdx.x % 32 / 4;
}
DEVICE int own_column(int chunk) {
    return (own_share() * CHUNKS + chunk) * 32 + threadIdx.x % 4 * 8;
}

// One unit of one batch row. Those past the ends repeat the last, and are never written.
struct Place {
    int index, row, unit, b;
    bool is_in_batch;

    DEVICE Place(const Params &p, int first_row, int cell) : index(cell * BLOCK + threadIdx.x) {
        row = min(index / UNITS, ROWS - 1);
        unit = min(first_unit() + index % UNITS, HIDDEN - 1);
        b = min(first_row + row, BATCH - 1), is_in_batch = first_row + row < BATCH;
    }
    DEVICE bool is_in_block() const {
        return CELLS * BLOCK == UNITS * ROWS || index < UNITS * ROWS;
    }
    DEVICE bool is_real() const {
        return is_in_block() && first_unit() + index % UNITS < HIDDEN && is_in_batch;
    }
};

DEVICE float left_over(float x) { return x - to_float(from_float<OPERAND>(x)); }

// A `State` says how the blocks of a team exchange it, and how a warp multiplies it.
#if IS_SPREAD
#include "recurrent_spread.cuh"
#else
#include "recurrent_cluster.cuh"
#endif

struct Shared {
    uint4 stored[STORED + !STORED][GATES][2][STORED ? BLOCK : 1];
    State::Shared of_state;
};
DEVICE Shared &shared() { return *(Shared *)dynamic_shared(); }

struct Weights {
    uint4 held[HELD][GATES][2];

    static DEVICE uint4 read(const Params &p, int chunk, int gate, int half) {
        const int row = gate * HIDDEN + min(first_unit() + own_unit(half), HIDDEN - 1);
        if (SPLIT * CHUNKS * 32 != HIDDEN && own_column(chunk) >= HIDDEN)
            return make_uint4(0, 0, 0, 0);
        if (R_IS_ALIGNED) return *(const uint4 *)&R[row * R_STRIDE_0 + own_column(chunk)];
        float r[8];
        read_r(p, row, own_column(chunk), r);
        return make_uint4(pack2<OPERAND>(r[0], r[1]), pack2<OPERAND>(r[2], r[3]),
                          pack2<OPERAND>(r[4], r[5]), pack2<OPERAND>(r[6], r[7]));
    }

    DEVICE Weights(const Params &p) {
        for (int chunk = 0; chunk < STORED; chunk++) {
            UNROLL
            for (int i = 0; i < 2 * GATES; i++)
                shared().stored[chunk][i / 2][i % 2][threadIdx.x] =
                    read(p, HELD + chunk, i / 2, i % 2);
        }
        UNROLL
        for (int i = 0; i < HELD * GATES * 2; i++)
            held[i / 2 / GATES][i / 2 % GATES][i % 2] =
                read(p, i / 2 / GATES, i / 2 % GATES, i % 2);
    }

    // Leaves the shares of gates FIRST..END-1 in shared memory.
    template <int FIRST, int END> DEVICE void multiply(const Params &p, State &state) const {
        float sums[GATES][State::ROW_TILES][4] = {};
        const auto add_chunk = [&](int chunk, auto fetch) {
            uint4 h[State::PIECES];
            state.read(chunk, h);
            UNROLL
            for (int g = FIRST; g < END; g++) {
                const uint4 upper = fetch(g, 0), lower = fetch(g, 1);
                const u32 a[2][4] = {{upper.x, lower.x, upper.y, lower.y},
                                     {upper.z, lower.z, upper.w, lower.w}};
                UNROLL
                for (int n = 0; n < State::PIECES; n++) {
                    mma(sums[g][n % State::ROW_TILES], a[0], h[n].x, h[n].y, OPERAND{});
                    mma(sums[g][n % State::ROW_TILES], a[1], h[n].z, h[n].w, OPERAND{});
                }
            }
        };
        UNROLL
        for (int chunk = 0; chunk < HELD; chunk++)
            add_chunk(chunk, [&](int g, int half) { return held[chunk][g][half]; });
        UNROLL
        for (int chunk = 0; chunk < STORED; chunk++)
            add_chunk(HELD + chunk, [&](int g, int half) {
                return shared().stored[chunk][g][half][threadIdx.x];
            });
#pragma unroll(IS_SPREAD ? CHUNKS : 3)
        for (int chunk = HELD + STORED; chunk < CHUNKS; chunk++)
            add_chunk(chunk, [&](int g, int half) { return read(p, chunk, g, half); });
        state.leave_shares<FIRST, END>(sums);
        __syncthreads();
    }
};

template <int FIRST, int END>
DEVICE void add_shares(const State &state, const Place &at, Gates &products) {
    UNROLL
    for (int g = FIRST; g < END; g++) products.of[g] = 0;
    if (!at.is_in_block()) return;
    UNROLL
    for (int s = 0; s < SPLIT; s++) {
        UNROLL
        for (int g = FIRST; g < END; g++)
            products.of[g] += state.share(s, g, at.row, at.index % UNITS);
    }
}

DEVICE void run_rows(const Params &p, const Weights &weights, State &state, int first_row) {
    const auto each_cell = [&](auto visit) {
        UNROLL
        for (int cell = 0; cell < CELLS; cell++) visit(cell, Place(p, first_row, cell));
    };
    // Inputs are fetched a step ahead, and stay as they are stored so that nothing waits for them.
    OPERAND upcoming[CELLS][GATES];
    const auto fetch_inputs = [&](int t, int cell, const Place &at) {
        UNROLL
        for (int g = 0; g < GATES; g++)
            upcoming[cell][g] = INPUTS[t * INPUTS_STRIDE_0 + at.b * INPUTS_STRIDE_1 +
                                       (g * HIDDEN + at.unit) * INPUTS_STRIDE_2];
    };
    Cell cells[CELLS];
    int lengths[CELLS][1];
    float h[CELLS], c[CELLS][1];
    each_cell([&](int cell, Place at) {
        cells[cell] = Cell(p, at.unit);
        read_length(p, at.b, lengths[cell]), read_c(p, at.b, at.unit, c[cell]);
        read_h(p, at.b, at.unit, (float(&)[1])h[cell]);
        if (STEPS > 0) fetch_inputs(0, cell, at);
    });

    NO_UNROLL
    for (int t = 0; t < STEPS; t++) {
        state.exchange(p, first_row, h);
        weights.multiply<0, RESETS_FIRST ? 2 : GATES>(p, state);
        Gates inputs[CELLS], products[CELLS];
        each_cell([&](int cell, Place at) {
            UNROLL
            for (int g = 0; g < GATES; g++) inputs[cell].of[g] = to_float(upcoming[cell][g]);
            fetch_inputs(min(t + 1, STEPS - 1), cell, at);
            add_shares<0, RESETS_FIRST ? 2 : GATES>(state, at, products[cell]);
        });
        if constexpr (RESETS_FIRST) {
            float kept[CELLS];
            each_cell([&](int cell, Place) {
                kept[cell] = Cell::reset(inputs[cell], products[cell]) * h[cell];
            });
            state.exchange(p, first_row, kept);
            weights.multiply<2, GATES>(p, state);
            each_cell([&](int cell, Place at) { add_shares<2, GATES>(state, at, products[cell]); });
        }
        each_cell([&](int cell, Place at) {
            float next_c = c[cell][0];
            float y[1] = {cells[cell].advance(inputs[cell], products[cell], h[cell], next_c)};
            if (t < lengths[cell][0])
                h[cell] = y[0], c[cell][0] = next_c;
            else
                y[0] = 0;
            if (at.is_real()) write_y(p, t, at.b, at.unit, y);
        });
    }
    each_cell([&](int cell, Place at) {
        if (at.is_real())
            write_h(p, at.b, at.unit, (float(&)[1])h[cell]), write_c(p, at.b, at.unit, c[cell]);
    });
}

extern "C" __global__ void __launch_bounds__(BLOCK, 1) kernel(const __grid_constant__ Params p) {
    static_assert(sizeof(Shared) <= SHARED_BYTES, "the host and the kernel disagree");
    State state(shared().of_state);
    if (!R_IS_CONSTANT) grid_wait();
    const Weights weights(p);
    grid_wait();
    grid_release();
    int first_row = blockIdx.x / TEAM * ROWS;
    NO_UNROLL
    do run_rows(p, weights, state, first_row);
    while (IS_SPREAD && (first_row += gridDim.x / TEAM * ROWS) < BATCH);
}
