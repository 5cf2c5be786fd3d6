/* Measures how far a choice of precisions takes a graph's outputs from those of FP32. */
#pragma once

#include "quantize/ranges.h"
#include "quantize/runner.h"

typedef struct {
    kiln_tensor *inputs, *expected;
} kiln_case;

typedef struct {
    kiln_arena *arena;
    const kiln_graph *graph; /* simplified, and still in the model's types */
    kiln_device *device;
    const kiln_ranges *ranges;
    const kiln_config *config; /* for its plugins */
    kiln_map *known_scales;
    kiln_arena *reference_arena;
    kiln_runner reference;
    KILN_LIST(kiln_case) cases;
    size_t kept_bytes, passed_over;
} kiln_judge;

typedef struct {
    double error; /* relative L2 over all the cases, on the worst output; infinite for overflow */
    const char *output;
} kiln_verdict;

/* Keeps a sample and its outputs, unless there are too many already. */
void kiln_judge_add(kiln_judge *judge, const kiln_tensor *inputs, const char *what);

/* A device may compute wider than a plan says, which the next device to open it may not. */
typedef enum { KILN_AS_PLANNED, KILN_AS_RUN_HERE } kiln_rounding;

/* Builds with the config's precisions, and runs at most `most_cases`. */
kiln_verdict kiln_judge_config(kiln_judge *judge, const kiln_config *config, kiln_rounding rounding,
                               size_t most_cases);

/* The names of the layers that would run in 8 bits, as keys. */
kiln_map kiln_judge_eight_bit_layers(kiln_judge *judge, const kiln_config *config,
                                     kiln_rounding rounding);
