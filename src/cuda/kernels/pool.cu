// Sum, mean or maximum over a window. Taps outside the image read its edge and are then dropped, so
// that no load waits for a branch.
#include "window.cuh"

// The taps that a mean counts.
DEVICE int counted(const Axis &axis, int output, int before, int after) {
    int count = 0;
    for (int tap = 0; tap < axis.taps; tap++) {
        const int position = axis.position(output, tap);
        count += position >= -before && position < axis.size + after;
    }
    return count;
}

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    const Output o(p, thread_number());
    grid_wait();
    grid_release();
    if (thread_number() >= ITEMS) return;

    Sum totals[LANES];
    UNROLL
    for (int l = 0; l < LANES; l++) totals[l] = COMBINE::identity<Value>();
    const bool is_empty = DEPTH.size == 0 || HEIGHT.size == 0 || WIDTH.size == 0;
    NO_UNROLL
    for (int k = 0; k < DEPTH.taps && !is_empty; k++) {
        UNROLL_ROWS
        for (int i = 0; i < HEIGHT.taps; i++) {
            UNROLL_COLUMNS
            for (int j = 0; j < WIDTH.taps; j++) {
                const int z = DEPTH.position(o.z, k), y = HEIGHT.position(o.y, i);
                const int x = WIDTH.position(o.x, j);
                Value v[LANES];
                read(p, o.n, o.c, DEPTH.nearest(z), HEIGHT.nearest(y), WIDTH.nearest(x), v);
                const bool counts =
                    EDGE_REPEATS || (DEPTH.holds(z) & HEIGHT.holds(y) & WIDTH.holds(x));
                UNROLL
                for (int l = 0; l < LANES; l++)
                    totals[l] = counts ? COMBINE::of(totals[l], (Sum)v[l]) : totals[l];
            }
        }
    }

    Value results[LANES];
    const Sum count = counted(DEPTH, o.z, COUNTED_DEPTH) * counted(HEIGHT, o.y, COUNTED_HEIGHT) *
                      counted(WIDTH, o.x, COUNTED_WIDTH);
    UNROLL
    for (int l = 0; l < LANES; l++)
        results[l] = (Value)(is_same<COMBINE, Mean> ? MATHS::div(totals[l], greatest(count, (Sum)1))
                                                    : totals[l]);
    write(p, o.n, o.c, o.z, o.y, o.x, results);
}
