// Any convolution, with a thread for each output.
#include "window.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    grid_wait();
    grid_release();
    if (thread_number() >= ITEMS) return;
    const Output o(p, thread_number());
    const int first_channel = o.c / GROUP_FILTERS * GROUP_CHANNELS;
    Value total[1] = {};
    NO_UNROLL
    for (int tap = 0; tap < DEPTH.taps * HEIGHT.taps * WIDTH.taps; tap++) {
        const int k = tap / WIDTH.taps / HEIGHT.taps, i = tap / WIDTH.taps % HEIGHT.taps;
        const int j = tap % WIDTH.taps, z = DEPTH.position(o.z, k);
        const int y = HEIGHT.position(o.y, i), x = WIDTH.position(o.x, j);
        if (!DEPTH.holds(z) || !HEIGHT.holds(y) || !WIDTH.holds(x)) continue;
        Value sum = 0;
#pragma unroll 2
        for (int c = 0; c < GROUP_CHANNELS; c++) {
            Left a[1];
            Right w[1];
            read_a(p, o.n, first_channel + c, z, y, x, a);
            read_b(p, o.c, c, k, i, j, w);
            sum = exact::add(sum, exact::mul((Value)a[0], (Value)w[0]));
        }
        total[0] = exact::add(total[0], sum);
    }
    write(p, o.n, o.c, o.z, o.y, o.x, total);
}
