/* NumPy's .npy files. */
#pragma once

#include "kiln/types.h"

#include <stdio.h>

/* Reads a file's bytes as a tensor in C order and this machine's byte order, whose data the caller
 * frees. Returns NULL, or what is wrong with the file. */
const char *cli_parse_npy(const char *bytes, size_t size, kiln_tensor *tensor);

/* Types that NumPy lacks are widened: floats to float32, and 4-bit integers to 8 bits. */
void cli_write_npy(FILE *file, const kiln_tensor *tensor);
