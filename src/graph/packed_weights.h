/* Makes the operands of a packed product, and reads weights back out of them. */
#pragma once

#include "graph/build.h"

enum { KILN_PACKED_DEPTH_UNIT = 32, KILN_LEAST_PACKED_BLOCK = 16 };

/* Codes in a constant, as fields of 1, 2, 4 or 8 bits from the lowest. Strides count fields. */
typedef struct {
    kiln_blob *blob;
    int bits;
    int64_t filters, depth, filter_stride, depth_stride;
} kiln_code_matrix;

/* A constant of uint8 [filters, length * bits / 8], with the low 4 or 8 bits of each code. Place k
 * of a row holds code `order[k]`, or code k if `order` is NULL, or 0 if that is past the depth.
 * Codes that lie so already are not copied. */
kiln_value *kiln_pack_codes(kiln_builder *b, const kiln_code_matrix *matrix, int bits,
                            const int64_t *order, int64_t length);

typedef struct {
    kiln_packed_attrs attrs;
    kiln_value *codes, *scales, *zeros; /* `zeros` may be NULL */
} kiln_packed_weights;

/* Pads x with zeros where the weights' rows are longer. */
kiln_value *kiln_packed_matmul(kiln_builder *b, kiln_value *x, const kiln_packed_weights *weights);

/* The first `count` fields along the last axis of uint8, lowest bits first. */
kiln_value *kiln_unpack_fields(kiln_builder *b, kiln_value *bytes, kiln_dim count, int bits);

/* Some rows of constant weights, or all if `rows` is NULL, as floats. */
kiln_value *kiln_expand_weights(kiln_builder *b, const kiln_packed_weights *weights,
                                kiln_value *rows, kiln_dtype dtype);
