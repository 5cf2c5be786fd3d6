/* probe.py, which the build embeds. */
#pragma once

#include <stddef.h>

typedef struct {
    const char *name, *text;
} cli_probe_file;

extern const cli_probe_file cli_probe_files[];
