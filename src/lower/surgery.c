/* The options that choose other inputs and outputs among a network's tensors. */
#include "lower/lowering.h"

#include "base/dtype.h"

typedef struct {
    kiln_arena *arena; /* lasts as long as the graph, whose ports keep the names */
    const kiln_network *whole;
    kiln_block *body;
    const kiln_config *config;
    kiln_map names; /* every tensor's, as the network keeps it */
} surgery;

static void list_names(surgery *s) {
    const kiln_block *body = &s->whole->body;
    KILN_EACH (input, &body->inputs) kiln_map_put(&s->names, input->name, (void *)input->name);
    KILN_EACH (weight, &body->weights) kiln_map_put(&s->names, weight->name, (void *)weight->name);
    KILN_EACH (layer, &body->layers)
        for (size_t i = 0; i < layer->output_count; i++)
            if (*layer->outputs[i])
                kiln_map_put(&s->names, layer->outputs[i], (void *)layer->outputs[i]);
}

static _Noreturn void refuse_name(const surgery *s, const char *flag, const char *name) {
    KILN_EACH (layer, &s->whole->body.layers)
        if (layer->output_count && !strcmp(layer->name, name))
            kiln_raise(KILN_ERROR_ARGUMENT,
                       "%s: \"%s\" is a node; name a tensor, such as its output \"%s\"", flag, name,
                       layer->outputs[0]);
    kiln_raise(
        KILN_ERROR_ARGUMENT,
        "%s: the model has no tensor \"%s\", outside the bodies of its loops, ifs and functions",
        flag, name);
}

/* NAME or NAME:TYPE. A tensor's name may itself hold a colon, as TensorFlow's do. */
static bool parse_choice(const surgery *s, const char *text, kiln_declaration *choice) {
    *choice = (kiln_declaration){kiln_map_get(&s->names, text), .rank = -1};
    const char *colon = strrchr(text, ':');
    if (choice->name || !colon) return choice->name;
    choice->dtype = kiln_dtype_named(colon + 1);
    choice->name = kiln_map_find(&s->names, text, (size_t)(colon - text));
    return choice->name && choice->dtype;
}

/* Each value is one choice, or else several with commas between. */
static kiln_declarations choices(const surgery *s, const char *flag, const char *const *values,
                                 size_t count) {
    kiln_declarations list = {0};
    for (size_t i = 0; i < count; i++) {
        kiln_declaration choice;
        for (const char *rest = values[i]; rest;) {
            const char *part = rest, *comma = strchr(rest, ',');
            rest = NULL;
            if (comma && !parse_choice(s, part, &choice)) {
                part = kiln_string(s->arena, part, (size_t)(comma - part));
                rest = comma + 1 + strspn(comma + 1, " ");
            }
            if (!parse_choice(s, part, &choice)) refuse_name(s, flag, part);
            KILN_PUSH(s->arena, &list, choice);
        }
    }
    return list;
}

static kiln_declaration *declared_in(const kiln_declarations *list, const char *name) {
    KILN_EACH (each, list)
        if (!strcmp(each->name, name)) return each;
    return NULL;
}

static void choose_outputs(surgery *s) {
    s->body->outputs = choices(s, "--outputs", s->config->outputs.items, s->config->outputs.count);
    KILN_EACH (output, &s->body->outputs) {
        kiln_dtype wanted = output->dtype;
        const kiln_declaration *own = declared_in(&s->whole->body.outputs, output->name);
        if (own) *output = *own;
        if (wanted) output->outer_dtype = wanted, output->scale = 0;
    }
}

/* Leaves out what the options say of those tensors. */
static void drop_options(kiln_arena *arena, kiln_config *config, const kiln_declarations *gone) {
    kiln_config all = *config;
    memset(&config->shapes, 0, sizeof config->shapes);
    memset(&config->fixed_inputs, 0, sizeof config->fixed_inputs);
    KILN_EACH (option, &all.shapes)
        if (!declared_in(gone, option->input)) KILN_PUSH(arena, &config->shapes, *option);
    KILN_EACH (option, &all.fixed_inputs)
        if (!declared_in(gone, option->input)) KILN_PUSH(arena, &config->fixed_inputs, *option);
}

/* Gives a tensor that is cut the type and sizes that it has in the whole network. Sizes that are
 * equal there get one name. */
static kiln_status describe(const surgery *s, const kiln_declarations *cuts, kiln_declaration *cut,
                            kiln_error *error) {
    KILN_GUARD(error);
    kiln_network before = kiln_network_view(s->whole);
    kiln_config config = *s->config;
    before.body.outputs = (kiln_declarations){&(kiln_declaration){cut->name, .rank = -1}, 1, 1};
    drop_options(kiln_scratch(), &config, cuts);
    const kiln_graph *graph = kiln_lower_for_shapes(kiln_scratch(), &before, &config);
    const kiln_value *x = graph->body.results.items[0];
    if (graph->outputs.items[0].flags) kiln_raise(KILN_ERROR_UNSUPPORTED, "it is a sequence");
    cut->outer_dtype = cut->dtype;
    cut->dtype = x->dtype;
    cut->rank = x->shape.rank;
    for (int axis = 0; axis < cut->rank; axis++) {
        kiln_dim size = x->shape.dim[axis];
        cut->shape[axis] = kiln_dim_is_constant(size) ? kiln_dim_usual(size) : -1;
        if (cut->shape[axis] >= 0 || kiln_dim_is_late(size)) continue;
        kiln_text name = {.arena = s->arena};
        kiln_dim_print(&name, size);
        cut->size_names[axis] = kiln_text_string(&name);
    }
    return kiln_guard_leave();
}

static bool has_shape(const kiln_config *config, const char *name) {
    KILN_EACH (option, &config->shapes)
        if (!strcmp(option->input, name)) return true;
    return false;
}

static const kiln_weight *weight_named(const kiln_block *body, const char *name) {
    KILN_EACH (weight, &body->weights)
        if (!strcmp(weight->name, name)) return weight;
    return NULL;
}

static void complete(const surgery *s, const kiln_declarations *cuts, kiln_declaration *cut) {
    const kiln_weight *weight = weight_named(s->body, cut->name);
    kiln_error error;
    if (weight) {
        *cut = kiln_input_with_default(declared_in(&s->body->defaults, cut->name), weight);
    } else if (describe(s, cuts, cut, &error)) {
        if (error.code == KILN_ERROR_MEMORY) kiln_raise(error.code, "%s", error.message);
        if (!cut->dtype || !has_shape(s->config, cut->name))
            kiln_raise(
                error.code,
                "--inputs: give the type and shape of \"%s\", as in --inputs %s:float32 --shape %s=1x64, since they cannot be worked out: %s",
                cut->name, cut->name, cut->name, error.message);
    }
    cut->resizable = true;
}

/* A layer no longer makes a tensor that has become an input. */
static void unhook(surgery *s, const kiln_declarations *cuts) {
    kiln_block *body = s->body;
    body->layers.items =
        kiln_copy(s->arena, body->layers.items, body->layers.count, sizeof *body->layers.items);
    KILN_EACH (layer, &body->layers)
        for (size_t i = 0; i < layer->output_count; i++) {
            if (!declared_in(cuts, layer->outputs[i])) continue;
            const char **outputs =
                kiln_copy(s->arena, layer->outputs, layer->output_count, sizeof *outputs);
            outputs[i] = "";
            layer->outputs = outputs;
        }
}

static kiln_map needed_names(const surgery *s) {
    kiln_map needed = {.arena = s->names.arena};
    kiln_names reads = {0};
    kiln_layer_order order = kiln_block_order(needed.arena, s->body);
    KILN_EACH (layer, &order) kiln_list_reads(needed.arena, *layer, &reads);
    KILN_EACH (output, &s->body->outputs) KILN_PUSH(needed.arena, &reads, output->name);
    KILN_EACH (name, &reads) kiln_map_put(&needed, *name, (void *)*name);
    return needed;
}

/* Those chosen come first, then the model's own that are still needed, and last any with defaults.
 */
static void choose_inputs(surgery *s, kiln_config *config) {
    kiln_declarations own = s->body->inputs, cuts = {0}, inputs = {0}, gone = {0};
    kiln_declarations chosen = choices(s, "--inputs", config->inputs.items, config->inputs.count);
    KILN_EACH (choice, &chosen)
        if (!declared_in(&own, choice->name)) KILN_PUSH(s->arena, &cuts, *choice);
    bool is_cut = config->outputs.count;
    KILN_EACH (cut, &cuts) {
        complete(s, &cuts, cut);
        is_cut |= !cut->fallback;
    }
    unhook(s, &cuts);
    KILN_EACH (choice, &chosen) {
        const kiln_declaration *kept = declared_in(&own, choice->name);
        kiln_declaration input = kept ? *kept : *declared_in(&cuts, choice->name);
        if (kept && choice->dtype) input.outer_dtype = choice->dtype, input.scale = 0;
        if (!input.fallback && !declared_in(&inputs, input.name))
            KILN_PUSH(s->arena, &inputs, input);
    }
    kiln_map needed = needed_names(s);
    KILN_EACH (input, &own) {
        if (declared_in(&inputs, input->name)) continue;
        KILN_PUSH(s->arena, !is_cut || kiln_map_get(&needed, input->name) ? &inputs : &gone,
                  *input);
    }
    KILN_EACH (cut, &cuts)
        if (cut->fallback && !declared_in(&inputs, cut->name)) KILN_PUSH(s->arena, &inputs, *cut);
    s->body->inputs = inputs;
    drop_options(s->arena, config, &gone);
}

void kiln_cut(kiln_arena *arena, kiln_network *view, kiln_config *config) {
    if (!config->inputs.count && !config->outputs.count) return;
    kiln_network whole = kiln_network_view(view);
    kiln_config given = *config;
    surgery s = {arena, &whole, &view->body, &given, {.arena = kiln_arena_create(arena)}};
    list_names(&s);
    if (config->outputs.count) choose_outputs(&s);
    choose_inputs(&s, config);
    kiln_arena_destroy(s.names.arena);
}
