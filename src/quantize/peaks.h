/* The largest magnitude at each position of one of a tensor's axes. */
#pragma once

#include "base/arena.h"

enum { KILN_FEWEST_ROWS = 512 }; /* with fewer, a channel's peak is mostly chance */

typedef struct {
    int axis;
    int64_t channels, rows;
    float *largest;
} kiln_channel_peaks;

kiln_channel_peaks kiln_peaks_begin(kiln_arena *arena, int axis, int64_t channels);
void kiln_peaks_add(kiln_channel_peaks *peaks, const kiln_tensor *tensor);
