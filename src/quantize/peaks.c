#include "quantize/peaks.h"

#include "quantize/channels.h"

#include <math.h>

kiln_channel_peaks kiln_peaks_begin(kiln_arena *arena, int axis, int64_t channels) {
    return (kiln_channel_peaks){axis, channels, 0, KILN_NEW(arena, float, (size_t)channels)};
}

static float larger(float peak, float x) { return fabsf(x) > peak ? fabsf(x) : peak; }

static void add_chunk(void *user, kiln_channel_chunk *chunk) {
    float *largest = (float *)user + chunk->channel, peak = *largest;
    if (chunk->is_one_channel) {
        for (int64_t i = 0; i < chunk->count; i++) peak = larger(peak, chunk->x[i]);
        *largest = peak;
    } else {
        for (int64_t i = 0; i < chunk->count; i++) largest[i] = larger(largest[i], chunk->x[i]);
    }
}

void kiln_peaks_add(kiln_channel_peaks *peaks, const kiln_tensor *tensor) {
    peaks->rows +=
        kiln_visit_channels(tensor, peaks->axis, peaks->channels, add_chunk, peaks->largest);
}
