// The places of the true elements. Each block has a STRETCH of them: a first launch COUNTS those of
// each stretch, and a second writes them after the earlier stretches'.
#include "combine.cuh"

DEVICE int is_set(const Params &p, u32 place) {
    bool v[1] = {};
    if (place < LENGTH) read(p, place, v);
    return v[0];
}

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    const u32 start = blockIdx.x * STRETCH + threadIdx.x;
    grid_wait();
    grid_release();
    int total;
#if COUNTING
    int count = 0;
    for (int i = 0; i < STRETCH; i += BLOCK) count += is_set(p, start + i);
    scan_block<Add, BLOCK>(count, total);
    if (threadIdx.x == 0) COUNTS[blockIdx.x] = total;
#else
    const int count = threadIdx.x < gridDim.x ? COUNTS[threadIdx.x] : 0;
    int written, found;
    scan_block<Add, BLOCK>(count, total);
    scan_block<Add, BLOCK>(threadIdx.x < blockIdx.x ? count : 0, written);
    for (int i = 0; i < STRETCH; i += BLOCK, written += found) {
        i64 place[1] = {start + i}, zero[1] = {};
        const int set = is_set(p, start + i), through = scan_block<Add, BLOCK>(set, found);
        if (set) write_place(p, written + through - 1, place);
        if (place[0] >= total && place[0] < LENGTH) write_place(p, place[0], zero);
    }
    i64 all[1] = {total};
    if (thread_number() == 0) write_count(p, all);
#endif
}
