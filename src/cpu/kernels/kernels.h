/* The inner loops. Each file in this folder is compiled once for each instruction set, and gives
 * a table of functions. A result's bits never depend on how the work was divided. */
#pragma once

#include "graph/ops.h"

enum { KILN_MOST_LANES = 16, KILN_MOST_TILE_VECTORS = 4, KILN_MOST_OPERANDS = 4 };

/* Pointwise functions */

typedef struct {
    const char *data;
    int64_t pitch; /* bytes from row to row */
    int64_t step;  /* 1, or 0 where a row is one number, given KILN_MOST_LANES times */
} kiln_block_operand;

typedef struct {
    int64_t rows, columns;
    char *out;
    int64_t out_pitch;
    const kiln_block_operand *in[KILN_MOST_OPERANDS];
    const union kiln_block_constants *constants;
} kiln_cpu_block;

typedef void kiln_block_fn(const kiln_cpu_block *block);

/* x * scale + shift, clamped. As a gate, it is multiplied by x and then by `factor`. */
typedef struct {
    float scale, shift, low, high, factor;
} kiln_ramp;

/* quantize(max(sums * scale + bias + residual, floor)), where the residual is dequantized if it is
 * in bytes. */
typedef struct {
    float residual_scale, residual_zero, floor, scale, zero, lowest, highest;
} kiln_requantization;

typedef union kiln_block_constants {
    kiln_ramp ramp;
    kiln_requantization requantization;
} kiln_block_constants;

/* Distances are in bytes. */
typedef struct {
    char *to;
    const char *from;
    int64_t to_pitch, to_step, from_pitch, from_step;
    int64_t rows, columns, element_bytes;
} kiln_block_copy;

/* Element (r, c) comes from `row_offsets[r] + column_offsets[c]` bytes past `from`. */
typedef struct {
    char *to;
    const char *from;
    const int64_t *row_offsets, *column_offsets;
    int64_t to_pitch, rows, columns, element_bytes;
} kiln_block_pick;

/* A look-up in these three gives NULL where there is no loop. Operands are FP32 unless a type says
 * otherwise. */
typedef struct {
    kiln_block_fn *(*unary)(kiln_unary_function function, kiln_dtype dtype);
    kiln_block_fn *(*binary)(kiln_binary_function function, kiln_dtype dtype);
    kiln_block_fn *(*select)(kiln_dtype dtype);
    /* Runs of nodes as one, with the same roundings. */
    kiln_block_fn *ramp, *gate;           /* (x), with a kiln_ramp */
    kiln_block_fn *divided_gate;          /* the same, where the factor divides */
    kiln_block_fn *leaky;                 /* a < 0 ? a * b : a */
    kiln_block_fn *blend;                 /* a * b + c * d */
    kiln_block_fn *centered;              /* (a - b) * c */
    kiln_block_fn *affine, *affine_int32; /* a * b + c, where `a` is FP32 or INT32 */
    kiln_block_fn *rectified_affine;      /* max(a * b + c, 0) */
} kiln_pointwise_kernels;

typedef struct {
    kiln_block_fn *(*unary)(kiln_unary_function function, kiln_dtype dtype);
    kiln_block_fn *(*binary)(kiln_binary_function function, kiln_dtype dtype);
} kiln_integer_kernels;

typedef struct {
    kiln_block_fn *(*cast)(kiln_dtype to, kiln_dtype from);
    kiln_block_fn *(*quantize)(kiln_dtype to);
    kiln_block_fn *(*dequantize)(kiln_dtype from);
    /* (INT32 sums, scale, bias, a residual unless its type is 0), with a kiln_requantization */
    kiln_block_fn *(*requantize)(kiln_dtype residual);
} kiln_conversion_kernels;

typedef struct {
    void (*block)(const kiln_block_copy *copy);
    /* Row r comes from `offsets[r]` bytes past `from`. */
    void (*pick_rows)(char *to, int64_t to_pitch, const char *from, const int64_t *offsets,
                      int64_t rows, int64_t bytes);
    void (*pick)(const kiln_block_pick *pick);
} kiln_copy_kernels;

/* Rows of memory that an epilogue will touch. Distances are in bytes. */
typedef struct {
    const char *data;
    int64_t pitch, element_bytes;
} kiln_wanted_rows;

/* Where sums go, and what is done to them on the way, while they are still in registers. */
typedef struct {
    const float *bias, *residual; /* either may be NULL */
    bool clamps;
    float low, high;
    float *out;
    int64_t out_pitch, residual_pitch; /* in elements */
    int wanted_count;
    kiln_wanted_rows wanted[2]; /* to fetch into the cache while the sums are made */
} kiln_finish;

/* Products */

/* Rows of A times one panel of B. The depth is counted in words of four bytes: one FP32, two
 * 16-bit numbers or four bytes. A row is a run of segments, such as a convolution's taps. */
typedef struct {
    const char *const *a; /* segment s of row r begins at a[s * a_pitch + r] + a_offset */
    int64_t a_pitch, a_offset, a_step;
    int64_t segments, depth;
    const char *b; /* [segments * depth][b_pitch bytes], in whole vectors */
    int64_t b_pitch;
    int64_t rows, columns;
    const float *start; /* sums to go on from, in place of the bias; or NULL */
    int64_t start_pitch;
    kiln_finish finish;   /* for integers, INT32 sums and bias, with no residual or clamp */
    const char *upcoming; /* weights to fetch into the cache meanwhile */
    int64_t upcoming_bytes;
} kiln_panel_product;

typedef struct {
    void (*multiply)(const kiln_panel_product *product);
    kiln_dtype a_type, b_type;
    int a_moved_by;   /* sums come out too large by this times the column's sum */
    int most_vectors; /* in a panel */
    int rows[KILN_MOST_TILE_VECTORS + 1]; /* in a register tile, by its vectors */
    int products_per_lane;                /* in the time of one FP32 product; for estimates */
} kiln_tile_kernels;

/* Sliding windows over channels-last rows */

/* The taps of an outer axis that lie inside the input. */
typedef struct {
    int64_t count, input_pitch, weight_pitch;
} kiln_tap_range;

/* Part of one output row. Distances are in elements. */
typedef struct {
    const char *input;    /* column 0 of the first row that is read */
    kiln_dtype dtype;     /* FP32 or BF16; or bytes, whose results are written as INT32 */
    const float *weights; /* that row's first tap; NULL for a pool */
    kiln_tap_range outer[2];
    int64_t width, pixel_pitch, tap_pitch;
    int64_t taps, stride, dilation, first_column;
    int64_t pixels, channels;
    kiln_combine combine;
    int64_t counted_rows, counted_from, counted_to; /* for a mean */
    kiln_finish finish;
} kiln_window_row;

enum { KILN_WALKED_TAPS = 3 };

typedef struct {
    void (*row)(const kiln_window_row *row);
    /* Only for filters of KILN_WALKED_TAPS neighbours along the row, at a stride of 1, on whole
     * vectors of FP32. */
    void (*walk)(const kiln_window_row *row);
} kiln_window_kernels;

/* Winograd's F(m x m, r x r), as F(2, 3), F(4, 3) or F(2, 5). A tile's side is m + r - 1, and its
 * points are `pitch` elements apart. */

/* Tiles side by side, which make `lines` by `pixels` results. Pixel (y, x) goes to row
 * y * line + x of `finish`. */
typedef struct {
    int m, side;
    const float *points;
    int64_t pitch, tile_pitch, channels, lines, pixels, line;
    kiln_finish finish;
} kiln_winograd_run;

typedef struct {
    /* `taps` is [r][r][lanes]. */
    void (*weights)(int r, int side, const float *taps, float *points, int64_t pitch);
    /* `pixels` has a pointer for each point, to which `offset` is added. Writes whole vectors. */
    void (*input)(int side, const float *const *pixels, int64_t offset, int64_t channels,
                  float *points, int64_t pitch);
    void (*output)(const kiln_winograd_run *run);
} kiln_winograd_kernels;

/* Rows */

/* A step of the running softmax, down each of some whole vectors of columns. */
typedef struct {
    float *scores;          /* become weights that are not yet normalised */
    float *sums;            /* over earlier keys; they shrink as the largest score grows */
    float *largest, *total; /* so far */
    int64_t pitch, columns, keys, sum_rows;
    int64_t diagonal; /* column c sees the keys up to c + diagonal */
} kiln_weighing;

/* A centered norm is (x - mean) * scale * gain + bias, and any other has no mean. */
typedef struct {
    const float *gain, *bias; /* either may be NULL */
    int64_t count;
    float epsilon;
    bool centered;
} kiln_row_norm;

/* out += x times a matrix that is read where it lies. One of its two strides is 1. */
typedef struct {
    float *out;
    const float *x, *matrix;
    int64_t depth, depth_stride, columns, column_stride;
} kiln_row_product;

/* Beside the kiln_combine values: the sum of INT32 that are passed as FP32. */
enum { KILN_COMBINE_WORDS = KILN_COMBINE_REPLACE + 1 };

typedef struct {
    /* SUM, PRODUCT, MIN or MAX of a run; with a `center`, the SUM of squared distances from it. */
    float (*along)(kiln_combine combine, const float *x, int64_t count, const float *center);
    /* The same for each of `rows` runs that are `pitch` apart, each with its own center. */
    void (*along_rows)(kiln_combine combine, const float *x, int64_t count, int64_t pitch,
                       int64_t rows, const float *center, float *out);
    /* The same for each of `columns` columns, whose elements are `pitch` apart. */
    void (*across)(kiln_combine combine, const float *x, int64_t count, int64_t pitch,
                   int64_t columns, const float *center, float *out);
    void (*softmax_rows)(float *to, int64_t to_pitch, const float *from, int64_t pitch,
                         int64_t count, int64_t rows, bool logarithm);
    void (*softmax_across)(float *to, int64_t to_pitch, const float *from, int64_t pitch,
                           int64_t count, int64_t columns, bool logarithm);
    void (*normalize)(const kiln_row_norm *norm, float *to, const float *from);
    void (*weigh)(const kiln_weighing *step);
    /* For whole vectors of columns. Those whose total is zero become `otherwise`. */
    void (*divide_columns)(float *x, int64_t pitch, int64_t rows, int64_t columns,
                           const float *total, float otherwise);
    void (*scale)(float *to, const float *from, int64_t count, float factor);
    /* x = exp(x - shift), where no x exceeds the shift. Returns their sum. */
    float (*exponentiate)(float *x, int64_t count, float shift);
    void (*add_product)(const kiln_row_product *product);
    /* Adds x to the totals, and writes them to `out`. */
    void (*accumulate)(double *totals, const float *x, float *out, int64_t count);
} kiln_row_kernels;

/* Recurrent cells. `sums` holds the gates, each of `size` elements, and `recurrent` a GRU's
 * products with h. */
typedef struct {
    void (*rnn)(const float *sums, int64_t size, float *h);
    void (*lstm)(const float *sums, const float *peepholes, int64_t size, float *h, float *c);
    /* reset_h = the reset gate times h */
    void (*gru_reset)(const float *sums, const float *recurrent, int64_t size, const float *h,
                      float *reset_h);
    void (*gru)(const float *sums, const float *recurrent, const float *bias, bool resets_product,
                int64_t size, float *h);
} kiln_cell_kernels;
