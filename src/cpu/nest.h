/* Loop nests: terms compiled to instructions, each of which works on a block of rows and columns
 * that stays in the first-level cache. Memory is thus passed over once. */
#pragma once

#include "cpu/term.h"

/* Elements in a block. */
enum { KILN_NEST_BLOCK = 1536 };

typedef struct {
    enum {
        KILN_NEST_LOAD,
        KILN_NEST_GATHER,
        KILN_NEST_IOTA, /* the place's strides are its steps */
        KILN_NEST_NUMBER,
        KILN_NEST_SOURCE,
        KILN_NEST_VECTOR,    /* by `function` */
        KILN_NEST_CONVERT,   /* by kiln_convert */
        KILN_NEST_REFERENCE, /* by the reference evaluation of `node` */
        KILN_NEST_VALIDATE,  /* by `node`'s rule; place `from` has the fault's record */
        KILN_NEST_STORE,     /* of its argument */
        KILN_NEST_COPY       /* from one place straight to another */
    } kind;
    int result, arguments[KILN_MOST_OPERANDS], argument_count; /* registers */
    int from, lookup_count; /* a place; its lookups' places follow it */
    int to;                 /* the place where the result is stored, or -1 */
    int64_t element_bytes, argument_bytes[KILN_MOST_OPERANDS];
    kiln_dtype dtype, argument_types[KILN_MOST_OPERANDS];
    kiln_block_fn *function;
    kiln_block_constants constants;
    const kiln_node *node;
    const char *number; /* KILN_MOST_LANES times over */
} kiln_nest_instruction;

/* Axis 0 is the columns and axis 1 the rows. Distances are in bytes. */
typedef struct {
    union {
        char *data;
        kiln_fault_record *record;
    };
    int64_t stride[KILN_MAX_RANK];
    int64_t lookup_size, lookup_stride, first;
} kiln_nest_place;

typedef struct {
    const kiln_copy_kernels *copy;
    const kiln_nest_instruction *instructions;
    int instruction_count, place_count, register_count, rank;
    int64_t register_bytes;
    kiln_chain_fn *run_chain;
    const kiln_link *links; /* the same work as a chain, for when the strides allow it */
    int link_count;
    bool is_chained;
    bool is_serial; /* an instruction needs the caller's guard, and the queue's arena */
    kiln_arena *arena;
    int64_t size[KILN_MAX_RANK];
    int64_t least_pitch; /* of a register's rows, in elements */
    int64_t block_columns, task_rows, task_columns, rows;
    kiln_nest_place places[];
} kiln_nest;

typedef struct {
    const kiln_term *term;
    kiln_view view;
} kiln_nest_output;

/* Adds a launch that stores the terms at every position of the shape. */
void kiln_nest_add(kiln_cpu_maker *m, const kiln_shape *shape, const kiln_nest_output *outputs,
                   size_t count);

/* The view's axes from the longest stride to the shortest. */
void kiln_nest_order(const kiln_shape *shape, const kiln_view *view, int *order);

/* For a nest within another kernel's launch: compile it, leave `bytes` for it among the parameters,
 * and install it there. The last axis of `order` is the columns, and the others number the rows. */
typedef struct {
    size_t bytes, scratch_bytes;
    bool is_serial;
    struct kiln_nest_compiler *compiler;
} kiln_nest_code;
kiln_nest_code kiln_nest_compile(kiln_cpu_maker *m, const kiln_nest_output *outputs, size_t count);
void kiln_nest_install(const kiln_nest_code *code, kiln_cpu_launch *launch, kiln_nest *nest,
                       const kiln_shape *shape, const int *order);

/* Merges the axes from `first` on wherever every place allows. Call it when the sizes are known. */
void kiln_nest_merge_axes(kiln_nest *nest, int first);

typedef struct {
    int64_t row, rows, column, columns;
    const void *source; /* at that row and column; its elements have four bytes */
    int64_t source_pitch;
} kiln_nest_area;
void kiln_nest_run(const kiln_nest *nest, kiln_nest_area area, void *scratch);

/* For a caller that runs the chain itself, if the nest is chained and has two axes. */
void kiln_nest_bind_chain(const kiln_nest *nest, kiln_bound_chain *chain);

/* Says where the first link finds that row and column. The pitch is in elements. */
static inline void kiln_chain_set_source(kiln_bound_chain *chain, const float *source,
                                         int64_t pitch, int64_t row, int64_t column) {
    uintptr_t origin = (uintptr_t)source - (uintptr_t)(row * pitch + column) * sizeof *source;
    chain->memory[0] = (kiln_link_rows){(char *)origin, pitch * (int64_t)sizeof *source};
}
