/* Reductions, softmax and the products of single rows. */
#include "cpu/kernels/functions.h"

/* A long run is summed in pieces, so that rounding errors grow slowly. */
enum { CHAINS = 4, PIECE = 256 };
enum { ROWS_AT_ONCE = 8 };

/* More kinds. LARGEST may miss a NaN, which spoils a softmax anyway. */
enum { SQUARES = KILN_COMBINE_WORDS + 1, LARGEST };

INLINE vec identity(int kind) {
    return splat(kind == KILN_COMBINE_PRODUCT                  ? 1
                 : kind == KILN_COMBINE_MIN                    ? INFINITY
                 : kind == KILN_COMBINE_MAX || kind == LARGEST ? -INFINITY
                                                               : 0);
}

INLINE vec join(int kind, vec a, vec b) {
    return kind == KILN_COMBINE_PRODUCT ? a * b
           : kind == KILN_COMBINE_MIN   ? minimum(a, b)
           : kind == KILN_COMBINE_MAX   ? maximum(a, b)
           : kind == LARGEST            ? at_least(a, b)
           : kind == KILN_COMBINE_WORDS ? (vec)((uvec)a + (uvec)b)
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

/* Lane i gets the result for v[i], with the same roundings. Spoils `v`. */
INLINE vec join_each(int kind, vec *v) {
    UNROLLED (int half = LANES / 2; half > 0; half /= 2)
        UNROLLED (int i = 0; i < half; i++)
            v[i] = join(kind, zip_low(v[i], v[i + half]), zip_high(v[i], v[i + half]));
    return v[0];
}

/* A run's result, with its lanes not yet joined. */
INLINE vec lanes_along(int kind, const float *x, int64_t count, vec center) {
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
    return total;
}

/* Runs the statement with `kind` as a constant. */
#define FOR_KIND(combine, center, ...)                                                             \
    switch ((center) ? SQUARES : (int)(combine)) {                                                 \
        CASE_KIND(case SQUARES, SQUARES, __VA_ARGS__)                                              \
        CASE_KIND(case KILN_COMBINE_PRODUCT, KILN_COMBINE_PRODUCT, __VA_ARGS__)                    \
        CASE_KIND(case KILN_COMBINE_MIN, KILN_COMBINE_MIN, __VA_ARGS__)                            \
        CASE_KIND(case KILN_COMBINE_MAX, KILN_COMBINE_MAX, __VA_ARGS__)                            \
        CASE_KIND(case KILN_COMBINE_WORDS, KILN_COMBINE_WORDS, __VA_ARGS__)                        \
        CASE_KIND(default, KILN_COMBINE_SUM, __VA_ARGS__)                                          \
    }
#define CASE_KIND(label, value, ...)                                                               \
    label : {                                                                                      \
        const int kind = value;                                                                    \
        __VA_ARGS__;                                                                               \
    } break;

static float along(kiln_combine combine, const float *x, int64_t count, const float *center) {
    vec result;
    FOR_KIND(combine, center,
             result = join_lanes(kind, lanes_along(kind, x, count, splat(center ? *center : 0))))
    return result[0];
}

/* Up to LANES rows share the work of joining their lanes, which is most of a short row's. */
INLINE vec along_each(int kind, const float *x, int64_t count, int64_t pitch, int64_t rows,
                      const float *center) {
    vec totals[LANES];
    for (int64_t row = 0; row < LANES; row++)
        totals[row] = row < rows ? lanes_along(kind, x + row * pitch, count,
                                               splat(kind == SQUARES ? center[row] : 0))
                                 : splat(0);
    return join_each(kind, totals);
}

static void along_rows(kiln_combine combine, const float *x, int64_t count, int64_t pitch,
                       int64_t rows, const float *center, float *out) {
    FOR_KIND(
        combine, center, for (int64_t row = 0; row < rows; row += LANES) {
            int64_t n = kiln_min(rows - row, LANES);
            store_some(
                out + row, n,
                along_each(kind, x + row * pitch, count, pitch, n, center ? center + row : NULL));
        })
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
    FOR_KIND(combine, center, across_as(kind, &job, columns))
}

/* to = exp(from - shift); returns their sum, with its lanes not yet joined. */
INLINE vec exponentials(float *to, const float *from, int64_t count, float shift) {
    vec total = splat(0);
    EACH_VECTOR(count, {
        vec e = keep_some(exp_flushed(load_some(from + i, n) - shift), n, splat(0));
        store_some(to + i, n, e);
        total += e;
    });
    return total;
}

static float exponentiate(float *x, int64_t count, float shift) {
    return join_lanes(KILN_COMBINE_SUM, exponentials(x, x, count, shift))[0];
}

static void scale(float *to, const float *from, int64_t count, float factor) {
    EACH_VECTOR(count, store_some(to + i, n, load_some(from + i, n) * factor));
}

static void softmax_rows(float *to, int64_t to_pitch, const float *from, int64_t pitch,
                         int64_t count, int64_t rows, bool logarithm) {
    for (; rows > 0; rows -= LANES) {
        const int64_t some = kiln_min(rows, LANES);
        const vec tops = along_each(LARGEST, from, count, pitch, some, NULL);
        vec totals[LANES];
        for (int64_t row = 0; row < LANES; row++)
            totals[row] =
                row < some ? exponentials(to + row * to_pitch, from + row * pitch, count, tops[row])
                           : splat(1);
        const vec total = join_each(KILN_COMBINE_SUM, totals);
        const vec last = logarithm ? vec_log(total) : 1 / total;
        for (int64_t row = 0; row < some; row++, to += to_pitch, from += pitch) {
            const float top = tops[row], own = last[row];
            if (logarithm)
                EACH_VECTOR(count, store_some(to + i, n, load_some(from + i, n) - top - own));
            else
                EACH_VECTOR(count, store_some(to + i, n, load_some(to + i, n) * own));
        }
    }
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

/* For `count` columns that are contiguous runs. */
INLINE vec dot_products(const kiln_row_product *p, const float *columns, int64_t count) {
    vec sums[LANES];
    UNROLLED (int c = 0; c < LANES; c++) sums[c] = splat(0);
    EACH_VECTOR(p->depth, {
        const vec x = load_some(p->x + i, n);
        const float *at = columns + i;
        UNROLLED (int c = 0; c < LANES; c++, at += p->column_stride)
            if (c < count) sums[c] = multiply_add(x, load_some(at, n), sums[c]);
    });
    return join_each(KILN_COMBINE_SUM, sums);
}

INLINE void add_rows(const kiln_row_product *p, int64_t first, int count) {
    vec x[ROWS_AT_ONCE];
    UNROLLED (int r = 0; r < count; r++) x[r] = splat(p->x[first + r]);
    EACH_VECTOR(p->columns, {
        const float *at = p->matrix + first * p->depth_stride + i;
        vec sum = splat(0);
        UNROLLED (int r = 0; r < count; r++, at += p->depth_stride)
            sum = multiply_add(x[r], load_some(at, n), sum);
        store_some(p->out + i, n, load_some(p->out + i, n) + sum);
    });
}

static void add_product(const kiln_row_product *given) {
    const kiln_row_product p = *given;
    if (p.depth_stride == 1) {
        EACH_VECTOR(p.columns, {
            vec sums = dot_products(&p, p.matrix + i * p.column_stride, n);
            store_some(p.out + i, n, load_some(p.out + i, n) + sums);
        });
        return;
    }
    int64_t row = 0;
    for (; row + ROWS_AT_ONCE <= p.depth; row += ROWS_AT_ONCE) add_rows(&p, row, ROWS_AT_ONCE);
    for (; row < p.depth; row++) add_rows(&p, row, 1);
}

static void accumulate(double *totals, const float *x, float *out, int64_t count) {
    typedef double wide_vec __attribute__((vector_size(2 * sizeof(vec))));
    int64_t i = 0;
    for (wide_vec sums; i + LANES <= count; i += LANES) {
        memcpy(&sums, totals + i, sizeof sums);
        sums += __builtin_convertvector(load(x + i), wide_vec);
        memcpy(totals + i, &sums, sizeof sums);
        store(out + i, __builtin_convertvector(sums, vec));
    }
    for (; i < count; i++) out[i] = (float)(totals[i] += x[i]);
}

const kiln_row_kernels FOR_ISA(kiln_row) = {
    along, along_rows,     across, softmax_rows, softmax_across, normalize,
    weigh, divide_columns, scale,  exponentiate, add_product,    accumulate};
