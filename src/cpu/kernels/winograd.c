/* Winograd's transforms. A side of four interpolates at 0, 1, -1 and infinity. One of six does so
 * at 0, A, -A, B, -B and infinity, which loses fewer bits than the customary 1 and 2. */
#include "cpu/kernels/vector.h"

enum { MOST_POINTS = 6 };
static const float A = 0.625F, B = 1.5F;

INLINE vec plus_times(vec sum, float factor, vec x) { return multiply_add(splat(factor), x, sum); }

/* The taps as a polynomial, at x and at -x. */
INLINE void evaluate_taps(int r, const vec *g, float x, float divisor, vec *point) {
    vec even = plus_times(g[0], x * x, r == 3 ? g[2] : plus_times(g[2], x * x, g[4]));
    vec odd = r == 3 ? g[1] : plus_times(g[1], x * x, g[3]);
    point[0] = plus_times(even, x, odd) / divisor;
    point[1] = plus_times(even, -x, odd) / divisor;
}

INLINE void transform_taps(int r, int side, const vec *g, vec *point) {
    const float a2 = A * A, b2 = B * B;
    point[side - 1] = g[r - 1];
    if (side == 4) {
        point[0] = -g[0];
        evaluate_taps(r, g, 1, 2, point + 1);
        return;
    }
    point[0] = g[0] / (a2 * b2);
    evaluate_taps(r, g, A, 2 * a2 * (a2 - b2), point + 1);
    evaluate_taps(r, g, B, 2 * b2 * (b2 - a2), point + 3);
}

INLINE void transform_pixels(int side, const vec *d, vec *point) {
    if (side == 4) {
        point[0] = d[2] - d[0];
        point[1] = d[2] + d[1];
        point[2] = d[2] - d[1];
        point[3] = d[3] - d[1];
        return;
    }
    float a2 = A * A, b2 = B * B;
    vec even_a = plus_times(d[4], -b2, d[2]), odd_a = plus_times(d[3], -b2, d[1]);
    vec even_b = plus_times(d[4], -a2, d[2]), odd_b = plus_times(d[3], -a2, d[1]);
    point[0] = plus_times(plus_times(d[4], -(a2 + b2), d[2]), a2 * b2, d[0]);
    point[1] = plus_times(even_a, A, odd_a);
    point[2] = plus_times(even_a, -A, odd_a);
    point[3] = plus_times(even_b, B, odd_b);
    point[4] = plus_times(even_b, -B, odd_b);
    point[5] = plus_times(plus_times(d[5], -(a2 + b2), d[3]), a2 * b2, d[1]);
}

INLINE void transform_points(int m, int side, const vec *point, vec *y) {
    vec even_a = point[1] + point[2], odd_a = point[1] - point[2];
    if (side == 4) {
        y[0] = point[0] + even_a;
        y[1] = point[3] + odd_a;
        return;
    }
    vec even_b = point[3] + point[4], odd_b = point[3] - point[4];
    y[0] = point[0] + even_a + even_b;
    y[1] = plus_times(odd_a * A, B, odd_b);
    if (m == 2) {
        y[1] += point[5];
        return;
    }
    y[2] = plus_times(even_a * (A * A), B * B, even_b);
    y[3] = plus_times(plus_times(point[5], A * A * A, odd_a), B * B * B, odd_b);
}

static void weights(int r, int side, const float *taps, float *points, int64_t pitch) {
    vec half[MOST_POINTS][MOST_POINTS], line[MOST_POINTS] = {0}, done[MOST_POINTS];
    for (int64_t x = 0; x < r; x++) {
        for (int64_t y = 0; y < r; y++) line[y] = load(taps + (y * r + x) * LANES);
        transform_taps(r, side, line, half[x]);
    }
    for (int64_t y = 0; y < side; y++) {
        for (int x = 0; x < r; x++) line[x] = half[x][y];
        transform_taps(r, side, line, done);
        for (int x = 0; x < side; x++) store(points + (y * side + x) * pitch, done[x]);
    }
}

INLINE void input_vector(int side, const float *const *pixels, int64_t i, int64_t n, float *points,
                         int64_t pitch) {
    vec half[MOST_POINTS][MOST_POINTS], line[MOST_POINTS], done[MOST_POINTS];
    UNROLLED (int x = 0; x < side; x++) {
        UNROLLED (int y = 0; y < side; y++) line[y] = load_some(pixels[y * side + x] + i, n);
        transform_pixels(side, line, half[x]);
    }
    UNROLLED (int y = 0; y < side; y++) {
        UNROLLED (int x = 0; x < side; x++) line[x] = half[x][y];
        transform_pixels(side, line, done);
        UNROLLED (int x = 0; x < side; x++, points += pitch) store(points, done[x]);
    }
}

static void input(int side, const float *const *pixels, int64_t offset, int64_t channels,
                  float *points, int64_t pitch) {
    if (side == 4)
        EACH_VECTOR(channels, input_vector(4, pixels, offset + i, n, points + i, pitch));
    else
        EACH_VECTOR(channels, input_vector(6, pixels, offset + i, n, points + i, pitch));
}

/* One vector of channels of the tile at pixel `first`. A bare tile is whole, and has no residual.
 */
INLINE void output_vector(int m, int side, bool bare, const kiln_winograd_run *t,
                          const float *points, int64_t first, int64_t i, int64_t n) {
    const kiln_finish *f = &t->finish;
    vec half[MOST_POINTS][MOST_POINTS], line[MOST_POINTS], done[MOST_POINTS];
    UNROLLED (int y = 0; y < side; y++) {
        UNROLLED (int x = 0; x < side; x++, points += t->pitch) line[x] = load(points);
        transform_points(m, side, line, half[y]);
    }
    const vec bias = load_bias(f, i, n);
    UNROLLED (int x = 0; x < m; x++) {
        if (!bare && first + x >= t->pixels) break;
        UNROLLED (int y = 0; y < side; y++) line[y] = half[y][x];
        transform_points(m, side, line, done);
        UNROLLED (int y = 0; y < m; y++) {
            if (!bare && y >= t->lines) break;
            int64_t row = y * t->line + first + x;
            vec sum = done[y] + bias;
            if (!bare && f->residual)
                sum += load_some(f->residual + row * f->residual_pitch + i, n);
            if (f->clamps) sum = at_most(at_least(sum, splat(f->low)), splat(f->high));
            store_some(f->out + row * f->out_pitch + i, n, sum);
        }
    }
}

INLINE void output_run(int m, int side, const kiln_winograd_run *restrict t) {
    const float *points = t->points;
    for (int64_t first = 0; first < t->pixels; first += m, points += t->tile_pitch) {
        int64_t i = 0;
        if (t->lines == m && first + m <= t->pixels && !t->finish.residual)
            for (; i + LANES <= t->channels; i += LANES)
                output_vector(m, side, true, t, points + i, first, i, LANES);
        for (; i < t->channels; i += LANES)
            output_vector(m, side, false, t, points + i, first, i, t->channels - i);
    }
}

static void output(const kiln_winograd_run *run) {
    if (run->side == 4)
        output_run(2, 4, run);
    else if (run->m == 2)
        output_run(2, 6, run);
    else
        output_run(4, 6, run);
}

const kiln_winograd_kernels FOR_ISA(kiln_winograd) = {weights, input, output};
