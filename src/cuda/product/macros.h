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
/* The same for an operand of the anchor, with NAME_STRIDE_0 and so on. */
void kiln_define_strided_operand(kiln_kernel *kernel, const char *name, int index);
kiln_address kiln_operand_address(kiln_kernel *kernel, const kiln_operand *operand);

/* Whether a tensor map can describe the operand, with rows along that axis. */
bool kiln_fits_tensor_map(const kiln_operand *operand, int inner_axis);
/* A map over the listed axes, innermost first, whose box is `rows` rows of `width` bytes. An axis
 * that is negative or has no stride gets the size 1. */
void kiln_define_strided_map(kiln_kernel *kernel, const char *name, const kiln_operand *operand,
                             const int *axes, int count, int width, int rows);

/* Spell out the two forms of wgmma() in kernels/ptx.cuh, for 64 rows by `columns`. */
void kiln_define_wgmma(kiln_kernel *kernel, kiln_dtype input_type, int columns);
/* Another like the first, as NAME_TEXT and NAME_SUMS. */
void kiln_define_named_wgmma(kiln_kernel *kernel, const char *name, kiln_dtype input_type,
                             int columns);
/* For 16-bit operands, either of which may lie across its depth. */
void kiln_define_transposing_wgmma(kiln_kernel *kernel, kiln_dtype type, int columns, bool a_across,
                                   bool b_across);
void kiln_define_wgmma_from_registers(kiln_kernel *kernel, kiln_dtype type, int columns,
                                      bool b_across);
/* Spells out sparse_wgmma(), for 64 filters by `columns` rows of the input. */
void kiln_define_sparse_wgmma(kiln_kernel *kernel, kiln_dtype input_type, int columns);

/* The variable that holds a node of the kernel's group, and the statement that declares it. */
const char *kiln_node_variable(kiln_kernel *kernel, const kiln_node *node);
/* Whether the node is one expression, with no fault to report. */
bool kiln_is_plain_statement(const kiln_group *group, const kiln_node *node);
void kiln_emit_statement(kiln_kernel *kernel, const kiln_node *node, const char *const *operands);
