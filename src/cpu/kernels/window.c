/* Depthwise convolution and pooling: a few neighbouring pixels at a time, one vector of channels
 * each. The common windows are unrolled, so that each input is loaded once for all its taps. */
#include "cpu/kernels/vector.h"

enum { PIXELS = 8, MOST_UNROLLED_TAPS = 7 };

typedef enum { WEIGHTED, SUMMED, LARGEST } window_kind;

/* What is fixed in one copy of the loops. `taps` is 0 where the window is not unrolled. */
typedef struct {
    window_kind kind;
    int taps, stride;
    bool in_bytes, in_bfloats;
} window_form;

INLINE int64_t element_bytes(window_form form) {
    return form.in_bytes ? 1 : form.in_bfloats ? 2 : 4;
}

/* A byte is put in the lowest bits of 2^23, which converts either kind by the same two steps. FP32
 * sums their products exactly, and in fewer instructions than integers would. */
INLINE vec load_input(const kiln_window_row *w, window_form form, const char *at, int64_t n) {
    if (form.in_bfloats) return load_bfloats(at, n);
    if (!form.in_bytes) return load_some(at, n);
    const ivec zero = (ivec)splat(w->dtype == KILN_INT8 ? 0x1p23F + 128 : 0x1p23F);
    return (vec)(load_bytes(at, n, false) ^ zero) - (vec)zero;
}

INLINE vec take(window_form form, vec sum, vec x, vec weight) {
    return form.kind == WEIGHTED ? multiply_add(x, weight, sum)
           : form.kind == SUMMED ? sum + x
           : form.in_bytes       ? at_least(sum, x)
                                 : maximum(sum, x);
}

INLINE bool is_inside(const kiln_window_row *w, int64_t column) {
    return (uint64_t)column < (uint64_t)w->width;
}

INLINE void take_unrolled_row(const kiln_window_row *w, window_form form, bool at_edge,
                              const char *input, const float *weights, int64_t column, int64_t n,
                              vec *sum) {
    vec weight[MOST_UNROLLED_TAPS];
    UNROLLED (int tap = 0; tap < form.taps; tap++) weight[tap] = load(weights + tap * w->tap_pitch);
    const int64_t pitch = w->pixel_pitch * element_bytes(form);
    const char *at = input + column * pitch;
    UNROLLED (int x = 0; x < (PIXELS - 1) * form.stride + form.taps; x++) {
        if (!at_edge || is_inside(w, column + x)) {
            vec value = in_register(load_input(w, form, at, n));
            UNROLLED (int pixel = 0; pixel < PIXELS; pixel++) {
                int tap = x - pixel * form.stride;
                if (tap >= 0 && tap < form.taps)
                    sum[pixel] = multiply_add(value, weight[tap], sum[pixel]);
            }
        }
        STEP_POINTER(at, pitch);
    }
}

INLINE void take_any_row(const kiln_window_row *w, window_form form, bool at_edge,
                         const char *input, const float *weights, int64_t column, int64_t n,
                         vec *sum) {
    const int64_t pitch = w->pixel_pitch * element_bytes(form);
    for (int64_t tap = 0; tap < w->taps; tap++) {
        vec weight = form.kind == WEIGHTED ? load(weights + tap * w->tap_pitch) : splat(0);
        int64_t x = column + tap * w->dilation;
        UNROLLED (int pixel = 0; pixel < PIXELS; pixel++, x += w->stride)
            if (!at_edge || is_inside(w, x))
                sum[pixel] =
                    take(form, sum[pixel], load_input(w, form, input + x * pitch, n), weight);
    }
}

static float counted_taps(const kiln_window_row *w, int64_t column) {
    int64_t count = 0;
    for (int64_t tap = 0; tap < w->taps; tap++, column += w->dilation)
        count += column >= w->counted_from && column < w->counted_to;
    count *= w->counted_rows;
    return count ? (float)count : 1; /* a dilated window may hold nothing but padding */
}

/* Runs the statement for each pixel of a tile that the row has, with `at` moving along. */
#define EACH_PIXEL(at, pitch, ...)                                                                 \
    UNROLLED (int pixel = 0; pixel < PIXELS; pixel++, (at) += (pitch)) {                           \
        if (at_edge && first + pixel >= w->pixels) break;                                          \
        __VA_ARGS__;                                                                               \
    }

INLINE void finish_tile(const kiln_window_row *w, bool at_edge, int64_t first, int64_t channel,
                        int64_t n, vec *sum) {
    const kiln_finish *f = &w->finish;
    if (f->residual) {
        const float *at = f->residual + first * f->residual_pitch + channel;
        EACH_PIXEL(at, f->residual_pitch, sum[pixel] += load_some(at, n))
    }
    float *at = f->out + first * f->out_pitch + channel;
    const vec low = splat(f->low), high = splat(f->high);
    if (!f->clamps)
        EACH_PIXEL(at, f->out_pitch, store_some(at, n, sum[pixel]))
    else if (f->high == INFINITY)
        EACH_PIXEL(at, f->out_pitch, store_some(at, n, at_least(sum[pixel], low)))
    else
        EACH_PIXEL(at, f->out_pitch, store_some(at, n, at_most(at_least(sum[pixel], low), high)))
}

INLINE void slide_tile(const kiln_window_row *w, window_form form, bool at_edge, int64_t first,
                       int64_t channel, int64_t n, const float *counts) {
    int64_t column = w->first_column + first * w->stride;
    vec sum[PIXELS];
    const float lowest = !form.in_bytes ? -INFINITY : w->dtype == KILN_INT8 ? -128 : 0;
    vec start = form.kind == LARGEST ? splat(lowest) : load_bias(&w->finish, channel, n);
    UNROLLED (int pixel = 0; pixel < PIXELS; pixel++) sum[pixel] = start;
    /* An unrolled window has one plane. */
    for (int64_t z = 0; z < (form.taps ? 1 : w->outer[0].count); z++)
        for (int64_t y = 0; y < w->outer[1].count; y++) {
            int64_t at = z * w->outer[0].input_pitch + y * w->outer[1].input_pitch + channel;
            const char *input = w->input + at * element_bytes(form);
            int64_t tap = z * w->outer[0].weight_pitch + y * w->outer[1].weight_pitch;
            const float *weights = form.kind == WEIGHTED ? w->weights + tap + channel : NULL;
            if (form.taps)
                take_unrolled_row(w, form, at_edge, input, weights, column, n, sum);
            else
                take_any_row(w, form, at_edge, input, weights, column, n, sum);
        }
    if (form.kind == SUMMED && w->combine == KILN_COMBINE_MEAN)
        UNROLLED (int pixel = 0; pixel < PIXELS; pixel++) sum[pixel] /= counts[pixel];
    if (form.in_bytes)
        UNROLLED (int pixel = 0; pixel < PIXELS; pixel++) sum[pixel] = (vec)to_int(sum[pixel]);
    finish_tile(w, at_edge, first, channel, n, sum);
}

INLINE void slide(const kiln_window_row *given, window_form form) {
    const kiln_window_row w = *given;
    int64_t reach = (PIXELS - 1) * w.stride + (w.taps - 1) * w.dilation;
    for (int64_t first = 0; first < w.pixels; first += PIXELS) {
        int64_t column = w.first_column + first * w.stride, channel = 0;
        fetch_wanted(&w.finish, first, kiln_min(PIXELS, w.pixels - first), w.channels);
        float counts[PIXELS];
        for (int pixel = 0; form.kind == SUMMED && pixel < PIXELS; pixel++)
            counts[pixel] = counted_taps(&w, column + pixel * w.stride);
        if (column >= 0 && column + reach < w.width && first + PIXELS <= w.pixels)
            for (; channel + LANES <= w.channels; channel += LANES)
                slide_tile(&w, form, false, first, channel, LANES, counts);
        for (; channel + LANES <= w.channels; channel += LANES)
            slide_tile(&w, form, true, first, channel, LANES, counts);
        /* Part of a vector of bytes is too long a load to repeat for every tap. */
        const window_form last = {form.kind, element_bytes(form) < 4 ? 0 : form.taps, form.stride,
                                  form.in_bytes, form.in_bfloats};
        if (channel < w.channels)
            slide_tile(&w, last, true, first, channel, (w.channels - channel) % LANES, counts);
    }
}

#define SLIDER(name, ...)                                                                          \
    static __attribute__((noinline)) void name(const kiln_window_row *w) {                         \
        slide(w, (window_form){__VA_ARGS__});                                                      \
    }
/* Processors that get the portable set are too rare for so much code. */
#if defined(KILN_AVX512) || defined(KILN_AVX2) || defined(KILN_NEON)
#define HAS_UNROLLED_WINDOWS
SLIDER(weigh_3_by_1, WEIGHTED, 3, 1)
SLIDER(weigh_3_by_2, WEIGHTED, 3, 2)
SLIDER(weigh_5_by_1, WEIGHTED, 5, 1)
SLIDER(weigh_5_by_2, WEIGHTED, 5, 2)
SLIDER(weigh_7_by_1, WEIGHTED, 7, 1)
SLIDER(bytes_3_by_1, WEIGHTED, 3, 1, true)
SLIDER(bytes_3_by_2, WEIGHTED, 3, 2, true)
SLIDER(bytes_5_by_1, WEIGHTED, 5, 1, true)
#endif
SLIDER(weigh_any, WEIGHTED)
SLIDER(bytes_any, WEIGHTED, .in_bytes = true)
#ifdef KILN_AVX512
SLIDER(bfloats_3_by_1, WEIGHTED, 3, 1, false, true)
SLIDER(bfloats_3_by_2, WEIGHTED, 3, 2, false, true)
SLIDER(bfloats_5_by_1, WEIGHTED, 5, 1, false, true)
SLIDER(bfloats_5_by_2, WEIGHTED, 5, 2, false, true)
SLIDER(bfloats_7_by_1, WEIGHTED, 7, 1, false, true)
#endif
SLIDER(bfloats_any, WEIGHTED, .in_bfloats = true)
SLIDER(sum_bfloats, SUMMED, .in_bfloats = true)
SLIDER(largest_bfloats, LARGEST, .in_bfloats = true)
SLIDER(largest_bytes, LARGEST, .in_bytes = true)
SLIDER(sum_any, SUMMED)
SLIDER(largest_any, LARGEST)

typedef void slider(const kiln_window_row *w);

/* For one type of input. Unrolled windows are listed by their taps and stride. */
typedef struct {
    slider *sum, *largest, *any, *unrolled[MOST_UNROLLED_TAPS + 1][3];
} sliders;

// clang-format off
#ifdef HAS_UNROLLED_WINDOWS
static const sliders of_floats = {sum_any, largest_any, weigh_any, {
    [3] = {NULL, weigh_3_by_1, weigh_3_by_2},
    [5] = {NULL, weigh_5_by_1, weigh_5_by_2},
    [7] = {NULL, weigh_7_by_1}}};
static const sliders of_bytes = {NULL, largest_bytes, bytes_any, {
    [3] = {NULL, bytes_3_by_1, bytes_3_by_2},
    [5] = {NULL, bytes_5_by_1}}};
#else
static const sliders of_floats = {sum_any, largest_any, weigh_any};
static const sliders of_bytes = {NULL, largest_bytes, bytes_any};
#endif
#ifdef KILN_AVX512
static const sliders of_bfloats = {sum_bfloats, largest_bfloats, bfloats_any, {
    [3] = {NULL, bfloats_3_by_1, bfloats_3_by_2},
    [5] = {NULL, bfloats_5_by_1, bfloats_5_by_2},
    [7] = {NULL, bfloats_7_by_1}}};
#else
static const sliders of_bfloats = {sum_bfloats, largest_bfloats, bfloats_any};
#endif
// clang-format on

static void slide_row(const kiln_window_row *w) {
    const sliders *own = w->dtype == KILN_FLOAT32    ? &of_floats
                         : w->dtype == KILN_BFLOAT16 ? &of_bfloats
                                                     : &of_bytes;
    if (!w->weights)
        (w->combine == KILN_COMBINE_MAX ? own->largest : own->sum)(w);
    else if (w->outer[0].count == 1 && w->dilation == 1 && w->taps <= MOST_UNROLLED_TAPS &&
             w->stride <= 2 && own->unrolled[w->taps][w->stride])
        own->unrolled[w->taps][w->stride](w);
    else
        own->any(w);
}

/* All the weights stay in registers along the row. Each column ends one pixel's sum, continues the
 * next, and begins a third. */
INLINE void walk_vector(const kiln_window_row *w, int lines, int64_t channel) {
    enum { TAPS = KILN_WALKED_TAPS, STORES_AHEAD = 6 };
    const kiln_finish *f = &w->finish;
    const vec bias = load_bias(f, channel, LANES), low = splat(f->low), high = splat(f->high);
    vec weight[TAPS][TAPS], sum[TAPS] = {bias, bias, bias};
    UNROLLED (int y = 0; y < lines; y++)
        UNROLLED (int x = 0; x < TAPS; x++)
            weight[y][x] =
                load(w->weights + y * w->outer[1].weight_pitch + x * w->tap_pitch + channel);
    const int64_t pitch = w->pixel_pitch, line_pitch = w->outer[1].input_pitch,
                  out_pitch = f->out_pitch;
    const float *at = (const float *)w->input + channel + w->first_column * pitch;
    float *out = f->out + channel;
    const int64_t first_done = w->first_column + TAPS - 1, end = first_done + w->pixels;
    const uint64_t width = (uint64_t)w->width;
    const bool has_ceiling = f->high < INFINITY;
    for (int64_t column = w->first_column; column < end; column++, at += pitch) {
        sum[2] = sum[1], sum[1] = sum[0], sum[0] = bias;
        if ((uint64_t)column < width)
            UNROLLED (int y = 0; y < lines; y++) {
                const vec value = in_register(load(at + y * line_pitch));
                UNROLLED (int x = 0; x < TAPS; x++)
                    sum[x] = multiply_add(value, weight[y][x], sum[x]);
            }
        __builtin_prefetch(out + STORES_AHEAD * out_pitch, 1);
        if (column < first_done) continue;
        const vec result = at_least(sum[2], low);
        store(out, has_ceiling ? at_most(result, high) : result);
        out += out_pitch;
    }
}

static void walk_row(const kiln_window_row *w) {
    const int64_t lines = w->outer[1].count;
    if (w->outer[0].count != 1 || lines < 2 || lines > KILN_WALKED_TAPS || w->finish.residual) {
        slide_row(w);
        return;
    }
    for (int64_t channel = 0; channel < w->channels; channel += LANES)
        if (lines == KILN_WALKED_TAPS)
            walk_vector(w, KILN_WALKED_TAPS, channel);
        else
            walk_vector(w, 2, channel);
}

const kiln_window_kernels FOR_ISA(kiln_window) = {slide_row, walk_row};
