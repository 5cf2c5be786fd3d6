#include "quantize/filter_scales.h"

#include "base/dtype.h"
#include "base/numbers.h"
#include "base/os.h"
#include "passes/match.h"

#include <math.h>

enum {
    WIDEST_FP8_SPREAD = 64,
    TRIED = 16,
    PLAIN = 8 /* the one of them that gives 127 */,
    TASK_FILTERS = 32
};

/* The scales that are tried put a filter's largest weight at codes this far apart, about 127. */
static const double code_step = 0.25;
/* A squared shift counts this many times as much as noise, which later sums thin out. */
static const float shift_weight = 4;

typedef struct {
    const kiln_filters *of;
    int64_t count, depth, channels; /* filters; the weights of each, and the channels it reads */
    float *scales;
} choice;

int kiln_filter_axis(const kiln_node *product) {
    return product->op == KILN_OP_CONV ? 0 : product->in[1]->shape.rank - 1;
}

float kiln_scale_for(double range, double levels) { return (float)(fmax(range, 1e-12) / levels); }

/* As FP32: a convolution's filters one after the other, and a matmul's side by side. */
static float *read_filters(kiln_arena *arena, const choice *c, int64_t first, int64_t count) {
    const kiln_value *w = c->of->weights;
    const char *from = w->constant->data;
    int64_t width = (int64_t)kiln_dtype_size(w->dtype);
    float *to = KILN_NEW(arena, float, (size_t)(count * c->depth));
    if (c->of->product->op == KILN_OP_CONV)
        kiln_convert(KILN_FLOAT32, to, w->dtype, from + first * c->depth * width, count * c->depth);
    else
        for (int64_t i = 0; i < c->depth; i++)
            kiln_convert(KILN_FLOAT32, to + i * count, w->dtype,
                         from + (i * c->count + first) * width, count);
    return to;
}

/* One filter, whose weights lie `pitch` apart. `taps` of them in turn meet each input. */
typedef struct {
    const float *weights;
    const kiln_moment *inputs;
    int64_t pitch, channels, taps;
} filter;

static float best_int8_scale(const filter *f, float largest) {
    const float whole = 0x1.8p23F; /* adding it rounds */
    float scales[TRIED], shifts[TRIED] = {0}, noises[TRIED] = {0};
    for (int k = 0; k < TRIED; k++)
        scales[k] = kiln_scale_for(largest, INT8_MAX + (k - PLAIN) * code_step);
    const float *w = f->weights;
    for (const kiln_moment *x = f->inputs; x < f->inputs + f->channels; x++)
        for (int64_t tap = 0; tap < f->taps; tap++, w += f->pitch) {
            float errors[TRIED];
#pragma GCC unroll 4
            for (int k = 0; k < TRIED; k++) {
                float exact = *w / scales[k], rounded = exact + whole;
                errors[k] = rounded - whole - exact;
            }
            if (fabsf(*w) > INT8_MAX * scales[TRIED - 1])
                for (int k = 0; k < TRIED; k++)
                    errors[k] = fminf(fmaxf(errors[k], INT8_MIN - *w / scales[k]),
                                      INT8_MAX - *w / scales[k]);
#pragma GCC unroll 4
            for (int k = 0; k < TRIED; k++) {
                float noise = errors[k] * x->deviation;
                shifts[k] += errors[k] * x->mean;
                noises[k] += noise * noise;
            }
        }
    double errors[TRIED];
    for (int k = 0; k < TRIED; k++)
        errors[k] = scales[k] * sqrt((double)shift_weight * shifts[k] * shifts[k] + noises[k]);
    int best = PLAIN;
    for (int k = 0; k < TRIED; k++)
        if (errors[k] < errors[best]) best = k;
    return scales[best];
}

static void choose_some(void *user, size_t task) {
    const choice *c = user;
    const kiln_filters *of = c->of;
    bool is_conv = of->product->op == KILN_OP_CONV;
    int64_t first = (int64_t)task * TASK_FILTERS, count = kiln_min(TASK_FILTERS, c->count - first);
    int64_t taps = c->depth / c->channels, pitch = is_conv ? 1 : count;
    int64_t in_a_group = is_conv ? c->count / of->product->attrs.conv.groups : c->count;
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    const float *weights = read_filters(arena, c, first, count);
    for (int64_t f = first; f < first + count; f++, weights += is_conv ? c->depth : 1) {
        float largest = 0;
        for (int64_t i = 0; i < c->depth; i++)
            if (fabsf(weights[i * pitch]) > largest) largest = fabsf(weights[i * pitch]);
        /* A stack of matrices has no 8-bit kernel to choose for. */
        if (of->inputs && of->dtype == KILN_INT8 && (is_conv || taps == 1)) {
            const kiln_moment *inputs = of->inputs + f / in_a_group * c->channels;
            c->scales[f] =
                best_int8_scale(&(filter){weights, inputs, pitch, c->channels, taps}, largest);
        } else {
            c->scales[f] = kiln_scale_for(largest, kiln_dtype_highest(of->dtype));
        }
    }
    kiln_arena_destroy(arena);
}

/* In FP8, filters of like size lose nothing by sharing a scale, and their epilogue is shorter. */
static void share_fp8_scale(float *scales, int64_t count) {
    float most = 0, empty = kiln_scale_for(0, kiln_dtype_highest(KILN_FLOAT8_E4M3));
    for (int64_t f = 0; f < count; f++) most = fmaxf(most, scales[f]);
    for (int64_t f = 0; f < count; f++)
        if (scales[f] > empty && scales[f] < most / WIDEST_FP8_SPREAD) return;
    for (int64_t f = 0; f < count; f++) scales[f] = most;
}

static float *choose_all(kiln_arena *arena, choice *c, int threads) {
    c->scales = KILN_NEW(arena, float, (size_t)c->count);
    kiln_parallel(threads, (size_t)kiln_ceil_div(c->count, TASK_FILTERS), choose_some, c);
    if (c->of->dtype == KILN_FLOAT8_E4M3) share_fp8_scale(c->scales, c->count);
    return c->scales;
}

kiln_value *kiln_filter_scales(kiln_builder *b, const kiln_filters *filters, kiln_map *known,
                               int threads) {
    const kiln_node *product = filters->product;
    const kiln_value *w = filters->weights;
    bool is_conv = product->op == KILN_OP_CONV;
    int axis = kiln_filter_axis(product);
    choice c = {filters, kiln_dim_usual(w->shape.dim[axis])};
    c.depth = kiln_usual_count(&w->shape) / c.count;
    c.channels = kiln_dim_usual(w->shape.dim[is_conv ? 1 : axis - 1]);

    int64_t groups = is_conv ? product->attrs.conv.groups : 1;
    size_t inputs = filters->inputs ? (size_t)(groups * c.channels) : 0;
    uint64_t key[] = {kiln_hash(w->constant->data, w->constant->size, w->dtype),
                      kiln_hash(filters->inputs, inputs * sizeof(kiln_moment), filters->dtype),
                      product->op, (uint64_t)c.count, (uint64_t)c.channels};
    void **slot = kiln_map_slot(known, key, sizeof key);
    if (!*slot) *slot = choose_all(known->arena, &c, threads);

    kiln_tensor scales = {KILN_FLOAT32, w->shape.rank, .data = *slot};
    for (int i = 0; i < scales.rank; i++) scales.shape[i] = i == axis ? c.count : 1;
    return kiln_constant(b, &scales);
}
