/* A context's memory, which grows on demand and never shrinks. */
#pragma once

#include "runtime/engine.h"

typedef struct {
    kiln_arena *arena;
    char *data;
    size_t capacity;
} kiln_dynamic_buffer;

/* Makes the buffer hold `size` bytes, preserving its contents if `keep`. */
char *kiln_reserve(kiln_context *context, kiln_dynamic_buffer *buffer, size_t size, bool keep);
char *kiln_reserve_pinned(kiln_context *context, kiln_dynamic_buffer *buffer, size_t size);

/* Empties the buffer. Its memory stays for as long as a graph of the caller's may use it. */
void kiln_retire(kiln_context *context, kiln_dynamic_buffer *buffer);
/* Frees what was retired, if no graph is left. */
void kiln_free_retired(kiln_context *context);
