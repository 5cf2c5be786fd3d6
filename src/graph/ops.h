/* The primitives and their attributes. Shapes are logical and row-major, with images as NCHW;
 * layout is the scheduler's affair. Floats narrower than FP32 are computed in FP32. */
#pragma once

#include "graph/dim.h"

#define KILN_OPS(X)                                                                                \
    X(SIZES, sizes)           /* () -> the attribute's dimensions, as an integer or bool tensor */ \
    X(IOTA, iota)             /* () -> [count] holding 0, 1, 2, ... */                             \
    X(SEED, seed)             /* () -> uint32[4] that changes from run to run; see below */        \
    X(UNARY, unary)           /* (x) */                                                            \
    X(BINARY, binary)         /* (a, b) */                                                         \
    X(SELECT, select)         /* (condition, if_true, if_false) */                                 \
    X(CAST, cast)             /* (x), by the rules in base/dtype.h */                              \
    X(VALIDATE, validate)     /* (int64 x, bound) -> x; see kiln_validity */                       \
    X(QUANTIZE, quantize)     /* (x, scale, zero) -> saturate(round(x / scale) + zero) */          \
    X(DEQUANTIZE, dequantize) /* (q, scale, zero) -> (q - zero) * scale */                         \
    X(RESHAPE, reshape)       /* (x) */                                                            \
    X(TRANSPOSE, transpose)   /* (x) */                                                            \
    X(BROADCAST, broadcast)   /* (x) of the same rank; an open size may turn out to be 1 */        \
    X(SLICE, slice)           /* (x) */                                                            \
    X(PAD, pad)               /* (x, scalar fill) */                                               \
    X(CONCAT, concat)         /* (x...) */                                                         \
    X(GATHER, gather)         /* (x, indices), as ONNX's Gather */                                 \
    X(SCATTER, scatter)       /* (x[R,S], indices[U], updates[U,S]), applied in order */           \
    X(REDUCE, reduce)         /* (x); reduced axes stay, with size 1 */                            \
    X(ARG_REDUCE, arg_reduce) /* (x) -> int64; the axis stays, with size 1 */                      \
    X(CUMULATIVE, cumulative) /* (x), inclusive and forwards */                                    \
    X(TOP_K, top_k)           /* (x[R,N]) -> values[R,k], int64 indices[R,k]; a stable sort */     \
    X(FFT, fft)               /* (re[R,N], im[R,N]?) -> re, im; forwards and unscaled */           \
    X(MATMUL, matmul)         /* (a[...,M,K], b[...,K,N]) of one rank; batch axes of 1 repeat */   \
    X(CONV, conv)             /* (x[N,C,...], w[F,C/groups,...]), with 2 or 3 spatial axes */      \
    X(POOL, pool)             /* (x[N,C,...]), with 2 or 3 spatial axes */                         \
    X(SOFTMAX, softmax)       /* (x) */                                                            \
    X(NORM, norm)             /* (x) -> (x - mean) / sqrt(variance + epsilon) */                   \
    X(ATTENTION, attention)   /* (q[B,H,S,D], k[B,G,T,D], v[B,G,T,E], bias?, mask?) */             \
    X(RECURRENT, recurrent)   /* see kiln_recurrent_attrs */                                       \
    X(NONZERO, nonzero)       /* (bool x[N]) -> int64 positions[N], padded with 0; int64 count */  \
    X(NMS, nms)               /* see kiln_nms_attrs */                                             \
    X(BITCAST, bitcast)       /* (x): a float's bits as an integer of its width, or the reverse */ \
    X(READ_SIZES, read_sizes) /* (int64 x) -> nothing; gives its elements to late symbols */       \
    X(CHECK, check)           /* () -> nothing; fails the run unless a relation holds */           \
    X(PACKED_MATMUL, packed_matmul)     /* see kiln_packed_attrs */                                \
    X(PAGED_ATTENTION, paged_attention) /* see kiln_paged_attrs */                                 \
    X(PLUGIN, plugin) /* (x...) -> y..., by the user's code; see kiln_plugin_attrs */              \
    X(IF, if)         /* see kiln_control_attrs */                                                 \
    X(LOOP, loop)

/* These stand for a norm in the graph for one target. No plan holds them. */
#define KILN_TARGET_OPS(X)                                                                         \
    X(MOMENTS, moments)     /* (x) -> FP32 [kept axes..., 2]: the sums of x and of its square */   \
    X(STATISTIC, statistic) /* (moments[...,P,2]) -> [...,1]; see kiln_statistic_attrs */

/* Operands of the pointwise primitives, and attention's bias and mask, have the result's rank, and
 * each of their sizes is the result's or the constant 1. A negative index counts from the end. An
 * index still out of range is clamped by gather and skipped by scatter, so a run stays inside its
 * tensors while `validate` reports it. `zero` has the quantised type, and `scale` is FP32. */

/* What `validate` asks of each element. If one that is needed fails, so does the run. */
typedef enum {
    KILN_VALID_INDEX,    /* from -bound to bound - 1 */
    KILN_VALID_POSITION, /* from 0 to bound - 1 */
    KILN_VALID_DIVISOR   /* not the bound, which is 0 */
} kiln_validity;

static inline bool kiln_is_valid(kiln_validity rule, int64_t x, int64_t bound) {
    if (rule == KILN_VALID_DIVISOR) return x != bound;
    return x < bound && (x >= 0 || (rule == KILN_VALID_INDEX && x + bound >= 0));
}

/* A seed's first two words are random. The others follow from how many runs the engine has made.
 * All four are zero in the reference evaluation, and in runs that are compared with one another. */
enum { KILN_SEED_WORDS = 4 };

#define KILN_OP_ENUM(NAME, name) KILN_OP_##NAME,
typedef enum { KILN_OPS(KILN_OP_ENUM) KILN_TARGET_OPS(KILN_OP_ENUM) KILN_OP_COUNT } kiln_op;

/* ROUND goes to even. IS_NAN and IS_INF give bool. NOT is logical on bool, bitwise on integers. */
// clang-format off
#define KILN_UNARY_FUNCTIONS(X) \
    X(NEG, neg) X(ABS, abs) X(SIGN, sign) X(FLOOR, floor) X(CEIL, ceil) X(ROUND, round) \
    X(SQRT, sqrt) X(EXP, exp) X(LOG, log) X(SIN, sin) X(COS, cos) X(TAN, tan) X(ASIN, asin) \
    X(ACOS, acos) X(ATAN, atan) X(SINH, sinh) X(COSH, cosh) X(TANH, tanh) X(ASINH, asinh) \
    X(ACOSH, acosh) X(ATANH, atanh) X(ERF, erf) X(RELU, relu) X(SIGMOID, sigmoid) X(SILU, silu) \
    X(GELU, gelu) X(GELU_TANH, gelu_tanh) X(SOFTPLUS, softplus) X(IS_NAN, is_nan) \
    X(IS_INF, is_inf) X(NOT, not)
// clang-format on

/* Both operands have one type; comparisons give bool. Integer DIV truncates, and division by 0
 * gives 0. MOD takes the divisor's sign and REM the dividend's. MIN and MAX pass NaN on. */
// clang-format off
#define KILN_BINARY_FUNCTIONS(X) \
    X(ADD, add) X(SUB, sub) X(MUL, mul) X(DIV, div) X(MOD, mod) X(REM, rem) X(POW, pow) \
    X(MIN, min) X(MAX, max) X(EQUAL, equal) X(LESS, less) X(LESS_EQUAL, less_equal) X(AND, and) \
    X(OR, or) X(XOR, xor) X(SHIFT_LEFT, shift_left) X(SHIFT_RIGHT, shift_right)
// clang-format on

#define KILN_FUNCTION_ENUM(NAME, name) KILN_##NAME,
typedef enum { KILN_UNARY_FUNCTIONS(KILN_FUNCTION_ENUM) } kiln_unary_function;
typedef enum { KILN_BINARY_FUNCTIONS(KILN_FUNCTION_ENUM) } kiln_binary_function;

/* How reduce, cumulative, pool and scatter combine values. Only scatter replaces. */
typedef enum {
    KILN_COMBINE_SUM,
    KILN_COMBINE_MEAN,
    KILN_COMBINE_PRODUCT,
    KILN_COMBINE_MIN,
    KILN_COMBINE_MAX,
    KILN_COMBINE_REPLACE
} kiln_combine;

/* Output o of a spatial axis reads input o * stride - pad + tap * dilation. Positions outside the
 * input are zero to a convolution and absent to a pool. */
typedef struct {
    int rank;
    int64_t size[3], stride[3], dilation[3];
    kiln_dim pad[3], out[3];
} kiln_window;

typedef struct {
    size_t count;
    const kiln_dim *items;
} kiln_dim_span;

/* INT8 or UINT8 times INT8 gives INT32, and 8-bit floats give FP32; other types give their own.
 * `tf32` permits FP32 operands to be rounded to TF32. */
typedef struct {
    kiln_window window;
    int64_t groups;
    bool tf32;
} kiln_conv_attrs;

/* A mean divides by the count of positions from -counted_before to size + counted_after. */
typedef struct {
    kiln_window window;
    kiln_combine combine; /* SUM, MEAN or MAX */
    kiln_dim counted_before[3], counted_after[3];
} kiln_pool_attrs;

/* softmax(scale * q k' + bias) v, giving [B,H,S,E]. Query head h uses key head h / (H / G). The
 * bias [B,H,S,T] is FP32 or of q's type. Where the bool mask is false and the bias is at most
 * KILN_MASKED_SCORE, the score is the bias alone, whatever q k' is. If causal, query s sees keys up
 * to s + causal_offset. A row whose scores are all -inf gives NaN, or zeros with
 * `zero_masked_rows`. With `zero_nan_rows` too, so does one with a score of NaN or inf. A kernel
 * need not read a key or value that is not seen, or whose bias is below -1e30. */
enum { KILN_MASKED_SCORE = -4096 };
typedef struct {
    double scale;
    bool causal, zero_masked_rows;
    kiln_dim causal_offset;
    bool zero_nan_rows;
} kiln_attention_attrs;

/* (x[...,K], uint8 codes[N,K*bits/8], scales[N,K/block], zeros[N,K/block]?) -> x w' [...,N], where
 * w[n,k] = (code[n,k] - zero[n,k/block]) * scale[n,k/block].
 * A code is UINT4, INT4, UINT8, INT8 or FLOAT8_E4M3; of two in a byte, the low one comes first.
 * `block` divides K, and is K or a power of two from 16 up. K is fixed, and a multiple of 32.
 * Scales are floats; zeros are integers of 8 bits or floats; either may have the size 1 on any
 * axis. */
typedef struct {
    kiln_dtype code;
    int64_t block;
    /* x may be rounded to 8 bits: beside E4M3 codes to E4M3, with a scale for each row, and else to
     * integers, with a scale for every 32 or fewer. */
    bool rounds_input;
} kiln_packed_attrs;

static inline int kiln_code_bits(kiln_dtype code) {
    return code == KILN_UINT4 || code == KILN_INT4 ? 4 : 8;
}

/* Causal attention of B sequences over a cache in pages of P slots:
 * (q[T,H,D], k[T,G,D], v[T,G,D], keys[N,G,P,D], values[N,G,P,D], int32 starts[B+1],
 *  int32 lengths[B], int32 pages[B,M]) -> y[T,H,D], keys, values.
 * Sequence b has the tokens from starts[b] up to starts[b+1], which are the last of its lengths[b].
 * Its position i lies in slot i % P of page pages[b,i/P]. The results are the cache with k and v
 * written there, and each token's attention over its own and earlier positions, or with a `window`
 * over the last so many. Query head h uses key head h / (H / G). A score is s = scale * q k', or
 * with a `cap`, cap * tanh(s / cap).
 * Tokens from starts[B] on are padding, and give zeros. No other slot is read, so the rest may hold
 * anything. Sequences may share the pages that none of them writes. Numbers that are out of range
 * give unspecified results, but stay inside the tensors.
 * The cache has q's type, or else is FLOAT8_E4M3 and holds each element over `cache_scale`. */
typedef struct {
    double scale, cap, cache_scale;
    int64_t window;
} kiln_paged_attrs;

enum {
    KILN_PAGED_QUERY,
    KILN_PAGED_KEY,
    KILN_PAGED_VALUE,
    KILN_PAGED_KEYS,
    KILN_PAGED_VALUES,
    KILN_PAGED_STARTS,
    KILN_PAGED_LENGTHS,
    KILN_PAGED_PAGES,
    KILN_PAGED_OPERANDS
};

/* What a norm subtracts or else multiplies by, from the moments of P parts that have `count`
 * elements in all. A sum of squares counts by its magnitude, so that the random numbers on which
 * kernels are compared give a variance too. */
typedef struct {
    kiln_dtype dtype;
    int64_t count;
    double epsilon;
    bool centered, is_scale;
} kiln_statistic_attrs;

/* One forward direction, with ONNX's gate order and default activations:
 * (gates[T,B,G*H], r[G*H,H], extra[3,H], h[B,H], c[B,H], int32 lengths[B]) -> y[T,B,H], h, c.
 * `gates` is the input's projection plus the biases. `extra` holds an LSTM's peepholes, or in its
 * first row a GRU's recurrent bias for the hidden gate. Past a row's length, y is zero. */
typedef struct {
    enum { KILN_CELL_RNN, KILN_CELL_GRU, KILN_CELL_LSTM } cell;
    bool linear_before_reset;
} kiln_recurrent_attrs;

/* (corner boxes[B,N,4], scores[B,C,N], scalar iou_threshold, scalar score_threshold)
 * -> int64 kept[B,C,limit]: box indices by falling score, padded with -1.
 * Boxes of 5 numbers are rotated: a centre, a width, a height, and the width's angle from x to y.
 */
typedef struct {
    kiln_dim limit;
} kiln_nms_attrs;

typedef struct {
    kiln_dim a, b;
    enum { KILN_CHECK_EQUAL, KILN_CHECK_AT_MOST } relation;
    const char *what; /* such as "the inner sizes must be equal"; the values follow it */
} kiln_check_attrs;

/* `outputs` holds, for each result, its type, its rank and then its sizes. No text is NULL. */
typedef struct {
    const char *name, *fields, *source;
    kiln_dim_span outputs;
    kiln_dim workspace;
} kiln_plugin_attrs;

/* Regions read outer values freely.
 * if: (scalar bool) with two regions. Where the branches' sizes differ, a result has a late symbol.
 * loop: (scalar bool, carried...) with one region, from (carried...) to (bool, carried...,
 * scans...). It runs while the condition holds, at most `trip_limit` times, with the late symbol
 * `iteration` counting from 0. Its results are the carried values and the scans, stacked on a new
 * first axis. A size that changes from turn to turn is a late symbol in the parameter, and one in
 * the result. */
typedef struct {
    kiln_dim trip_limit, iteration;
} kiln_control_attrs;

typedef union {
    struct {
        kiln_dtype dtype;
        kiln_shape shape;
        kiln_dim_span values;
    } sizes;
    struct {
        kiln_dtype dtype;
        kiln_dim count;
    } iota;
    struct {
        kiln_unary_function function;
    } unary;
    struct {
        kiln_binary_function function;
    } binary;
    struct {
        kiln_dtype dtype;
    } cast, bitcast, dequantize;
    struct {
        kiln_validity rule;
    } validate;
    struct {
        kiln_shape shape;
    } reshape, broadcast;
    struct {
        int from[KILN_MAX_RANK];
    } transpose; /* result axis i is operand axis from[i] */
    struct {
        kiln_dim start[KILN_MAX_RANK];
        int64_t step[KILN_MAX_RANK];
        kiln_shape shape;
    } slice;
    struct {
        kiln_dim before[KILN_MAX_RANK];
        kiln_shape shape;
    } pad; /* a negative amount crops */
    struct {
        int axis;
    } concat, gather;
    struct {
        kiln_combine combine;
    } scatter;
    struct {
        kiln_combine combine;
        uint32_t axes;
    } reduce; /* a bit for each axis */
    struct {
        int axis;
        bool largest, last;
    } arg_reduce;
    struct {
        kiln_combine combine;
        int axis;
    } cumulative;
    struct {
        kiln_dim k;
        bool largest;
    } top_k;
    struct {
        bool tf32;
    } matmul;
    kiln_conv_attrs conv;
    struct {
        bool optional;
    } quantize; /* a target may skip the rounding: x / scale goes on to the dequantize */
    kiln_pool_attrs pool;
    struct {
        int axis;
        bool log;
    } softmax;
    struct {
        uint32_t axes;
        double epsilon;
        bool centered;
    } norm; /* not centered: RMS norm */
    struct {
        uint32_t axes;
    } moments;
    kiln_statistic_attrs statistic;
    kiln_attention_attrs attention;
    kiln_packed_attrs packed_matmul;
    kiln_paged_attrs paged_attention;
    kiln_recurrent_attrs recurrent;
    kiln_nms_attrs nms;
    struct {
        kiln_dim_span symbols;
    } read_sizes;
    kiln_check_attrs check;
    kiln_plugin_attrs plugin;
    kiln_control_attrs loop;
} kiln_attrs;

const char *kiln_op_name(kiln_op op);
const char *kiln_unary_name(kiln_unary_function function);
const char *kiln_binary_name(kiln_binary_function function);

const char *kiln_combine_name(kiln_combine combine);

/* unary, binary, select, cast, validate, quantize, dequantize */
bool kiln_op_is_pointwise(kiln_op op);
/* sizes, iota, reshape, transpose, broadcast, slice, pad, concat, gather */
bool kiln_op_is_movement(kiln_op op);
