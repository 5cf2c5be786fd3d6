/* Running a segment one layer at a time. */
#pragma once

#include "runtime/context.h"

/* How many launches from `first` on, and before `end`, belong to the same layer. */
static inline uint32_t kiln_launches_in_layer(const kiln_program *program, uint32_t first,
                                              uint32_t end) {
    uint32_t next = first;
    while (next < end &&
           program->launches.items[next].layer == program->launches.items[first].layer)
        next++;
    return next - first;
}
