#include "base/numbers.h"
#include "expect.h"
#include "graph/dim.h"

#include <math.h>
#include <string.h>

static kiln_dim symbol(kiln_dims *dims, const char *name, int64_t min, int64_t max) {
    return kiln_dim_new_symbol(dims, (kiln_symbol){.name = name, .min = min, .max = max});
}

static bool prints(kiln_dim dim, const char *expected) {
    kiln_text text = {.arena = kiln_scratch()};
    kiln_dim_print(&text, dim);
    return !strcmp(kiln_text_string(&text), expected);
}

static void common_factors_cancel(void) {
    kiln_dims *dims = kiln_dims_create(kiln_scratch());
    kiln_dim b = symbol(dims, "b", 0, INT64_MAX), s = symbol(dims, "s", 0, INT64_MAX);
    kiln_dim rows = kiln_dim_mul(b, s);
    EXPECT(rows == kiln_dim_mul(s, b));
    EXPECT(kiln_dim_is(kiln_dim_div(kiln_dim_times(rows, 768), rows), 768));
    EXPECT(prints(kiln_dim_div(rows, kiln_dim_times(b, 7)), "s/7"));
    kiln_dim area = kiln_dim_mul(kiln_dim_plus(b, -2), kiln_dim_plus(s, -2));
    EXPECT(kiln_dim_div(kiln_dim_times(area, 6), kiln_dim_plus(s, -2)) ==
           kiln_dim_times(kiln_dim_plus(b, -2), 6));
    EXPECT(kiln_dim_is(kiln_dim_mod(kiln_dim_times(s, 12), kiln_dim_constant(dims, 4)), 0));
}

static void strided_layers_merge(void) {
    kiln_dim size = symbol(kiln_dims_create(kiln_scratch()), "h", 1, INT64_MAX);
    for (int i = 0; i < 5; i++)
        size = kiln_dim_plus(kiln_dim_floor_div(kiln_dim_plus(size, -1), 2), 1);
    EXPECT(prints(size, "(h+31)/32"));
    EXPECT(kiln_dim_lowest(size) == 1);
}

static void bounds_decide_choices(void) {
    kiln_dims *dims = kiln_dims_create(kiln_scratch());
    kiln_dim s = symbol(dims, "s", 0, INT64_MAX), half = kiln_dim_floor_div(s, 2);
    kiln_dim most = kiln_dim_constant(dims, INT64_MAX), least = kiln_dim_constant(dims, INT64_MIN);
    EXPECT(kiln_dim_min(s, most) == s && kiln_dim_max(s, least) == s);
    EXPECT(kiln_dim_min(s, half) == half);
    EXPECT(kiln_dim_lowest(kiln_dim_sub(s, half)) == 0);
    kiln_dim clipped = kiln_dim_min(s, kiln_dim_constant(dims, 512));
    EXPECT(kiln_dim_max(clipped, s) == s);
    EXPECT(prints(kiln_dim_min(clipped, kiln_dim_constant(dims, 256)), "min(s,256)"));
    EXPECT(kiln_dim_is(kiln_dim_equal(s, kiln_dim_constant(dims, -1)), 0));
    EXPECT(kiln_dim_is(kiln_dim_equal(kiln_dim_times(s, 2), kiln_dim_constant(dims, 1)), 0));
    EXPECT(kiln_dim_is(kiln_dim_less(least, s), 1));
}

static void nothing_overflows(void) {
    kiln_dims *dims = kiln_dims_create(kiln_scratch());
    kiln_dim s = symbol(dims, "s", 0, INT64_MAX), least = kiln_dim_constant(dims, INT64_MIN);
    EXPECT(kiln_dim_is(kiln_dim_floor_div(least, -1), INT64_MAX));
    EXPECT(kiln_dim_is(kiln_dim_mul(least, least), INT64_MAX));
    EXPECT(kiln_dim_eval(kiln_dim_mul(s, s), (int64_t[]){INT64_MAX}) == INT64_MAX);
    EXPECT(kiln_dim_eval(kiln_dim_ceil_div(s, INT64_MAX), (int64_t[]){5}) == 1);
}

static void shared_parts_are_evaluated_once(void) {
    kiln_dims *dims = kiln_dims_create(kiln_scratch());
    kiln_dim x = symbol(dims, "x", -1000, 1000), y = symbol(dims, "y", -1000, 1000);
    int64_t at[] = {7, -3}, expected = at[0];
    for (int i = 0; i < 100; i++) {
        x = kiln_dim_max(kiln_dim_sub(y, x), kiln_dim_plus(x, -1));
        expected = kiln_max(at[1] - expected, expected - 1);
    }
    EXPECT(kiln_dim_eval(x, at) == expected);
}

enum { SYMBOLS = 3, POINTS = 24 };

/* An expression beside its values at several points; NAN where it divided by 0. */
typedef struct {
    kiln_dim dim;
    double at[POINTS];
} sample;

static int64_t points[POINTS][SYMBOLS];

static int64_t draw(int64_t low, int64_t high) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return low + (int64_t)(state >> 33) % (high - low + 1);
}

static double apply(int64_t function, double a, double b) {
    if (isnan(a) || isnan(b) || fabs(a) > 1e6 || fabs(b) > 1e6) return NAN;
    double quotient = b == 0 ? NAN : floor(a / b);
    return (double[]){a + b,      a - b,      a * b, quotient, a - b * quotient,
                      fmin(a, b), fmax(a, b), a < b, a == b}[function];
}

static sample random_sample(kiln_dims *dims, int depth) {
    static kiln_dim (*const functions[])(kiln_dim, kiln_dim) = {
        kiln_dim_add, kiln_dim_sub, kiln_dim_mul,  kiln_dim_div,  kiln_dim_mod,
        kiln_dim_min, kiln_dim_max, kiln_dim_less, kiln_dim_equal};
    sample made;
    if (!depth) {
        int64_t which = draw(0, SYMBOLS + 1), value = draw(-4, 9);
        made.dim = which < SYMBOLS ? kiln_dim_symbol(dims, which) : kiln_dim_constant(dims, value);
        for (int i = 0; i < POINTS; i++)
            made.at[i] = (double)(which < SYMBOLS ? points[i][which] : value);
        return made;
    }
    int64_t function = draw(0, KILN_COUNT(functions) - 1);
    sample a = random_sample(dims, depth - 1), b = random_sample(dims, (int)draw(0, depth - 1));
    made.dim = functions[function](a.dim, b.dim);
    for (int i = 0; i < POINTS; i++) {
        made.at[i] = apply(function, a.at[i], b.at[i]);
        if (isnan(made.at[i])) continue;
        int64_t value = (int64_t)made.at[i];
        EXPECT(kiln_dim_eval(made.dim, points[i]) == value);
        EXPECT(kiln_dim_lowest(made.dim) <= value && value <= kiln_dim_highest(made.dim));
        EXPECT(!kiln_dim_is_multiple_of(made.dim, 3) || value % 3 == 0);
    }
    return made;
}

static void random_expressions_match_integers(void) {
    for (int round = 0; round < 400; round++) {
        kiln_arena *arena = kiln_arena_create(kiln_scratch());
        kiln_dims *dims = kiln_dims_create(arena);
        for (int s = 0; s < SYMBOLS; s++) {
            int64_t min = draw(-2, 3), max = min + draw(0, 30);
            symbol(dims, NULL, min, draw(0, 1) ? max : INT64_MAX);
            for (int i = 0; i < POINTS; i++) points[i][s] = i % 4 ? draw(min, max) : min;
        }
        for (int i = 0; i < 30; i++) random_sample(dims, (int)draw(1, 5));
        kiln_arena_destroy(arena);
    }
}

int main(void) {
    return RUN(common_factors_cancel) + RUN(strided_layers_merge) + RUN(bounds_decide_choices) +
           RUN(nothing_overflows) + RUN(shared_parts_are_evaluated_once) +
           RUN(random_expressions_match_integers);
}
