/* The generator behind readers, writers and nests. It evaluates a value separately for each lane,
 * at symbolic indices, and merges lanes whose addresses turn out to be neighbours into one access.
 * So wide accesses survive any chain of movements that keeps elements together. */
#pragma once

#include "base/map.h"
#include "cuda/emit/family.h"

#define KILN_MAX_LANES 64

/* An int variable of the generated code. */
typedef struct {
    const char *name;
    uint32_t id;
    double high; /* it is never negative */
} kiln_variable;

typedef struct {
    const kiln_variable *variable; /* NULL for an open size that stands alone */
    kiln_dim factor;
} kiln_index_term;

/* Interned, with its terms in the order of their variables. */
typedef struct {
    size_t count;
    const kiln_index_term *terms;
} kiln_sum;

/* A remainder is kept as x - d * (x / d), so that flattening split axes again cancels it. */
typedef struct {
    const kiln_sum *sum; /* NULL for none */
    int64_t constant;
} kiln_index;

/* Axes past the rank are zero. */
typedef struct {
    kiln_index axis[KILN_MAX_RANK];
} kiln_position;

/* What the generated code does with one operand in memory. */
typedef struct {
    const kiln_operand *operand;
    kiln_view view;
    const char *pointer; /* NULL until it is first used */
    int accesses;
    int seen;
    kiln_index first_offsets[2];
} kiln_memory_use;

typedef struct kiln_emit_scope {
    struct kiln_emit_scope *outer;
    bool closed;
    int depth;
} kiln_emit_scope;

typedef struct {
    kiln_kernel *kernel;
    kiln_arena *arena;
    kiln_dims *dims;
    bool may_approximate;
    kiln_memory_use *inputs, *outputs; /* as in the group */
    kiln_emit_scope *scope;
    kiln_map sums, known;
    uint32_t variable_count;
    const char *deferred_fault; /* not NULL in a function that has the caller's `peak` */
} kiln_emitter;

/* scope.c: statements, and what is known in the current block */
kiln_emitter *kiln_emitter_create(kiln_kernel *kernel);
void kiln_emit_line(kiln_emitter *e, const char *format, ...) KILN_PRINTF(2, 3);
void kiln_open_block(kiln_emitter *e, const char *head);
void kiln_close_block(kiln_emitter *e);
const void *kiln_recall(kiln_emitter *e, const void *key, size_t size);
void kiln_remember(kiln_emitter *e, const void *key, size_t size, const void *fact);
const char *kiln_fresh_name(kiln_emitter *e);
/* A variable that holds the expression; equal expressions share one. */
const char *kiln_let(kiln_emitter *e, const char *type, const char *expression);

/* index.c */
kiln_index kiln_index_of_size(kiln_emitter *e, kiln_dim size);
/* An int expression whose value is from 0 to `high`. */
kiln_index kiln_index_of_text(kiln_emitter *e, const char *expression, double high);
kiln_index kiln_index_add(kiln_emitter *e, kiln_index a, kiln_index b);
kiln_index kiln_index_minus(kiln_emitter *e, kiln_index a, kiln_dim b);
kiln_index kiln_index_scale(kiln_emitter *e, kiln_index a, kiln_dim factor);
/* `a` is not negative. */
kiln_index kiln_index_divide(kiln_emitter *e, kiln_index a, kiln_dim divisor);
/* Whether `factor` divides every term; the constant is left aside. */
bool kiln_index_steps_by(kiln_index a, int64_t factor);
const char *kiln_index_text(kiln_emitter *e, kiln_index a);
const char *kiln_index_wide_text(kiln_emitter *e, kiln_index a);
/* "true", "false" or a condition, spelt alike for lanes that always agree. */
const char *kiln_index_below(kiln_emitter *e, kiln_index a, kiln_dim bound);
/* Sets the listed axes, outermost first, from an index over all of them. */
void kiln_unflatten(kiln_emitter *e, kiln_index flat, const kiln_shape *shape, const int *axes,
                    int count, kiln_position *position);

/* memory.c */
void kiln_emit_loads(kiln_emitter *e, const kiln_operand *input, const kiln_position *at, int lanes,
                     const char **values);
void kiln_emit_stores(kiln_emitter *e, const kiln_operand *output, const kiln_position *at,
                      int lanes, const char *const *values);

/* evaluate.c */
void kiln_evaluate(kiln_emitter *e, const kiln_value *value, const kiln_position *at, int lanes,
                   const char **values);
/* Makes `text` the value at that position, for the rest of the block. */
void kiln_assume(kiln_emitter *e, const kiln_value *value, const kiln_position *at,
                 const char *text);
/* The position of the element that `shape` repeats there. */
kiln_position kiln_broadcast_position(const kiln_shape *shape, const kiln_position *at);

/* walk.c */
int kiln_walk_lanes(const kiln_walk *walk);
/* Only the main path of a reader, or with no value of the nest, so that its accesses can be
 * counted. */
void kiln_sketch_walk(kiln_emitter *e, const kiln_value *value, const kiln_walk *walk);

/* overflow.c */
/* Reports if any of these lanes of the value overflows, where its group asks for that. */
void kiln_emit_overflow_check(kiln_emitter *e, const kiln_value *value, const kiln_position *at,
                              const char *const *lanes, int count);
/* Whether the value has been rounded, and so checked, by the cast that makes it. */
bool kiln_is_rounded_early(const kiln_group *group, const kiln_value *value);

/* expression.c */
const char *kiln_cuda_number(kiln_arena *arena, kiln_dtype dtype, double number);
/* Whether the node only rounds FP32 to 16 bits, and nothing in the group widens that again. */
bool kiln_rounding_is_idle(const kiln_group *group, const kiln_node *node);
bool kiln_node_is_coarse(const kiln_group *group, const kiln_node *node);
/* The argument for an operand that is the one scale of 8-bit codes or of their sums, or NULL. */
const char *kiln_passed_scale(kiln_kernel *kernel, const kiln_node *node, size_t operand);

/* The quantisation that makes an 8-bit output. Its store can round and saturate, two at a time. */
typedef struct {
    const kiln_node *node;
    const kiln_value *operand;
    double scale, zero;
    bool fast, is_smooth;
    bool takes_gelu; /* of the operand, which 8 bits let it do in fewer steps */
} kiln_final_rounding;
bool kiln_find_final_rounding(const kiln_group *group, const kiln_value *output,
                              kiln_final_rounding *found);
/* The float to store, from the name of the rounding's operand. */
const char *kiln_unrounded_code(kiln_kernel *kernel, const kiln_final_rounding *rounding,
                                const char *operand);
