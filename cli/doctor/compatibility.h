/* Which drivers, cards and packages go with each release of CUDA. */
#pragma once

#include "doctor/doctor.h"

typedef struct {
    cli_version cuda;
    int first_driver;
    int oldest_sm;                                            /* that the packages are built for */
    const char *torch_index, *onnxruntime, *tensorrt, *nvrtc; /* for pip */
    const char *cudnn;                                        /* for apt */
} cli_release;

enum { CLI_OLDEST_SM = 75 };
const cli_release *cli_oldest_release(void);

/* The row that covers a version; the newest if the version is unknown. */
const cli_release *cli_release_of(cli_version cuda);
/* The newest that suits the driver and every card. */
const cli_release *cli_suited_release(const cli_driver *driver);
/* A driver runs every release of its own major version, and every older one. */
bool cli_driver_runs(const cli_driver *driver, cli_version cuda);
