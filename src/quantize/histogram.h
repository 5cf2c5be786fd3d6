/* The magnitudes that a tensor takes, gathered in one pass, and the range to keep of them. */
#pragma once

#include "config/config.h"

enum { KILN_HISTOGRAM_BINS = 4096 };

/* Starts as {0}. Zeros are left out, as every range holds them exactly. */
typedef struct {
    double largest, bin_width;
    double counts[KILN_HISTOGRAM_BINS];
} kiln_histogram;

/* False if an element is not finite. */
bool kiln_histogram_add(kiln_histogram *histogram, const kiln_tensor *tensor);

/* `levels` is the number of steps above zero: 127, or 255 for a tensor with no sign. */
double kiln_histogram_range(const kiln_histogram *histogram, kiln_calibration_method method,
                            double percentile, int levels);
