// Writes the first KEEP elements of each sorted row, and their places.
#include "sorting.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    grid_wait();
    grid_release();
    if (thread_number() >= ITEMS) return;
    const int row = thread_number() / KEEP, rank = thread_number() % KEEP;
    i64 place[1] = {SORTED[row * LENGTH + rank].place};
    Value v[1];
    read(p, row, place[0], v);
    write_value(p, row, rank, v);
    write_place(p, row, rank, place);
}
