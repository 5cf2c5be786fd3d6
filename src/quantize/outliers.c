#include "quantize/outliers.h"

#include "base/dtype.h"
#include "passes/match.h"
#include "passes/quantized.h"

#include <math.h>
#include <stdlib.h>

static const double ordinary_over_median = 1.5, outlier_over_ordinary = 3;
/* The share of a channel's excess, on a logarithmic scale, that moves to the weights. */
static const double moved_share = 0.7;

int64_t kiln_channels_to_balance(const kiln_node *product) {
    if (product->op != KILN_OP_MATMUL) return 0;
    /* The rounding must still be able to move up to the kernel that makes the values. */
    const kiln_node *maker = product->in[0]->producer;
    for (; maker && kiln_picked_operands(maker); maker = maker->in[0]->producer)
        if (!kiln_keeps_last_axis(maker)) return 0;
    const kiln_shape *x = &product->in[0]->shape;
    return kiln_dim_is_constant(x->dim[x->rank - 1]) ? kiln_dim_usual(x->dim[x->rank - 1]) : 0;
}

static const char *channel_name(kiln_arena *arena, const char *tensor, int64_t channel) {
    return kiln_format(arena, "%s (channel %lld)", tensor, (long long)channel);
}

static const char *others_name(kiln_arena *arena, const char *tensor) {
    return kiln_format(arena, "%s (other channels)", tensor);
}

static int by_falling_size(const void *first, const void *second) {
    float x = *(const float *)first, y = *(const float *)second;
    return (x < y) - (x > y);
}

void kiln_record_outliers(kiln_ranges *ranges, const char *name, const kiln_channel_peaks *peaks) {
    if (peaks->rows < KILN_FEWEST_ROWS) return;
    kiln_arena *arena = ranges->by_name.arena;
    size_t live = (size_t)peaks->channels;
    float *sorted = kiln_copy(arena, peaks->largest, live, sizeof(float));
    qsort(sorted, live, sizeof(float), by_falling_size);
    while (live > 1 && sorted[live - 1] == 0) live--;
    double ordinary = sorted[live / 2] * ordinary_over_median;
    if (sorted[0] <= ordinary * outlier_over_ordinary) return;
    kiln_set_range(ranges, others_name(arena, name), ordinary);
    for (int64_t c = 0; c < peaks->channels; c++)
        if (peaks->largest[c] > ordinary)
            kiln_set_range(ranges, channel_name(arena, name, c), peaks->largest[c]);
}

kiln_balance kiln_balance_of(kiln_arena *arena, const kiln_ranges *ranges,
                             const kiln_node *product) {
    const kiln_value *w = product->in[1];
    const char *name = kiln_calibrated_name(product->in[0]);
    int64_t channels = name ? kiln_channels_to_balance(product) : 0;
    double ordinary = channels ? kiln_range_named(ranges, others_name(arena, name)) : 0;
    if (ordinary <= 0) return (kiln_balance){0};

    double most = kiln_dtype_highest(w->dtype) / 2 / fmax(kiln_largest_magnitude(w), 1);
    kiln_balance balance = {KILN_NEW(arena, float, (size_t)channels)};
    for (int64_t c = 0; c < channels; c++) {
        double peak = fmax(ordinary, kiln_range_named(ranges, channel_name(arena, name, c)));
        balance.divisors[c] = (float)fmax(1, fmin(most, pow(peak / ordinary, moved_share)));
        balance.range = fmax(balance.range, peak / balance.divisors[c]);
    }
    return balance;
}
