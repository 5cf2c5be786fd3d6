/* Symbolic dimensions: interned integer expressions in canonical form, so that equal pointers mean
 * equal values. A dimension knows its table, so arithmetic needs no context. */
#pragma once

#include "base/text.h"

typedef struct kiln_dims kiln_dims;
typedef const struct kiln_dim_node *kiln_dim;

typedef struct {
    const char *name; /* for messages only */
    int64_t min, max; /* what simplification may assume; the runtime enforces it */
    int64_t usual;    /* steers tuning and layout */
    bool late;        /* set during a run, by data or a loop, rather than by an input's shape */
} kiln_symbol;

kiln_dims *kiln_dims_create(kiln_arena *arena);
kiln_dims *kiln_dims_of(kiln_dim dim);
size_t kiln_symbol_count(const kiln_dims *dims);
const kiln_symbol *kiln_symbol_at(const kiln_dims *dims, size_t index);

kiln_dim kiln_dim_constant(kiln_dims *dims, int64_t value);
kiln_dim kiln_dim_new_symbol(kiln_dims *dims, kiln_symbol symbol);
kiln_dim kiln_dim_symbol(kiln_dims *dims, size_t index);

kiln_dim kiln_dim_add(kiln_dim a, kiln_dim b);
kiln_dim kiln_dim_sub(kiln_dim a, kiln_dim b);
kiln_dim kiln_dim_mul(kiln_dim a, kiln_dim b);
/* Floors. Common factors cancel even if they may be 0, so that an empty batch keeps its other
 * sizes: b * 768 / b is 768. Any other division by 0 gives 0. */
kiln_dim kiln_dim_div(kiln_dim a, kiln_dim b);
kiln_dim kiln_dim_mod(kiln_dim a, kiln_dim b); /* a - b * div(a, b) */
kiln_dim kiln_dim_min(kiln_dim a, kiln_dim b);
kiln_dim kiln_dim_max(kiln_dim a, kiln_dim b);
kiln_dim kiln_dim_less(kiln_dim a, kiln_dim b);  /* 1 or 0 */
kiln_dim kiln_dim_equal(kiln_dim a, kiln_dim b); /* 1 or 0 */

kiln_dim kiln_dim_plus(kiln_dim a, int64_t b);
kiln_dim kiln_dim_times(kiln_dim a, int64_t b);
kiln_dim kiln_dim_floor_div(kiln_dim a, int64_t b);
kiln_dim kiln_dim_ceil_div(kiln_dim a, int64_t b);

bool kiln_dim_is_constant(kiln_dim dim);
bool kiln_dim_is(kiln_dim dim, int64_t value);
/* The symbol's index if the dimension is just that symbol, else -1. */
int kiln_dim_symbol_index(kiln_dim dim);
bool kiln_dim_is_late(kiln_dim dim);
/* True only where it is provable. */
bool kiln_dim_is_multiple_of(kiln_dim dim, int64_t factor);
bool kiln_dim_is_at_most(kiln_dim a, kiln_dim b);
/* Bounds that hold for every value of the symbols; they saturate. */
int64_t kiln_dim_lowest(kiln_dim dim);
int64_t kiln_dim_highest(kiln_dim dim);

/* With a value for each symbol of the table. Saturates, and is safe from several threads. */
int64_t kiln_dim_eval(kiln_dim dim, const int64_t *symbols);
/* With each symbol at its usual value: for a constant, the constant. */
int64_t kiln_dim_usual(kiln_dim dim);

void kiln_dim_print(kiln_text *text, kiln_dim dim);
/* With symbols by number, as names may repeat. */
void kiln_dim_print_exact(kiln_text *text, kiln_dim dim);

typedef struct {
    int rank;
    kiln_dim dim[KILN_MAX_RANK];
} kiln_shape;

bool kiln_shape_equal(const kiln_shape *a, const kiln_shape *b);
bool kiln_shape_is_constant(const kiln_shape *shape);
/* The product of axes first..end-1. */
kiln_dim kiln_shape_product(kiln_dims *dims, const kiln_shape *shape, int first, int end);
void kiln_shape_print(kiln_text *text, const kiln_shape *shape);
