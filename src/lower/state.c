/* Pairs inputs with outputs, by the option "state". */
#include "base/ascii.h"
#include "lower/lowering.h"

/* Writes `model` with each * replaced by what the same * of `pattern` stands for in `name`, which
 * matches it. */
static void substitute(kiln_text *text, const char *pattern, const char *name, const char *model) {
    for (const char *star; (star = strchr(model, '*')); model = star + 1) {
        size_t literal = strcspn(pattern, "*"), length = 0;
        pattern += literal + 1;
        name += literal;
        while (!kiln_matches_wildcards(pattern, name + length)) length++;
        kiln_append(text, "%.*s%.*s", (int)(star - model), model, (int)length, name);
        name += length;
    }
    kiln_append(text, "%s", model);
}

static bool gives(const kiln_block *body, const char *name) {
    KILN_EACH (output, &body->outputs)
        if (!strcmp(output->name, name)) return true;
    return false;
}

static const char *list_names(kiln_arena *arena, const kiln_declaration *ports, size_t count) {
    enum { MOST_LISTED = 8 };
    kiln_text text = {.arena = arena};
    for (size_t i = 0; i < count && i < MOST_LISTED; i++)
        kiln_append(&text, "%s\"%s\"", i ? ", " : "", ports[i].name);
    if (count > MOST_LISTED) kiln_append(&text, " and %zu more", count - MOST_LISTED);
    return kiln_text_string(&text);
}

/* An input that matches but has no such output stays an input, as an encoder's keys do. */
static void pair(kiln_lowering *lowering, const kiln_state_option *option) {
    kiln_arena *arena = lowering->arena;
    const kiln_block *body = &lowering->network->body;
    bool is_used = false;
    for (size_t i = 0; i < lowering->graph->inputs.count; i++) {
        const char *name = lowering->graph->inputs.items[i].name;
        if (!kiln_matches_wildcards(option->input, name)) continue;
        kiln_text output = {.arena = arena};
        substitute(&output, option->input, name, option->output);
        if (!gives(body, kiln_text_string(&output))) continue;
        lowering->next_values[i] = kiln_text_string(&output);
        is_used = true;
    }
    if (!is_used)
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "--state: \"%s=%s\" pairs no input with an output; the inputs are %s, and the "
                   "outputs are %s",
                   option->input, option->output,
                   list_names(arena, body->inputs.items, body->inputs.count),
                   list_names(arena, body->outputs.items, body->outputs.count));
}

void kiln_open_states(kiln_lowering *lowering) {
    kiln_graph *graph = lowering->graph;
    lowering->next_values = KILN_NEW(lowering->arena, const char *, graph->inputs.count);
    KILN_EACH (option, &lowering->config->states) pair(lowering, option);
    for (uint32_t i = 0; i < graph->inputs.count; i++)
        if (lowering->next_values[i]) KILN_PUSH(graph->arena, &graph->states, {i});
}

kiln_state *kiln_state_behind(const kiln_call *c, const kiln_value *x) {
    kiln_graph *graph = c->b->graph;
    if (c->b->region != &graph->body) return NULL;
    KILN_EACH (state, &graph->states)
        if (graph->body.params.items[state->input] == x) return state;
    return NULL;
}

static const char *describe(kiln_arena *arena, const kiln_value *x) {
    kiln_text text = {.arena = arena};
    kiln_append(&text, "%s ", kiln_dtype_name(x->dtype));
    kiln_shape_print(&text, &x->shape);
    return kiln_text_string(&text);
}

static const char *key_of(kiln_lowering *lowering, const char *input, int axis) {
    return kiln_format(lowering->arena, "%d %s", axis, input);
}

const int64_t *kiln_settled_size(kiln_lowering *lowering, const char *input, int axis) {
    if (!lowering->settled_sizes.count) return NULL;
    return kiln_map_get(&lowering->settled_sizes, key_of(lowering, input, axis));
}

static void settle(kiln_lowering *lowering, kiln_dim open, kiln_dim fixed) {
    const kiln_graph *graph = lowering->graph;
    if (kiln_dim_symbol_index(open) < 0 || !kiln_dim_is_constant(fixed)) return;
    int64_t size = kiln_dim_usual(fixed);
    KILN_EACH (state, &graph->states) {
        const char *name = graph->inputs.items[state->input].name;
        const kiln_shape *shape = &graph->body.params.items[state->input]->shape;
        for (int axis = 0; axis < shape->rank; axis++) {
            if (shape->dim[axis] != open || kiln_settled_size(lowering, name, axis)) continue;
            lowering->settled_sizes.arena = lowering->arena;
            kiln_map_put(&lowering->settled_sizes, key_of(lowering, name, axis),
                         kiln_copy(lowering->arena, &size, 1, sizeof size));
            lowering->start_again = true;
        }
    }
}

/* Exporters leave open sizes that the model fixes, such as a head's. The input and the output would
 * then differ in name, and could not be one buffer. */
static void settle_sizes(kiln_lowering *lowering) {
    KILN_EACH (node, &lowering->graph->body.nodes) {
        const kiln_check_attrs *check = &(*node)->attrs.check;
        if ((*node)->op != KILN_OP_CHECK || check->relation != KILN_CHECK_EQUAL) continue;
        settle(lowering, check->a, check->b);
        settle(lowering, check->b, check->a);
    }
}

bool kiln_close_states(kiln_lowering *lowering) {
    kiln_graph *graph = lowering->graph;
    if (!graph->states.count) return true;
    if (!lowering->only_infers) settle_sizes(lowering);
    if (lowering->start_again) return false;
    kiln_map taken = {.arena = lowering->arena};
    KILN_EACH (state, &graph->states) {
        const char *input = graph->inputs.items[state->input].name,
                   *output = lowering->next_values[state->input];
        const char *rival = kiln_map_get(&taken, output);
        if (rival)
            kiln_raise(KILN_ERROR_ARGUMENT,
                       "--state: output \"%s\" cannot be the next value of both \"%s\" and \"%s\"",
                       output, rival, input);
        kiln_map_put(&taken, output, (void *)input);
        for (state->output = 0; state->output < graph->outputs.count; state->output++)
            if (!strcmp(graph->outputs.items[state->output].name, output)) break;
        if (state->output == graph->outputs.count)
            kiln_raise(KILN_ERROR_ARGUMENT, "--state: output \"%s\" is a sequence, not a tensor",
                       output);
        if (!kiln_state_is_sound(graph, state))
            kiln_raise(KILN_ERROR_ARGUMENT,
                       "--state: output \"%s\", %s, cannot be the next value of input \"%s\", %s; "
                       "pair plain tensors of one type and rank",
                       output, describe(lowering->arena, graph->body.results.items[state->output]),
                       input, describe(lowering->arena, graph->body.params.items[state->input]));
    }
    return true;
}
