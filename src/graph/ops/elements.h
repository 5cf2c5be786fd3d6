/* How reference evaluations reach the elements of host tensors. */
#pragma once

#include "graph/primitive.h"

#include <string.h>

/* `real` for a float type, else `whole`, which holds a uint64's bits. */
typedef union {
    double real;
    int64_t whole;
} kiln_number;

static inline kiln_number kiln_number_load(const kiln_tensor *tensor, int64_t index) {
    if (tensor->dtype == KILN_FLOAT32) {
        float element;
        memcpy(&element, (const char *)tensor->data + index * sizeof element, sizeof element);
        return (kiln_number){.real = element};
    }
    if (kiln_dtype_is_float(tensor->dtype))
        return (kiln_number){.real = kiln_load_float(tensor->dtype, tensor->data, index)};
    return (kiln_number){.whole = kiln_load_int(tensor->dtype, tensor->data, index)};
}

void kiln_number_store(kiln_tensor *tensor, int64_t index, kiln_number number);
kiln_number *kiln_numbers_load(kiln_arena *arena, const kiln_tensor *tensor);
void kiln_numbers_store(kiln_tensor *tensor, const kiln_number *numbers);

/* Negative, zero or positive. NaN comes last. */
int kiln_number_order(kiln_dtype dtype, kiln_number x, kiln_number y);
/* A mean combines as a sum. */
kiln_number kiln_numbers_combine(kiln_combine combine, kiln_dtype dtype, kiln_number x,
                                 kiln_number y);
kiln_number kiln_combine_start(kiln_combine combine, kiln_dtype dtype);
kiln_number kiln_number_divide(kiln_dtype dtype, kiln_number sum, int64_t count);
void kiln_add_multiple(kiln_dtype dtype, kiln_number *sums, kiln_number factor,
                       const kiln_number *row, int64_t count);

/* Fills the result of a pointwise node, a block of elements at a time. */
typedef void kiln_block_fn(const kiln_evaluation *e, kiln_number *const *in, kiln_number *out,
                           int count);
void kiln_evaluate_pointwise(const kiln_evaluation *e, kiln_block_fn *block);

/* A tensor's elements in some order; offsets and strides count elements. */
typedef struct {
    void *data;
    int64_t offset, stride[KILN_MAX_RANK];
} kiln_strided;

/* Row-major, with stride 0 on axes of size 1. */
kiln_strided kiln_strided_of(const kiln_tensor *tensor);
/* The offset of the `index`th element of a box with the shape of `box`. */
int64_t kiln_strided_at(const kiln_strided *view, const kiln_tensor *box, int64_t index);
/* Copies a box with the shape and type of `box`. */
void kiln_strided_copy(const kiln_tensor *box, kiln_strided to, kiln_strided from);

/* The product of axes first..end-1. */
int64_t kiln_tensor_span(const kiln_tensor *tensor, int first, int end);

/* A tensor as rows that run along the given axes. */
typedef struct {
    int64_t count, length;
    int64_t *starts, *steps; /* element j of row i is at starts[i] + steps[j] */
} kiln_rows;

kiln_rows kiln_rows_along(kiln_arena *arena, const kiln_tensor *tensor, uint32_t axes);
