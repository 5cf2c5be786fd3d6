/* Changes the float types that nodes compute in. A changed node is followed by a cast to its old
 * type, which its readers look through, so only the casts at a border survive. */
#include "base/ascii.h"
#include "base/dtype.h"
#include "passes/float_types.h"
#include "passes/match.h"
#include "passes/passes.h"
#include "passes/rule.h"

#include <math.h>

static bool matches_any(const char *pattern, const kiln_source *const *sources, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (sources[i]->name && kiln_matches_wildcards(pattern, sources[i]->name)) return true;
    return false;
}

kiln_dtype kiln_pinned_precision(const kiln_config *config, kiln_origin origin) {
    for (size_t i = config->layer_precisions.count; i-- > 0;) {
        const kiln_layer_precision *pin = &config->layer_precisions.items[i];
        if (matches_any(pin->pattern, origin.items, origin.count)) return pin->dtype;
    }
    return 0;
}

static void check_patterns(const kiln_graph *graph, const kiln_config *config) {
    KILN_EACH (pin, &config->layer_precisions)
        if (!matches_any(pin->pattern, graph->sources.items, graph->sources.count))
            kiln_raise(KILN_ERROR_ARGUMENT,
                       "layer-precision: no layer matches \"%s\"; give a node's whole name, as "
                       "`kiln inspect` lists it, or use * for any run of characters",
                       pin->pattern);
}

/* How a value is read by the layers that stay in BF16. An image is too large to store twice, so its
 * other readers take it rounded too; a transformer's residual keeps its bits. */
enum { AS_ROWS = 1, AS_IMAGE = 2 };

typedef struct {
    kiln_arena *arena;
    const kiln_config *config;
    const kiln_dtype *types; /* by node, when narrowing */
    kiln_value **retyped;    /* by old value: its equal in the type that its node now has */
    uint8_t *narrow_uses;    /* by old value, where BF16 layers stay; or NULL */
    kiln_widening how;
} retyping;

static kiln_value *operand_as(const retyping *r, kiln_builder *b, const kiln_value *old,
                              kiln_value *rebuilt, kiln_dtype type) {
    kiln_value *x = r->retyped[old->id] ? r->retyped[old->id] : rebuilt;
    double number;
    if (kiln_usual_count(&x->shape) == 1 && kiln_value_is_uniform(x, &number) && isfinite(number) &&
        fabs(number) > kiln_dtype_highest(type)) {
        kiln_value *bound = kiln_scalar(b, type, copysign(kiln_dtype_highest(type), number));
        return kiln_reshape(b, bound, &x->shape);
    }
    return kiln_cast(b, x, type);
}

static void add_retyped(const retyping *r, kiln_builder *b, const kiln_node *node,
                        const kiln_attrs *attrs, kiln_value *const *in, kiln_value **out) {
    kiln_add_node(b, node->op, attrs, in, node->in_count, out);
    for (size_t i = 0; i < node->out_count; i++) {
        if (out[i]->dtype == node->out[i]->dtype) continue;
        if (!out[i]->name) out[i]->name = node->out[i]->name;
        bool is_rounded = r->how == KILN_WIDEN_AND_ROUND ||
                          (r->narrow_uses && r->narrow_uses[node->out[i]->id] & AS_IMAGE);
        if (!is_rounded || node->op == KILN_OP_DEQUANTIZE) r->retyped[node->out[i]->id] = out[i];
        out[i] = kiln_cast(b, out[i], node->out[i]->dtype);
    }
}

/* A layer's own precision overrules the model. The accuracy guard does not weigh packed layers, so
 * with a tolerance they are left as the model has them. */
static bool may_round_input(const kiln_config *config, const kiln_node *packed) {
    kiln_dtype pinned = kiln_pinned_precision(config, packed->origin);
    kiln_dtype rounded =
        packed->attrs.packed_matmul.code == KILN_FLOAT8_E4M3 ? KILN_FLOAT8_E4M3 : KILN_INT8;
    if (pinned) return pinned == rounded;
    return packed->attrs.packed_matmul.rounds_input ||
           (config->quantized_type == rounded && !config->tolerance);
}

static bool narrow_node(void *user, kiln_builder *b, const kiln_node *node, kiln_value *const *in,
                        kiln_value **out) {
    const retyping *r = user;
    kiln_dtype type = r->types[node->id];
    kiln_attrs attrs = node->attrs;
    bool tf32 = r->config->tf32 && type == KILN_FLOAT32 &&
                (node->op == KILN_OP_CONV || node->op == KILN_OP_MATMUL) &&
                in[0]->dtype == KILN_FLOAT32 &&
                kiln_pinned_precision(r->config, node->origin) != KILN_FLOAT32;
    bool is_packed = node->op == KILN_OP_PACKED_MATMUL;
    if (type == KILN_FLOAT32 && !tf32 && !is_packed) return false;
    if (is_packed) attrs.packed_matmul.rounds_input = may_round_input(r->config, node);
    if (node->op == KILN_OP_CONV) attrs.conv.tf32 = tf32;
    if (node->op == KILN_OP_MATMUL) attrs.matmul.tf32 = tf32;
    if (node->op == KILN_OP_DEQUANTIZE && attrs.dequantize.dtype == KILN_FLOAT32)
        attrs.dequantize.dtype = type;

    kiln_value **operands = kiln_copy(r->arena, in, node->in_count, sizeof(kiln_value *));
    for (size_t i = 0; i < node->in_count; i++)
        if (kiln_operand_shares_type(node, i))
            operands[i] = operand_as(r, b, node->in[i], in[i], type);
    add_retyped(r, b, node, &attrs, operands, out);
    return true;
}

static retyping begin(const kiln_graph *graph) {
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    return (retyping){arena, .retyped = KILN_NEW(arena, kiln_value *, graph->value_count)};
}

static void retype(kiln_graph *graph, kiln_rule_fn *rule, retyping *r) {
    static const kiln_rule *const tidy[] = {kiln_broadcast_rules, kiln_cast_rules, NULL};
    if (kiln_graph_rewrite(graph, rule, r)) kiln_apply_rules(graph, tidy, NULL);
    kiln_arena_destroy(r->arena);
}

void kiln_lower_precision(kiln_graph *graph, const kiln_config *config) {
    check_patterns(graph, config);
    if (config->float_type == KILN_FLOAT32 && !config->tf32 && !config->layer_precisions.count &&
        !config->quantized_type)
        return;
    retyping r = begin(graph);
    r.config = config;
    r.types = kiln_choose_float_types(r.arena, graph, config);
    retype(graph, narrow_node, &r);
}

static bool is_half(kiln_dtype dtype) { return dtype == KILN_FLOAT16 || dtype == KILN_BFLOAT16; }

static bool stays_in_bf16(const retyping *r, const kiln_node *node) {
    if (!node->out_count || node->out[0]->dtype != KILN_BFLOAT16) return false;
    if (node->op == KILN_OP_MATMUL || node->op == KILN_OP_CONV) return node->in[1]->constant;
    return node->op == KILN_OP_POOL || node->op == KILN_OP_ATTENTION ||
           (kiln_op_is_movement(node->op) && r->narrow_uses[node->out[0]->id]);
}

static void find_narrow_values(const retyping *r, const kiln_region *region) {
    for (size_t n = region->nodes.count; n-- > 0;) {
        const kiln_node *node = region->nodes.items[n];
        for (int i = 0; i < 2 && node->regions[i]; i++) find_narrow_values(r, node->regions[i]);
        if (!stays_in_bf16(r, node)) continue;
        uint8_t use = node->op == KILN_OP_CONV || node->op == KILN_OP_POOL ? AS_IMAGE : AS_ROWS;
        if (kiln_op_is_movement(node->op)) use = r->narrow_uses[node->out[0]->id];
        for (size_t i = 0; i < node->in_count; i++) r->narrow_uses[node->in[i]->id] |= use;
    }
}

static bool rounds_integer_sums(const kiln_node *node) {
    if (node->op != KILN_OP_CAST || node->in[0]->dtype != KILN_FLOAT32 ||
        node->out[0]->dtype != KILN_BFLOAT16)
        return false;
    const kiln_node *anchor = kiln_anchor_before(node);
    return anchor && anchor->in_count && kiln_dtype_size(anchor->in[0]->dtype) == 1;
}

static bool widen_node(void *user, kiln_builder *b, const kiln_node *node, kiln_value *const *in,
                       kiln_value **out) {
    const retyping *r = user;
    if (node->regions[0] || node->op == KILN_OP_PLUGIN || node->op == KILN_OP_BITCAST ||
        (node->op == KILN_OP_GATHER && in[0]->constant))
        return false;
    if (node->op == KILN_OP_PAGED_ATTENTION) return false; /* its cache is updated in place */
    if (r->narrow_uses && stays_in_bf16(r, node)) return false;
    if (r->narrow_uses && rounds_integer_sums(node) &&
        !(r->narrow_uses[node->out[0]->id] & AS_IMAGE))
        r->retyped[node->out[0]->id] = in[0];
    kiln_attrs attrs = node->attrs;
    bool changed = false;
    if (node->op == KILN_OP_DEQUANTIZE && (changed = is_half(attrs.dequantize.dtype)))
        attrs.dequantize.dtype = KILN_FLOAT32;
    kiln_value **operands = kiln_copy(r->arena, in, node->in_count, sizeof(kiln_value *));
    for (size_t i = 0; i < node->in_count; i++) {
        if (!is_half(in[i]->dtype) || (i && node->op == KILN_OP_PACKED_MATMUL)) continue;
        operands[i] = operand_as(r, b, node->in[i], in[i], KILN_FLOAT32);
        changed = true;
    }
    if (changed) add_retyped(r, b, node, &attrs, operands, out);
    return changed;
}

void kiln_widen(kiln_graph *graph, kiln_widening how) {
    retyping r = begin(graph);
    r.how = how;
    if (how == KILN_WIDEN_BUT_BF16_LAYERS) {
        r.narrow_uses = KILN_NEW(r.arena, uint8_t, graph->value_count);
        find_narrow_values(&r, &graph->body);
    }
    retype(graph, widen_node, &r);
}
