// A nest of pointwise and movement nodes. A thread covers ROW_LANES x LANES elements, and WIDTH
// threads of a block lie side by side.

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    const u32 across = FLAT ? blockIdx.x : blockIdx.x % BLOCKS_ACROSS;
    const u32 down = FLAT ? 0 : blockIdx.x / BLOCKS_ACROSS * (BLOCK / WIDTH) + threadIdx.x / WIDTH;
    const u32 column = across * (WIDTH * LANES) + threadIdx.x % WIDTH * (SPACED ? 1 : LANES);
    const u32 row = down * ROW_LANES;
    grid_wait();
    grid_release();
    if (row < ROWS && column < COLUMNS) nest(p, row, column);
}
