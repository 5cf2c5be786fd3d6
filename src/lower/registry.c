/* Which operators there are. */
#include "lower/lowering.h"
#include "lower/operators/operators.h"
#include "lower/plugins/plugin.h"
#include "lower/tensorrt/domain.h"

#define FAMILY_TABLE(name) kiln_##name##_operators,
static const kiln_operator *const families[] = {KILN_OPERATOR_FAMILIES(FAMILY_TABLE)};
static const kiln_operator *const tensorrt_families[] = {KILN_TRT_FAMILIES(FAMILY_TABLE)};

const char *kiln_operator_at(size_t index) {
    for (size_t family = 0; family < KILN_COUNT(families); family++)
        for (const kiln_operator *known = families[family]; known->type; known++)
            if (!index--) return known->type;
    return NULL;
}

typedef struct {
    const char *type;
    int opset;
    kiln_names layers;
} missing_operator;

typedef struct {
    kiln_lowering *lowering;
    KILN_LIST(const kiln_block *) blocks;
    kiln_map functions_seen, missing_by_type;
    KILN_LIST(missing_operator *) missing;
    size_t missing_layers;
    int newest_opset;
} survey;

static void note_missing(survey *s, const char *type, const kiln_network_layer *layer) {
    kiln_arena *arena = s->lowering->arena;
    missing_operator *missing = kiln_map_get(&s->missing_by_type, type);
    if (!missing) {
        missing = KILN_NEW(arena, missing_operator, 1);
        *missing = (missing_operator){type, layer->opset};
        kiln_map_put(&s->missing_by_type, type, missing);
        KILN_PUSH(arena, &s->missing, missing);
    }
    KILN_PUSH(arena, &missing->layers, kiln_layer_label(layer));
    s->missing_layers++;
}

static void note_subgraphs(survey *s, const kiln_attribute *attributes, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (attributes[i].kind == KILN_ATTRIBUTE_GRAPH)
            KILN_PUSH(s->lowering->arena, &s->blocks, attributes[i].values);
}

static void survey_layer(survey *s, const kiln_network_layer *layer) {
    kiln_lowering *lowering = s->lowering;
    const char *type = kiln_qualified_type(lowering->arena, layer->domain, layer->type);
    kiln_function *function = kiln_map_get(&lowering->network->functions, type);
    if (!*layer->domain && layer->opset > s->newest_opset) s->newest_opset = layer->opset;
    note_subgraphs(s, layer->attributes, layer->attribute_count);
    if (!function && !kiln_map_get(&lowering->operators, type) &&
        !kiln_plugin_operator(lowering->arena, lowering->config, layer))
        note_missing(s, type, layer);
    if (!function || kiln_map_get(&s->functions_seen, type)) return;
    kiln_map_put(&s->functions_seen, type, function);
    KILN_PUSH(lowering->arena, &s->blocks, &function->body);
    note_subgraphs(s, function->defaults.items, function->defaults.count);
}

/* Each operator gets a share of the message, so that a long list of nodes hides no other. */
static _Noreturn void refuse_missing(const survey *s) {
    enum { ROOM_FOR_NAMES = 3000 };
    kiln_text text = {.arena = s->lowering->arena};
    KILN_EACH (at, &s->missing) {
        const missing_operator *missing = *at;
        size_t end = text.length + ROOM_FOR_NAMES / s->missing.count, shown = 0;
        kiln_append(&text, "\n  %s (opset %d):", missing->type, missing->opset);
        for (; shown < missing->layers.count && (!shown || text.length < end); shown++)
            kiln_append(&text, "%s \"%s\"", shown ? "," : "", missing->layers.items[shown]);
        if (shown < missing->layers.count)
            kiln_append(&text, " and %zu more", missing->layers.count - shown);
    }
    kiln_raise(
        KILN_ERROR_UNSUPPORTED,
        "the model has %zu unsupported node%s:%s\nA plugin can supply an operator: see docs/plugins.md.",
        s->missing_layers, s->missing_layers == 1 ? "" : "s", kiln_text_string(&text));
}

static void admit(kiln_lowering *lowering, const kiln_operator *family) {
    for (; family->type; family++) kiln_map_put(&lowering->operators, family->type, (void *)family);
}

void kiln_find_operators(kiln_lowering *lowering) {
    for (size_t i = 0; i < KILN_COUNT(families); i++) admit(lowering, families[i]);
    for (size_t i = 0; i < KILN_COUNT(tensorrt_families); i++)
        admit(lowering, tensorrt_families[i]);

    survey s = {lowering, .functions_seen.arena = lowering->arena,
                .missing_by_type.arena = lowering->arena};
    KILN_PUSH(lowering->arena, &s.blocks, &lowering->network->body);
    for (size_t i = 0; i < s.blocks.count; i++) {
        const kiln_layer_order *order = kiln_order_of(lowering, s.blocks.items[i]);
        KILN_EACH (layer, order) survey_layer(&s, *layer);
    }
    if (s.missing.count) refuse_missing(&s);
    if (s.newest_opset > KILN_NEWEST_OPSET)
        kiln_log(lowering->config, KILN_LOG_WARNING,
                 "the model follows opset %d, and is read as opset %d, the newest that Kiln knows",
                 s.newest_opset, KILN_NEWEST_OPSET);
}
