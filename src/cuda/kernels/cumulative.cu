// Running totals along each row: by one thread, or with SCANS by a block that takes LANES elements
// a thread at a time.
#include "combine.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    grid_wait();
    grid_release();
    const u32 row = SCANS ? blockIdx.x : thread_number();
    if (row >= ROWS) return;
    Sum carried = COMBINE::identity<Sum>();
    NO_UNROLL
    for (u32 first = 0; first < COLUMNS; first += (SCANS ? BLOCK : 1) * LANES) {
        const u32 column = first + (SCANS ? threadIdx.x * LANES : 0);
        Value v[LANES] = {};
        if (column < COLUMNS) read(p, row, column, v);
        Sum running[LANES] = {(Sum)v[0]}, before = carried;
        UNROLL
        for (int l = 1; l < LANES; l++) running[l] = COMBINE::of(running[l - 1], (Sum)v[l]);
        Sum total = running[LANES - 1];
#if SCANS
        __shared__ Sum through[BLOCK];
        through[threadIdx.x] = scan_block<COMBINE, BLOCK>(running[LANES - 1], total);
        __syncthreads();
        if (threadIdx.x > 0) before = COMBINE::of(carried, through[threadIdx.x - 1]);
#endif
        UNROLL
        for (int l = 0; l < LANES; l++) v[l] = (Value)COMBINE::of(before, running[l]);
        if (column < COLUMNS) write(p, row, column, v);
        carried = COMBINE::of(carried, total);
    }
}
