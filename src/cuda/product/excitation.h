/* The two small layers of a squeeze-and-excite block in one kernel; see kernels/excite.cu. */
#pragma once

#include "cuda/product/product.h"

/* Whether the last two parts of the group suit that kernel. */
bool kiln_excitation_fits(const kiln_target *target, const kiln_group *group);

/* Each image's means come from `parts` rows of FP32 sums, or with 0 from the group's input. */
double kiln_excitation_us(const kiln_target *target, const kiln_group *group, int64_t parts,
                          const int64_t *symbols);
void kiln_make_excitation(const kiln_target *target, const kiln_group *group, const kiln_view *sums,
                          int64_t parts, kiln_program_builder *out);
