/* Tensors in host memory: their sizes, their elements as numbers, and their shapes as text. */
#pragma once

#include "kiln/types.h"

#include <stdbool.h>

size_t cli_element_count(const kiln_tensor *tensor);
size_t cli_byte_size(const kiln_tensor *tensor);
bool cli_is_float(kiln_dtype dtype);

double cli_element(const kiln_tensor *tensor, size_t index);
/* Floats round to the nearest; an integer type must hold the value. */
void cli_set_element(const kiln_tensor *tensor, size_t index, double value);
kiln_tensor cli_convert(const kiln_tensor *tensor, kiln_dtype dtype);

/* Allocates the data, and fills it with values in [low, high) that depend only on `seed`. */
void cli_fill_uniform(kiln_tensor *tensor, double low, double high, long seed);

/* Such as "1x3x?x?", or "scalar". */
const char *cli_shape_text(const int64_t *shape, int rank);

/* Reads "1x3x224x224" into the tensor's shape; "" and "scalar" have rank 0. */
bool cli_parse_shape(const char *text, kiln_tensor *tensor);
