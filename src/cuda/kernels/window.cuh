// A sliding window over DEPTH, HEIGHT and WIDTH, with a thread for LANES channels of STRIP pixels.
#pragma once

#include "combine.cuh"

struct Axis {
    int size, outputs, pad, taps, stride, dilation;

    DEVICE int position(int output, int tap) const {
        return output * stride - pad + tap * dilation;
    }
    DEVICE bool holds(int position) const { return (u32)position < (u32)size; }
    DEVICE int nearest(int position) const { return max(min(position, size - 1), 0); }
};

// Neighbouring threads have outputs that are neighbours in memory.
struct Output {
    int n, c, z, y, x;

    DEVICE Output(const Params &p, u32 item) {
        const auto take = [&](u32 size) {
            const u32 digit = item % size;
            item /= size;
            return (int)digit;
        };
        if (CHANNELS_LAST) c = take(CHANNEL_VECTORS) * LANES;
        x = take(STRIPS) * STRIP;
        y = take(HEIGHT.outputs);
        z = take(DEPTH.outputs);
        if (!CHANNELS_LAST) c = take(CHANNEL_VECTORS) * LANES;
        n = item;
    }
};
