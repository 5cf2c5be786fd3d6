// What the kernels over rows share. ROW_THREADS threads of a block, in each of CLUSTER * PARTS
// blocks, take turns along one row. A thread loads LANES neighbours at a time: along its row or,
// with ACROSS, one from each of LANES rows. SIDE neighbouring threads have neighbouring rows, which
// keeps loads ACROSS rows coalesced. A thread's first HELD loads stay in registers; any more are
// read again each pass.
#pragma once

#include "combine.cuh"

enum {
    ROW_LANES = ACROSS ? LANES : 1,
    COLUMN_LANES = ACROSS ? 1 : LANES,
    TILE_THREADS = SIDE * ROW_THREADS,
    SHARING_BLOCKS = CLUSTER * PARTS,
    SWEEP = ROW_THREADS * SHARING_BLOCKS * COLUMN_LANES
};

// Which of a thread's ROW_LANES totals a lane belongs to.
DEVICE int row_of(int lane) { return ACROSS ? lane : 0; }

template <class T> struct Row {
    int row, first_column;
    bool exists; // the threads past the last row repeat it, since all take part in shuffles
    T held[HELD][LANES];

    DEVICE Row(const Params &p) {
        const u32 tile =
            blockIdx.x / SHARING_BLOCKS * (BLOCK / TILE_THREADS) + threadIdx.x / TILE_THREADS;
        const u32 wanted = (tile * SIDE + threadIdx.x % SIDE) * ROW_LANES;
        exists = wanted < ROWS;
        row = exists ? wanted : (ROWS - 1) / ROW_LANES * ROW_LANES;
        first_column =
            (blockIdx.x % SHARING_BLOCKS * ROW_THREADS + threadIdx.x / SIDE % ROW_THREADS) *
            COLUMN_LANES;
#if CLUSTER > 1
        sync_cluster(); // a peer's shared memory exists only once it runs
#endif
    }

    DEVICE static int clamped(const Params &p, u32 column) {
        return least<u32>(column, (COLUMNS - 1) / COLUMN_LANES * COLUMN_LANES);
    }

    // Loads are unconditional, so that they are all in flight together.
    DEVICE void load(const Params &p, int column, T (&v)[HELD][LANES]) const {
        if (COLUMNS > 0) UNROLL
        for (int h = 0; h < HELD; h++) read(p, row, clamped(p, column + h * SWEEP), v[h]);
    }
    DEVICE void load(const Params &p) { load(p, first_column, held); }

    // Calls visit(column, values, h), where h is -1 for values that are not held. The column may be
    // past the end.
    template <class Visit> DEVICE void each_load(const Params &p, Visit visit) {
        UNROLL
        for (int h = 0; h < HELD; h++) visit(first_column + h * SWEEP, held[h], h);
#if STREAMS
        NO_UNROLL
        for (u32 column = first_column + HELD * SWEEP; column < COLUMNS; column += HELD * SWEEP) {
            T v[HELD][LANES];
            load(p, column, v);
            UNROLL
            for (int h = 0; h < HELD; h++) visit(column + h * SWEEP, v[h], -1);
        }
#endif
    }

    // Combines term(value, total's index, column) over each row, and gives its threads the totals.
    // Each use within a kernel has a `TURN` of its own.
    template <class How, int TURN, class Total, class Term>
    DEVICE void reduce(const Params &p, Total (&totals)[ROW_LANES], Total identity, Term term) {
        UNROLL
        for (int r = 0; r < ROW_LANES; r++) totals[r] = identity;
        each_load(p, [&](int column, T(&v)[LANES], int) {
            Total terms[LANES];
            UNROLL
            for (int l = 0; l < LANES; l++) {
                terms[l] = term(v[l], row_of(l), column + (ACROSS ? 0 : l));
                if (RAGGED && column + l >= COLUMNS) terms[l] = identity;
            }
            UNROLL
            for (int half = COLUMN_LANES / 2; half > 0; half /= 2) UNROLL
            for (int l = 0; l < half; l++) terms[l] = How::of(terms[l], terms[l + half]);
            UNROLL
            for (int r = 0; r < ROW_LANES; r++)
                totals[r] = column < COLUMNS ? How::of(totals[r], terms[r]) : totals[r];
        });
        UNROLL
        for (int r = 0; r < ROW_LANES; r++) UNROLL
        for (int step = SIDE; step < (TILE_THREADS < 32 ? TILE_THREADS : 32); step *= 2)
            totals[r] = How::of(totals[r], __shfl_xor_sync(ALL_LANES, totals[r], step));
        if constexpr (TILE_THREADS > 32) join_warps<How, TURN>(totals);
    }

    template <class How, int COUNT, int WIDTH, class Total>
    DEVICE static Total fold(const Total (&parts)[COUNT][WIDTH], int slot) {
        Total total = parts[0][slot];
        UNROLL
        for (int i = 1; i < COUNT; i++) total = How::of(total, parts[i][slot]);
        return total;
    }

    template <class How, int TURN, class Total>
    DEVICE static void join_warps(Total (&totals)[ROW_LANES]) {
        constexpr int WARPS = BLOCK / 32, SLOTS = SIDE * ROW_LANES;
        __shared__ Total of_warp[WARPS][SLOTS];
        const int side = threadIdx.x % SIDE;
        if (threadIdx.x % 32 < SIDE) UNROLL
        for (int r = 0; r < ROW_LANES; r++) of_warp[threadIdx.x / 32][r * SIDE + side] = totals[r];
        __syncthreads();
        if constexpr (CLUSTER == 1 && WARPS * ROW_LANES <= 16) {
            UNROLL
            for (int r = 0; r < ROW_LANES; r++) totals[r] = fold<How>(of_warp, r * SIDE + side);
        } else {
            __shared__ Total of_block[CLUSTER][SLOTS];
            for (int slot = threadIdx.x; slot < SLOTS; slot += BLOCK)
                publish(&of_block[blockIdx.x % CLUSTER][slot], fold<How>(of_warp, slot));
            sync_sharers();
            UNROLL
            for (int r = 0; r < ROW_LANES; r++) totals[r] = fold<How>(of_block, r * SIDE + side);
        }
    }

#if CLUSTER > 1
    template <class Total> DEVICE static void publish(Total *to, Total total) {
        UNROLL
        for (int rank = 0; rank < CLUSTER; rank++) *in_peer(to, rank) = total;
    }
    DEVICE static void sync_sharers() { sync_cluster(); }
#else
    template <class Total> DEVICE static void publish(Total *to, Total total) { *to = total; }
    DEVICE static void sync_sharers() { __syncthreads(); }
#endif

    // True in one thread of each row, or with PARTS of each part.
    DEVICE bool leads() const {
        return exists && first_column % (ROW_THREADS * CLUSTER * COLUMN_LANES) == 0;
    }
};

template <class T> DEVICE T divided(T a, T b) {
    if constexpr (APPROXIMATE && is_same<T, float>)
        return fast::div(a, b);
    else
        return exact::div(a, b);
}
