#pragma once

#include "cli.h"

/* The names of the variables such as CUDA_PATH_V12_4. */
cli_paths cli_versioned_toolkits(void);
