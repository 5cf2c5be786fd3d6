/* Image files as inputs. The Python package decodes them, just as it does for calibration. */
#pragma once

#include "cli.h"

#define CLI_IMAGE_FLAGS                                                                                               \
    {"pixels", "MEAN:SCALE",                                                                                          \
     "Gives a float input (pixel - MEAN) * SCALE, each one number or one for each channel. The default is 0:1/255."}, \
        {"resize", "stretch|crop|pad",                                                                                \
         "How an image takes the input's size. The default is stretch."},                                             \
    {                                                                                                                 \
        "channels", "RGB|BGR", "The order of an image's colours. The default is RGB."                                 \
    }

/* By the suffix, or by the first bytes. */
bool cli_is_image(const char *path, const char *bytes, size_t size);

/* The image in the type and layout of `form`, at its height and width unless those are open. */
kiln_tensor cli_read_image(const cli_arguments *arguments, const char *path,
                           const kiln_tensor *form);
