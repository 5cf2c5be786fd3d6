// Sum, mean, product, minimum or maximum of each row. With PARTS, each block leaves its share in
// PARTS_OUT, and a second launch reduces those, as PARTS_IN.

#ifdef PARTS_IN
typedef Sum Element;
DEVICE void read(const Params &p, int row, int part, Sum (&v)[1]) {
    v[0] = ((const Sum *)PARTS_IN)[row * COLUMNS + part];
}
#else
typedef Value Element;
#endif

#include "rows.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    Row<Element> x(p);
    grid_wait();
    grid_release();
    x.load(p);
    Sum totals[ROW_LANES];
    x.reduce<COMBINE, 0>(p, totals, (Sum)COMBINE::identity<Value>(),
                         [](Element v, int, int) { return (Sum)v; });
    if (!x.leads()) return;
#ifdef PARTS_OUT
    UNROLL
    for (int r = 0; r < ROW_LANES; r++)
        if (x.row + r < ROWS)
            ((Sum *)PARTS_OUT)[(x.row + r) * PARTS + blockIdx.x % PARTS] = totals[r];
#else
    Value results[ROW_LANES];
    UNROLL
    for (int r = 0; r < ROW_LANES; r++)
        results[r] = (Value)(is_same<COMBINE, Mean> ? divided(totals[r], (Sum)REDUCED) : totals[r]);
    write(p, x.row, results);
#endif
}
