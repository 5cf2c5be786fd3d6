/* Primitives that make tensors from nothing but sizes, turn tensors into sizes, and test sizes. */
#include "graph/ops/elements.h"

static void infer_sizes(kiln_builder *b, kiln_node *node, kiln_type *out) {
    *out = (kiln_type){node->attrs.sizes.dtype, node->attrs.sizes.shape};
    kiln_dim count = kiln_shape_product(b->graph->dims, &out->shape, 0, out->shape.rank);
    KILN_DEMAND(b, !kiln_dtype_is_float(out->dtype), "sizes must have an integer type");
    KILN_DEMAND(b,
                kiln_shape_is_constant(&out->shape) &&
                    kiln_dim_is(count, (int64_t)node->attrs.sizes.values.count),
                "%zu sizes do not fill shape %s", node->attrs.sizes.values.count,
                kiln_shape_text(&out->shape));
}

static void evaluate_sizes(const kiln_evaluation *e) {
    kiln_dim_span values = e->attrs->sizes.values;
    for (size_t i = 0; i < values.count; i++)
        kiln_store_int(e->out->dtype, e->out->data, (int64_t)i,
                       kiln_dim_eval(values.items[i], e->symbols));
}

const kiln_primitive kiln_primitive_sizes = {
    0,
    0,
    1,
    KILN_FIELDS(KILN_FIELD("dtype", sizes.dtype, DTYPE, SINGLE),
                KILN_FIELD("shape", sizes.shape, DIM, SHAPE),
                KILN_FIELD("values", sizes.values, DIM, SPAN)),
    infer_sizes,
    evaluate_sizes};

static void infer_iota(kiln_builder *b, kiln_node *node, kiln_type *out) {
    KILN_DEMAND(b, node->attrs.iota.dtype != KILN_BOOL, "a range cannot be bool");
    *out = (kiln_type){node->attrs.iota.dtype, {1, {node->attrs.iota.count}}};
}

static void evaluate_iota(const kiln_evaluation *e) {
    for (int64_t i = 0; i < e->out->shape[0]; i++)
        kiln_store_int(e->out->dtype, e->out->data, i, i);
}

const kiln_primitive kiln_primitive_iota = {
    0,
    0,
    1,
    KILN_FIELDS(KILN_FIELD("dtype", iota.dtype, DTYPE, SINGLE),
                KILN_FIELD("count", iota.count, DIM, SINGLE)),
    infer_iota,
    evaluate_iota};

static void infer_seed(kiln_builder *b, kiln_node *node, kiln_type *out) {
    (void)node;
    *out = (kiln_type){KILN_UINT32, {1, {kiln_size(b, KILN_SEED_WORDS)}}};
}

const kiln_primitive kiln_primitive_seed = {0, 0, 1, NULL, infer_seed};

static void infer_read_sizes(kiln_builder *b, kiln_node *node, kiln_type *out) {
    (void)out;
    kiln_dim_span symbols = node->attrs.read_sizes.symbols;
    kiln_demand_dtype(b, node->in[0], KILN_INT64, "a tensor of sizes");
    KILN_DEMAND(b, kiln_dim_is(kiln_element_count(b, node->in[0]), (int64_t)symbols.count),
                "a tensor of shape %s does not hold %zu sizes",
                kiln_shape_text(&node->in[0]->shape), symbols.count);
    for (size_t i = 0; i < symbols.count; i++) {
        int index = kiln_dim_symbol_index(symbols.items[i]);
        KILN_DEMAND(b,
                    index >= 0 && kiln_dim_is_late(symbols.items[i]) &&
                        (size_t)index == kiln_dim_symbol_index(symbols.items[0]) + i,
                    "sizes can be read only into consecutive late symbols");
    }
}

const kiln_primitive kiln_primitive_read_sizes = {
    1, 1, 0, KILN_FIELDS(KILN_FIELD("symbols", read_sizes.symbols, DIM, SPAN)), infer_read_sizes};

static const char *const relations[] = {"equal", "at_most", NULL};

const kiln_primitive kiln_primitive_check = {
    0, 0, 0,
    KILN_FIELDS(KILN_FIELD("a", check.a, DIM, SINGLE),
                KILN_CHOICE_FIELD("relation", check.relation, relations),
                KILN_FIELD("b", check.b, DIM, SINGLE),
                KILN_FIELD("what", check.what, REMARK, SINGLE))};
