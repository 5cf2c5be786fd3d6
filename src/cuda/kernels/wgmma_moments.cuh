// What lets a norm do without a pass of its own. The product before it sums its results and their
// squares, and the product after it turns those moments into a mean and a scale for each row.
#ifndef WGMMA_MOMENTS // a chain reads this once for each product
#define WGMMA_MOMENTS
#include "wgmma_block.cuh"

// Sums are over runs of MOMENT_COLUMNS in each row, or over a tile's rows for each pair of columns.
enum { MEASURES_NOTHING, MEASURES_ROWS, MEASURES_COLUMNS };

// Adds the first COUNT values to those of the lane STEP away. The lower lane is left with the first
// half of the sums, and the upper one with the second.
template <int COUNT, int STEP> DEVICE void fold_lanes(float *values) {
    const bool is_upper = threadIdx.x & STEP;
    UNROLL
    for (int i = 0; i < COUNT / 2; i++) {
        const float low = values[i], high = values[i + COUNT / 2];
        values[i] =
            (is_upper ? high : low) + __shfl_xor_sync(ALL_LANES, is_upper ? low : high, STEP);
    }
}

// A thread's share of one slab's moments: a sum and a sum of squares for each run in its upper and
// lower row, or for each of its pairs of columns.
struct SlabMoments {
    static constexpr int COUNT =
        MEASURES == MEASURES_ROWS ? SLAB_COLUMNS / MOMENT_COLUMNS * 4 : SLAB_COLUMNS / 4;
    float totals[COUNT] = {};

    // `pair` counts the thread's pairs of neighbouring columns.
    DEVICE void add(int pair, int half, float x) {
        if (MEASURES == MEASURES_NOTHING) return;
        float *total =
            totals + 2 * (MEASURES == MEASURES_ROWS ? pair * 8 / MOMENT_COLUMNS * 2 + half : pair);
        total[0] += x;
        total[1] = fmaf(x, x, total[1]);
    }

#if MEASURES == 1
    // `row` is the thread's upper one in the first two lanes of a quad, and else its lower one.
    DEVICE void store(const Params &p, int row, int column) {
        UNROLL
        for (int run = 0; run < COUNT / 4; run++, column += MOMENT_COLUMNS) {
            fold_lanes<4, 2>(totals + 4 * run);
            fold_lanes<2, 1>(totals + 4 * run);
            if (row < ROWS && column < FILTERS)
                MOMENTS[row * MOMENT_ROW_STRIDE + (u32)column / MOMENT_COLUMNS * MOMENT_RUN_STRIDE +
                        threadIdx.x % 2] = totals[4 * run];
        }
    }
#elif MEASURES == 2
    static DEVICE float *of_warp(const Block &block, int warp) {
        return shared_pointer<float>(block.memory + PARTS_AT) + warp * TILE_N;
    }

    DEVICE void store(const Block &block, int warp, int column, bool is_first) {
        fold_lanes<COUNT, 16>(totals);
        fold_lanes<COUNT / 2, 8>(totals);
        fold_lanes<COUNT / 4, 4>(totals);
        const u32 lane = threadIdx.x % 32;
        UNROLL
        for (int i = 0; i < COUNT / 8; i++) {
            const u32 number = lane / 4 * (COUNT / 8) + i;
            float &to = of_warp(block, warp)[column + number / 2 * 8 + lane % 4 * 2 + number % 2];
            to = is_first ? totals[i] : to + totals[i];
        }
    }

    static DEVICE void sync_tile(int warp) { sync_threads<32 * TILE_WARPS>(8 + warp / TILE_WARPS); }

    // In the order of the warps, so that every run gives the same bits.
    static DEVICE void join_warps(const Params &p, const Block &block, const Tile &tile, int warp) {
        sync_tile(warp);
        const int number = (u32)tile.row / TILE_M;
        for (int i = threadIdx.x % (32 * TILE_WARPS); i < TILE_N; i += 32 * TILE_WARPS) {
            float total = 0;
            UNROLL
            for (int w = 0; w < TILE_WARPS; w++)
                total += of_warp(block, warp / TILE_WARPS * TILE_WARPS + w)[i];
            if (number < tiles_m(p) && tile.column + i < FILTERS)
                MOMENTS[(i64)number * FILTERS + tile.column + i] = total;
        }
    }
#endif
};

#if STATISTIC_RUNS
// The mean and scale of one of 16 rows, in two lanes that are 16 apart.
struct RowStatistics {
    static constexpr int HELD = ceil_div(STATISTIC_RUNS, 2);
    // With registers to spare, the products need not wait for the moments to arrive.
    static constexpr bool IS_PUT_OFF = SPARE_REGISTERS >= 2 * HELD * ROW_BLOCKS;
    float2 parts[HELD], finished;

    DEVICE void load(const Params &p, int first_row) {
        const int lane = threadIdx.x % 32;
        const f32 *from = STATISTICS + min(first_row + lane % 16, ROWS - 1) * STATISTIC_ROW_STRIDE +
                          lane / 16 * STATISTIC_RUN_STRIDE;
        UNROLL
        for (int i = 0; i < HELD; i++) {
            parts[i] = float2{};
            if (2 * i + 1 < STATISTIC_RUNS || lane < 16)
                parts[i] = *(const float2 *)(from + 2 * i * STATISTIC_RUN_STRIDE);
        }
        if (!IS_PUT_OFF) finish();
    }

    DEVICE void finish() {
        float sum = 0, squares = 0;
        UNROLL
        for (int i = 0; i < HELD; i++) {
            if (IS_PUT_OFF) pin(parts[i].x), pin(parts[i].y);
            sum += parts[i].x, squares += fabsf(parts[i].y);
        }
        sum += __shfl_xor_sync(ALL_LANES, sum, 16);
        squares += __shfl_xor_sync(ALL_LANES, squares, 16);
        finished.x = sum * STATISTIC_SHARE;
        finished.y = norm_scale(STATISTIC_CENTERED ? finished.x : 0, squares * STATISTIC_SHARE,
                                STATISTIC_EPSILON);
    }
};
#else
struct RowStatistics {
    static constexpr bool IS_PUT_OFF = false;
    float2 finished;
    DEVICE void load(const Params &, int) {}
    DEVICE void finish() {}
};
#endif
#endif
