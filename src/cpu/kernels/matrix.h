/* Products on a matrix unit, in blocks of 32 rows by 32 columns. */
#pragma once

#include "graph/ops.h"

enum { KILN_MATRIX_SIDE = 16, KILN_MATRIX_BLOCK = 32 };

/* Is given part of a block of sums, whose rows are KILN_MATRIX_BLOCK words apart. The arguments are
 * many because a copy of a struct would wait for its stores, and those for the tiles' work. */
typedef void kiln_sums_fn(void *user, const float *sums, int64_t row, int64_t rows, int64_t column,
                          int64_t columns);

/* Rows of A, which lie at one pitch, times some panels of B. Distances are in bytes. */
typedef struct {
    kiln_dtype a_type;
    const char *a, *b;
    const int64_t *offsets; /* of each step's words within a row */
    int64_t a_pitch, steps, step_words;
    int64_t b_pitch, b_second, panel_bytes; /* to the next word, tile, and 32 columns */
    int64_t rows, columns;
    bool ends_at_last_row; /* then the last block begins early, and may begin before `a` */
    int64_t pass_rows;     /* that go through all the panels together */
    const char *upcoming;  /* to fetch during the first panel; and `panel_bytes` on, the next */
    int64_t upcoming_bytes;
    kiln_sums_fn *finish;
    void *user;
} kiln_matrix_product;

/* A line of pixels, each of `bytes`, to be copied into planes and filled out with zeros. */
typedef struct {
    char *to;
    const char *from; /* NULL for pixels that are all `fill` */
    int64_t pixels, from_pitch, bytes;
    int64_t planes, plane_pitch, pixel_bytes; /* a pixel has this many bytes in each plane */
    uint8_t fill;
} kiln_matrix_staging;

enum { KILN_ATTENDED_QUERIES = 256, KILN_ATTENDED_KEYS = 256 /* at a time */ };

typedef struct {
    char *data;
    int64_t pitch; /* in bytes */
} kiln_matrix_rows;

/* At most KILN_ATTENDED_QUERIES of one head, in BF16. */
typedef struct {
    kiln_matrix_rows q, k, v, out;
    kiln_matrix_rows bias, mask; /* FP32 and bool; their data may be NULL */
    int64_t queries, keys, depth, value_depth;
    int64_t diagonal; /* query i sees the keys up to i + diagonal */
    float scale, masked_result;
    bool zero_nan_rows;
} kiln_matrix_attention;

typedef struct {
    void (*attend)(const kiln_matrix_attention *head, void *scratch);
    size_t (*scratch_bytes)(int64_t depth, int64_t value_depth);
} kiln_matrix_attention_kernels;

typedef struct {
    void (*multiply)(const kiln_matrix_product *product);
    void (*stage)(const kiln_matrix_staging *staging);
    /* From planes of FP32, `pitch` elements apart, to pixels of four BF16. It may write 60 bytes
     * more. */
    void (*interleave)(char *to, const float *from, int64_t pitch, int64_t channels,
                       int64_t pixels);
    const kiln_matrix_attention_kernels *attention;
} kiln_matrix_kernels;
