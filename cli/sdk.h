/* The files of hosts/tensorrt and Kiln's own headers, which the build embeds. */
#pragma once

#include <stddef.h>

typedef struct {
    const char *name, *text; /* its name is its path in the folder that `kiln sdk` makes */
} cli_sdk_file;

/* Ends with a NULL name. */
extern const cli_sdk_file cli_sdk_files[];
