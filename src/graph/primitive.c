/* The table of primitives, and their attributes as plain items. */
#include "graph/primitive.h"

#include <string.h>

#define NAME_OF(NAME, name) #name,
#define ADDRESS_OF(NAME, name) &kiln_primitive_##name,

const char *const kiln_combine_names[] = {"sum", "mean", "product", "min", "max", "replace", NULL};

const kiln_primitive *kiln_primitive_of(kiln_op op) {
    static const kiln_primitive *const primitives[] = {KILN_OPS(ADDRESS_OF)
                                                           KILN_TARGET_OPS(ADDRESS_OF)};
    return primitives[op];
}

const char *kiln_op_name(kiln_op op) {
    static const char *const names[] = {KILN_OPS(NAME_OF) KILN_TARGET_OPS(NAME_OF)};
    return names[op];
}

const char *kiln_combine_name(kiln_combine combine) { return kiln_combine_names[combine]; }

bool kiln_op_is_pointwise(kiln_op op) { return op >= KILN_OP_UNARY && op <= KILN_OP_DEQUANTIZE; }

bool kiln_op_is_movement(kiln_op op) {
    return op == KILN_OP_SIZES || op == KILN_OP_IOTA ||
           (op >= KILN_OP_RESHAPE && op <= KILN_OP_GATHER);
}

static void *member(const kiln_field *field, const kiln_node *node) {
    return (char *)&node->attrs + field->offset;
}

static void *elements(const kiln_field *field, const kiln_node *node) {
    void *at = member(field, node);
    if (field->extent == KILN_FIELD_SHAPE) return ((kiln_shape *)at)->dim;
    return field->extent == KILN_FIELD_SPAN ? (void *)((kiln_dim_span *)at)->items : at;
}

size_t kiln_field_length(const kiln_field *field, const kiln_node *node) {
    int rank = node->in_count ? node->in[0]->shape.rank : 0;
    switch (field->extent) {
    case KILN_FIELD_PER_AXIS: return rank;
    case KILN_FIELD_PER_SPATIAL_AXIS: return kiln_min(kiln_max(rank - 2, 0), 3);
    case KILN_FIELD_SHAPE: return ((kiln_shape *)member(field, node))->rank;
    case KILN_FIELD_SPAN: return ((kiln_dim_span *)member(field, node))->count;
    default: return 1;
    }
}

kiln_item kiln_field_get(const kiln_field *field, const kiln_node *node, size_t index) {
    void *at = elements(field, node);
    switch (field->type) {
    case KILN_FIELD_BOOL: return (kiln_item){KILN_ITEM_WHOLE, .whole = ((bool *)at)[index]};
    case KILN_FIELD_INT: return (kiln_item){KILN_ITEM_WHOLE, .whole = ((int *)at)[index]};
    case KILN_FIELD_INT64: return (kiln_item){KILN_ITEM_WHOLE, .whole = ((int64_t *)at)[index]};
    case KILN_FIELD_REAL: return (kiln_item){KILN_ITEM_REAL, .real = ((double *)at)[index]};
    case KILN_FIELD_DIM: return (kiln_item){KILN_ITEM_DIM, .dim = ((kiln_dim *)at)[index]};
    case KILN_FIELD_DTYPE:
        return (kiln_item){KILN_ITEM_TEXT, .text = kiln_dtype_name(*(kiln_dtype *)at)};
    case KILN_FIELD_CHOICE: return (kiln_item){KILN_ITEM_TEXT, .text = field->choices[*(int *)at]};
    default: return (kiln_item){KILN_ITEM_TEXT, .text = *(const char **)at};
    }
}

static bool set_text(const kiln_field *field, void *at, const char *text) {
    if (field->type >= KILN_FIELD_TEXT) {
        *(const char **)at = text;
        return true;
    }
    if (field->type == KILN_FIELD_DTYPE) {
        *(kiln_dtype *)at = kiln_dtype_named(text);
        return *(kiln_dtype *)at != 0;
    }
    for (int i = 0; field->choices && field->choices[i]; i++) {
        *(int *)at = i;
        if (!strcmp(field->choices[i], text)) return true;
    }
    return false;
}

static bool set_item(const kiln_field *field, void *at, size_t index, kiln_item item) {
    if (item.kind == KILN_ITEM_TEXT) return set_text(field, at, item.text);
    bool whole = item.kind == KILN_ITEM_WHOLE;
    if (field->type == KILN_FIELD_BOOL && whole)
        ((bool *)at)[index] = item.whole;
    else if (field->type == KILN_FIELD_INT && whole && item.whole == (int)item.whole)
        ((int *)at)[index] = (int)item.whole;
    else if (field->type == KILN_FIELD_INT64 && whole)
        ((int64_t *)at)[index] = item.whole;
    else if (field->type == KILN_FIELD_REAL && item.kind == KILN_ITEM_REAL)
        ((double *)at)[index] = item.real;
    else if (field->type == KILN_FIELD_DIM && item.kind == KILN_ITEM_DIM)
        ((kiln_dim *)at)[index] = item.dim;
    else
        return false;
    return true;
}

bool kiln_field_set(kiln_arena *arena, const kiln_field *field, kiln_node *node,
                    const kiln_item *items, size_t count) {
    if (field->extent == KILN_FIELD_SHAPE && count <= KILN_MAX_RANK)
        ((kiln_shape *)member(field, node))->rank = (int)count;
    if (field->extent == KILN_FIELD_SPAN)
        *(kiln_dim_span *)member(field, node) =
            (kiln_dim_span){count, KILN_NEW(arena, kiln_dim, count)};
    if (count != kiln_field_length(field, node)) return false;
    for (size_t i = 0; i < count; i++)
        if (!set_item(field, elements(field, node), i, items[i])) return false;
    return true;
}
