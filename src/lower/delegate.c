#include "lower/delegate.h"

#include "lower/lowering.h"

kiln_lowered *kiln_lower_as(kiln_call *c, const char *type, kiln_operand_list in,
                            kiln_attribute_list attributes, size_t out_count) {
    const kiln_operator *known = kiln_map_get(&c->scope->lowering->operators, type);
    KILN_ASSERT(known);
    const char **names = KILN_NEW(c->arena, const char *, in.count);
    kiln_network_layer layer = *c->layer;
    layer.inputs = names;
    layer.input_count = in.count;
    layer.output_count = out_count;
    layer.attributes = attributes.items;
    layer.attribute_count = attributes.count;

    kiln_call call = *c;
    call.layer = &layer;
    call.opset = KILN_NEWEST_OPSET;
    call.variant = known->variant;
    call.in = KILN_NEW(c->arena, kiln_lowered, call.in_count = in.count);
    call.out = KILN_NEW(c->arena, kiln_lowered, out_count + KILN_MOST_OPTIONAL_OUTPUTS);
    call.out_count = out_count;
    for (size_t i = 0; i < in.count; i++) {
        call.in[i].tensor = in.items[i];
        names[i] = in.items[i] && in.items[i]->name ? in.items[i]->name : "";
    }
    kiln_value *first = known->lower(&call);
    if (first) call.out[0].tensor = first;
    return call.out;
}

static kiln_attribute_list before_own(const kiln_call *c, kiln_attribute_list given) {
    size_t count = given.count + c->layer->attribute_count;
    kiln_attribute *all = KILN_NEW(c->arena, kiln_attribute, count);
    for (size_t i = 0; i < count; i++)
        all[i] = i < given.count ? given.items[i] : c->layer->attributes[i - given.count];
    return (kiln_attribute_list){count, all};
}

kiln_value *kiln_delegate(kiln_call *c, const char *type, kiln_operand_list in,
                          kiln_attribute_list attributes) {
    return kiln_lower_as(c, type, in, before_own(c, attributes), c->out_count > 0)->tensor;
}

kiln_value *kiln_delegate_whole(kiln_call *c, const char *type, kiln_operand_list in,
                                kiln_attribute_list attributes) {
    const kiln_lowered *out = kiln_lower_as(c, type, in, before_own(c, attributes), c->out_count);
    for (size_t i = 1; i < c->out_count + KILN_MOST_OPTIONAL_OUTPUTS; i++) c->out[i] = out[i];
    return out->tensor;
}

kiln_operand_list kiln_inputs_with(kiln_call *c, kiln_value *first) {
    kiln_value **in = KILN_NEW(c->arena, kiln_value *, c->in_count + 1);
    for (size_t i = 1; i < c->in_count; i++) in[i] = kiln_optional_input(c, i);
    in[0] = first;
    return (kiln_operand_list){c->in_count ? c->in_count : 1, in};
}
