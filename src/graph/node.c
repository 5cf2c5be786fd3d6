/* The way by which every node joins a graph. */
#include "graph/tables.h"

enum { FEW_OPERANDS = 8 };
static const double max_elements = 0x1p48;

static kiln_text *start_key(kiln_graph *graph) {
    graph->tables->key.length = 0;
    kiln_append_bytes(&graph->tables->key, &(kiln_region *){NULL}, sizeof(kiln_region *));
    return &graph->tables->key;
}

static void add_word(kiln_text *key, int64_t word) { kiln_append_bytes(key, &word, sizeof word); }

static void make_key(kiln_graph *graph, const kiln_node *node) {
    kiln_text *key = start_key(graph);
    add_word(key, node->op);
    add_word(key, (int64_t)node->in_count);
    for (size_t i = 0; i < node->in_count; i++) add_word(key, (intptr_t)node->in[i]);
    KILN_EACH_FIELD (field, node->op) {
        size_t length = field->type == KILN_FIELD_REMARK ? 0 : kiln_field_length(field, node);
        if (field->extent != KILN_FIELD_SINGLE) add_word(key, (int64_t)length);
        for (size_t i = 0; i < length; i++) {
            kiln_item item = kiln_field_get(field, node, i);
            if (item.kind == KILN_ITEM_TEXT)
                kiln_append_bytes(key, item.text, strlen(item.text) + 1);
            else
                add_word(key, item.whole);
        }
    }
}

/* What was remembered under the current key, in the builder's region or one around it. */
static void *recall(kiln_builder *b) {
    struct kiln_graph_tables *tables = b->graph->tables;
    for (kiln_region *region = b->region; region; region = region->parent) {
        memcpy(tables->key.data, &region, sizeof(kiln_region *));
        void *found = kiln_map_find(&tables->results, tables->key.data, tables->key.length);
        if (found) return found;
    }
    return NULL;
}

static void remember(kiln_builder *b, const void *items, size_t count, size_t size) {
    struct kiln_graph_tables *tables = b->graph->tables;
    void *copy = kiln_copy(tables->arena, items, count, size);
    memcpy(tables->key.data, &b->region, sizeof(kiln_region *));
    *kiln_map_slot(&tables->results, tables->key.data, tables->key.length) = copy;
}

kiln_value *kiln_value_create(kiln_graph *graph, const kiln_type *type) {
    kiln_value *value = KILN_NEW(graph->arena, kiln_value, 1);
    *value = (kiln_value){graph->value_count++, type->dtype, {type->shape.rank}};
    memcpy(value->shape.dim, type->shape.dim, type->shape.rank * sizeof(kiln_dim));
    return value;
}

void kiln_append_node(kiln_builder *b, const kiln_node *draft, const kiln_type *types,
                      kiln_value **out) {
    kiln_arena *arena = b->graph->arena;
    kiln_node *node = kiln_copy(arena, draft, 1, sizeof *draft);
    node->id = b->graph->node_count++;
    node->origin = b->origin;
    node->in = kiln_copy(arena, draft->in, draft->in_count, sizeof(kiln_value *));
    node->out = KILN_NEW(arena, kiln_value *, draft->out_count);
    KILN_EACH_FIELD (field, node->op) {
        void *member = (char *)&node->attrs + field->offset;
        kiln_dim_span *span = member;
        if (field->type >= KILN_FIELD_TEXT)
            *(const char **)member = kiln_format(arena, "%s", *(const char **)member);
        if (field->extent == KILN_FIELD_SPAN)
            span->items = kiln_copy(arena, span->items, span->count, sizeof(kiln_dim));
    }
    for (size_t i = 0; i < node->out_count; i++) {
        out[i] = node->out[i] = kiln_value_create(b->graph, &types[i]);
        out[i]->producer = node;
    }
    KILN_PUSH(arena, &b->region->nodes, node);
}

void kiln_demand_type(kiln_builder *b, const kiln_type *type) {
    KILN_DEMAND(b, kiln_dtype_size(type->dtype), "there is no element type %d", type->dtype);
    double count = 1;
    for (int i = 0; i < type->shape.rank; i++) {
        kiln_dim size = type->shape.dim[i];
        KILN_DEMAND(b, kiln_dim_highest(size) >= 0, "shape %s has a negative size",
                    kiln_shape_text(&type->shape));
        if (kiln_dim_lowest(size) < 0)
            kiln_require_at_most(b, kiln_size(b, 0), size, "0 must be at most a result's size");
        count *= (double)kiln_max(kiln_dim_lowest(size), 1);
    }
    if (count > max_elements)
        kiln_reject(b, KILN_ERROR_UNSUPPORTED,
                    "shape %s is far over the limit of 2^31 - 1 elements",
                    kiln_shape_text(&type->shape));
}

static bool is_needless(const kiln_node *node, const kiln_type *type, kiln_value **out) {
    if (node->op == KILN_OP_CHECK) {
        const kiln_check_attrs *check = &node->attrs.check;
        return kiln_dim_is_at_most(check->a, check->b) &&
               (check->relation == KILN_CHECK_AT_MOST || kiln_dim_is_at_most(check->b, check->a));
    }
    bool (*is_identity)(const kiln_node *) = kiln_primitive_of(node->op)->is_identity;
    if (!is_identity || node->in[0]->dtype != type->dtype ||
        !kiln_shape_equal(&node->in[0]->shape, &type->shape) || !is_identity(node))
        return false;
    *out = node->in[0];
    return true;
}

/* A draft has no results yet. */
static void place(kiln_builder *b, kiln_node *node, const kiln_type *types, kiln_value **out) {
    if (is_needless(node, types, out)) return;
    make_key(b->graph, node);
    kiln_value **earlier = recall(b);
    if (earlier) {
        for (size_t i = 0; i < node->out_count; i++) out[i] = earlier[i];
        return;
    }
    if (kiln_primitive_of(node->op)->evaluate &&
        (kiln_fold_constants(b, node, types, out) || kiln_fold_sizes(b, node, types, out))) {
        make_key(b->graph, node); /* folding may have added nodes of its own */
    } else if (node->out) {
        KILN_PUSH(b->graph->arena, &b->region->nodes, node);
        for (size_t i = 0; i < node->out_count; i++) out[i] = node->out[i];
    } else {
        kiln_append_node(b, node, types, out);
    }
    remember(b, out, node->out_count, sizeof(kiln_value *));
}

void kiln_keep_node(kiln_builder *b, kiln_node *node, kiln_value **out) {
    kiln_type types[KILN_MAX_RESULTS] = {0};
    for (size_t i = 0; i < node->out_count; i++)
        types[i] = (kiln_type){node->out[i]->dtype, node->out[i]->shape};
    place(b, node, types, out);
}

void kiln_add_node(kiln_builder *b, kiln_op op, const kiln_attrs *attrs, kiln_value *const *in,
                   size_t in_count, kiln_value **out) {
    KILN_ASSERT(op != KILN_OP_IF && op != KILN_OP_LOOP);
    const kiln_primitive *primitive = kiln_primitive_of(op);
    KILN_DEMAND(b, in_count >= primitive->min_in && in_count <= primitive->max_in,
                "%s cannot take %zu inputs", kiln_op_name(op), in_count);
    kiln_value *few[FEW_OPERANDS];
    kiln_node draft = {
        .op = op, .in_count = in_count, .out_count = primitive->out_count, .in = few};
    if (attrs) draft.attrs = *attrs;
    if (in_count > FEW_OPERANDS)
        draft.in = KILN_NEW(b->graph->tables->arena, kiln_value *, in_count);
    for (size_t i = 0; i < in_count; i++) {
        KILN_DEMAND(b, in[i], "an input that %s needs is missing", kiln_op_name(op));
        draft.in[i] = in[i];
    }
    kiln_type types[KILN_MAX_RESULTS] = {0};
    if (in_count) types[0] = (kiln_type){in[0]->dtype, in[0]->shape};
    if (primitive->infer) primitive->infer(b, &draft, types);
    for (size_t i = 0; i < draft.out_count; i++) kiln_demand_type(b, &types[i]);
    place(b, &draft, types, out);
}

static void make_reading_key(kiln_graph *graph, const kiln_value *x, int64_t min, int64_t max) {
    int64_t words[] = {KILN_OP_COUNT, (intptr_t)x, min, max};
    kiln_append_bytes(start_key(graph), words, sizeof words);
}

const kiln_dim *kiln_read_sizes(kiln_builder *b, kiln_value *x, int64_t min, int64_t max) {
    enum { MAX_COUNT = 4096, USUAL = 64 };
    const kiln_dim *known = kiln_known_sizes(b, x);
    if (known) return known;
    kiln_dim count = kiln_element_count(b, x);
    if (!kiln_dim_is_constant(count) || kiln_dim_usual(count) > MAX_COUNT)
        kiln_reject(b, KILN_ERROR_UNSUPPORTED,
                    "a list of sizes must have a fixed length of at most %d, but has shape %s",
                    MAX_COUNT, kiln_shape_text(&x->shape));
    make_reading_key(b->graph, x, min, max);
    const kiln_dim **earlier = recall(b);
    if (earlier) return *earlier;

    size_t length = kiln_dim_usual(count);
    kiln_dim *symbols = KILN_NEW(b->graph->arena, kiln_dim, length);
    for (size_t i = 0; i < length; i++)
        symbols[i] =
            kiln_dim_new_symbol(b->graph->dims, (kiln_symbol){NULL, min, max, USUAL, true});
    kiln_value *wide = kiln_cast(b, x, KILN_INT64);
    kiln_add_node(b, KILN_OP_READ_SIZES, &(kiln_attrs){.read_sizes = {{length, symbols}}}, &wide, 1,
                  NULL);
    make_reading_key(b->graph, x, min, max);
    remember(b, &symbols, 1, sizeof symbols);
    return symbols;
}
