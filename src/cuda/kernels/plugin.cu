// Calls a source plugin's run() for each element of its first output.
extern "C" __global__ void kernel(const __grid_constant__ Tensors tensors) {
    grid_wait();
    grid_release();
    i64 threads = (i64)gridDim.x * blockDim.x;
    for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < tensors.count; i += threads)
        run(tensors, i);
}
