// Fills ITEMS runs of 16 bytes with zeros.
extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    grid_wait();
    grid_release();
    const int item = blockIdx.x * BLOCK + threadIdx.x;
    if (item < ITEMS) ((uint4 *)CLEARED)[item] = make_uint4(0, 0, 0, 0);
}
