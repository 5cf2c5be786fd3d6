#include "graph/primitive.h"

#include <inttypes.h>

enum { SHOWN_ELEMENTS = 8 };

static void print_item(kiln_text *text, kiln_item item, bool exact) {
    switch (item.kind) {
    case KILN_ITEM_WHOLE: kiln_append(text, "%" PRId64, item.whole); break;
    case KILN_ITEM_REAL: kiln_append(text, "%.*g", exact ? 17 : 6, item.real); break;
    case KILN_ITEM_DIM: (exact ? kiln_dim_print_exact : kiln_dim_print)(text, item.dim); break;
    case KILN_ITEM_TEXT: kiln_append(text, "%s", item.text); break;
    }
}

static void print_attrs(kiln_text *text, const kiln_node *node, bool exact) {
    kiln_append(text, "%s", kiln_op_name(node->op));
    KILN_EACH_FIELD (field, node->op) {
        if (field->type == KILN_FIELD_REMARK) continue;
        kiln_append(text, " %s=", field->name);
        for (size_t i = 0; i < kiln_field_length(field, node); i++) {
            if (i) kiln_append(text, ",");
            print_item(text, kiln_field_get(field, node, i), exact);
        }
    }
}

void kiln_attrs_print(kiln_text *text, const kiln_node *node) { print_attrs(text, node, true); }

static void print_type(kiln_text *text, const kiln_value *value) {
    kiln_append(text, "%s", kiln_dtype_name(value->dtype));
    kiln_shape_print(text, &value->shape);
}

static void print_constant(kiln_text *text, const kiln_value *value) {
    int64_t count = (int64_t)(value->constant->size / kiln_dtype_size(value->dtype));
    print_type(text, value);
    if (count > SHOWN_ELEMENTS) return;
    kiln_append(text, "{");
    for (int64_t i = 0; i < count; i++)
        kiln_append(text, "%s%g", i ? ", " : "",
                    kiln_load_float(value->dtype, value->constant->data, i));
    kiln_append(text, "}");
}

static void print_values(kiln_text *text, kiln_value *const *values, size_t count, bool defining) {
    for (size_t i = 0; i < count; i++) {
        if (i) kiln_append(text, ", ");
        if (values[i]->constant)
            print_constant(text, values[i]);
        else
            kiln_append(text, "%%%" PRIu32, values[i]->id);
        if (!defining) continue;
        kiln_append(text, ": ");
        print_type(text, values[i]);
    }
}

static void print_region(kiln_text *text, const kiln_region *region, int indent) {
    kiln_append(text, "(");
    print_values(text, region->params.items, region->params.count, true);
    kiln_append(text, ") {\n");
    KILN_EACH (item, &region->nodes) {
        const kiln_node *node = *item;
        kiln_append(text, "%*s", indent + 2, "");
        print_values(text, node->out, node->out_count, true);
        if (node->out_count) kiln_append(text, " = ");
        print_attrs(text, node, false);
        kiln_append(text, " (");
        print_values(text, node->in, node->in_count, false);
        kiln_append(text, ")");
        for (int r = 0; r < 2 && node->regions[r]; r++) {
            kiln_append(text, " ");
            print_region(text, node->regions[r], indent + 2);
        }
        if (node->origin.count && node->origin.items[0]->name)
            kiln_append(text, "  # %s", node->origin.items[0]->name);
        kiln_append(text, "\n");
    }
    kiln_append(text, "%*sreturn ", indent + 2, "");
    print_values(text, region->results.items, region->results.count, false);
    kiln_append(text, "\n%*s}", indent, "");
}

void kiln_graph_print(kiln_text *text, const kiln_graph *graph) {
    kiln_append(text, "graph ");
    print_region(text, &graph->body, 0);
    kiln_append(text, "\n");
}
