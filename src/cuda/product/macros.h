/* Pieces of stub that the tensor-core families share. */
#pragma once

#include "cuda/kernel.h"

typedef struct {
    const char *name;
    int64_t value;
} kiln_constant_macro;
void kiln_define_all(kiln_kernel *kernel, const kiln_constant_macro *macros, size_t count);

/* Defines BACKWARDS. Layers that strain L2 walk their tiles in alternate directions, so that each
 * starts on what its predecessor left there. */
void kiln_define_direction(kiln_kernel *kernel);

/* For an operand that may be a constant. */
void kiln_define_operand(kiln_kernel *kernel, const char *name, const kiln_operand *operand);
kiln_address kiln_operand_address(kiln_kernel *kernel, const kiln_operand *operand);

/* Spell out the two forms of wgmma() in kernels/ptx.cuh, for 64 rows by `columns`. */
void kiln_define_wgmma(kiln_kernel *kernel, kiln_dtype input_type, int columns);
void kiln_define_wgmma_from_registers(kiln_kernel *kernel, kiln_dtype type, int columns);

static inline bool kiln_has_wgmma(const kiln_device *device) {
    return device->sm == 90 && device->feature_sm == 90;
}

/* The variable that holds a node of the kernel's group, and the statement that declares it. */
const char *kiln_node_variable(kiln_kernel *kernel, const kiln_node *node);
void kiln_emit_statement(kiln_kernel *kernel, const kiln_node *node, const char *const *operands);
