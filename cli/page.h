/* kiln inspect --html: one page that needs nothing else. */
#pragma once

#include "profile.h"

/* The files in page/, which the build embeds: the markup, and then the scripts in running order. */
typedef struct {
    const char *name, *text;
} cli_page_file;

extern const cli_page_file cli_page_files[];

typedef struct {
    const char *path;
    cli_profile profile;
} cli_page_plan;

/* `model`, read from `model_path`, gives the layers' shapes and attributes. It may be NULL. */
void cli_write_page(FILE *file, const cli_page_plan *plans, size_t count, kiln_network *model,
                    const char *model_path);

/* page_model.c: a JSON object with the network's inputs, constants, layers and outputs. */
void cli_write_model(FILE *file, kiln_network *network, const char *path);
