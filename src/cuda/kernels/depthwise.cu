// Depthwise convolution. A thread holds the filter for LANES channels in registers, and slides it
// over a patch of TILE_Y x TILE_X outputs, reading each input of the patch once.
#include "product.cuh"

constexpr int SPAN_Y = (TILE_Y - 1) * STRIDE_Y + (WINDOW_Y - 1) * DILATION_Y + 1;
constexpr int SPAN_X = (TILE_X - 1) * STRIDE_X + (WINDOW_X - 1) * DILATION_X + 1;

// The tap with which output `out` of the patch reads input `in`, or -1.
DEVICE constexpr int tap_between(int in, int out, int stride, int dilation, int window) {
    const int distance = in - out * stride;
    return distance >= 0 && distance % dilation == 0 && distance / dilation < window
               ? distance / dilation
               : -1;
}

extern "C" __global__ void __launch_bounds__(THREADS) kernel(const __grid_constant__ Params p) {
    constexpr u32 RUNS = (FILTERS + LANES - 1) / LANES;
    const u32 across = ceil_div(OUT_X, TILE_X), down = ceil_div(OUT_Y, TILE_Y);
    const u32 index = (BACKWARDS ? gridDim.x - 1 - blockIdx.x : blockIdx.x) * THREADS + threadIdx.x;
    const u32 patch = index / RUNS;
    const int channel = index % RUNS * LANES, image = patch / across / down;
    const int top = patch / across % down * TILE_Y, left = patch % across * TILE_X;

    Packed<OPERAND, LANES> weights[TAPS];
    UNROLL
    for (int tap = 0; tap < TAPS; tap++)
        weights[tap].load<true>(WEIGHTS + (tap * RUNS * LANES + channel));
    write_result_weights constants;
    if (PRELOADS) write_result_load(p, 0, channel, 0, 0, constants);
    grid_wait_after(weights);
    grid_release();
    if (threadIdx.x == 0) prefetch_share(UPCOMING_WEIGHTS);
    if (image >= IMAGES) return;

    const int in_top = top * STRIDE_Y - PAD_Y, in_left = left * STRIDE_X - PAD_X;
    const OPERAND *corner =
        INPUT + ((i64)(image * IN_Y + in_top) * IN_X + in_left) * INPUT_PITCH + channel;
    Packed<OPERAND, LANES> inputs[SPAN_Y][SPAN_X] = {};
    UNROLL
    for (int y = 0; y < SPAN_Y; y++) {
        UNROLL
        for (int x = 0; x < SPAN_X; x++)
            if ((u32)(in_top + y) < IN_Y && (u32)(in_left + x) < IN_X)
                inputs[y][x].load(corner + (y * IN_X + x) * INPUT_PITCH);
    }

    float sums[TILE_Y][TILE_X][LANES] = {};
    UNROLL
    for (int in = 0; in < SPAN_Y * SPAN_X; in++) {
        UNROLL
        for (int out = 0; out < TILE_Y * TILE_X; out++) {
            const int tap_y =
                tap_between(in / SPAN_X, out / TILE_X, STRIDE_Y, DILATION_Y, WINDOW_Y);
            const int tap_x =
                tap_between(in % SPAN_X, out % TILE_X, STRIDE_X, DILATION_X, WINDOW_X);
            if (tap_y < 0 || tap_x < 0) continue;
            UNROLL
            for (int c = 0; c < LANES; c++) {
                float &sum = sums[out / TILE_X][out % TILE_X][c];
                sum = fmaf(inputs[in / SPAN_X][in % SPAN_X].element(c),
                           weights[tap_y * WINDOW_X + tap_x].element(c), sum);
            }
        }
    }

    UNROLL
    for (int out = 0; out < TILE_Y * TILE_X; out++) {
        const int y = top + out / TILE_X, x = left + out % TILE_X;
        if ((OUT_Y % TILE_Y && y >= OUT_Y) || (OUT_X % TILE_X && x >= OUT_X)) continue;
        if (!PRELOADS) write_result_load(p, image, channel, y, x, constants);
        write_result(p, image, channel, y, x, sums[out / TILE_X][out % TILE_X], constants);
    }
}
