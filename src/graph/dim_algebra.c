/* Arithmetic on dimensions, with the rules that keep them canonical. */
#include "graph/dim_node.h"

static kiln_dim constant_like(kiln_dim dim, int64_t value) {
    return kiln_dim_constant(dim->dims, value);
}

kiln_dim kiln_dim_add(kiln_dim a, kiln_dim b) {
    return kiln_dim_refine(kiln_dim_combine(1, a, 1, b));
}
kiln_dim kiln_dim_sub(kiln_dim a, kiln_dim b) {
    return kiln_dim_refine(kiln_dim_combine(1, a, -1, b));
}

kiln_dim kiln_dim_mul(kiln_dim a, kiln_dim b) {
    size_t saturations = a->dims->saturations;
    kiln_dim product = kiln_dim_expand_product(a, b);
    if (a->dims->saturations == saturations)
        kiln_dim_narrow(product, kiln_dim_product_bounds(a, b));
    return product;
}

static kiln_dim make_atom(kiln_dim_kind kind, kiln_dim a, kiln_dim b) {
    kiln_dim atom = kiln_dim_intern(a->dims, (struct kiln_dim_node){.kind = kind, .a = a, .b = b});
    return atom->lowest == atom->highest ? constant_like(a, atom->lowest) : atom;
}

static int64_t gcd(kiln_wide a, kiln_wide b) {
    return b ? gcd(b, a % b) : kiln_saturate(a < 0 ? -a : a);
}

static int64_t common_coefficient(kiln_dim dim, int64_t with) {
    for (size_t i = 0; i < dim->count; i++) with = gcd(with, dim->terms[i].coefficient);
    return with;
}

/* Each coefficient, and the constant, divided by c and floored. */
static kiln_dim whole_part(kiln_dim a, int64_t c) {
    kiln_dim whole = constant_like(a, kiln_saturate(kiln_wide_floor_div(kiln_dim_offset(a), c)));
    for (size_t i = 0; i < a->count; i++) {
        int64_t k = kiln_saturate(kiln_wide_floor_div(a->terms[i].coefficient, c));
        whole = kiln_dim_combine(1, whole, k, a->terms[i].product);
    }
    return whole;
}

/* (x / d + y) / c is (x + d * y) / (c * d). NULL if `a` has no such term. */
static kiln_dim merge_divisions(kiln_dim a, int64_t c) {
    for (size_t i = 0; i < a->count; i++) {
        kiln_dim inner = a->terms[i].product;
        int64_t both;
        if (a->terms[i].coefficient != 1 || inner->kind != KILN_DIM_DIV || inner->b->count ||
            __builtin_mul_overflow(c, inner->b->constant, &both) || both > INT32_MAX)
            continue;
        kiln_dim rest = kiln_dim_combine(1, a, -1, inner);
        return kiln_dim_floor_div(kiln_dim_combine(1, inner->a, inner->b->constant, rest), both);
    }
    return NULL;
}

/* The coefficients and the constant of `a` are from 0 to c - 1. */
static kiln_dim divide_remainder(kiln_dim a, int64_t c) {
    if (!a->count) return constant_like(a, 0);
    int64_t common = common_coefficient(a, c);
    if (common > 1) return kiln_dim_floor_div(whole_part(a, common), c / common);
    kiln_dim merged = merge_divisions(a, c);
    return merged ? merged : make_atom(KILN_DIM_DIV, kiln_dim_refine(a), constant_like(a, c));
}

kiln_dim kiln_dim_floor_div(kiln_dim a, int64_t b) {
    if (!a->count || !b)
        return constant_like(a, kiln_saturate(kiln_wide_floor_div(a->constant, b)));
    if (b == 1) return a;
    if (b < 0) return kiln_dim_floor_div(kiln_dim_times(a, -1), kiln_saturate(-(kiln_wide)b));
    kiln_interval bounds = {
        a->lowest == INT64_MIN ? INT64_MIN : (int64_t)kiln_wide_floor_div(a->lowest, b),
        a->highest == INT64_MAX ? INT64_MAX : (int64_t)kiln_wide_floor_div(a->highest, b)};
    if (bounds.lowest == bounds.highest) return constant_like(a, bounds.lowest);
    size_t saturations = a->dims->saturations;
    kiln_dim whole = whole_part(a, b), remainder = kiln_dim_combine(1, a, -b, whole);
    /* Splitting a negative term by a huge divisor would leave a huge coefficient behind. */
    if (a->dims->saturations != saturations || b > INT32_MAX)
        return make_atom(KILN_DIM_DIV, a, constant_like(a, b));
    kiln_dim quotient = kiln_dim_add(whole, divide_remainder(remainder, b));
    kiln_dim_narrow(quotient, bounds);
    return quotient;
}

kiln_dim kiln_dim_div(kiln_dim a, kiln_dim b) {
    if (!b->count) return kiln_dim_floor_div(a, b->constant);
    int64_t content = common_coefficient(b, kiln_dim_offset(b));
    kiln_dim quotient = kiln_dim_exact_quotient(a, whole_part(b, content));
    if (quotient) return kiln_dim_floor_div(kiln_dim_refine(quotient), content);
    for (kiln_dim rest = b->terms[0].product; rest;
         rest = rest->kind == KILN_DIM_PRODUCT ? rest->b : NULL) {
        kiln_dim atom = rest->kind == KILN_DIM_PRODUCT ? rest->a : rest;
        kiln_dim x = kiln_dim_exact_quotient(a, atom), y = kiln_dim_exact_quotient(b, atom);
        if (x && y) return kiln_dim_div(x, y);
    }
    return make_atom(KILN_DIM_DIV, a, b);
}

kiln_dim kiln_dim_mod(kiln_dim a, kiln_dim b) {
    size_t saturations = a->dims->saturations;
    kiln_dim remainder = kiln_dim_sub(a, kiln_dim_mul(b, kiln_dim_div(a, b)));
    if (b->lowest > 0 && a->dims->saturations == saturations)
        kiln_dim_narrow(remainder, (kiln_interval){0, b->highest - (b->highest < INT64_MAX)});
    return remainder;
}

static bool wins(kiln_dim_kind kind, kiln_dim a, kiln_dim b) {
    return kind == KILN_DIM_MIN ? kiln_dim_is_at_most(a, b) : kiln_dim_is_at_most(b, a);
}

/* The operand of `nested` that still matters beside `other`, as s in min(min(s, 512), 256). */
static kiln_dim survivor(kiln_dim_kind kind, kiln_dim nested, kiln_dim other) {
    if (nested->kind != kind) return NULL;
    if (wins(kind, other, nested->a)) return nested->b;
    return wins(kind, other, nested->b) ? nested->a : NULL;
}

static kiln_dim choose(kiln_dim_kind kind, kiln_dim a, kiln_dim b) {
    if (!a->count || (b->count && a->hash > b->hash)) {
        kiln_dim first = b;
        b = a;
        a = first;
    }
    if (wins(kind, b, a)) return b;
    if (wins(kind, a, b)) return a;
    kiln_dim left = survivor(kind, a, b), right = survivor(kind, b, a);
    if (left) return choose(kind, left, b);
    return right ? choose(kind, a, right) : make_atom(kind, a, b);
}

kiln_dim kiln_dim_min(kiln_dim a, kiln_dim b) { return choose(KILN_DIM_MIN, a, b); }
kiln_dim kiln_dim_max(kiln_dim a, kiln_dim b) { return choose(KILN_DIM_MAX, a, b); }

kiln_dim kiln_dim_less(kiln_dim a, kiln_dim b) {
    kiln_dim zero = constant_like(a, 0), one = constant_like(a, 1);
    if (a->highest < b->lowest) return one;
    if (kiln_dim_is_at_most(b, a)) return zero;
    return kiln_dim_min(kiln_dim_max(kiln_dim_sub(b, a), zero), one);
}

kiln_dim kiln_dim_equal(kiln_dim a, kiln_dim b) {
    kiln_dim gap = kiln_dim_sub(a, b), one = constant_like(a, 1);
    if (gap->count && (kiln_wide)kiln_dim_offset(gap) % common_coefficient(gap, 0))
        return constant_like(a, 0);
    kiln_dim equal = kiln_dim_sub(one, kiln_dim_add(kiln_dim_less(a, b), kiln_dim_less(b, a)));
    kiln_dim_narrow(equal, (kiln_interval){0, 1});
    return equal;
}

kiln_dim kiln_dim_plus(kiln_dim a, int64_t b) { return kiln_dim_add(a, constant_like(a, b)); }
kiln_dim kiln_dim_times(kiln_dim a, int64_t b) { return kiln_dim_mul(a, constant_like(a, b)); }

kiln_dim kiln_dim_ceil_div(kiln_dim a, int64_t b) {
    if (!a->count)
        return constant_like(a, kiln_saturate(-kiln_wide_floor_div(-(kiln_wide)a->constant, b)));
    return kiln_dim_floor_div(kiln_dim_plus(a, b > 0 ? b - 1 : b + 1), b);
}
