// A thread of a depthwise convolution holds the filter for LANES channels in registers, and slides
// it over a patch of TILE_Y x TILE_X outputs, reading each input of the patch once. With SUMS, a
// block has BLOCK_RUNS runs of channels in one image, and leaves the sum of each channel's results
// there.
#pragma once
#include "product.cuh"

constexpr u32 RUNS = (FILTERS + LANES - 1) / LANES;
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

struct Filter {
    Lanes weights[TAPS];
    write_result_operands constants;
    Peak peak;
    float totals[LANES] = {};

    DEVICE Filter(const Params &p, int channel) {
        UNROLL
        for (int tap = 0; tap < TAPS; tap++)
            weights[tap].load<true>(WEIGHTS + (tap * RUNS * LANES + channel));
        if (PRELOADS) write_result_load(p, 0, channel, 0, 0, constants);
    }

    // `corner` is where the patch's first input would lie, among pixels and lines that far apart.
    DEVICE void apply(const Params &p, int image, int channel, int top, int left,
                      const OPERAND *corner, int pixel_pitch, int line_pixels) {
        const int in_top = top * STRIDE_Y - PAD_Y, in_left = left * STRIDE_X - PAD_X;
        Lanes inputs[SPAN_Y][SPAN_X] = {};
        UNROLL
        for (int y = 0; y < SPAN_Y; y++) {
            UNROLL
            for (int x = 0; x < SPAN_X; x++)
                if ((u32)(in_top + y) < IN_Y && (u32)(in_left + x) < IN_X)
                    inputs[y][x].load(corner + (y * line_pixels + x) * pixel_pitch);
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

        UNROLL
        for (int out = 0; out < TILE_Y * TILE_X; out++) {
            const int y = top + out / TILE_X, x = left + out % TILE_X;
            if ((OUT_Y % TILE_Y && y >= OUT_Y) || (OUT_X % TILE_X && x >= OUT_X)) continue;
            if (!PRELOADS) write_result_load(p, image, channel, y, x, constants);
            float(&results)[LANES] = sums[out / TILE_X][out % TILE_X];
            write_result(p, image, channel, y, x, results, constants, peak);
#ifdef SUMS
            UNROLL
            for (int l = 0; l < LANES; l++) totals[l] += results[l];
#endif
        }
    }

    // Sums are added in the order of the threads, so that every run gives the same bits.
    DEVICE void finish(const Params &p, u32 block) const {
#ifdef SUMS
        constexpr int WIDTH = BLOCK_RUNS * LANES;
        __shared__ float of_thread[THREADS * LANES];
        UNROLL
        for (int l = 0; l < LANES; l++) of_thread[threadIdx.x * LANES + l] = totals[l];
        __syncthreads();
        for (int channel = threadIdx.x; channel < WIDTH; channel += THREADS) {
            float total = 0;
            UNROLL
            for (int i = 0; i < THREADS / BLOCK_RUNS; i++) total += of_thread[i * WIDTH + channel];
            SUMS[(i64)block * WIDTH + channel] = total;
        }
#endif
        write_result_check(p, peak);
    }
};
