/* How a dimension is held; for the files of the algebra, and for the plan, which stores them.
 * The canonical form is a polynomial over atoms: symbols, floor divisions, minima and maxima. */
#pragma once

#include "base/map.h"
#include "graph/dim.h"

typedef enum {
    KILN_DIM_SYMBOL,
    KILN_DIM_DIV,
    KILN_DIM_MIN,
    KILN_DIM_MAX,
    KILN_DIM_PRODUCT, /* `a` is its first atom, and `b` the rest */
    KILN_DIM_SUM      /* a constant is a sum of no terms */
} kiln_dim_kind;

typedef struct {
    int64_t coefficient;
    kiln_dim product; /* an atom or a product */
} kiln_dim_term;

struct kiln_dim_node {
    kiln_dims *dims;
    kiln_dim_kind kind;
    uint32_t id; /* below dims->count, and above those of its parts */
    kiln_dim a, b;
    int64_t constant; /* a sum's, or a symbol's index */
    size_t count;
    const kiln_dim_term *terms; /* in graded lexicographic order; what is no sum is its own term */

    uint64_t hash;                  /* of its structure, so the same in every table */
    int64_t lowest, highest, usual; /* the ends of int64_t stand for "unbounded" */
    int64_t weight;                 /* its size if written out as a tree */
    int degree, depth;
    bool late, refined;
};

struct kiln_dims {
    kiln_arena *arena;
    kiln_map interned;
    uint32_t count;
    KILN_LIST(kiln_symbol) symbols;
    KILN_LIST(kiln_dim_term) key, pending; /* working space */
    size_t saturations;                    /* how often a coefficient has overflowed */
};

typedef __int128 kiln_wide;

static inline int64_t kiln_saturate(kiln_wide x) {
    if (x > INT64_MAX) return INT64_MAX;
    return x < INT64_MIN ? INT64_MIN : (int64_t)x;
}

static inline kiln_wide kiln_wide_floor_div(kiln_wide a, kiln_wide b) {
    return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0;
}

static inline int64_t kiln_dim_offset(kiln_dim dim) {
    return dim->kind == KILN_DIM_SUM ? dim->constant : 0;
}

/* The one node that has the kind, operands, constant and terms of `form`. */
kiln_dim kiln_dim_intern(kiln_dims *dims, struct kiln_dim_node form);

/* Orders atoms and products; negative if `a` comes first. */
int kiln_dim_order(kiln_dim a, kiln_dim b);

/* j * a + k * b, and a * b, with no effort spent on their bounds. */
kiln_dim kiln_dim_combine(int64_t j, kiln_dim a, int64_t k, kiln_dim b);
kiln_dim kiln_dim_expand_product(kiln_dim a, kiln_dim b);

/* a / b if the polynomials divide with nothing left, else NULL. */
kiln_dim kiln_dim_exact_quotient(kiln_dim a, kiln_dim b);

typedef struct {
    int64_t lowest, highest;
} kiln_interval;

/* Bounds by interval arithmetic on the node's parts. */
kiln_interval kiln_dim_plain_bounds(kiln_dim dim);
kiln_interval kiln_dim_product_bounds(kiln_dim a, kiln_dim b);
/* Records bounds that are known to hold. */
void kiln_dim_narrow(kiln_dim dim, kiln_interval bounds);
/* Tightens a sum's bounds by looking inside its atoms, as s - s / 2 >= 0 needs. */
kiln_dim kiln_dim_refine(kiln_dim dim);
