#include "quantize/peaks.h"

#include "base/dtype.h"
#include "base/numbers.h"

#include <math.h>

enum { CHUNK = 1024 };

kiln_channel_peaks kiln_peaks_begin(kiln_arena *arena, int axis, int64_t channels) {
    return (kiln_channel_peaks){axis, channels, 0, KILN_NEW(arena, float, (size_t)channels)};
}

static float larger(float peak, float x) { return fabsf(x) > peak ? fabsf(x) : peak; }

void kiln_peaks_add(kiln_channel_peaks *peaks, const kiln_tensor *tensor) {
    if (!peaks->channels) return;
    int64_t count = kiln_tensor_count(tensor), inner = 1;
    int64_t width = (int64_t)kiln_dtype_size(tensor->dtype);
    for (int axis = peaks->axis + 1; axis < tensor->rank; axis++) inner *= tensor->shape[axis];
    peaks->rows += count / peaks->channels;
    /* A run is all of one channel, or else has one element of each. */
    int64_t run = inner > 1 ? inner : peaks->channels;
    float chunk[CHUNK];
    for (int64_t start = 0; start < count; start += run)
        for (int64_t first = 0; first < run; first += CHUNK) {
            int64_t length = kiln_min(CHUNK, run - first);
            kiln_convert(KILN_FLOAT32, chunk, tensor->dtype,
                         (char *)tensor->data + (start + first) * width, length);
            float *largest = peaks->largest + (inner > 1 ? start / run % peaks->channels : first);
            float peak = *largest;
            if (inner > 1) {
                for (int64_t i = 0; i < length; i++) peak = larger(peak, chunk[i]);
                *largest = peak;
            } else {
                for (int64_t i = 0; i < length; i++) largest[i] = larger(largest[i], chunk[i]);
            }
        }
}
