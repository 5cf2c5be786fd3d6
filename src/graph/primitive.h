/* What defines a primitive: its attributes, its shape rule and its reference evaluation. */
#pragma once

#include "base/dtype.h"
#include "base/numbers.h"
#include "graph/build.h"

/* One attribute. Plans name it and its choices by these strings, which therefore never change. */
typedef struct {
    const char *name;
    size_t offset; /* in kiln_attrs */
    enum {
        KILN_FIELD_BOOL,
        KILN_FIELD_INT,
        KILN_FIELD_INT64,
        KILN_FIELD_REAL,
        KILN_FIELD_DIM,
        KILN_FIELD_DTYPE,
        KILN_FIELD_CHOICE,
        KILN_FIELD_TEXT,
        KILN_FIELD_REMARK /* text that changes no result */
    } type;
    enum {
        KILN_FIELD_SINGLE,
        KILN_FIELD_PER_AXIS,         /* of the first operand */
        KILN_FIELD_PER_SPATIAL_AXIS, /* of the first operand */
        KILN_FIELD_SHAPE,
        KILN_FIELD_SPAN
    } extent;
    const char *const *choices; /* ends with NULL */
} kiln_field;

#define KILN_FIELD(name, member, type, extent)                                                     \
    { name, offsetof(kiln_attrs, member), KILN_FIELD_##type, KILN_FIELD_##extent, NULL }
#define KILN_CHOICE_FIELD(name, member, choices)                                                   \
    { name, offsetof(kiln_attrs, member), KILN_FIELD_CHOICE, KILN_FIELD_SINGLE, choices }
#define KILN_FIELDS(...) ((const kiln_field[]){__VA_ARGS__, {0}})

/* An element of an attribute; a type or a choice is its name. */
typedef struct {
    enum { KILN_ITEM_WHOLE, KILN_ITEM_REAL, KILN_ITEM_DIM, KILN_ITEM_TEXT } kind;
    union {
        int64_t whole;
        double real;
        kiln_dim dim;
        const char *text;
    };
} kiln_item;

size_t kiln_field_length(const kiln_field *field, const kiln_node *node);
kiln_item kiln_field_get(const kiln_field *field, const kiln_node *node, size_t index);
/* False if the items do not suit the field. The node's operands are already set. */
bool kiln_field_set(kiln_arena *arena, const kiln_field *field, kiln_node *node,
                    const kiln_item *items, size_t count);

typedef struct {
    kiln_dtype dtype;
    kiln_shape shape;
} kiln_type;

enum { KILN_MAX_RESULTS = 16 };

typedef struct {
    kiln_arena *arena; /* for working space */
    const kiln_attrs *attrs;
    const int64_t *symbols;
    const kiln_tensor *in;
    size_t in_count;
    kiln_tensor *out; /* not all empty */
} kiln_evaluation;

typedef struct {
    size_t min_in, max_in, out_count;
    const kiln_field *fields;
    /* Validates everything, since a plan may hold anything. It may conform the node's operands and
     * normalise its attributes; `out` starts as the type of the first operand. */
    void (*infer)(kiln_builder *b, kiln_node *node, kiln_type *out);
    void (*evaluate)(const kiln_evaluation *e); /* NULL if it cannot be folded */
    /* Optional: whether the result is just the first operand, given that their types are equal. */
    bool (*is_identity)(const kiln_node *node);
    /* Optional: operations for each element of the result, if many. */
    int64_t (*cost)(const kiln_node *node);
} kiln_primitive;

#define KILN_DECLARE_PRIMITIVE(NAME, name) extern const kiln_primitive kiln_primitive_##name;
KILN_OPS(KILN_DECLARE_PRIMITIVE)
KILN_TARGET_OPS(KILN_DECLARE_PRIMITIVE)

const kiln_primitive *kiln_primitive_of(kiln_op op);

#define KILN_EACH_FIELD(field, op)                                                                 \
    for (const kiln_field *field = kiln_primitive_of(op)->fields; field && field->name; field++)

extern const char *const kiln_combine_names[];

/* For shape rules. Each rejects what does not hold. */
#define KILN_DEMAND(b, condition, ...)                                                             \
    ((condition) ? (void)0 : kiln_reject(b, KILN_ERROR_MODEL, __VA_ARGS__))
void kiln_demand_rank(kiln_builder *b, const kiln_value *x, int rank, const char *what);
void kiln_demand_axis(kiln_builder *b, const kiln_value *x, int axis);
void kiln_demand_float(kiln_builder *b, const kiln_value *x, const char *what);
void kiln_demand_dtype(kiln_builder *b, const kiln_value *x, kiln_dtype dtype, const char *what);
void kiln_demand_same_dtype(kiln_builder *b, const kiln_value *x, const kiln_value *y);
/* Requires `x` to have this shape, and returns it with these very dimensions. */
kiln_value *kiln_conform(kiln_builder *b, kiln_value *x, const kiln_shape *shape, const char *what);
/* Gives `x` the shape's rank, with each size the shape's or the constant 1. */
kiln_value *kiln_align(kiln_builder *b, kiln_value *x, const kiln_shape *shape);
/* Aligns all operands to the shape that they broadcast to, and returns it. */
kiln_shape kiln_align_operands(kiln_builder *b, kiln_node *node);
/* Of two sizes that must be equal, the one to go on with. */
kiln_dim kiln_plainer_size(kiln_dim x, kiln_dim y);
/* 1 if the shape has elements, else 0. */
kiln_dim kiln_has_elements(kiln_builder *b, const kiln_shape *shape);
/* The type of a matmul or convolution. */
kiln_dtype kiln_product_dtype(kiln_builder *b, const kiln_value *x, const kiln_value *y);
const char *kiln_shape_text(const kiln_shape *shape);
bool kiln_identity_if_same_type(const kiln_node *node);
