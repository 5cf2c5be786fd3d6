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

// Combines one column of the window, which the windows of a strip share.
DEVICE void pool_column(const Params &p, const Output &o, int x, Sum (&totals)[LANES]) {
    UNROLL_ROWS
    for (int tap = 0; tap < DEPTH.taps * HEIGHT.taps; tap++) {
        const int z = DEPTH.position(o.z, tap / HEIGHT.taps),
                  y = HEIGHT.position(o.y, tap % HEIGHT.taps);
        Value v[LANES];
        read(p, o.n, o.c, DEPTH.nearest(z), HEIGHT.nearest(y), WIDTH.nearest(x), v);
        const bool counts = EDGE_REPEATS || (DEPTH.holds(z) & HEIGHT.holds(y) & WIDTH.holds(x));
        UNROLL
        for (int l = 0; l < LANES; l++) {
            const Sum term = counts ? v[l] : COMBINE::identity<Value>();
            totals[l] = tap ? COMBINE::of(totals[l], term) : term;
        }
    }
}

DEVICE void finish(const Params &p, const Output &o, int x, const Sum (&totals)[LANES]) {
    Value results[LANES];
    const Sum count =
        max(counted(DEPTH, o.z, COUNTED_DEPTH) * counted(HEIGHT, o.y, COUNTED_HEIGHT) *
                counted(WIDTH, x, COUNTED_WIDTH),
            1);
    UNROLL
    for (int l = 0; l < LANES; l++)
        results[l] = (Value)(is_same<COMBINE, Mean> ? MATHS::div(totals[l], count) : totals[l]);
    write(p, o.n, o.c, o.z, o.y, x, results);
}

// A STRIP of more than one pixel has no dilation.
extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    const Output o(p, thread_number());
    grid_wait();
    grid_release();
    if (thread_number() >= ITEMS) return;

    Sum totals[STRIP][LANES];
    UNROLL
    for (int i = 0; i < STRIP * LANES; i++)
        totals[i / LANES][i % LANES] = COMBINE::identity<Value>();
    if (DEPTH.size > 0 && HEIGHT.size > 0 && WIDTH.size > 0) {
        UNROLL_COLUMNS
        for (int j = 0; j < (STRIP - 1) * WIDTH.stride + WIDTH.taps; j++) {
            Sum column[LANES];
            pool_column(p, o, WIDTH.position(o.x, j), column);
            UNROLL
            for (int i = 0; i < STRIP * LANES; i++) {
                Sum &total = totals[i / LANES][i % LANES];
                const int tap = j - i / LANES * WIDTH.stride;
                if (tap >= 0 && tap < WIDTH.taps)
                    total = tap ? COMBINE::of(total, column[i % LANES]) : column[i % LANES];
            }
        }
    }
    UNROLL
    for (int s = 0; s < STRIP; s++)
        if (o.x + s < WIDTH.outputs) finish(p, o, o.x + s, totals[s]);
}
