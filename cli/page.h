/* The files in page/, which the build embeds. */
#pragma once

#include <stddef.h>

typedef struct {
    const char *name, *text;
} cli_page_file;

enum { CLI_PAGE_MARKUP, CLI_PAGE_SCRIPT };
extern const cli_page_file cli_page_files[];
