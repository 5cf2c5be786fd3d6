// Depthwise convolution, with a patch for each thread.
#include "depthwise.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) kernel(const __grid_constant__ Params p) {
    const u32 across = ceil_div(OUT_X, TILE_X), down = ceil_div(OUT_Y, TILE_Y);
    const u32 block = BACKWARDS ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
#ifdef SUMS
    constexpr u32 SLICES = RUNS / BLOCK_RUNS, BLOCK_PATCHES = THREADS / BLOCK_RUNS;
    const u32 parts = ceil_div(across * down, BLOCK_PATCHES);
    const u32 patch = block / SLICES % parts * BLOCK_PATCHES + threadIdx.x / BLOCK_RUNS;
    const int channel = (block % SLICES * BLOCK_RUNS + threadIdx.x % BLOCK_RUNS) * LANES;
    const int image = block / SLICES / parts, top = patch / across * TILE_Y;
    const bool exists = across * down % BLOCK_PATCHES == 0 || patch < across * down;
#else
    const u32 index = block * THREADS + threadIdx.x, patch = index / RUNS;
    const int channel = index % RUNS * LANES, image = patch / across / down;
    const int top = patch / across % down * TILE_Y;
    const bool exists = image < IMAGES;
#endif
    const int left = patch % across * TILE_X;

    Filter filter(p, channel);
    grid_wait_after(filter.weights);
    grid_release();
    if (threadIdx.x == 0) prefetch_share(UPCOMING_WEIGHTS);
    const i64 corner =
        (i64)(image * IN_Y + top * STRIDE_Y - PAD_Y) * IN_X + left * STRIDE_X - PAD_X;
    if (exists)
        filter.apply(p, image, channel, top, left, INPUT + corner * INPUT_PITCH + channel,
                     INPUT_PITCH, IN_X);
    filter.finish(p, block);
}
