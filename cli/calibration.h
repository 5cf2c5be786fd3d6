/* Sample inputs for a build, from .npy and .npz files. */
#pragma once

#include "cli.h"

#define CLI_CALIBRATION_FLAG                                                                                                                                                   \
    {                                                                                                                                                                          \
        "calibration", "[NAME=]FOLDER",                                                                                                                                        \
            "Sample inputs for int8, fp8 or --tolerance: a .npy or .npz file, a folder of them, or a text file that lists them. With several inputs, .npy files need a name.", \
            true                                                                                                                                                               \
    }

/* Gives the command's config the samples that --calibration names, if any. */
void cli_use_calibration(const cli_arguments *arguments);
