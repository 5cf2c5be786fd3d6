/* Chains: pointwise work that keeps one running value in registers from its load to its stores.
 * Beside a matrix unit, a nest's pass for each node would take longer than the products. */
#pragma once

#include "graph/ops.h"

enum { KILN_LONGEST_CHAIN = 16 };

typedef enum {
    KILN_LINK_LOAD_FLOATS,
    KILN_LINK_LOAD_WORDS,
    KILN_LINK_LOAD_BFLOATS,
    KILN_LINK_LOAD_INT8, /* bytes stand for (byte - zero) * number */
    KILN_LINK_LOAD_UINT8,
    KILN_LINK_ADD_FLOATS,
    KILN_LINK_ADD_BFLOATS,
    KILN_LINK_ADD_INT8,
    KILN_LINK_ADD_UINT8,
    KILN_LINK_ADD_NUMBER,
    KILN_LINK_MULTIPLY_FLOATS,
    KILN_LINK_MULTIPLY_BFLOATS,
    KILN_LINK_MULTIPLY_NUMBER,
    KILN_LINK_MULTIPLY_AND_ADD, /* floats: its own, and those of the next link, which it takes */
    KILN_LINK_DIVIDE_BY_NUMBER,
    KILN_LINK_AT_LEAST,
    KILN_LINK_AT_MOST,
    KILN_LINK_SIGMOID,
    KILN_LINK_SILU,
    KILN_LINK_GELU,
    KILN_LINK_ROUGH_SILU, /* within 2e-4, for results that are rounded to fewer bits than that */
    KILN_LINK_ROUGH_GELU,
    KILN_LINK_ROUND_TO_BFLOAT,
    KILN_LINK_STORE_FLOATS,
    KILN_LINK_STORE_BFLOATS,
    KILN_LINK_STORE_INT8, /* round(value * number) + zero */
    KILN_LINK_STORE_UINT8
} kiln_link_kind;

enum { KILN_LINK_NO_PLACE = -1, KILN_LINK_SOURCE = -2 };

typedef struct {
    kiln_link_kind kind;
    int place, element_bytes;
    float number, zero;
} kiln_link;

typedef struct {
    char *data;
    int64_t pitch; /* in bytes */
} kiln_link_rows;

/* Each link has its rows in `memory`, whose elements lie side by side. */
typedef struct {
    const kiln_link *links;
    int count;
    kiln_link_rows memory[KILN_LONGEST_CHAIN];
} kiln_bound_chain;

typedef void kiln_chain_fn(const kiln_bound_chain *chain, int64_t row, int64_t rows, int64_t column,
                           int64_t columns);
