// For recurrent_mma.cu: a team that is a cluster, whose blocks write into each other's shared
// memory. The state's two halves are neighbouring rows of a product.
#pragma once

struct State {
    static constexpr int ROW_TILES = (ROWS + 3) / 4, PIECES = ROW_TILES;
    // Both pitches spread neighbouring rows over the banks.
    static constexpr int STATE_PITCH = (SPLIT * CHUNKS | 1) * 32, SHARE_PITCH = UNITS + 8;

    // Every block has the whole state, twice: a peer can be one exchange ahead.
    struct Shared {
        OPERAND states[2][2 * ROWS][STATE_PITCH];
        float shares[SPLIT][GATES][ROWS][SHARE_PITCH];
        u64 arrived[2];
    } & shared;
    u32 count = 0;

    DEVICE State(Shared &memory) : shared(memory) {
        for (int i = threadIdx.x; i < 2 * ROWS * STATE_PITCH; i += BLOCK)
            ((u32 *)shared.states)[i] = 0;
#if CLUSTER > 1
        if (threadIdx.x == 0) {
            barrier_init(shared_address(&shared.arrived[0]), WARPS);
            barrier_init(shared_address(&shared.arrived[1]), WARPS);
        }
        barrier_init_fence();
        sync_cluster();
#else
        __syncthreads();
#endif
    }

    // Gives each cell's value to every block.
    DEVICE void exchange(const Params &p, int first_row, const float (&values)[CELLS]) {
        auto &state = shared.states[count % 2];
#if CLUSTER > 1
        const u32 lane = threadIdx.x % 32, arrived = shared_address(&shared.arrived[count % 2]);
        UNROLL
        for (int cell = 0; cell < CELLS; cell++) {
            const Place at(p, first_row, cell);
            const float value = at.is_real() ? values[cell] : 0;
            // Even lanes send the first halves of eight neighbours, and odd lanes the second.
            const float other = __shfl_xor_sync(ALL_LANES, value, 1);
            const u32 pair = lane % 2 ? pack2<OPERAND>(left_over(other), left_over(value))
                                      : pack2<OPERAND>(value, other);
            const auto word = [&](int i) {
                return __shfl_sync(ALL_LANES, pair, lane / 8 * 8 + 2 * i + lane % 2);
            };
            const uint4 eight = make_uint4(word(0), word(1), word(2), word(3));
            const u32 to = shared_address(
                &state[2 * at.row + lane % 2][first_unit() + at.index % UNITS / 8 * 8]);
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
            if (const Place at(p, first_row, cell); at.is_real()) {
                state[2 * at.row][at.unit] = from_float<OPERAND>(values[cell]);
                state[2 * at.row + 1][at.unit] = from_float<OPERAND>(left_over(values[cell]));
            }
        __syncthreads();
#endif
        count++;
    }

    DEVICE void read(int chunk, uint4 (&h)[PIECES]) const {
        UNROLL
        for (int n = 0; n < ROW_TILES; n++)
            h[n] = *(const uint4 *)&shared.states[~count % 2][(8 * n + threadIdx.x % 32 / 4) %
                                                              (2 * ROWS)][own_column(chunk)];
    }

    DEVICE float &share(int s, int gate, int row, int unit) const {
        return shared.shares[s][gate][row][unit];
    }

    template <int FIRST, int END>
    DEVICE void leave_shares(const float (&sums)[GATES][ROW_TILES][4]) const {
        UNROLL
        for (int i = FIRST * ROW_TILES * 2; i < END * ROW_TILES * 2; i++) {
            const int g = i / 2 / ROW_TILES, n = i / 2 % ROW_TILES, row = 4 * n + threadIdx.x % 4;
            const float *halves = &sums[g][n][i % 2 * 2];
            if (row < ROWS) share(own_share(), g, row, own_unit(i % 2)) = halves[0] + halves[1];
        }
    }
};
