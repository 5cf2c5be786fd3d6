// (x - mean) / sqrt(variance + EPSILON) over each row. The variance is taken about the mean, in a
// second pass over the registers, so a large mean costs no accuracy.
#include "rows.cuh"

// A short row is bound by latency, so its scale and bias load while the previous kernel still runs.
constexpr bool PRELOADS = HELD * LANES <= 16 && BLOCK <= 512;

DEVICE float inverse_root(float x) { return rsqrtf(x); }
DEVICE double inverse_root(double x) { return 1 / sqrt(x); }

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    Row<Value> x(p);
    write_operands preloaded[HELD] = {};
    if (PRELOADS && COLUMNS > 0) UNROLL
    for (int h = 0; h < HELD; h++)
        write_load(p, x.row, x.clamped(p, x.first_column + h * SWEEP), preloaded[h]);
    grid_wait_after(preloaded);
    grid_release();
    x.load(p);

    Value mean[ROW_LANES] = {}, scale[ROW_LANES];
    if (CENTERED) x.reduce<Add, 0>(p, mean, (Value)0, [](Value v, int, int) { return v; });
    UNROLL
    for (int r = 0; r < ROW_LANES; r++) mean[r] = divided(mean[r], (Value)COLUMNS);
    x.reduce<Add, 1>(p, scale, (Value)0,
                     [&](Value v, int r, int) { return (v - mean[r]) * (v - mean[r]); });
    UNROLL
    for (int r = 0; r < ROW_LANES; r++)
        scale[r] = inverse_root(scale[r] * (1 / (Value)COLUMNS) + EPSILON);

    x.each_load(p, [&](int column, Value(&v)[LANES], int h) {
        if (!x.exists || column >= COLUMNS) return;
        write_operands weights;
        if (PRELOADS && h >= 0)
            weights = preloaded[h];
        else
            write_load(p, x.row, column, weights);
        UNROLL
        for (int l = 0; l < LANES; l++) v[l] = (v[l] - mean[row_of(l)]) * scale[row_of(l)];
        write(p, x.row, column, v, weights);
    });
}
