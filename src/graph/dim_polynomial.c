/* Sums, products and exact quotients of dimensions, as polynomials. */
#include "graph/dim_node.h"

#include <stdlib.h>

enum { MAX_QUOTIENT_TERMS = 256 };

static int sign_of(kiln_wide x) { return (x > 0) - (x < 0); }
static kiln_dim first_atom(kiln_dim product) {
    return product->kind == KILN_DIM_PRODUCT ? product->a : product;
}
static kiln_dim other_atoms(kiln_dim product) {
    return product->kind == KILN_DIM_PRODUCT ? product->b : NULL;
}

static int atom_order(kiln_dim a, kiln_dim b) {
    if (a->kind != b->kind) return (int)a->kind - (int)b->kind;
    if (a->kind == KILN_DIM_SYMBOL) return sign_of(a->constant - b->constant);
    return sign_of(a->hash != b->hash ? (kiln_wide)a->hash - b->hash : (kiln_wide)a->id - b->id);
}

int kiln_dim_order(kiln_dim a, kiln_dim b) {
    if (a->degree != b->degree) return b->degree - a->degree;
    for (; a && b; a = other_atoms(a), b = other_atoms(b))
        if (first_atom(a) != first_atom(b)) return atom_order(first_atom(a), first_atom(b));
    return 0;
}

/* Here and below, a NULL product is 1. */
static kiln_dim prepend(kiln_dim atom, kiln_dim rest) {
    if (!rest) return atom;
    return kiln_dim_intern(atom->dims,
                           (struct kiln_dim_node){.kind = KILN_DIM_PRODUCT, .a = atom, .b = rest});
}

static kiln_dim multiply_products(kiln_dim a, kiln_dim b) {
    if (!a || !b) return a ? a : b;
    if (atom_order(first_atom(a), first_atom(b)) > 0) return multiply_products(b, a);
    return prepend(first_atom(a), multiply_products(other_atoms(a), b));
}

static bool divide_products(kiln_dim a, kiln_dim b, kiln_dim *quotient) {
    *quotient = a;
    if (!b || !a) return !b;
    if (first_atom(a) == first_atom(b))
        return divide_products(other_atoms(a), other_atoms(b), quotient);
    if (!divide_products(other_atoms(a), b, quotient)) return false;
    *quotient = prepend(first_atom(a), *quotient);
    return true;
}

static int64_t fit(kiln_dims *dims, kiln_wide x) {
    int64_t fitted = kiln_saturate(x);
    dims->saturations += fitted != x;
    return fitted;
}

static int term_order(const void *a, const void *b) {
    kiln_dim x = ((const kiln_dim_term *)a)->product, y = ((const kiln_dim_term *)b)->product;
    return x && y ? kiln_dim_order(x, y) : !x - !y;
}

static void add_pending(kiln_dims *dims, kiln_wide coefficient, kiln_dim product) {
    if (coefficient)
        KILN_PUSH(dims->arena, &dims->pending, (kiln_dim_term){fit(dims, coefficient), product});
}

static kiln_dim sum_pending(kiln_dims *dims) {
    kiln_dim_term *terms = dims->pending.items;
    size_t total = dims->pending.count;
    if (total > 1) qsort(terms, total, sizeof *terms, term_order);
    struct kiln_dim_node sum = {.kind = KILN_DIM_SUM, .terms = terms};
    for (size_t i = 0; i < total;) {
        kiln_dim product = terms[i].product;
        kiln_wide coefficient = 0;
        for (; i < total && terms[i].product == product; i++) coefficient += terms[i].coefficient;
        if (!product)
            sum.constant = fit(dims, coefficient);
        else if (coefficient)
            terms[sum.count++] = (kiln_dim_term){fit(dims, coefficient), product};
    }
    if (sum.count == 1 && !sum.constant && terms[0].coefficient == 1) return terms[0].product;
    return kiln_dim_intern(dims, sum);
}

/* Term `count` is the constant. */
static kiln_dim_term term_at(kiln_dim dim, size_t i) {
    return i < dim->count ? dim->terms[i] : (kiln_dim_term){kiln_dim_offset(dim), NULL};
}

static void add_multiple(kiln_dim_term factor, kiln_dim dim) {
    for (size_t i = 0; factor.coefficient && i <= dim->count; i++) {
        kiln_dim_term term = term_at(dim, i);
        add_pending(dim->dims, (kiln_wide)factor.coefficient * term.coefficient,
                    multiply_products(factor.product, term.product));
    }
}

kiln_dim kiln_dim_combine(int64_t j, kiln_dim a, int64_t k, kiln_dim b) {
    kiln_dims *dims = a->dims;
    KILN_ASSERT(dims == b->dims);
    if (!a->count && !b->count)
        return kiln_dim_constant(
            dims, fit(dims, (kiln_wide)j * a->constant + (kiln_wide)k * b->constant));
    dims->pending.count = 0;
    add_multiple((kiln_dim_term){j, NULL}, a);
    add_multiple((kiln_dim_term){k, NULL}, b);
    return sum_pending(dims);
}

kiln_dim kiln_dim_expand_product(kiln_dim a, kiln_dim b) {
    KILN_ASSERT(a->dims == b->dims);
    a->dims->pending.count = 0;
    for (size_t i = 0; i <= a->count; i++) add_multiple(term_at(a, i), b);
    return sum_pending(a->dims);
}

/* Long division: each step takes away the leading term. */
kiln_dim kiln_dim_exact_quotient(kiln_dim a, kiln_dim b) {
    kiln_dims *dims = a->dims;
    size_t saturations = dims->saturations;
    kiln_dim_term divisor = term_at(b, 0);
    kiln_dim quotient = kiln_dim_constant(dims, 0), one = kiln_dim_constant(dims, 1);
    while (!kiln_dim_is(a, 0)) {
        kiln_dim_term lead = term_at(a, 0);
        kiln_dim product;
        if (!divisor.coefficient || (kiln_wide)lead.coefficient % divisor.coefficient ||
            !divide_products(lead.product, divisor.product, &product))
            return NULL;
        int64_t coefficient = fit(dims, (kiln_wide)lead.coefficient / divisor.coefficient);
        kiln_dim step = kiln_dim_combine(coefficient, product ? product : one, 0, one);
        quotient = kiln_dim_combine(1, quotient, 1, step);
        a = kiln_dim_combine(1, a, -1, kiln_dim_expand_product(step, b));
        if (dims->saturations != saturations || quotient->count > MAX_QUOTIENT_TERMS) return NULL;
    }
    return quotient;
}
