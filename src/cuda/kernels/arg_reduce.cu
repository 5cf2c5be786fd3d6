// The first or LAST place of each row's extreme, which is NaN if the row holds one.
#include "rows.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    Row<Value> x(p);
    grid_wait();
    grid_release();
    x.load(p);
    Sum extreme[ROW_LANES];
    x.reduce<COMBINE, 0>(p, extreme, COMBINE::identity<Sum>(),
                         [](Value v, int, int) { return (Sum)v; });
    int place[ROW_LANES];
    const int nowhere = highest<int>();
    x.reduce<Least, 1>(p, place, nowhere, [&](Value v, int r, int column) {
        return v == extreme[r] || v != v ? (LAST ? -column : column) : nowhere;
    });
    i64 results[ROW_LANES];
    UNROLL
    for (int r = 0; r < ROW_LANES; r++) results[r] = LAST ? -place[r] : place[r];
    if (x.leads()) write(p, x.row, results);
}
