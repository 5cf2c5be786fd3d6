// Any matrix product, with a thread for each output. Summing in stretches keeps long sums accurate.
#include "combine.cuh"

constexpr int STRETCH = 128;

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    grid_wait();
    grid_release();
    const u32 item = thread_number();
    if (item >= ITEMS) return;
    const int column = item % COLUMNS, row = item / COLUMNS % ROWS, batch = item / COLUMNS / ROWS;
    Value total[1] = {};
    NO_UNROLL
    for (int first = 0; first < INNER; first += STRETCH) {
        Value sum = 0;
#pragma unroll 4
        for (int k = first; k < min(first + STRETCH, INNER); k++) {
            Left a[1];
            Right b[1];
            read_a(p, batch, row, k, a);
            read_b(p, batch, k, column, b);
            sum = exact::add(sum, exact::mul((Value)a[0], (Value)b[0]));
        }
        total[0] = exact::add(total[0], sum);
    }
    write(p, batch, row, column, total);
}
