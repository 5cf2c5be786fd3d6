// One direction of a 16-bit RNN, GRU or LSTM on tensor cores. A CLUSTER of blocks runs all the
// steps of ROWS batch rows, and each block has UNITS of the units. A warp multiplies every gate of
// 16 units over one of SPLIT shares of the state, in CHUNKS of 32 columns: HELD in registers,
// STORED in shared memory, and the rest read at each step. Threads then add up the shares, a cell
// at a time. A recurrence can magnify rounding, so the state is multiplied as two halves: its value
// in 16 bits, and what that leaves over.
#include "product.cuh"
#include "recurrent.cuh"

constexpr int UNIT_TILES = UNITS / 16, WARPS = UNIT_TILES * SPLIT, BLOCK = 32 * WARPS;
constexpr int ROW_TILES = (ROWS + 3) / 4, CELLS = (UNITS * ROWS + BLOCK - 1) / BLOCK;
// Both pitches spread neighbouring rows over the banks.
constexpr int STATE_PITCH = (SPLIT * CHUNKS | 1) * 32, SHARE_PITCH = UNITS + 8;

// Every block has the whole state, twice: a peer can be one exchange ahead.
struct Shared {
    uint4 stored[STORED + !STORED][GATES][2][STORED ? BLOCK : 1];
    OPERAND states[2][2 * ROWS][STATE_PITCH];
    float shares[SPLIT][GATES][ROWS][SHARE_PITCH];
    u64 arrived[2];
};
DEVICE Shared &shared() { return *(Shared *)dynamic_shared(); }

DEVICE int first_unit() { return blockIdx.x % CLUSTER * UNITS; }

// A thread takes eight neighbouring columns of both operands, whose order a sum does not mind.
struct Weights {
    uint4 held[HELD][GATES][2];

    static DEVICE int share() { return threadIdx.x / 32 / UNIT_TILES; }
    static DEVICE int unit(int half) {
        return threadIdx.x / 32 % UNIT_TILES * 16 + half * 8 + threadIdx.x % 32 / 4;
    }
    static DEVICE int column(int chunk) {
        return (share() * CHUNKS + chunk) * 32 + threadIdx.x % 4 * 8;
    }

    static DEVICE uint4 read(const Params &p, int chunk, int gate, int half) {
        const int row = gate * HIDDEN + min(first_unit() + unit(half), HIDDEN - 1);
        if (SPLIT * CHUNKS * 32 != HIDDEN && column(chunk) >= HIDDEN) return make_uint4(0, 0, 0, 0);
        if (R_IS_ALIGNED) return *(const uint4 *)&R[row * R_STRIDE_0 + column(chunk)];
        float r[8];
        read_r(p, row, column(chunk), r);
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
    template <int FIRST, int END>
    DEVICE void multiply(const Params &p, const OPERAND (&state)[2 * ROWS][STATE_PITCH]) const {
        const int lane = threadIdx.x % 32;
        float sums[GATES][ROW_TILES][4] = {};
        const auto add_chunk = [&](int chunk, auto fetch) {
            uint4 h[ROW_TILES];
            UNROLL
            for (int n = 0; n < ROW_TILES; n++)
                h[n] = *(const uint4 *)&state[(8 * n + lane / 4) % (2 * ROWS)][column(chunk)];
            UNROLL
            for (int g = FIRST; g < END; g++) {
                const uint4 upper = fetch(g, 0), lower = fetch(g, 1);
                const u32 a[2][4] = {{upper.x, lower.x, upper.y, lower.y},
                                     {upper.z, lower.z, upper.w, lower.w}};
                UNROLL
                for (int n = 0; n < ROW_TILES; n++) {
                    mma(sums[g][n], a[0], h[n].x, h[n].y, OPERAND{});
                    mma(sums[g][n], a[1], h[n].z, h[n].w, OPERAND{});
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
#pragma unroll 3
        for (int chunk = HELD + STORED; chunk < CHUNKS; chunk++)
            add_chunk(chunk, [&](int g, int half) { return read(p, chunk, g, half); });
        UNROLL
        for (int i = FIRST * ROW_TILES * 2; i < END * ROW_TILES * 2; i++) {
            const int g = i / 2 / ROW_TILES, n = i / 2 % ROW_TILES, row = 4 * n + lane % 4;
            const float *halves = &sums[g][n][i % 2 * 2];
            if (row < ROWS) shared().shares[share()][g][row][unit(i % 2)] = halves[0] + halves[1];
        }
        __syncthreads();
    }
};

// One unit of one batch row. Those past the ends repeat the last, and are never written.
struct Place {
    int index, row, unit, b;

    DEVICE Place(const Params &p, int cell) : index(cell * BLOCK + threadIdx.x) {
        row = min(index / UNITS, ROWS - 1);
        unit = min(first_unit() + index % UNITS, HIDDEN - 1);
        b = min((int)(blockIdx.x / CLUSTER) * ROWS + row, BATCH - 1);
    }
    DEVICE bool is_in_block() const {
        return CELLS * BLOCK == UNITS * ROWS || index < UNITS * ROWS;
    }
    DEVICE bool is_real(const Params &p) const {
        return is_in_block() && first_unit() + index % UNITS < HIDDEN &&
               (int)(blockIdx.x / CLUSTER) * ROWS + row < BATCH;
    }

    template <int FIRST, int END> DEVICE void add_shares(Gates &products) const {
        UNROLL
        for (int g = FIRST; g < END; g++) {
            products.of[g] = 0;
            UNROLL
            for (int s = 0; s < SPLIT; s++)
                if (is_in_block()) products.of[g] += shared().shares[s][g][row][index % UNITS];
        }
    }
};

DEVICE float left_over(float x) { return x - to_float(from_float<OPERAND>(x)); }

// Gives each cell's value to every block, and returns the state that they make.
DEVICE auto &exchange(const Params &p, u32 &count, const float (&values)[CELLS]) {
    auto &state = shared().states[count % 2];
#if CLUSTER > 1
    const u32 lane = threadIdx.x % 32, arrived = shared_address(&shared().arrived[count % 2]);
    UNROLL
    for (int cell = 0; cell < CELLS; cell++) {
        const Place at(p, cell);
        const float value = at.is_real(p) ? values[cell] : 0;
        // Even lanes send the first halves of eight neighbours, and odd lanes the second.
        const float other = __shfl_xor_sync(ALL_LANES, value, 1);
        const u32 pair = lane % 2 ? pack2<OPERAND>(left_over(other), left_over(value))
                                  : pack2<OPERAND>(value, other);
        const auto word = [&](int i) {
            return __shfl_sync(ALL_LANES, pair, lane / 8 * 8 + 2 * i + lane % 2);
        };
        const uint4 eight = make_uint4(word(0), word(1), word(2), word(3));
        const u32 to =
            shared_address(&state[2 * at.row + lane % 2][first_unit() + at.index % UNITS / 8 * 8]);
        UNROLL
        for (int first = 0; first < CLUSTER; first += 4)
            if (const u32 rank = first + lane % 8 / 2; at.is_in_block() && rank < CLUSTER)
                send_to_peer(peer_address(to, rank), peer_address(arrived, rank), eight);
    }
    // Each warp arrives too, to say that it has read the shares.
    __syncwarp();
    if (threadIdx.x == 0)
        barrier_arrive_expecting(arrived, ROWS * CLUSTER * UNITS * 4);
    else if (lane == 0)
        barrier_arrive(arrived);
    barrier_wait(arrived, count / 2 % 2);
#else
    UNROLL
    for (int cell = 0; cell < CELLS; cell++)
        if (const Place at(p, cell); at.is_real(p)) {
            state[2 * at.row][at.unit] = from_float<OPERAND>(values[cell]);
            state[2 * at.row + 1][at.unit] = from_float<OPERAND>(left_over(values[cell]));
        }
    __syncthreads();
#endif
    count++;
    return state;
}

DEVICE void prepare_states() {
    for (int i = threadIdx.x; i < 2 * ROWS * STATE_PITCH; i += BLOCK)
        ((u32 *)shared().states)[i] = 0;
#if CLUSTER > 1
    if (threadIdx.x == 0) {
        barrier_init(shared_address(&shared().arrived[0]), WARPS);
        barrier_init(shared_address(&shared().arrived[1]), WARPS);
    }
    barrier_init_fence();
    sync_cluster();
#else
    __syncthreads();
#endif
}

extern "C" __global__ void __launch_bounds__(BLOCK, 1) kernel(const __grid_constant__ Params p) {
    static_assert(sizeof(Shared) <= SHARED_BYTES, "the host and the kernel disagree");
    prepare_states();
    if (!R_IS_CONSTANT) grid_wait();
    const Weights weights(p);
    grid_wait();
    grid_release();

    const auto each_cell = [&](auto visit) {
        UNROLL
        for (int cell = 0; cell < CELLS; cell++) visit(cell, Place(p, cell));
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

    u32 exchanges = 0;
    NO_UNROLL
    for (int t = 0; t < STEPS; t++) {
        weights.multiply<0, RESETS_FIRST ? 2 : GATES>(p, exchange(p, exchanges, h));
        Gates inputs[CELLS], products[CELLS];
        each_cell([&](int cell, Place at) {
            UNROLL
            for (int g = 0; g < GATES; g++) inputs[cell].of[g] = to_float(upcoming[cell][g]);
            fetch_inputs(min(t + 1, STEPS - 1), cell, at);
            at.add_shares<0, RESETS_FIRST ? 2 : GATES>(products[cell]);
        });
        if constexpr (RESETS_FIRST) {
            float kept[CELLS];
            each_cell([&](int cell, Place) {
                kept[cell] = Cell::reset(inputs[cell], products[cell]) * h[cell];
            });
            weights.multiply<2, GATES>(p, exchange(p, exchanges, kept));
            each_cell([&](int cell, Place at) { at.add_shares<2, GATES>(products[cell]); });
        }
        each_cell([&](int cell, Place at) {
            float next_c = c[cell][0];
            float y[1] = {cells[cell].advance(inputs[cell], products[cell], h[cell], next_c)};
            if (t < lengths[cell][0])
                h[cell] = y[0], c[cell][0] = next_c;
            else
                y[0] = 0;
            if (at.is_real(p)) write_y(p, t, at.b, at.unit, y);
        });
    }
    each_cell([&](int cell, Place at) {
        if (at.is_real(p))
            write_h(p, at.b, at.unit, (float(&)[1])h[cell]), write_c(p, at.b, at.unit, c[cell]);
    });
}
