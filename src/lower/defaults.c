/* Which of the weights that a model lists among its inputs a run may replace. Some exporters list
 * every weight there, and such a model's stay constants, to be folded and packed. */
#include "base/ascii.h"
#include "lower/lowering.h"

enum { MOST_DELIBERATE = 8 };

static bool multiplies(const kiln_network_layer *layer) {
    static const char *const types[] = {"Conv", "ConvTranspose", "Gemm", "MatMul",
                                        "LSTM", "GRU",           "RNN"};
    for (size_t i = 0; i < KILN_COUNT(types); i++)
        if (!strcmp(layer->type, types[i])) return layer->input_count > 1;
    return false;
}

static bool has_open_size(const kiln_declaration *declared) {
    for (int axis = 0; axis < declared->rank; axis++)
        if (declared->shape[axis] < 0) return true;
    return false;
}

static bool lists_its_weights(const kiln_block *body, const kiln_map *listed) {
    if (listed->count > MOST_DELIBERATE) return true;
    if (2 * listed->count <= body->weights.count) return false;
    KILN_EACH (layer, &body->layers)
        if (multiplies(layer) && kiln_map_get(listed, layer->inputs[1])) return true;
    return false;
}

static bool is_asked_for(const kiln_config *config, const char *name) {
    KILN_EACH (option, &config->shapes)
        if (!strcmp(option->input, name)) return true;
    KILN_EACH (option, &config->states)
        if (kiln_matches_wildcards(option->input, name)) return true;
    KILN_EACH (option, &config->fixed_inputs)
        if (!strcmp(option->input, name)) return true;
    return false;
}

static bool fits(const kiln_declaration *declared, const kiln_tensor *value) {
    bool alike = declared->rank == value->rank && !declared->is_sequence;
    for (int axis = 0; alike && axis < value->rank; axis++)
        alike = declared->shape[axis] < 0 || declared->shape[axis] == value->shape[axis];
    return alike;
}

kiln_declaration kiln_input_with_default(const kiln_declaration *listed,
                                         const kiln_weight *weight) {
    const kiln_tensor *value = &weight->tensor;
    kiln_declaration input = {weight->name, value->dtype, value->rank};
    memcpy(input.shape, value->shape, sizeof input.shape);
    if (listed && fits(listed, value)) input = *listed;
    input.dtype = value->dtype;
    input.is_optional = false;
    input.container = NULL;
    input.fallback = value;
    return input;
}

void kiln_open_defaults(kiln_arena *arena, kiln_block *body, const kiln_config *config) {
    if (!body->defaults.count) return;
    kiln_map weights = {.arena = arena}, listed = {.arena = arena}, taken = {.arena = arena};
    KILN_EACH (weight, &body->weights) kiln_map_put(&weights, weight->name, weight);
    KILN_EACH (input, &body->inputs) kiln_map_put(&taken, input->name, input);
    KILN_EACH (input, &body->defaults)
        if (!has_open_size(input)) kiln_map_put(&listed, input->name, input);
    bool are_weights = lists_its_weights(body, &listed);
    body->inputs.capacity = body->inputs.count; /* a push then leaves the network's list alone */
    KILN_EACH (input, &body->defaults) {
        const kiln_weight *weight = kiln_map_get(&weights, input->name);
        if (!weight || !weight->tensor.data || kiln_map_get(&taken, input->name)) continue;
        kiln_declaration opened = kiln_input_with_default(input, weight);
        opened.may_freeze = !is_asked_for(config, input->name);
        if (are_weights && opened.may_freeze && !has_open_size(input)) continue;
        KILN_PUSH(arena, &body->inputs, opened);
        kiln_map_put(&taken, input->name, input);
    }
}

/* With no message, all of them. */
static bool freeze(kiln_block *body, const char *message) {
    size_t count = body->inputs.count;
    for (size_t i = count; i-- > 0;) {
        kiln_declaration *input = &body->inputs.items[i];
        if (!input->may_freeze) continue;
        if (!message ||
            strstr(message, kiln_format(kiln_scratch(), "--fix-input %s=", input->name)))
            memmove(input, input + 1, (--body->inputs.count - i) * sizeof *input);
    }
    return body->inputs.count < count;
}

bool kiln_freeze_defaults(kiln_block *body, const char *message) {
    return freeze(body, message) || freeze(body, NULL);
}
