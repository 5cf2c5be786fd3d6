/* In a trained transformer a few channels are far larger than the rest, and one scale for them all
 * leaves the rest a step or two. Such channels are divided down before they are rounded, and the
 * rows of weights that meet them are multiplied up (the idea of SmoothQuant, Xiao et al. 2022). */
#pragma once

#include "quantize/peaks.h"
#include "quantize/ranges.h"

/* 0 unless the product is a matmul whose input can have a scale for each channel. */
int64_t kiln_channels_to_balance(const kiln_node *product);

/* Adds ranges for the tensor's large channels, if they stand out. */
void kiln_record_outliers(kiln_ranges *ranges, const char *name, const kiln_channel_peaks *peaks);

typedef struct {
    float *divisors; /* one for each channel, at least 1; NULL if none stands out */
    double range;    /* of the input, once divided */
} kiln_balance;
kiln_balance kiln_balance_of(kiln_arena *arena, const kiln_ranges *ranges,
                             const kiln_node *product);
