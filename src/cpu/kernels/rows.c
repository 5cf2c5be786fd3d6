/* Reductions and softmax. */
#include "cpu/kernels/functions.h"

/* A long run is summed in pieces, so that rounding errors grow slowly. */
enum { CHAINS = 4, PIECE = 256 };

/* Beside the kiln_combine values. */
enum { SQUARES = KILN_COMBINE_REPLACE + 1 };

INLINE vec identity(int kind) {
    return splat(kind == KILN_COMBINE_PRODUCT ? 1
                 : kind == KILN_COMBINE_MIN   ? INFINITY
                 : kind == KILN_COMBINE_MAX   ? -INFINITY
                                              : 0);
}

INLINE vec join(int kind, vec a, vec b) {
    return kind == KILN_COMBINE_PRODUCT ? a * b
           : kind == KILN_COMBINE_MIN   ? minimum(a, b)
           : kind == KILN_COMBINE_MAX   ? maximum(a, b)
                                        : a + b;
}

INLINE vec take(int kind, vec so_far, vec x, vec center) {
    return kind == SQUARES ? multiply_add(x - center, x - center, so_far) : join(kind, so_far, x);
}

/* Every lane gets the result. */
INLINE vec join_lanes(int kind, vec x) {
    UNROLLED (int span = 1; span < LANES; span *= 2) x = join(kind, zip_low(x, x), zip_high(x, x));
    return x;
}

INLINE float along_as(int kind, const float *x, int64_t count, vec center) {
    vec total = identity(kind);
    int64_t at = 0;
    const int64_t stride = (int64_t)CHAINS * LANES;
    while (at + stride <= count) {
        vec chain[CHAINS] = {identity(kind), identity(kind), identity(kind), identity(kind)};
        for (int64_t end = kiln_min(count, at + PIECE * stride); at + stride <= end; at += stride)
            UNROLLED (int64_t c = 0; c < CHAINS; c++)
                chain[c] = take(kind, chain[c], load(x + at + c * LANES), center);
        vec piece = join(kind, join(kind, chain[0], chain[1]), join(kind, chain[2], chain[3]));
        total = join(kind, total, piece);
    }
    EACH_VECTOR(count - at,
                total = keep_some(take(kind, total, load_some(x + at + i, n), center), n, total));
    return join_lanes(kind, total)[0];
}

static float along(kiln_combine combine, const float *x, int64_t count, const float *center) {
    if (center) return along_as(SQUARES, x, count, splat(*center));
    switch (combine) {
    case KILN_COMBINE_PRODUCT: return along_as(KILN_COMBINE_PRODUCT, x, count, splat(0));
    case KILN_COMBINE_MIN: return along_as(KILN_COMBINE_MIN, x, count, splat(0));
    case KILN_COMBINE_MAX: return along_as(KILN_COMBINE_MAX, x, count, splat(0));
    default: return along_as(KILN_COMBINE_SUM, x, count, splat(0));
    }
}

typedef struct {
    const float *x, *center;
    int64_t count, pitch;
    float *out;
} columns_job;

/* `vectors` vectors of columns from `first` on, each of n lanes. */
INLINE void down_columns(int kind, const columns_job *job, int64_t first, int vectors, int64_t n) {
    vec total[CHAINS], piece[CHAINS], center[CHAINS];
    UNROLLED (int64_t v = 0; v < vectors; v++) {
        total[v] = identity(kind);
        center[v] = kind == SQUARES ? load_some(job->center + first + v * LANES, n) : splat(0);
    }
    for (int64_t row = 0; row < job->count;) {
        UNROLLED (int v = 0; v < vectors; v++) piece[v] = identity(kind);
        for (int64_t end = kiln_min(job->count, row + PIECE); row < end; row++)
            UNROLLED (int64_t v = 0; v < vectors; v++) {
                vec x = load_some(job->x + row * job->pitch + first + v * LANES, n);
                piece[v] = take(kind, piece[v], x, center[v]);
            }
        UNROLLED (int v = 0; v < vectors; v++) total[v] = join(kind, total[v], piece[v]);
    }
    UNROLLED (int64_t v = 0; v < vectors; v++)
        store_some(job->out + first + v * LANES, n, total[v]);
}

INLINE void across_as(int kind, const columns_job *job, int64_t columns) {
    int64_t first = 0;
    for (; first + (int64_t)CHAINS * LANES <= columns; first += (int64_t)CHAINS * LANES)
        down_columns(kind, job, first, CHAINS, LANES);
    for (; first + (int64_t)2 * LANES <= columns; first += (int64_t)2 * LANES)
        down_columns(kind, job, first, 2, LANES);
    EACH_VECTOR(columns - first, down_columns(kind, job, first + i, 1, n));
}

static void across(kiln_combine combine, const float *x, int64_t count, int64_t pitch,
                   int64_t columns, const float *center, float *out) {
    const columns_job job = {x, center, count, pitch, out};
    switch (center ? SQUARES : (int)combine) {
    case SQUARES: across_as(SQUARES, &job, columns); break;
    case KILN_COMBINE_PRODUCT: across_as(KILN_COMBINE_PRODUCT, &job, columns); break;
    case KILN_COMBINE_MIN: across_as(KILN_COMBINE_MIN, &job, columns); break;
    case KILN_COMBINE_MAX: across_as(KILN_COMBINE_MAX, &job, columns); break;
    default: across_as(KILN_COMBINE_SUM, &job, columns); break;
    }
}

/* NaN need not be seen here: it spoils the sum of exponentials anyway. */
INLINE vec largest_lane(vec x) {
    UNROLLED (int span = 1; span < LANES; span *= 2) x = at_least(zip_low(x, x), zip_high(x, x));
    return x;
}

/* to = exp(from - shift); returns their sum in every lane. */
INLINE vec exponentiate(float *to, const float *from, int64_t count, vec shift) {
    vec total = splat(0);
    EACH_VECTOR(count, {
        vec e = keep_some(exp_flushed(load_some(from + i, n) - shift), n, splat(0));
        store_some(to + i, n, e);
        total += e;
    });
    return join_lanes(KILN_COMBINE_SUM, total);
}

static void scale(float *to, const float *from, int64_t count, float factor) {
    EACH_VECTOR(count, store_some(to + i, n, load_some(from + i, n) * factor));
}

static void softmax(float *to, const float *from, int64_t count, bool logarithm) {
    vec top = splat(-INFINITY);
    EACH_VECTOR(count, top = at_least(top, keep_some(load_some(from + i, n), n, top)));
    top = largest_lane(top);
    vec total = exponentiate(to, from, count, top);
    if (!logarithm) {
        EACH_VECTOR(count, store_some(to + i, n, load_some(to + i, n) / total));
        return;
    }
    vec log_total = vec_log(total);
    EACH_VECTOR(count, store_some(to + i, n, load_some(from + i, n) - top - log_total));
}

INLINE void softmax_down(float *to, int64_t to_pitch, const float *from, int64_t pitch,
                         int64_t count, int64_t n, bool logarithm) {
    vec top = splat(-INFINITY), total = splat(0);
    for (int64_t i = 0; i < count; i++) top = at_least(top, load_some(from + i * pitch, n));
    for (int64_t i = 0; i < count; i++) {
        vec shifted = load_some(from + i * pitch, n) - top, e = exp_flushed(shifted);
        store_some(to + i * to_pitch, n, logarithm ? shifted : e);
        total += e;
    }
    if (logarithm) total = vec_log(total);
    for (int64_t i = 0; i < count; i++, to += to_pitch)
        store_some(to, n, logarithm ? load_some(to, n) - total : load_some(to, n) / total);
}

static void softmax_across(float *to, int64_t to_pitch, const float *from, int64_t pitch,
                           int64_t count, int64_t columns, bool logarithm) {
    EACH_VECTOR(columns, softmax_down(to + i, to_pitch, from + i, pitch, count, n, logarithm));
}

static void normalize(const kiln_row_norm *norm, float *to, const float *from) {
    const int64_t count = norm->count;
    const float *gain = norm->gain, *bias = norm->bias;
    const float mean =
        norm->centered ? along(KILN_COMBINE_SUM, from, count, NULL) / (float)count : 0;
    const float variance = along(KILN_COMBINE_SUM, from, count, &mean) / (float)count;
    const float factor = 1 / sqrtf(variance + norm->epsilon);
    EACH_VECTOR(count, {
        vec y = (load_some(from + i, n) - mean) * factor;
        if (gain) y *= load_some(gain + i, n);
        if (bias) y += load_some(bias + i, n);
        store_some(to + i, n, y);
    });
}

static void weigh_vector(const kiln_weighing *given, int64_t column) {
    const kiln_weighing w = *given;
    float *scores = w.scores + column, *sums = w.sums + column;
    for (int64_t key = kiln_max(0, column + w.diagonal + 1); key < w.keys; key++) {
        ivec hidden = lane_numbers() < (int32_t)(key - column - w.diagonal);
        store(scores + key * w.pitch,
              choose(hidden, splat(-INFINITY), load(scores + key * w.pitch)));
    }
    vec before = load(w.largest + column), top = before, other = before;
    for (int64_t key = 0; key < w.keys; key += 2) {
        top = at_least(top, load(scores + key * w.pitch));
        other = at_least(other, load(scores + kiln_min(key + 1, w.keys - 1) * w.pitch));
    }
    top = at_least(top, other);
    vec shift = choose(top == -INFINITY, splat(0), top), total = splat(0);
    for (int64_t key = 0; key < w.keys; key++, scores += w.pitch) {
        vec weight = exp_flushed(load(scores) - shift);
        store(scores, weight);
        total += weight;
    }
    vec shrink = exp_flushed(before - shift);
    for (int64_t row = 0; row < w.sum_rows; row++, sums += w.pitch)
        store(sums, load(sums) * shrink);
    store(w.largest + column, top);
    store(w.total + column, multiply_add(load(w.total + column), shrink, total));
}

static void weigh(const kiln_weighing *step) {
    for (int64_t column = 0; column < step->columns; column += LANES) weigh_vector(step, column);
}

static void divide_columns(float *x, int64_t pitch, int64_t rows, int64_t columns,
                           const float *total, float otherwise) {
    for (int64_t column = 0; column < columns; column += LANES) {
        vec divisor = load(total + column), factor = 1 / divisor;
        for (float *at = x + column; at < x + column + rows * pitch; at += pitch)
            store(at, choose(divisor == 0, splat(otherwise), load(at) * factor));
    }
}

const kiln_row_kernels FOR_ISA(kiln_row) = {along,     across, softmax,        softmax_across,
                                            normalize, weigh,  divide_columns, scale};
