// A tile of a grouped convolution may meet other groups' channels, with zeros for their weights.
// Zero times an infinity or a NaN is NaN, so any sum that comes out as NaN is made again from its
// own group alone.
#pragma once
#include "product.cuh"

struct Place {
    int row, column;
};

#if MEETS_OTHER_GROUPS
DEVICE float sum_of_own_group(const Params &p, Place at) {
    const u32 row = at.row, width = OUT_X, height = OUT_Y, planes = OUT_Z;
    const int plane = row / width / height, first_channel = at.column / OWN_FILTERS * OWN_CHANNELS;
    float sum = 0;
    NO_UNROLL
    for (int tap = 0; tap < TAPS; tap++) {
        const TapOffset offset(tap);
        const int z = plane % planes * STRIDE_Z - PAD_Z + offset.z;
        const int y = row / width % height * STRIDE_Y - PAD_Y + offset.y;
        const int x = row % width * STRIDE_X - PAD_X + offset.x;
        if ((u32)z >= IN_Z || (u32)y >= IN_Y || (u32)x >= IN_X) continue;
        NO_UNROLL
        for (int channel = 0; channel < OWN_CHANNELS; channel++) {
            float input[1], weight[1];
            read_own_input(p, plane / planes, first_channel + channel, z, y, x, input);
            read_own_weight(p, at.column, channel, offset.z / DILATION_Z, offset.y / DILATION_Y,
                            offset.x / DILATION_X, weight);
            sum = fmaf(input[0], weight[0], sum);
        }
    }
    return sum;
}

// For a whole warp. The sums are picked by comparison, since an index would move them to memory.
template <int COUNT, class PlaceOf>
DEVICE void redo_nans(const Params &p, float *sums, PlaceOf place_of) {
    float all = 0;
    UNROLL
    for (int i = 0; i < COUNT; i++) all += sums[i];
    if (!__any_sync(ALL_LANES, all != all)) return;
    NO_UNROLL
    for (int next = 0; next < COUNT; next++) {
        float sum = 0;
        UNROLL
        for (int i = 0; i < COUNT; i++) sum = i == next ? sums[i] : sum;
        const Place at = place_of(next);
        if (sum != sum && at.row < ROWS && at.column < FILTERS) sum = sum_of_own_group(p, at);
        UNROLL
        for (int i = 0; i < COUNT; i++) sums[i] = i == next ? sum : sums[i];
    }
    __syncwarp();
}
#else
template <int COUNT, class PlaceOf> DEVICE void redo_nans(const Params &, SUM *, PlaceOf) {}
#endif
