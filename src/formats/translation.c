#include "formats/translation.h"

#include "base/numbers.h"

enum { OPSET = 18 };

void kiln_translate_layer(kiln_translation *t, const char *name, const char *type) {
    t->name = name;
    t->type = type;
    t->first_layer = t->network->body.layers.count;
}

void kiln_refuse_layer(const kiln_translation *t, kiln_status code, const char *format, ...) {
    kiln_text text = {.arena = kiln_scratch()};
    va_list arguments;
    va_start(arguments, format);
    kiln_append_va(&text, format, arguments);
    va_end(arguments);
    kiln_raise(code, "layer \"%s\" (%s): %s", t->name, t->type, kiln_text_string(&text));
}

static void with(kiln_translation *t, kiln_attribute attribute, size_t width) {
    attribute.values = kiln_copy(kiln_scratch(), attribute.values, attribute.count, width);
    KILN_PUSH(kiln_scratch(), &t->attributes, attribute);
}

void kiln_with_ints(kiln_translation *t, const char *name, kiln_int_span values) {
    with(t, (kiln_attribute){name, KILN_ATTRIBUTE_INTS, values.count, values.items},
         sizeof(int64_t));
}

void kiln_with_floats(kiln_translation *t, const char *name, size_t count, const float *values) {
    with(t, (kiln_attribute){name, KILN_ATTRIBUTE_FLOATS, count, values}, sizeof(float));
}

void kiln_with_float(kiln_translation *t, const char *name, double value) {
    kiln_with_floats(t, name, 1, &(float){(float)value});
}

void kiln_with_string(kiln_translation *t, const char *name, const char *value) {
    with(t, (kiln_attribute){name, KILN_ATTRIBUTE_STRING, strlen(value), value}, 1);
}

void kiln_with_pads(kiln_translation *t, kiln_int_span pads) {
    int64_t *both = KILN_NEW(kiln_scratch(), int64_t, 2 * pads.count);
    for (size_t i = 0; i < pads.count; i++) both[i] = both[pads.count + i] = pads.items[i];
    kiln_with_ints(t, "pads", (kiln_int_span){2 * pads.count, both});
}

static const char *new_name(kiln_translation *t) {
    return kiln_format(t->network->arena, "%s#%zu", t->name, t->tensors_named++);
}

const char *const *kiln_put_many(kiln_translation *t, const char *domain, const char *type,
                                 const char *const *inputs, size_t input_count,
                                 size_t output_count) {
    const char **outputs = KILN_NEW(kiln_scratch(), const char *, output_count);
    for (size_t i = 0; i < output_count; i++) outputs[i] = new_name(t);
    kiln_network_layer layer = {t->name,
                                type,
                                domain,
                                *domain ? 1 : OPSET,
                                input_count,
                                output_count,
                                t->attributes.count,
                                inputs,
                                outputs,
                                t->attributes.items};
    kiln_block_add_layer(t->network->arena, &t->network->body, &layer);
    t->attributes.count = 0;
    return outputs;
}

const char *kiln_put_tensor(kiln_translation *t, const kiln_tensor *tensor, bool mapped) {
    const char *name = new_name(t);
    KILN_PUSH(t->network->arena, &t->network->body.weights, (kiln_weight){name, *tensor, mapped});
    return name;
}

const char *kiln_put_ints(kiln_translation *t, kiln_int_span values) {
    void *data = kiln_copy(t->network->arena, values.items, values.count, sizeof(int64_t));
    return kiln_put_tensor(t, &(kiln_tensor){KILN_INT64, 1, {(int64_t)values.count}, data}, false);
}

const char *kiln_put_float(kiln_translation *t, double value) {
    void *data = kiln_copy(t->network->arena, &(float){(float)value}, 1, sizeof(float));
    return kiln_put_tensor(t, &(kiln_tensor){KILN_FLOAT32, .data = data}, false);
}

void kiln_name_result(kiln_translation *t, const char *tensor, const char *name) {
    const kiln_block *body = &t->network->body;
    const kiln_network_layer *last =
        body->layers.count > t->first_layer ? &body->layers.items[body->layers.count - 1] : NULL;
    if (!last || last->output_count != 1 || strcmp(last->outputs[0], tensor) != 0)
        kiln_put_many(t, "", "Identity", &tensor, 1, 1);
    *(const char **)body->layers.items[body->layers.count - 1].outputs =
        kiln_format(t->network->arena, "%s", name);
}

void kiln_declare_input(kiln_translation *t, const char *name, kiln_dtype dtype,
                        const kiln_int_span *shape) {
    if (shape && shape->count > KILN_MAX_RANK)
        kiln_raise(KILN_ERROR_UNSUPPORTED, "input \"%s\" has %zu axes, and Kiln takes at most %d",
                   name, shape->count, KILN_MAX_RANK);
    kiln_declaration input = {kiln_format(t->network->arena, "%s", name), dtype,
                              shape ? (int)shape->count : -1, .resizable = true};
    for (int i = 0; i < input.rank; i++) input.shape[i] = kiln_max(shape->items[i], -1);
    KILN_PUSH(t->network->arena, &t->network->body.inputs, input);
}

void kiln_declare_output(kiln_translation *t, const char *name) {
    kiln_declaration output = {kiln_format(t->network->arena, "%s", name), .rank = -1};
    KILN_PUSH(t->network->arena, &t->network->body.outputs, output);
}
