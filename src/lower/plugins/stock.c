#include "lower/plugins/stock.h"

#define STOCK_TABLE(name) kiln_stock_##name,

const kiln_operator *kiln_stock_plugin(kiln_arena *arena, const kiln_network_layer *layer) {
    static const kiln_operator *const families[] = {KILN_STOCK_FAMILIES(STOCK_TABLE)};
    const char *qualified = kiln_qualified_type(arena, layer->domain, layer->type);
    for (size_t i = 0; i < KILN_COUNT(families); i++)
        for (const kiln_operator *stock = families[i]; stock->type; stock++)
            if (!strcmp(stock->type, layer->type) || !strcmp(stock->type, qualified)) return stock;
    return NULL;
}

kiln_value *kiln_weights_field(kiln_call *c, const char *name, kiln_dtype dtype, bool required) {
    for (size_t i = 0; i < c->layer->attribute_count; i++) {
        const kiln_attribute *field = &c->layer->attributes[i];
        if (strcmp(field->name, name) != 0) continue;
        kiln_value *weights = field->kind == KILN_ATTRIBUTE_TENSOR
                                  ? kiln_constant(c->b, field->values)
                                  : kiln_attribute_or_input(c, name, SIZE_MAX);
        return kiln_cast(c->b, flatten(c->b, weights), dtype);
    }
    if (required) kiln_invalid(c, "it needs the attribute \"%s\"", name);
    return NULL;
}

const float *kiln_floats_field(kiln_call *c, const char *name, size_t count) {
    kiln_floats list = kiln_floats_attribute(c, name);
    if (list.count < count)
        kiln_invalid(c, "attribute \"%s\" has %zu values, but needs %zu", name, list.count, count);
    return list.items;
}
