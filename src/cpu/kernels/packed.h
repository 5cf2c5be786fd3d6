/* The inner loops of products whose weights stay in 4, 8 or 16 bits. */
#pragma once

#include "cpu/kernels/kernels.h"

typedef enum {
    KILN_NIBBLE_CODES,
    KILN_SIX_BIT_CODES, /* bytes that are known to need no more, as kiln_pack squeezes them */
    KILN_BYTE_CODES,
    KILN_E4M3_CODES,
    KILN_HALF_CODES,
    KILN_BFLOAT_CODES,
    KILN_CODING_COUNT
} kiln_coding;

enum { KILN_PANEL_VECTORS = 2, KILN_LONGEST_STEP = 32 };

/* A panel holds two vectors of filters as one stream. Each block has its scales, its zero points,
 * and then its codes as [word][filter], where a word is four bytes of one filter's row. FP16 lies
 * as [term][filter] instead. */
typedef struct {
    kiln_coding coding;
    bool is_signed;
    kiln_dtype scale_type, zero_type; /* floats, or 0 where the blocks hold none */
    float zero;                       /* in that case */
    int64_t depth, block;
    int64_t step; /* 16 or 32 terms, which are summed before they are scaled */
    int64_t zeros_at, codes_at, block_bytes, panel_bytes;
} kiln_panel_format;

/* A few rows times one panel. The rows are staged as [step][row] records. */
typedef struct {
    const kiln_panel_format *format;
    const char *panel, *records;
    int64_t rows, columns;
    int64_t row, column; /* where in `finish` the tile lies */
    kiln_finish finish;
} kiln_packed_tile;

/* Products that unpack the weights in registers. */
typedef struct {
    /* Writes a row's records, `pitch` bytes apart. */
    void (*stage)(const kiln_panel_format *format, const float *row, char *records, int64_t pitch);
    void (*multiply)(const kiln_packed_tile *tile);
    int most_rows, record_bytes;
} kiln_packed_kernels;

/* Some of a panel's terms, in whole steps, written as a dense product's weights. */
typedef struct {
    const kiln_panel_format *format;
    const char *panel;
    int64_t first, terms;
    kiln_dtype dtype; /* FP32, or BF16 in pairs */
    char *to;
    int64_t pitch;
} kiln_panel_expansion;

typedef void kiln_expand_fn(const kiln_panel_expansion *expansion);
