/* The user's own operator, of which the graph knows only the types. */
#include "graph/primitive.h"

static int64_t take_number(kiln_builder *b, kiln_dim_span *rest, int64_t most) {
    KILN_DEMAND(b, rest->count && kiln_dim_is_constant(*rest->items),
                "the plugin's outputs are malformed");
    int64_t number = kiln_dim_usual(*rest->items);
    KILN_DEMAND(b, number >= 0 && number <= most, "the plugin's outputs are malformed");
    *rest = (kiln_dim_span){rest->count - 1, rest->items + 1};
    return number;
}

static void infer(kiln_builder *b, kiln_node *node, kiln_type *out) {
    kiln_dim_span rest = node->attrs.plugin.outputs;
    if (!node->attrs.plugin.workspace) node->attrs.plugin.workspace = kiln_size(b, 0);
    while (rest.count) {
        if (node->out_count == KILN_MAX_RESULTS)
            kiln_reject(b, KILN_ERROR_UNSUPPORTED, "a plugin may have at most %d outputs",
                        KILN_MAX_RESULTS);
        kiln_type *type = &out[node->out_count++];
        type->dtype = (kiln_dtype)take_number(b, &rest, INT32_MAX);
        type->shape.rank =
            (int)take_number(b, &rest, kiln_min(KILN_MAX_RANK, (int64_t)rest.count - 1));
        for (int i = 0; i < type->shape.rank; i++, rest.count--) type->shape.dim[i] = *rest.items++;
    }
}

const kiln_primitive kiln_primitive_plugin = {
    0, SIZE_MAX, 0,
    KILN_FIELDS(KILN_FIELD("name", plugin.name, TEXT, SINGLE),
                KILN_FIELD("fields", plugin.fields, TEXT, SINGLE),
                KILN_FIELD("source", plugin.source, TEXT, SINGLE),
                KILN_FIELD("outputs", plugin.outputs, DIM, SPAN),
                KILN_FIELD("workspace", plugin.workspace, DIM, SINGLE)),
    infer};
