/* Element types and conversions between them. Data may be unaligned, as in a mapped model. */
#pragma once

#include "base/error.h"

bool kiln_dtype_is_float(kiln_dtype dtype);
bool kiln_dtype_is_signed(kiln_dtype dtype);
/* By NumPy's name; 0 if there is none. */
kiln_dtype kiln_dtype_named(const char *name);
/* The finite range. */
double kiln_dtype_lowest(kiln_dtype dtype);
double kiln_dtype_highest(kiln_dtype dtype);

/* Stores to a float type round to nearest even; 8-bit floats saturate. A float stored to an integer
 * type is truncated and saturates, with NaN as 0. An integer stored to a narrower one wraps. */
double kiln_load_float(kiln_dtype dtype, const void *data, int64_t index);
int64_t kiln_load_int(kiln_dtype dtype, const void *data, int64_t index);
void kiln_store_float(kiln_dtype dtype, void *data, int64_t index, double value);
void kiln_store_int(kiln_dtype dtype, void *data, int64_t index, int64_t value);

/* Converts `count` dense elements by those rules; quick between FP32 and the narrower floats. */
void kiln_convert(kiln_dtype to_type, void *to, kiln_dtype from_type, const void *from,
                  int64_t count);

int64_t kiln_tensor_count(const kiln_tensor *tensor);
size_t kiln_tensor_bytes(const kiln_tensor *tensor);
