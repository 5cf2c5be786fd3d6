#pragma once

#include <stdint.h>

/* Tells apart libraries of one version that were built from different sources. */
extern const uint64_t kiln_source_hash;
