#include "passes/rule.h"

#include "passes/match.h"
#include "passes/passes.h"

enum {
    MOST_ROUNDS = 256,   /* few graphs take ten; this ends rules that undo each other */
    MOST_OPERANDS = 6,   /* of a primitive other than concat */
    MOST_SWALLOWED = 32, /* nodes that one rewrite is credited with */
    MOST_SOURCES = 64    /* past this an origin stops growing, so long chains stay linear */
};

typedef struct {
    const kiln_rule *rule;
    size_t hits;
} counted_rule;

typedef struct {
    KILN_LIST(counted_rule) rules[KILN_OP_COUNT];
    bool any_inexact;
    const kiln_config *config;
    const kiln_rule *last_rule;
    kiln_origin last_origin;
} driver;

kiln_value *kiln_redo_as(kiln_builder *b, const kiln_node *node, const kiln_attrs *attrs,
                         kiln_value *const *in) {
    KILN_ASSERT(node->out_count == 1);
    kiln_builder own = {b->graph, b->region, node->origin};
    kiln_value *out;
    kiln_add_node(&own, node->op, attrs, in, node->in_count, &out);
    return out;
}

kiln_value *kiln_redo(kiln_builder *b, const kiln_node *node, kiln_value *const *in) {
    return kiln_redo_as(b, node, &node->attrs, in);
}

kiln_value *kiln_redo_over(kiln_builder *b, const kiln_node *node, kiln_value *x) {
    KILN_ASSERT(node->in_count <= MOST_OPERANDS);
    kiln_value *in[MOST_OPERANDS] = {x};
    for (size_t i = 1; i < node->in_count; i++) in[i] = node->in[i];
    return kiln_redo(b, node, in);
}

static int prominence(kiln_op op) {
    return kiln_op_is_movement(op) ? 0 : kiln_op_is_pointwise(op) ? 1 : 2;
}

static bool is_read(kiln_node *const *nodes, size_t count, const kiln_value *value) {
    for (size_t n = 0; n < count; n++)
        for (size_t i = 0; i < nodes[n]->in_count; i++)
            if (nodes[n]->in[i] == value) return true;
    return false;
}

static bool is_carried(kiln_node *const *nodes, size_t count, kiln_origin origin) {
    for (size_t n = 0; n < count; n++)
        if (nodes[n]->origin.items == origin.items) return true;
    return false;
}

/* Gives the chief of the nodes that a rule made the origins of those that it left without a use. */
static void inherit_origins(kiln_builder *b, const kiln_node *root, size_t first_made) {
    size_t count = b->region->nodes.count - first_made;
    if (!count || count > MOST_SWALLOWED) return;
    kiln_node *const *made = b->region->nodes.items + first_made;
    kiln_node *heir = made[0];
    for (size_t n = 1; n < count; n++)
        if (prominence(made[n]->op) >= prominence(heir->op)) heir = made[n];

    const kiln_node *dead[MOST_SWALLOWED] = {root};
    const kiln_value *released[MOST_SWALLOWED * 2];
    size_t dead_count = 1, released_count = 0;
    kiln_origin origin = heir->origin;
    for (size_t d = 0; d < dead_count; d++) {
        if (origin.count < MOST_SOURCES && !is_carried(made, count, dead[d]->origin))
            origin = kiln_origin_join(b->graph->arena, origin, dead[d]->origin);
        for (size_t i = 0; i < dead[d]->in_count && released_count < KILN_COUNT(released); i++) {
            const kiln_value *value = dead[d]->in[i];
            if (!value->producer || is_read(made, count, value)) continue;
            uint32_t times = 0;
            released[released_count++] = value;
            for (size_t r = 0; r < released_count; r++) times += released[r] == value;
            if (times == (value->uses ? value->uses : 1) && dead_count < MOST_SWALLOWED)
                dead[dead_count++] = value->producer;
        }
    }
    heir->origin = origin;
}

bool kiln_may_rewrite(const kiln_graph *graph, const kiln_config *config) {
    return !config || !config->limits_rewrites || graph->rewrite_count < config->most_rewrites;
}

void kiln_count_rewrite(kiln_graph *graph, const kiln_config *config, const char *rule,
                        kiln_origin origin) {
    if (!config || !config->limits_rewrites) return;
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    kiln_log(config, KILN_LOG_VERBOSE, "rewrite %d: %s, at %s", ++graph->rewrite_count, rule,
             kiln_origin_describe(arena, origin));
    kiln_arena_destroy(arena);
}

static bool is_near_enough(const kiln_rule *rule, const kiln_value *value) {
    if (rule->fidelity == KILN_RULE_EXACT) return true;
    return value->sensitivity <=
           (rule->fidelity == KILN_RULE_REGROUPS ? KILN_SMOOTH : KILN_DELICATE);
}

static bool try_rules(void *user, kiln_builder *b, const kiln_node *old, kiln_value *const *in,
                      kiln_value **out) {
    driver *run = user;
    if (!run->rules[old->op].count || !kiln_may_rewrite(b->graph, run->config)) return false;
    kiln_node node = *old;
    node.in = (kiln_value **)in;
    KILN_EACH (entry, &run->rules[old->op]) {
        if (!is_near_enough(entry->rule, old->out[0])) continue;
        size_t first_made = b->region->nodes.count;
        kiln_value *result = entry->rule->apply(b, &node);
        if (!result) continue;
        KILN_ASSERT(result->dtype == old->out[0]->dtype);
        if (!kiln_same_shape(result, old->out[0]))
            result = kiln_broadcast(b, result, &old->out[0]->shape);
        inherit_origins(b, &node, first_made);
        entry->hits++;
        run->last_rule = entry->rule;
        run->last_origin = old->origin;
        kiln_count_rewrite(b->graph, run->config, entry->rule->name, old->origin);
        out[0] = result;
        return true;
    }
    return false;
}

void kiln_apply_rules(kiln_graph *graph, const kiln_rule *const *tables,
                      const kiln_config *config) {
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    driver run = {.config = config};
    for (; *tables; tables++)
        for (const kiln_rule *rule = *tables; rule->name; rule++) {
            KILN_PUSH(arena, &run.rules[rule->op], (counted_rule){rule, 0});
            run.any_inexact |= rule->fidelity != KILN_RULE_EXACT;
        }

    bool fired = true;
    for (int round = 0; fired && round < MOST_ROUNDS; round++) {
        if (run.any_inexact) kiln_find_sensitivity(graph);
        fired = kiln_graph_rewrite(graph, try_rules, &run) > 0;
    }
    if (fired)
        kiln_log(
            kiln_config_or_defaults(config), KILN_LOG_WARNING,
            "%s: the rule \"%s\" still applies after %d rounds. The engine is right, but may be slower than it could be; please report it",
            kiln_origin_describe(arena, run.last_origin), run.last_rule->name, MOST_ROUNDS);

    for (int op = 0; config && op < KILN_OP_COUNT; op++)
        KILN_EACH (entry, &run.rules[op])
            if (entry->hits)
                kiln_log(config, KILN_LOG_VERBOSE, "rule %s: %zu", entry->rule->name, entry->hits);
    kiln_arena_destroy(arena);
}
