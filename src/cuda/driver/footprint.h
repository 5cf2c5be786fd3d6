/* What of a run a segment's launches depend on, and so when its CUDA graph can serve again. */
#pragma once

#include "program/program.h"

typedef struct {
    uint32_t symbol;
    KILN_LIST(uint32_t) launches;
} kiln_symbol_readers;

typedef struct {
    KILN_LIST(uint32_t) movable;        /* buffers other than weights */
    KILN_LIST(kiln_symbol_readers) key; /* each set of values has a graph of its own */
    /* Symbols that the run sets, such as a loop's turn, and that are only arguments of a few
     * launches. One graph serves all their values, with those nodes updated. */
    KILN_LIST(kiln_symbol_readers) patched;
} kiln_footprint;

kiln_footprint kiln_footprint_of(kiln_arena *arena, const kiln_program *program, uint32_t first,
                                 uint32_t count);
