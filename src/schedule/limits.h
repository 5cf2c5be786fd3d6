/* Which tensors may have 2^31 elements or more. Their coordinates keep to 32 bits, and only the
 * final offset is wider. */
#pragma once

#include "schedule/group.h"

/* Whether the group's kernels must reach the operand by 64-bit offsets. */
bool kiln_operand_is_long(const kiln_group *group, const kiln_operand *operand);
