// Softmax of each row, or its LOGARITHM.
#include "rows.cuh"

DEVICE float exponential(float x) { return APPROXIMATE ? fast::exp(x) : expf(x); }
DEVICE double exponential(double x) { return exp(x); }

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    Row<Value> x(p);
    grid_wait();
    grid_release();
    x.load(p);

    Value peak[ROW_LANES], total[ROW_LANES];
    x.reduce<Greatest, 0>(p, peak, lowest<Value>(), [](Value v, int, int) { return v; });
    // Held values are replaced, so that each exponential is taken once.
    const auto shifted = [&](Value v, int r) {
        return LOGARITHM ? v - peak[r] : exponential(v - peak[r]);
    };
    x.reduce<Add, 1>(p, total, (Value)0, [&](Value &v, int r, int) {
        v = shifted(v, r);
        return LOGARITHM ? exponential(v) : v;
    });
    UNROLL
    for (int r = 0; r < ROW_LANES; r++)
        total[r] = LOGARITHM ? exact::log(total[r]) : divided((Value)1, total[r]);

    x.each_load(p, [&](int column, Value(&v)[LANES], int h) {
        UNROLL
        for (int l = 0; l < LANES; l++) {
            if (h < 0) v[l] = shifted(v[l], row_of(l));
            v[l] = LOGARITHM ? v[l] - total[row_of(l)] : v[l] * total[row_of(l)];
        }
        if (x.exists && column < COLUMNS) write(p, x.row, column, v);
    });
}
