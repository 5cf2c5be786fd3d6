/* Sample inputs for a build, from .npy files. */
#pragma once

#include "cli.h"

#define CLI_CALIBRATION_FLAG                                                                                                    \
    {                                                                                                                           \
        "calibration", "[NAME=]FOLDER",                                                                                         \
            "Sample inputs for int8, fp8 or --tolerance: a folder of .npy files, or one file. With several inputs, name each.", \
            true                                                                                                                \
    }

/* Gives the command's config the samples that --calibration names, if any. */
void cli_use_calibration(const cli_arguments *arguments);
