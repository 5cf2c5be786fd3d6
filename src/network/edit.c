/* The public calls that define, edit and list a network. */
#include "base/dtype.h"
#include "network/index.h"

#include <math.h>

static void require(bool holds, const char *what) {
    if (!holds) kiln_raise(KILN_ERROR_ARGUMENT, "%s", what);
}

static void begin_edit(const kiln_network *network) { require(network, "the network is NULL"); }

static const char *kept_name(kiln_network *network, const char *name) {
    require(name && *name, "a tensor needs a name");
    return kiln_string(network->arena, name, strlen(name));
}

static void check_signature(const char *name, const kiln_tensor *tensor, int64_t lowest_size) {
    bool valid = tensor && kiln_dtype_size(tensor->dtype) && tensor->rank >= 0 &&
                 tensor->rank <= KILN_MAX_RANK;
    for (int axis = 0; valid && axis < tensor->rank; axis++)
        valid = tensor->shape[axis] >= lowest_size;
    if (!valid)
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "\"%s\" needs a known type, at most %d axes, and no size below %d", name,
                   KILN_MAX_RANK, (int)lowest_size);
}

static void check_data(const char *name, const kiln_tensor *tensor) {
    check_signature(name, tensor, 0);
    if (kiln_tensor_bytes(tensor) && (!tensor->data || tensor->memory != KILN_MEMORY_HOST))
        kiln_raise(KILN_ERROR_ARGUMENT, "\"%s\" needs its data in host memory", name);
}

kiln_status kiln_network_create(kiln_network **network, kiln_error *error) {
    KILN_GUARD(error);
    require(network, "the network is NULL");
    *network = NULL;
    kiln_network *fresh = kiln_network_new(kiln_scratch());
    kiln_arena_adopt(NULL, fresh->arena);
    *network = fresh;
    return kiln_guard_leave();
}

/* Its place, or `count` if there is none. */
static size_t place_of(const kiln_declaration *list, size_t count, const char *name) {
    size_t place = 0;
    while (place < count && strcmp(list[place].name, name) != 0) place++;
    return place;
}

kiln_status kiln_network_set_input(kiln_network *network, const char *name,
                                   const kiln_tensor *signature, kiln_error *error) {
    KILN_GUARD(error);
    begin_edit(network);
    name = kept_name(network, name);
    check_signature(name, signature, -1);
    kiln_block *body = &network->body;
    size_t place = place_of(body->inputs.items, body->inputs.count, name);
    if (place == body->inputs.count)
        KILN_PUSH(network->arena, &body->inputs, (kiln_declaration){name});
    kiln_invalidate(network, name);
    kiln_declaration *input = &body->inputs.items[place];
    input->dtype = signature->dtype;
    input->rank = signature->rank;
    memcpy(input->shape, signature->shape, sizeof input->shape);
    return kiln_guard_leave();
}

static kiln_declaration *input_to_edit(kiln_network *network, const char *name) {
    begin_edit(network);
    require(name, "a tensor needs a name");
    kiln_block *body = &network->body;
    size_t place = place_of(body->inputs.items, body->inputs.count, name);
    if (place == body->inputs.count)
        kiln_raise(KILN_ERROR_ARGUMENT, "\"%s\" is not an input", name);
    return &body->inputs.items[place];
}

kiln_status kiln_network_name_size(kiln_network *network, const char *input, int32_t axis,
                                   const char *name, kiln_error *error) {
    KILN_GUARD(error);
    kiln_declaration *declared = input_to_edit(network, input);
    if (axis < 0 || axis >= declared->rank || declared->shape[axis] >= 0)
        kiln_raise(KILN_ERROR_ARGUMENT, "input \"%s\" has no open size on axis %d", input, axis);
    require(!name || *name, "a size's name cannot be empty");
    kiln_invalidate(network, input);
    declared->size_names[axis] = name ? kept_name(network, name) : NULL;
    declared->bound_sizes &= ~(1U << axis);
    if (name) declared->bound_sizes |= 1U << axis;
    return kiln_guard_leave();
}

kiln_status kiln_network_convert_input(kiln_network *network, const char *name, kiln_dtype dtype,
                                       kiln_error *error) {
    KILN_GUARD(error);
    kiln_declaration *input = input_to_edit(network, name);
    require(!dtype || kiln_dtype_size(dtype), "there is no such element type");
    input->outer_dtype = dtype;
    input->scale = 0;
    return kiln_guard_leave();
}

/* Takes a share of the loan, and gives up that of the constant it replaces. */
static void put_constant(kiln_network *network, const char *name, kiln_tensor tensor,
                         kiln_loan *loan) {
    kiln_block *body = &network->body;
    size_t place = kiln_index_entry(network, name)->weight;
    if (!place) {
        KILN_PUSH(network->arena, &body->weights, (kiln_weight){kept_name(network, name)});
        place = body->weights.count;
    }
    kiln_invalidate(network, name);
    kiln_weight *weight = &body->weights.items[place - 1];
    kiln_loan *replaced = weight->loan;
    kiln_loan_retain(loan);
    *weight = (kiln_weight){weight->name, tensor, .loan = loan};
    kiln_loan_release(replaced);
}

static kiln_loan *begin_constant(kiln_network *network, const char *name,
                                 const kiln_tensor *tensor) {
    begin_edit(network);
    require(name && *name, "a tensor needs a name");
    check_data(name, tensor);
    return kiln_loan_create(kiln_scratch());
}

kiln_status kiln_network_set_constant(kiln_network *network, const char *name,
                                      const kiln_tensor *tensor, kiln_error *error) {
    KILN_GUARD(error);
    kiln_loan *loan = begin_constant(network, name, tensor);
    kiln_tensor copy = *tensor;
    copy.data = kiln_copy(kiln_loan_arena(loan), tensor->data, kiln_tensor_bytes(tensor), 1);
    put_constant(network, name, copy, loan);
    return kiln_guard_leave();
}

/* Clears `*release` once the loan answers for calling it. */
static kiln_status borrow(kiln_network *network, const char *name, const kiln_tensor *tensor,
                          kiln_release_fn **release, void *user, kiln_error *error) {
    KILN_GUARD(error);
    kiln_loan *loan = begin_constant(network, name, tensor);
    kiln_release_fn *give_back = *release;
    *release = NULL;
    if (give_back) kiln_arena_defer(kiln_loan_arena(loan), give_back, user);
    put_constant(network, name, *tensor, loan);
    return kiln_guard_leave();
}

kiln_status kiln_network_lend_constant(kiln_network *network, const char *name,
                                       const kiln_tensor *tensor, kiln_release_fn *release,
                                       void *user, kiln_error *error) {
    kiln_status status = borrow(network, name, tensor, &release, user, error);
    if (release) release(user);
    return status;
}

static void check_layer(const kiln_network_layer *layer) {
    require(layer && layer->type && *layer->type, "a layer needs a type");
    require((layer->inputs || !layer->input_count) && (layer->outputs || !layer->output_count) &&
                (layer->attributes || !layer->attribute_count),
            "a layer's list is NULL, but its count is not 0");
    for (size_t i = 0; i < layer->attribute_count; i++) {
        const kiln_attribute *attribute = &layer->attributes[i];
        require(attribute->name && attribute->kind >= KILN_ATTRIBUTE_INTS &&
                    attribute->kind <= KILN_ATTRIBUTE_GRAPH,
                "an attribute needs a name and a kind");
        require(attribute->values || (!attribute->count && attribute->kind < KILN_ATTRIBUTE_TENSOR),
                "an attribute's values are NULL");
        if (attribute->kind == KILN_ATTRIBUTE_TENSOR)
            check_data(attribute->name, attribute->values);
    }
}

kiln_status kiln_network_add_layer(kiln_network *network, const kiln_network_layer *layer,
                                   kiln_error *error) {
    KILN_GUARD(error);
    begin_edit(network);
    check_layer(layer);
    kiln_block *body = &network->body;
    kiln_block_add_layer(network->arena, body, layer);
    kiln_invalidate_outputs(network, &body->layers.items[body->layers.count - 1]);
    return kiln_guard_leave();
}

kiln_status kiln_network_replace_layer(kiln_network *network, size_t index,
                                       const kiln_network_layer *layer, kiln_error *error) {
    KILN_GUARD(error);
    begin_edit(network);
    check_layer(layer);
    if (index >= network->body.layers.count)
        kiln_raise(KILN_ERROR_ARGUMENT, "there is no layer %zu among the network's %zu", index,
                   network->body.layers.count);
    kiln_network_layer copy = kiln_layer_copy(network->arena, layer);
    kiln_index_layer(network, &copy, index);
    kiln_invalidate_outputs(network, &network->body.layers.items[index]);
    kiln_invalidate_outputs(network, &copy);
    network->body.layers.items[index] = copy;
    return kiln_guard_leave();
}

kiln_status kiln_network_mark_output(kiln_network *network, const char *name, kiln_dtype dtype,
                                     kiln_error *error) {
    KILN_GUARD(error);
    begin_edit(network);
    require(!dtype || kiln_dtype_size(dtype), "there is no such element type");
    kiln_declaration output = {kept_name(network, name), .rank = -1, .outer_dtype = dtype};
    kiln_block *body = &network->body;
    size_t place = place_of(body->outputs.items, body->outputs.count, name);
    if (place == body->outputs.count) KILN_PUSH(network->arena, &body->outputs, output);
    body->outputs.items[place] = output;
    return kiln_guard_leave();
}

kiln_status kiln_network_unmark_output(kiln_network *network, const char *name, kiln_error *error) {
    KILN_GUARD(error);
    begin_edit(network);
    require(name, "a tensor needs a name");
    kiln_declaration *outputs = network->body.outputs.items;
    size_t *count = &network->body.outputs.count, place = place_of(outputs, *count, name);
    if (place == *count) kiln_raise(KILN_ERROR_ARGUMENT, "\"%s\" is not an output", name);
    --*count;
    memmove(outputs + place, outputs + place + 1, (*count - place) * sizeof *outputs);
    return kiln_guard_leave();
}

static bool scale_among(kiln_declaration *list, size_t count, const char *name, float scale) {
    size_t place = place_of(list, count, name);
    if (place == count || list[place].outer_dtype != KILN_INT8) return false;
    list[place].scale = scale;
    return true;
}

kiln_status kiln_network_set_scale(kiln_network *network, const char *name, float scale,
                                   kiln_error *error) {
    KILN_GUARD(error);
    begin_edit(network);
    require(name, "a tensor needs a name");
    require(isfinite(scale) && scale >= 0, "a scale must be finite, and not negative");
    kiln_block *body = &network->body;
    bool is_input = scale_among(body->inputs.items, body->inputs.count, name, scale);
    if (!scale_among(body->outputs.items, body->outputs.count, name, scale) && !is_input)
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "\"%s\" is not an input or output that is converted to int8", name);
    return kiln_guard_leave();
}

static size_t rename_among(const char *const *names, size_t count, const char *name,
                           const char *new_name) {
    size_t found = 0;
    for (size_t i = 0; i < count; i++) {
        if (strcmp(names[i], name) != 0) continue;
        ((const char **)names)[i] = new_name ? new_name : names[i];
        found++;
    }
    return found;
}

static size_t rename_in_ports(const kiln_block *block, const char *name, const char *new_name) {
    size_t found = 0;
    KILN_EACH (input, &block->inputs) found += rename_among(&input->name, 1, name, new_name);
    KILN_EACH (input, &block->defaults) found += rename_among(&input->name, 1, name, new_name);
    KILN_EACH (output, &block->outputs) found += rename_among(&output->name, 1, name, new_name);
    return found;
}

static size_t rename_in_layer(const kiln_network_layer *layer, const char *name,
                              const char *new_name) {
    size_t found = rename_among(layer->inputs, layer->input_count, name, new_name);
    found += rename_among(layer->outputs, layer->output_count, name, new_name);
    for (size_t i = 0; i < layer->attribute_count; i++) {
        if (layer->attributes[i].kind != KILN_ATTRIBUTE_GRAPH) continue;
        const kiln_block *block = layer->attributes[i].values;
        found += rename_in_ports(block, name, new_name);
        KILN_EACH (weight, &block->weights) found += rename_among(&weight->name, 1, name, new_name);
        KILN_EACH (inner, &block->layers) found += rename_in_layer(inner, name, new_name);
    }
    return found;
}

/* Returns how often the name appears; with no new name it only counts. */
static size_t rename_in(const kiln_block *body, const kiln_tensor_entry *entry, const char *name,
                        const char *new_name) {
    size_t found = rename_in_ports(body, name, new_name);
    if (entry->weight)
        found += rename_among(&body->weights.items[entry->weight - 1].name, 1, name, new_name);
    KILN_EACH (place, &entry->layers)
        found += rename_in_layer(&body->layers.items[*place], name, new_name);
    return found;
}

kiln_status kiln_network_rename_tensor(kiln_network *network, const char *name,
                                       const char *new_name, kiln_error *error) {
    KILN_GUARD(error);
    begin_edit(network);
    require(name && *name, "a tensor needs a name");
    new_name = kept_name(network, new_name);
    kiln_tensor_entry *from = kiln_index_entry(network, name);
    kiln_tensor_entry *to = kiln_index_entry(network, new_name);
    if (from != to && rename_in(&network->body, to, new_name, NULL))
        kiln_raise(KILN_ERROR_ARGUMENT, "the network already has a tensor \"%s\"", new_name);
    if (!rename_in(&network->body, from, name, new_name))
        kiln_raise(KILN_ERROR_ARGUMENT, "the network has no tensor \"%s\"", name);
    kiln_tensor_entry moved = *from;
    *from = (kiln_tensor_entry){0};
    *to = moved;
    return kiln_guard_leave();
}

const char *kiln_network_input(const kiln_network *network, size_t index, kiln_tensor *signature) {
    if (!network || index >= network->body.inputs.count) return NULL;
    const kiln_declaration *input = &network->body.inputs.items[index];
    if (signature) {
        *signature = (kiln_tensor){input->dtype, input->rank};
        memcpy(signature->shape, input->shape, sizeof input->shape);
    }
    return input->name;
}

const char *kiln_network_default(const kiln_network *network, size_t index) {
    return network && index < network->body.defaults.count
               ? network->body.defaults.items[index].name
               : NULL;
}

const char *kiln_network_output(const kiln_network *network, size_t index) {
    return network && index < network->body.outputs.count ? network->body.outputs.items[index].name
                                                          : NULL;
}

const char *kiln_network_constant(const kiln_network *network, size_t index, kiln_tensor *tensor) {
    if (!network || index >= network->body.weights.count) return NULL;
    if (tensor) *tensor = network->body.weights.items[index].tensor;
    return network->body.weights.items[index].name;
}

const kiln_network_layer *kiln_network_layer_at(const kiln_network *network, size_t index) {
    return network && index < network->body.layers.count ? &network->body.layers.items[index]
                                                         : NULL;
}
