/* The largest magnitude to keep of each tensor, by name, and TensorRT's calibration cache. */
#pragma once

#include "base/map.h"
#include "config/config.h"
#include "graph/graph.h"

typedef struct {
    const char *name;
    double range;
    const char *moments; /* in hexadecimal; or NULL */
} kiln_named_range;

/* Start it as {.by_name.arena = arena}. */
typedef struct {
    KILN_LIST(kiln_named_range *) list;
    kiln_map by_name;
    bool are_invented;
} kiln_ranges;

/* It is rounded as a cache would hold it, so that a build from the cache is the same. */
void kiln_set_range(kiln_ranges *ranges, const char *name, double range);
/* Negative if there is none. */
double kiln_range_named(const kiln_ranges *ranges, const char *name);
/* Moments are kept beside a range, so a tensor must have that first. NULL if there are none. */
void kiln_set_moments(kiln_ranges *ranges, const char *name, const char *digits);
const char *kiln_moments_named(const kiln_ranges *ranges, const char *name);
/* The value's own range, or one that follows from those of its operands. Negative if none. */
double kiln_range_of(const kiln_ranges *ranges, const kiln_value *value);
/* The value's name, or that of the one it was cast from. NULL if none. */
const char *kiln_calibrated_name(const kiln_value *value);

/* Reading returns the number of the first damaged line, or 0. For both, a file of another kind is
 * an error, unless it is empty. */
int kiln_read_calibration_cache(kiln_ranges *ranges, const char *path);
/* The same in memory. Parsing keeps `text`, and changes it. */
int kiln_parse_calibration_cache(kiln_ranges *ranges, char *text);
kiln_bytes kiln_print_calibration_cache(const kiln_ranges *ranges, kiln_calibration_method method);
void kiln_write_calibration_cache(const kiln_ranges *ranges, const char *path,
                                  kiln_calibration_method method);
