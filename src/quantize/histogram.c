#include "quantize/histogram.h"

#include "base/dtype.h"
#include "base/numbers.h"

#include <float.h>
#include <math.h>

enum { BINS = KILN_HISTOGRAM_BINS, CHUNK = 4096, CANDIDATE_STEP = 8, TAIL_VALUES = 16 };

/* Doubling the width merges whole bins, so the result is the same in any order of the batches. */
static void cover(kiln_histogram *h, double largest) {
    if (largest <= h->largest) return;
    h->largest = largest;
    int exponent;
    frexp(largest, &exponent);
    double width = ldexp(1.0 / BINS, exponent);
    for (; h->bin_width > 0 && h->bin_width < width; h->bin_width *= 2)
        for (size_t i = 0; i < BINS; i++)
            h->counts[i] = i < BINS / 2 ? h->counts[2 * i] + h->counts[2 * i + 1] : 0;
    h->bin_width = width;
}

bool kiln_histogram_add(kiln_histogram *h, const kiln_tensor *tensor) {
    int64_t count = kiln_tensor_count(tensor), width = (int64_t)kiln_dtype_size(tensor->dtype);
    float chunk[CHUNK];
    for (int64_t first = 0; first < count; first += CHUNK) {
        int64_t length = kiln_min(CHUNK, count - first), kept = 0;
        kiln_convert(KILN_FLOAT32, chunk, tensor->dtype, (char *)tensor->data + first * width,
                     length);
        float largest = 0;
        for (int64_t i = 0; i < length; i++) {
            float size = fabsf(chunk[i]);
            if (!(size <= FLT_MAX)) return false;
            largest = size > largest ? size : largest;
            chunk[kept] = size;
            kept += size > 0;
        }
        if (!kept) continue;
        cover(h, largest);
        double per_unit = 1 / h->bin_width;
        for (int64_t i = 0; i < kept; i++) h->counts[(int)(chunk[i] * per_unit)]++;
    }
    return true;
}

static double sum(const double *counts, int first, int end) {
    double total = 0;
    for (int i = first; i < end; i++) total += counts[i];
    return total;
}

/* The Kullback-Leibler divergence from the histogram, clipped at `kept` bins, to that of `levels`
 * steps. Each step spreads its count over those of its bins that are not empty. */
static double divergence(const double *counts, int used, int kept, int levels) {
    double inside = sum(counts, 0, kept), outside = sum(counts, kept, used), result = 0;
    for (int level = 0; level < levels; level++) {
        int first = level * kept / levels, end = (level + 1) * kept / levels, filled = 0;
        for (int i = first; i < end; i++) filled += counts[i] > 0 || i == kept - 1;
        double q = fmax(sum(counts, first, end), 0.5) / fmax(filled, 1) / fmax(inside, 1);
        for (int i = first; i < end; i++) {
            double p = (counts[i] + (i == kept - 1 ? outside : 0)) / (inside + outside);
            if (p > 0) result += p * log(p / q);
        }
    }
    return result;
}

/* In squared bin widths: even rounding noise within the range, and the distance to it outside. */
static double squared_error(const double *counts, int used, int kept, int levels) {
    double step = (double)kept / levels, error = sum(counts, 0, kept) * step * step / 12;
    for (int i = kept; i < used; i++) error += counts[i] * (i + 0.5 - kept) * (i + 0.5 - kept);
    return error;
}

static int best_cut(const double *counts, int used, int levels,
                    double (*loss)(const double *, int, int, int)) {
    int best = used;
    double least = INFINITY;
    for (int kept = used; kept > levels; kept -= CANDIDATE_STEP) {
        double now = loss(counts, used, kept, levels);
        if (now >= least) continue;
        least = now;
        best = kept;
    }
    return best;
}

/* How far, in bins, the largest few values lie beyond the next, on average. */
static double tail_length(const double *counts, int used) {
    double wanted = fmin(TAIL_VALUES, ceil(sum(counts, 0, used) / 2)), taken = 0, length = 0;
    for (int i = used - 1; i > 0 && (taken += counts[i]) <= wanted; i--) length += taken / wanted;
    return length;
}

/* As many new values would hold about one that is larger than any seen, by a distance that falls
 * off as the tail does. Where there were few, room for it costs less than clipping it. Else 0. */
static double with_room_for_unseen(const double *counts, int used, int levels) {
    double tail = tail_length(counts, used);
    double rounding = sum(counts, 0, used) * used / (6.0 * levels * levels); /* for one bin more */
    return 2 * tail > rounding ? used + tail * log(2 * tail / rounding) : 0;
}

double kiln_histogram_range(const kiln_histogram *h, kiln_calibration_method method,
                            double percentile, int levels) {
    if (h->largest == 0 || method == KILN_CALIBRATE_MINMAX) return h->largest;
    int used = (int)(h->largest / h->bin_width) + 1, kept = 0;
    double roomy = method == KILN_CALIBRATE_MSE ? with_room_for_unseen(h->counts, used, levels) : 0;
    if (roomy > 0) return roomy * h->bin_width;
    if (method == KILN_CALIBRATE_PERCENTILE) {
        double wanted = sum(h->counts, 0, used) * percentile / 100;
        while (kept < used && wanted > 0) wanted -= h->counts[kept++];
    } else {
        kept = best_cut(h->counts, used, levels,
                        method == KILN_CALIBRATE_ENTROPY ? divergence : squared_error);
    }
    return fmin(h->largest, kept * h->bin_width);
}
