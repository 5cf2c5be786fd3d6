/* Operators over weights in blocks that each have a scale. */
#pragma once

#include "lower/call.h"

kiln_lower_fn kiln_lower_matmul_n_bits, kiln_lower_gather_block_quantized;

/* Whether a product's accuracy_level lets its input be rounded to 8 bits. */
bool kiln_may_round_input(kiln_call *c);

/* `zero` may be NULL. */
kiln_value *kiln_dequantize_blocks(kiln_call *c, kiln_value *q, kiln_value *scale, kiln_value *zero,
                                   int axis, int64_t block, kiln_dtype dtype);
