/* What the tuner and the reports need to know of a group. */
#pragma once

#include "schedule/backend.h"

/* A key is two hashes with a dash between them. The first covers structure, types, shapes and
 * strides, and decides the tactic. With the second, which covers the numbers that a kernel may hold
 * as literals, the library's sources and the device's limits, it decides the code. Neither covers
 * names or weights. */
enum { KILN_TACTIC_KEY_LENGTH = 16 };
const char *kiln_group_key(kiln_arena *arena, const kiln_target *target, const kiln_group *group);

/* Such as "conv+add+relu". */
const char *kiln_group_operations(kiln_arena *arena, const kiln_group *group);
/* The operations, and the types and shapes that they read and write. */
const char *kiln_group_describe(kiln_arena *arena, const kiln_group *group, const int64_t *symbols);

kiln_dtype kiln_group_precision(const kiln_group *group);
kiln_dim kiln_group_flops(kiln_dims *dims, const kiln_group *group);
kiln_dim kiln_group_bytes(kiln_dims *dims, const kiln_group *group);
/* One number that grows with the group's shapes. */
kiln_dim kiln_group_work(kiln_dims *dims, const kiln_group *group);
/* Those by which its tactic is chosen. */
void kiln_group_sizes(kiln_dims *dims, const kiln_group *group, kiln_dim sizes[KILN_SIZE_COUNT]);

/* Whether it depends on a size that the data or a loop decides. */
bool kiln_group_is_late(const kiln_group *group);
