/* NumPy's .npz files: zip archives of .npy files. */
#pragma once

#include "kiln/types.h"

#include <stdbool.h>

typedef struct {
    char *name;          /* NULL for the one array of a .npy file */
    kiln_tensor tensor;  /* valid unless there is a problem */
    const char *problem; /* which matters only if this array is wanted */
} cli_array;

typedef struct {
    cli_array *items;
    size_t count;
} cli_arrays;

bool cli_holds_arrays(const char *bytes, size_t size);

/* Reads a .npz or .npy file's bytes. Returns NULL, or what is wrong with the file. The caller frees
 * the arrays either way. */
const char *cli_parse_arrays(const char *bytes, size_t size, cli_arrays *arrays);
void cli_free_arrays(cli_arrays *arrays);

/* A failure in these ends the command. */
cli_arrays cli_arrays_in(const char *path, const char *bytes, size_t size);
/* The array of that name or, if `takes_only` and there is just one, that one. */
kiln_tensor cli_array_for(const cli_arrays *arrays, const char *path, const char *name,
                          bool takes_only);
