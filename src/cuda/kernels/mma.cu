// Matmul and convolution for every architecture: by mma.sync with TENSOR_CORES, and otherwise by
// FFMA over the same tiles.
#include "merged_groups.cuh"
#include "mma_multiply.cuh"

constexpr int THREADS = SLICES * SLICE_THREADS, FRAGMENTS = STEP_BYTES / FRAGMENT_BYTES;

DEVICE Tile find_tile(const Params &p) {
    const u32 per_group = ceil_div(GROUP_FILTERS, TILE_N), across = per_group * GROUPS;
    const u32 down = ceil_div(ROWS, TILE_M),
              index = BACKWARDS ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const u32 group = index % across / per_group;
    Tile tile;
    tile.batch = index / across / down;
    tile.row = index / across % down * TILE_M;
    tile.column = group * GROUP_FILTERS + index % per_group * TILE_N;
    tile.column_end = min((int)(group + 1) * GROUP_FILTERS, FILTERS);
    tile.first_channel = group * GROUP_CHANNELS;
    tile.channels = min(GROUP_CHANNELS, CHANNELS - tile.first_channel);
    return tile;
}

// Fragments load one turn ahead of their products, even across the barrier between steps. So the
// tensor cores have work while warps meet, and a stage is free as soon as they have.
DEVICE void accumulate(const Params &p, const Tile &tile, Input &input, Weights &weights,
                       Sums &sums) {
    Fragments fragments[2];
    copy_async_wait<STAGES - 1>();
    __syncthreads();
    fragments[0].load(stage_at(0), 0);
    Ring<STAGES> ring;
    NO_UNROLL
    for (int step = 0; step < count_steps(p); step++) {
        const u32 stage = stage_at(ring.stage);
        ring.advance();
        UNROLL
        for (int i = 1; i < FRAGMENTS; i++) {
            fragments[i % 2].load(stage, i * FRAGMENT_BYTES);
            fragments[(i - 1) % 2].multiply(sums);
        }
        if constexpr (STAGES > 1) {
            const u32 next = stage_at(ring.stage);
            if (step + 1 < count_steps(p)) input.deliver(next), weights.deliver(next);
            copy_async_wait<STAGES - 2>();
            __syncthreads();
            fragments[0].load(next, 0);
            refill(p, tile, input, step, stage), refill(p, tile, weights, step, stage);
            copy_async_commit();
        }
        fragments[1].multiply(sums);
    }
}

// Into the first slice, in their order, so that every run gives the same bits.
DEVICE void add_slices(Sums &sums) {
    constexpr int COUNT = 4 * BLOCKS_M * BLOCKS_N;
    const auto part = [](u32 slice, int i) -> SUM & {
        return (
            (SUM *)dynamic_shared())[((slice - 1) * COUNT + i) * SLICE_THREADS + thread_in_slice()];
    };
    SUM *flat = &sums[0][0][0];
    __syncthreads();
    UNROLL
    for (int i = 0; i < COUNT; i++)
        if (slice() > 0) part(slice(), i) = flat[i];
    __syncthreads();
    if (slice() > 0) return;
    UNROLL
    for (int i = 0; i < (SLICES - 1) * COUNT; i++)
        flat[i % COUNT] += part(1 + i / COUNT, i % COUNT);
}

// A thread's results, in runs of LANES columns. A load cannot move above a store, so the epilogue's
// operands are loaded for a batch of runs at once, and wait for memory only once.
struct Results {
    static constexpr int DOWN = 2 * BLOCKS_M, RUNS = DOWN * BLOCKS_N / (LANES / 2);
    static constexpr bool IS_SMALL = RUNS * LANES <= 32;
    static constexpr int BATCH = IS_SMALL ? RUNS : DOWN;
    write_operands operands[BATCH];
    Peak peaks[DOWN]; // of each row

    static DEVICE int row(const Tile &tile, int run) {
        return tile.row + first_row() + run % DOWN * 8 + lane_row();
    }
    static DEVICE int column(const Tile &tile, int run) {
        return tile.column + first_column() + (run / DOWN * 4 + lane_pair()) * LANES;
    }

    // Of a sum, counted through the array.
    static DEVICE Place place(const Tile &tile, int sum) {
        const int m = sum / 4 / BLOCKS_N, n = sum / 4 % BLOCKS_N;
        const int run = n / (LANES / 2) * DOWN + 2 * m + sum / 2 % 2;
        return {row(tile, run), column(tile, run) + n % (LANES / 2) * 2 + sum % 2};
    }

    DEVICE void load(const Params &p, const Tile &tile, int first) {
        const int last_column = (u32)(tile.column_end - 1) / LANES * LANES;
        UNROLL
        for (int i = 0; i < BATCH; i++)
            write_load(p, tile.batch, min(row(tile, first + i), ROWS - 1),
                       min(column(tile, first + i), last_column), operands[i]);
    }

    DEVICE void store(const Params &p, const Tile &tile, int first, const Sums &sums) {
        UNROLL
        for (int run = first; run < first + BATCH; run++) {
            SUM values[LANES];
            gather_run(values, &sums[run % DOWN / 2][run / DOWN * (LANES / 2)], run % 2);
            if (row(tile, run) < ROWS && column(tile, run) < tile.column_end)
                write(p, tile.batch, row(tile, run), column(tile, run), values,
                      operands[run - first], peaks[run % DOWN]);
        }
    }

    // The next kernel waits for every cycle of this, so the usual case leaves early.
    DEVICE void check(const Params &p) const {
        bool is_large = false;
        UNROLL
        for (const Peak of_row : peaks) is_large |= of_row.is_large();
        if (__builtin_expect(!is_large, 1)) return;
        Peak peak;
        UNROLL
        for (const Peak of_row : peaks) peak.merge(of_row);
        write_check(p, peak);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) kernel(const __grid_constant__ Params p) {
    const Tile tile = find_tile(p);
    Input input(p, tile);
    Weights weights;

    // With dependent launch, constant weights arrive while the previous kernel finishes.
    constexpr bool WEIGHTS_FIRST = PACKED_WEIGHTS && HAS_DEPENDENT_LAUNCH;
    UNROLL
    for (int step = 0; step < STAGES; step++)
        if (WEIGHTS_FIRST) prime(p, tile, weights, step);
    grid_wait();
    grid_release();
    UNROLL
    for (int step = 0; step < STAGES; step++) {
        prime(p, tile, input, step);
        if (!WEIGHTS_FIRST) prime(p, tile, weights, step);
        copy_async_commit();
    }
    if (threadIdx.x == 0) prefetch_share(UPCOMING_WEIGHTS);

    // A small tile has the registers to hide all of its epilogue's loads behind the products.
    constexpr bool LOADS_EARLY = Results::IS_SMALL;
    Results results;
    if (LOADS_EARLY && slice() == 0) results.load(p, tile, 0);

    Sums sums = {};
    accumulate(p, tile, input, weights, sums);
    if (SLICES > 1) add_slices(sums);
    if (slice() > 0) return;
    redo_nans<4 * BLOCKS_M * BLOCKS_N>(p, &sums[0][0][0],
                                       [&](int sum) { return Results::place(tile, sum); });
    UNROLL
    for (int first = 0; first < Results::RUNS; first += Results::BATCH) {
        if (!LOADS_EARLY) results.load(p, tile, first);
        results.store(p, tile, first, sums);
    }
    results.check(p);
}
