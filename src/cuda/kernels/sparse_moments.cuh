// The sparse kernel's share of a norm: the moments of its results, or the statistics of its rows.
#pragma once
#include "sparse_block.cuh"

// The last two warps of the block.
constexpr int STATISTIC_THREADS = 64;

#if STATISTIC_RUNS
// The mean and the scale.
DEVICE float2 statistics_of_row(const Params &p, int row) {
    constexpr int IN_FLIGHT = 12;
    const f32 *from = STATISTICS + row * STATISTIC_ROW_STRIDE;
    float sum = 0, squares = 0;
    NO_UNROLL
    for (int first = 0; first < STATISTIC_RUNS; first += IN_FLIGHT) {
        float2 parts[IN_FLIGHT] = {};
        UNROLL
        for (int i = 0; i < IN_FLIGHT; i++)
            if (STATISTIC_RUNS % IN_FLIGHT == 0 || first + i < STATISTIC_RUNS)
                parts[i] = *(const float2 *)(from + (first + i) * STATISTIC_RUN_STRIDE);
        UNROLL
        for (int i = 0; i < IN_FLIGHT; i++) sum += parts[i].x, squares += fabsf(parts[i].y);
    }
    const float mean = sum * STATISTIC_SHARE;
    return make_float2(mean, norm_scale(STATISTIC_CENTERED ? mean : 0, squares * STATISTIC_SHARE,
                                        STATISTIC_EPSILON));
}

// Up to two tiles ahead of the epilogues.
DEVICE void find_statistics(const Params &p, const Block &block) {
    Ring<2> ring;
    for (int index = block.first_tile; index < block.tiles;
         index += block.tile_stride, ring.advance()) {
        const Tile tile(p, block, index);
        barrier_wait(block.statistics_empty(ring.stage), ring.phase ^ 1);
        NO_UNROLL
        for (int i = threadIdx.x % STATISTIC_THREADS; i < TILE_M; i += STATISTIC_THREADS)
            block.statistics(ring.stage)[i] = statistics_of_row(p, min(tile.row + i, ROWS - 1));
        barrier_arrive(block.statistics_full(ring.stage));
    }
}
#else
DEVICE void find_statistics(const Params &, const Block &) {}
#endif

#if MEASURES
// A thread's sums run down the rows, so the moments of a row come from the staged results. These
// are a warpgroup's panels, each TILE_M rows of 128 bytes.
DEVICE void measure_rows(const Params &p, u32 staging, int first_row, int first_column) {
    constexpr int RUNS = 64 / MOMENT_COLUMNS, CHUNKS = MOMENT_COLUMNS / 8;
    constexpr int ITEMS = PANELS * RUNS * TILE_M;
    UNROLL
    for (int first = 0; first < ITEMS; first += 128) {
        const u32 item = first + threadIdx.x % 128, row = item % TILE_M, run = item / TILE_M;
        const u32 at = staging + (run / RUNS * TILE_M + row) * 128 + run % RUNS * CHUNKS * 16;
        const int number = (u32)first_column / MOMENT_COLUMNS + run;
        if (ITEMS % 128 && item >= ITEMS) break;
        float sums[2] = {}, squares[2] = {};
        UNROLL
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            float x[8];
            load_lanes<8>(shared_pointer<RESULT>(swizzle<128>(at + chunk * 16)), x);
            UNROLL
            for (int i = 0; i < 8; i++)
                sums[i % 2] += x[i], squares[i % 2] = fmaf(x[i], x[i], squares[i % 2]);
        }
        if (first_row + (int)row < ROWS && number < FILTERS / MOMENT_COLUMNS)
            *(float2 *)(MOMENTS + (first_row + row) * MOMENT_ROW_STRIDE +
                        number * MOMENT_RUN_STRIDE) =
                make_float2(sums[0] + sums[1], squares[0] + squares[1]);
    }
}
#endif
