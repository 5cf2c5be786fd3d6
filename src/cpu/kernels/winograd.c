/* Winograd's transforms. F(2, 3) interpolates at 0, 1, -1 and infinity. F(4, 3) does so at 0, A,
 * -A, B, -B and infinity, which loses fewer bits than the customary 1 and 2. */
#include "cpu/kernels/vector.h"

enum { MOST_POINTS = 6 };
static const float A = 0.625F, B = 1.5F;

INLINE vec plus_times(vec sum, float factor, vec x) { return multiply_add(splat(factor), x, sum); }

INLINE void transform_taps(int m, const vec *g, vec *point) {
    float a = m == 2 ? 1 : A, a2 = a * a, b2 = B * B;
    vec even = plus_times(g[0], a2, g[2]);
    float divisor = m == 2 ? 2 : 2 * a2 * (a2 - b2);
    point[0] = g[0] / (m == 2 ? -1 : a2 * b2);
    point[1] = plus_times(even, a, g[1]) / divisor;
    point[2] = plus_times(even, -a, g[1]) / divisor;
    point[m + 1] = g[2];
    if (m == 2) return;
    even = plus_times(g[0], b2, g[2]);
    point[3] = plus_times(even, B, g[1]) / (2 * b2 * (b2 - a2));
    point[4] = plus_times(even, -B, g[1]) / (2 * b2 * (b2 - a2));
}

INLINE void transform_pixels(int m, const vec *d, vec *point) {
    if (m == 2) {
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

INLINE void transform_points(int m, const vec *point, vec *y) {
    vec even_a = point[1] + point[2], odd_a = point[1] - point[2];
    if (m == 2) {
        y[0] = point[0] + even_a;
        y[1] = point[3] + odd_a;
        return;
    }
    vec even_b = point[3] + point[4], odd_b = point[3] - point[4];
    y[0] = point[0] + even_a + even_b;
    y[1] = plus_times(odd_a * A, B, odd_b);
    y[2] = plus_times(even_a * (A * A), B * B, even_b);
    y[3] = plus_times(plus_times(point[5], A * A * A, odd_a), B * B * B, odd_b);
}

static void weights(int m, const float *taps, float *points, int64_t pitch) {
    vec half[3][MOST_POINTS], line[MOST_POINTS];
    for (int64_t x = 0; x < 3; x++) {
        for (int64_t y = 0; y < 3; y++) line[y] = load(taps + (y * 3 + x) * LANES);
        transform_taps(m, line, half[x]);
    }
    for (int64_t y = 0; y < m + 2; y++) {
        transform_taps(m, (vec[]){half[0][y], half[1][y], half[2][y]}, line);
        for (int x = 0; x < m + 2; x++) store(points + (y * (m + 2) + x) * pitch, line[x]);
    }
}

INLINE void input_vector(int m, const float *const *pixels, int64_t i, int64_t n, float *points,
                         int64_t pitch) {
    vec half[MOST_POINTS][MOST_POINTS], line[MOST_POINTS], done[MOST_POINTS];
    UNROLLED (int x = 0; x < m + 2; x++) {
        UNROLLED (int y = 0; y < m + 2; y++) line[y] = load_some(pixels[y * (m + 2) + x] + i, n);
        transform_pixels(m, line, half[x]);
    }
    UNROLLED (int y = 0; y < m + 2; y++) {
        UNROLLED (int x = 0; x < m + 2; x++) line[x] = half[x][y];
        transform_pixels(m, line, done);
        UNROLLED (int x = 0; x < m + 2; x++, points += pitch) store(points + i, done[x]);
    }
}

static void input(int m, const float *const *pixels, int64_t channels, float *points,
                  int64_t pitch) {
    if (m == 2)
        EACH_VECTOR(channels, input_vector(2, pixels, i, n, points, pitch));
    else
        EACH_VECTOR(channels, input_vector(4, pixels, i, n, points, pitch));
}

typedef struct {
    const float *points;
    int64_t pitch, height, width, line;
    kiln_finish finish;
} output_tile;

INLINE void output_vector(int m, const output_tile *t, int64_t i, int64_t n) {
    vec half[MOST_POINTS][MOST_POINTS], line[MOST_POINTS], done[MOST_POINTS];
    const float *points = t->points + i;
    UNROLLED (int y = 0; y < m + 2; y++) {
        UNROLLED (int x = 0; x < m + 2; x++, points += t->pitch) line[x] = load(points);
        transform_points(m, line, half[y]);
    }
    vec bias = load_bias(&t->finish, i, n);
    UNROLLED (int x = 0; x < m; x++) {
        if (x >= t->width) break;
        UNROLLED (int y = 0; y < m + 2; y++) line[y] = half[y][x];
        transform_points(m, line, done);
        UNROLLED (int y = 0; y < m; y++)
            if (y < t->height) finish_vector(&t->finish, y * t->line + x, i, n, done[y] + bias);
    }
}

static void output(int m, const float *points, int64_t pitch, int64_t channels, int64_t height,
                   int64_t width, int64_t line, const kiln_finish *finish) {
    const output_tile t = {points, pitch, height, width, line, *finish};
    if (m == 2)
        EACH_VECTOR(channels, output_vector(2, &t, i, n));
    else
        EACH_VECTOR(channels, output_vector(4, &t, i, n));
}

const kiln_winograd_kernels FOR_ISA(kiln_winograd) = {weights, input, output};
