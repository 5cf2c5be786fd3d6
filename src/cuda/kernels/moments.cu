// The sum and the sum of squares of each of ROWS rows, which ROW_THREADS threads share. With
// OF_TILES it joins what a product left there, for each of its tiles and pairs of channels.
#include "combine.cuh"

DEVICE float2 share_of_row(const Params &p, u32 row) {
    float2 total = {};
#ifdef OF_TILES
    const float2 *first = (const float2 *)OF_TILES + (i64)(row / GROUPS) * TILES * GROUPS * PAIRS +
                          row % GROUPS * PAIRS;
#pragma unroll 8
    for (u32 i = threadIdx.x % ROW_THREADS; i < TILES * PAIRS; i += ROW_THREADS) {
        const float2 part = first[(i64)(i / PAIRS) * GROUPS * PAIRS + i % PAIRS];
        total.x += part.x, total.y += part.y;
    }
#else
    for (u32 column = threadIdx.x % ROW_THREADS; column < COLUMNS; column += ROW_THREADS) {
        float v[1];
        read(p, row, column, v);
        total.x += v[0], total.y = fmaf(v[0], v[0], total.y);
    }
#endif
    return total;
}

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    grid_wait();
    grid_release();
    const u32 row = thread_number() / ROW_THREADS;
    float2 total = row < ROWS ? share_of_row(p, row) : float2{};
    UNROLL
    for (int step = 1; step < ROW_THREADS && step < 32; step *= 2) {
        total.x += __shfl_xor_sync(ALL_LANES, total.x, step);
        total.y += __shfl_xor_sync(ALL_LANES, total.y, step);
    }
    if constexpr (ROW_THREADS > 32) {
        __shared__ float2 of_warp[BLOCK / 32];
        if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = total;
        __syncthreads();
        UNROLL
        for (int w = 1; w < BLOCK / 32; w++) total.x += of_warp[w].x, total.y += of_warp[w].y;
    }
    float both[] = {total.x, total.y};
    if (row < ROWS && threadIdx.x % ROW_THREADS == 0) write(p, row, 0, both);
}
