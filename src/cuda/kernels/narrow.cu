// Convolution with so few channels and filters that each warp holds all the weights in registers.
// Patches pass through a ring in shared memory, and an mma takes any two of their chunks, so no tap
// is padded.
#include "planes.cuh"

constexpr int WARPS = THREADS / 32, STEPS = (TAPS * CHUNKS + 1) / 2;
constexpr int BLOCKS_N = (FILTERS + 7) / 8, RUNS = BLOCKS_N / (LANES / 2);

// They come by way of the ring's memory, since each warp would otherwise gather them word by word.
struct Weights {
    static constexpr int DEPTH = TAPS * CHUNKS, PITCH = 16 * (DEPTH | 1);
    u32 words[2 * STEPS][BLOCKS_N] = {};

    DEVICE Weights(const Params &p, u32 memory) {
        for (u32 i = threadIdx.x; i < 8 * BLOCKS_N * DEPTH; i += THREADS) {
            const u32 filter = min(column_of_row<LANES>(i / DEPTH), FILTERS - 1);
            const OPERAND *row = WEIGHTS + row_of_filter<WEIGHT_RUN>(filter) * WEIGHT_PITCH;
            copy_async16<true>(memory + i / DEPTH * PITCH + i % DEPTH * 16, row + i % DEPTH * CHUNK,
                               16);
        }
        copy_async_commit();
        copy_async_wait<0>();
        __syncthreads();
        const int lane = threadIdx.x % 32;
        UNROLL
        for (int i = 0; i < BLOCKS_N * ceil_div(DEPTH, 4); i++) {
            const int n = i % BLOCKS_N, first = i / BLOCKS_N * 4;
            u32 four[4];
            load_matrices(four, memory + (8 * n + lane % 8) * PITCH +
                                    min(first + lane / 8, DEPTH - 1) * 16);
            UNROLL
            for (int k = first; k < first + 4 && k < DEPTH; k++) words[k][n] = four[k - first];
        }
        __syncthreads();
    }
};

DEVICE constexpr u32 offset_of(u32 k) {
    const u32 tap = k / CHUNKS;
    return place_of(k % CHUNKS, tap / WINDOW_X * DILATION_Y, tap % WINDOW_X * DILATION_X);
}

// A warp's BLOCKS_M blocks of 16 outputs, from the tile's pixel `first`.
DEVICE void convolve(SUM (&sums)[BLOCKS_M][BLOCKS_N][4], const Weights &weights, u32 patch,
                     u32 first) {
    const u32 lane = threadIdx.x % 32;
    UNROLL
    for (int step = 0; step < STEPS; step++) {
        const bool is_whole = 2 * step + 1 < TAPS * CHUNKS;
        const u32 offset = offset_of(2 * step) +
                           lane / 16 * (offset_of(2 * step + is_whole) - offset_of(2 * step));
        UNROLL
        for (int m = 0; m < BLOCKS_M; m++) {
            const u32 pixel = first + 16 * m + lane % 16;
            u32 a[4];
            load_matrices(a,
                          patch + offset +
                              (pixel / TILE_X * STRIDE_Y * PLANE_X + pixel % TILE_X) * PIXEL_BYTES);
            if (!is_whole) a[2] = a[3] = 0;
            UNROLL
            for (int n = 0; n < BLOCKS_N; n++)
                mma(sums[m][n], a, weights.words[2 * step][n], weights.words[2 * step + 1][n],
                    INPUT_TYPE{});
        }
    }
}

// The epilogue's operands load ahead of the products.
DEVICE void compute(const Params &p, const Tile &tile, const Weights &weights, u32 patch, u32 first,
                    Peak &peak) {
    const u32 lane = threadIdx.x % 32;
    const auto column_of = [&](int run) { return (int)(run * 4 + lane % 4) * LANES; };
    int rows[2 * BLOCKS_M];
    write_operands operands[2 * BLOCKS_M][RUNS];
    UNROLL
    for (int i = 0; i < 2 * BLOCKS_M; i++) {
        rows[i] = tile.row_of(p, first + 8 * i + lane / 4);
        UNROLL
        for (int run = 0; run < RUNS; run++)
            write_load(p, 0, max(rows[i], 0), min(column_of(run), (FILTERS - 1) / LANES * LANES),
                       operands[i][run]);
    }

    SUM sums[BLOCKS_M][BLOCKS_N][4] = {};
    convolve(sums, weights, patch, first);
    UNROLL
    for (int i = 0; i < 2 * BLOCKS_M; i++) {
        Peak of_pixel;
        UNROLL
        for (int run = 0; run < RUNS; run++) {
            SUM values[LANES];
            gather_run(values, &sums[i / 2][run * (LANES / 2)], i % 2);
            if (Tile::exists(p, rows[i]) && (FILTERS % 8 == 0 || column_of(run) < FILTERS))
                write(p, 0, rows[i], column_of(run), values, operands[i][run], of_pixel);
        }
        peak.merge(of_pixel);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    kernel(const __grid_constant__ Params p) {
    const u32 memory = shared_address(dynamic_shared());
    const Weights weights(p, memory);
    grid_wait();
    grid_release();
    NO_UNROLL
    for (int stage = 0; stage < STAGES - 1; stage++)
        load_patch(p, memory + stage * PATCH_BYTES, blockIdx.x + stage * gridDim.x);
    if (threadIdx.x == 0) prefetch_share(UPCOMING_WEIGHTS);

    Peak peak;
    Ring<STAGES> ring, ahead = {STAGES - 1};
    NO_UNROLL
    for (u32 index = blockIdx.x; index < Tile::count(p); index += gridDim.x) {
        copy_async_wait<STAGES - 2>();
        __syncthreads();
        load_patch(p, memory + ahead.stage * PATCH_BYTES, index + (STAGES - 1) * gridDim.x);
        const Tile tile(p, index);
        NO_UNROLL
        for (u32 first = 0; first < TILE_Y * TILE_X; first += 16 * WARPS * BLOCKS_M)
            compute(p, tile, weights, memory + ring.stage * PATCH_BYTES,
                    first + threadIdx.x / 32 * 16 * BLOCKS_M, peak);
        ring.advance(), ahead.advance();
    }
    write_check(p, peak);
}
