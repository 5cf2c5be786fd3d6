#include "quantize/moments.h"

#include "base/dtype.h"
#include "quantize/channels.h"

#include <math.h>
#include <stdlib.h>

/* A moment is written as its mean and deviation in BF16, which is eight hexadecimal digits. */
enum { LANES = 8, DIGITS = 8 };

static int channel_axis(const kiln_node *product) {
    return product->op == KILN_OP_CONV ? 1 : product->in[0]->shape.rank - 1;
}

static int64_t channels_of(const kiln_node *product) {
    kiln_dim size = product->in[0]->shape.dim[channel_axis(product)];
    return kiln_dim_is_constant(size) ? kiln_dim_usual(size) : 0;
}

kiln_moment_sums kiln_moments_begin(kiln_arena *arena, const kiln_node *product) {
    int64_t channels = channels_of(product);
    return (kiln_moment_sums){channel_axis(product), channels, 0,
                              KILN_NEW(arena, double, (size_t)channels),
                              KILN_NEW(arena, double, (size_t)channels)};
}

/* `x` has room for a whole number of lanes. */
static void add_to_one(float *x, int64_t count, double *sum, double *square) {
    float sums[LANES] = {0}, squares[LANES] = {0};
    while (count % LANES) x[count++] = 0;
    for (; count; count -= LANES, x += LANES)
        for (int i = 0; i < LANES; i++) sums[i] += x[i], squares[i] += x[i] * x[i];
    for (int i = 0; i < LANES; i++) *sum += sums[i], *square += squares[i];
}

static void add_chunk(void *user, kiln_channel_chunk *chunk) {
    const kiln_moment_sums *m = user;
    double *sums = m->sums + chunk->channel, *squares = m->squares + chunk->channel;
    if (chunk->is_one_channel)
        add_to_one(chunk->x, chunk->count, sums, squares);
    else
        for (int64_t i = 0; i < chunk->count; i++)
            sums[i] += chunk->x[i], squares[i] += (double)chunk->x[i] * chunk->x[i];
}

void kiln_moments_add(kiln_moment_sums *m, const kiln_tensor *tensor) {
    m->rows += kiln_visit_channels(tensor, m->axis, m->channels, add_chunk, m);
}

void kiln_record_moments(kiln_ranges *ranges, const char *name, const kiln_moment_sums *m) {
    if (!m->rows) return;
    kiln_text text = {.arena = ranges->by_name.arena};
    for (int64_t c = 0; c < m->channels; c++) {
        double mean = m->sums[c] / (double)m->rows;
        double variance = m->squares[c] / (double)m->rows - mean * mean;
        uint16_t pair[2];
        kiln_store_float(KILN_BFLOAT16, pair, 0, mean);
        kiln_store_float(KILN_BFLOAT16, pair, 1, sqrt(fmax(variance, 0)));
        kiln_append(&text, "%04x%04x", pair[0], pair[1]);
    }
    kiln_set_moments(ranges, name, text.data);
}

kiln_moment *kiln_moments_of(kiln_arena *arena, const kiln_ranges *ranges,
                             const kiln_node *product) {
    const char *text = kiln_moments_named(ranges, kiln_calibrated_name(product->in[0]));
    size_t channels = (size_t)channels_of(product);
    if (!text || !channels || strlen(text) != DIGITS * channels) return NULL;
    kiln_moment *moments = KILN_NEW(arena, kiln_moment, channels);
    for (size_t c = 0; c < channels; c++) {
        char digits[DIGITS + 1] = {0};
        unsigned long bits = strtoul(memcpy(digits, text + DIGITS * c, DIGITS), NULL, 16);
        uint16_t pair[2] = {(uint16_t)(bits >> 16), (uint16_t)bits};
        moments[c] = (kiln_moment){(float)kiln_load_float(KILN_BFLOAT16, pair, 0),
                                   (float)kiln_load_float(KILN_BFLOAT16, pair, 1)};
    }
    return moments;
}
