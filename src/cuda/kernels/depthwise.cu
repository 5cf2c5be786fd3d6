// Depthwise convolution. A thread holds the filter for LANES channels in registers, and slides it
// over a patch of TILE_Y x TILE_X outputs, reading each input of the patch once.
#include "product.cuh"

constexpr int SPAN_Y = (TILE_Y - 1) * STRIDE_Y + (WINDOW_Y - 1) * DILATION_Y + 1;
constexpr int SPAN_X = (TILE_X - 1) * STRIDE_X + (WINDOW_X - 1) * DILATION_X + 1;

using Lanes = Packed<OPERAND, LANES>;

// Widening each element once, rather than at each use, leaves the compiler far less to simplify.
template <int COUNT>
DEVICE void widen(float (&values)[COUNT][LANES], const Lanes (&packed)[COUNT]) {
    UNROLL
    for (int i = 0; i < COUNT * LANES; i++)
        values[i / LANES][i % LANES] = packed[i / LANES].element(i % LANES);
}

// One row of the filter over one row of the patch.
DEVICE void slide(float (&sums)[TILE_X][LANES], const float (*row)[LANES],
                  const float (*taps)[LANES]) {
    UNROLL
    for (int tap = 0; tap < WINDOW_X; tap++) {
        UNROLL
        for (int i = 0; i < TILE_X * LANES; i++) {
            const int x = i / LANES, c = i % LANES;
            sums[x][c] = fmaf(row[x * STRIDE_X + tap * DILATION_X][c], taps[tap][c], sums[x][c]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) kernel(const __grid_constant__ Params p) {
    constexpr u32 RUNS = (FILTERS + LANES - 1) / LANES;
    const u32 across = ceil_div(OUT_X, TILE_X), down = ceil_div(OUT_Y, TILE_Y);
    const u32 index = (BACKWARDS ? gridDim.x - 1 - blockIdx.x : blockIdx.x) * THREADS + threadIdx.x;
    const u32 patch = index / RUNS;
    const int channel = index % RUNS * LANES, image = patch / across / down;
    const int top = patch / across % down * TILE_Y, left = patch % across * TILE_X;

    Lanes weights[TAPS];
    UNROLL
    for (int tap = 0; tap < TAPS; tap++)
        weights[tap].load<true>(WEIGHTS + (tap * RUNS * LANES + channel));
    write_result_operands constants;
    if (PRELOADS) write_result_load(p, 0, channel, 0, 0, constants);
    grid_wait_after(weights);
    grid_release();
    if (threadIdx.x == 0) prefetch_share(UPCOMING_WEIGHTS);
    if (image >= IMAGES) return;

    const int in_top = top * STRIDE_Y - PAD_Y, in_left = left * STRIDE_X - PAD_X;
    const OPERAND *corner =
        INPUT + ((i64)(image * IN_Y + in_top) * IN_X + in_left) * INPUT_PITCH + channel;
    Lanes inputs[SPAN_Y][SPAN_X] = {};
    UNROLL
    for (int y = 0; y < SPAN_Y; y++) {
        UNROLL
        for (int x = 0; x < SPAN_X; x++)
            if ((u32)(in_top + y) < IN_Y && (u32)(in_left + x) < IN_X)
                inputs[y][x].load(corner + (y * IN_X + x) * INPUT_PITCH);
    }

    float filter[TAPS][LANES], sums[TILE_Y][TILE_X][LANES] = {};
    widen(filter, weights);
    UNROLL
    for (int y = 0; y < SPAN_Y; y++) {
        float row[SPAN_X][LANES];
        widen(row, inputs[y]);
        UNROLL
        for (int tap_y = 0; tap_y < WINDOW_Y; tap_y++) {
            const int start = y - tap_y * DILATION_Y;
            if (start >= 0 && start % STRIDE_Y == 0 && start / STRIDE_Y < TILE_Y)
                slide(sums[start / STRIDE_Y], row, filter + tap_y * WINDOW_X);
        }
    }

    Peak peak;
    UNROLL
    for (int out = 0; out < TILE_Y * TILE_X; out++) {
        const int y = top + out / TILE_X, x = left + out % TILE_X;
        if ((OUT_Y % TILE_Y && y >= OUT_Y) || (OUT_X % TILE_X && x >= OUT_X)) continue;
        if (!PRELOADS) write_result_load(p, image, channel, y, x, constants);
        write_result(p, image, channel, y, x, sums[out / TILE_X][out % TILE_X], constants, peak);
    }
    write_result_check(p, peak);
}
