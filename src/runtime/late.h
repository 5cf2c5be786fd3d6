/* Buffers whose sizes only the run knows. Those that one segment is the first to write are laid out
 * together by lifetime, just before it runs. */
#pragma once

#include "runtime/memory.h"

typedef struct {
    KILN_LIST(const kiln_buffer *) buffers;
    int64_t *sizes, *offsets, size; /* of the last layout */
    kiln_dynamic_buffer memory;
} kiln_late_arena;

/* By step: for a segment, the arena of its new buffers, and for a RESERVE, the one that takes its
 * place. Either may be NULL. */
kiln_late_arena **kiln_find_late_arenas(kiln_arena *arena, const kiln_program *program,
                                        const kiln_device *device);

void kiln_place_late_arena(kiln_context *context, kiln_late_arena *late);
