/* Merges the matmuls, or convolutions, that read one value: one wide kernel fills a device better
 * than several narrow ones, and reads the value once. Their filters lie side by side with no zeros
 * between them, so each sum has the same terms as before. */
#include "base/map.h"
#include "passes/match.h"
#include "passes/passes.h"
#include "passes/rule.h"

enum { ALIGNMENT = 8 }; /* elements, so that every slice starts on 16 bytes */
enum { MOST_OPERANDS = 4 };

typedef struct family family;

/* A product with the bias and activation that follow it, either of which may be NULL. */
typedef struct {
    const kiln_node *product, *bias, *activation, *last;
    const kiln_node *concat; /* of channels, if the result is its last part */
    family *family;
    int64_t first, width;
} member;

struct family {
    KILN_LIST(member *) members;
    int64_t width;
    kiln_value *merged; /* in the rebuilt graph */
};

typedef struct {
    kiln_arena *arena;
    const kiln_config *config;
    const kiln_node **reader; /* by value: the last node that reads it */
    member **member_of;       /* by node */
    bool any_family;
} survey;

static int channel_axis(const kiln_node *product) {
    return product->op == KILN_OP_CONV ? 1 : product->out[0]->shape.rank - 1;
}

static int filter_axis(const kiln_node *product) {
    return product->op == KILN_OP_MATMUL ? channel_axis(product) : 0;
}

/* Packed weights may have one scale or zero point for all their filters. */
static bool is_by_filter(const kiln_node *product, size_t operand) {
    return !kiln_dim_is(product->in[operand]->shape.dim[filter_axis(product)], 1);
}

static const kiln_node *sole_reader(const survey *s, const kiln_node *node) {
    return kiln_is_sole(node->out[0]) ? s->reader[node->out[0]->id] : NULL;
}

static bool is_bias(const kiln_node *node, const kiln_node *product) {
    if (!node || node->op != KILN_OP_BINARY || node->attrs.binary.function != KILN_ADD ||
        !node->in[1]->constant || !kiln_same_shape(node->out[0], product->out[0]))
        return false;
    for (int axis = 0; axis < node->in[1]->shape.rank; axis++)
        if (axis != channel_axis(product) && !kiln_dim_is(node->in[1]->shape.dim[axis], 1))
            return false;
    return true;
}

static bool describe(const survey *s, const kiln_node *product, member *m) {
    if (!kiln_is_matmul(product) &&
        (product->op != KILN_OP_CONV || product->attrs.conv.groups != 1))
        return false;
    const kiln_value *weights = product->in[1];
    for (size_t i = 1; i < product->in_count; i++)
        if (!product->in[i]->constant) return false;
    if (!kiln_is_sole(weights) || !kiln_is_real(product->in[0]->dtype)) return false;
    *m = (member){.product = product, .last = product};
    m->width = kiln_dim_usual(weights->shape.dim[filter_axis(product)]);
    if (is_bias(sole_reader(s, product), product)) m->last = m->bias = sole_reader(s, product);
    const kiln_node *next = sole_reader(s, m->last);
    if (next && next->op == KILN_OP_UNARY) m->last = m->activation = next;

    /* As a slice, the result could no longer join an epilogue, a concat or an output in place. */
    next = s->reader[m->last->out[0]->id];
    if (!next) return false;
    if (kiln_op_is_pointwise(next->op)) {
        const kiln_node *anchor = kiln_anchor_before(next);
        if (!anchor || anchor == product) return false;
    }
    if (next->op == KILN_OP_CONCAT) {
        if (!sole_reader(s, m->last) || next->attrs.concat.axis != channel_axis(product) ||
            next->in[next->in_count - 1] != m->last->out[0])
            return false;
        m->concat = next;
    }
    return m->width && m->width % ALIGNMENT == 0;
}

/* Equal for members that can merge. */
static const char *family_key(const survey *s, const member *m) {
    const kiln_node *product = m->product;
    kiln_text key = {.arena = s->arena};
    kiln_append(&key, "%u %d ", product->in[0]->id,
                kiln_pinned_precision(s->config, product->origin));
    kiln_attrs_print(&key, product);
    for (size_t i = 1; i < product->in_count; i++) {
        const kiln_value *operand = product->in[i];
        kiln_shape shape = operand->shape;
        shape.dim[filter_axis(product)] = kiln_dim_constant(kiln_dims_of(shape.dim[0]), 0);
        kiln_shape_print(&key, &shape);
        kiln_append(&key, " %d %u ", operand->dtype,
                    is_by_filter(product, i) ? 0 : operand->id + 1);
    }
    if (m->activation) kiln_attrs_print(&key, m->activation);
    return kiln_text_string(&key);
}

static void find_readers(survey *s, const kiln_region *region) {
    KILN_EACH (node, &region->nodes) {
        for (size_t i = 0; i < (*node)->in_count; i++) s->reader[(*node)->in[i]->id] = *node;
        for (int i = 0; i < 2 && (*node)->regions[i]; i++) find_readers(s, (*node)->regions[i]);
    }
}

/* One member may end a concat. It goes first, so that the others can hang past the concat's end. */
static void adopt(survey *s, family *f, member *m) {
    if (m->concat && f->members.count && f->members.items[0]->concat) return;
    m->family = f;
    m->first = m->concat ? 0 : f->width;
    f->width += m->width;
    KILN_PUSH(s->arena, &f->members, m);
    for (size_t i = f->members.count - 1; m->concat && i > 0; i--) {
        f->members.items[i] = f->members.items[i - 1];
        f->members.items[i]->first += m->width;
        f->members.items[i - 1] = m;
    }
    s->member_of[m->product->id] = s->member_of[m->last->id] = m;
    if (m->concat) s->member_of[m->concat->id] = m;
    s->any_family |= f->members.count > 1;
}

static void find_families(survey *s, const kiln_region *region) {
    kiln_map families = {.arena = s->arena};
    KILN_EACH (node, &region->nodes) {
        for (int i = 0; i < 2 && (*node)->regions[i]; i++) find_families(s, (*node)->regions[i]);
        member found;
        if (!describe(s, *node, &found) || kiln_is_sole((*node)->in[0])) continue;
        member *m = kiln_copy(s->arena, &found, 1, sizeof found);
        const char *key = family_key(s, m);
        if (!kiln_map_get(&families, key))
            kiln_map_put(&families, key, KILN_NEW(s->arena, family, 1));
        adopt(s, kiln_map_get(&families, key), m);
    }
}

static kiln_value *bias_of(kiln_builder *b, const member *m) {
    const kiln_value *result = m->product->out[0];
    kiln_shape shape = result->shape;
    for (int axis = 0; axis < shape.rank; axis++)
        if (axis != channel_axis(m->product)) shape.dim[axis] = kiln_size(b, 1);
    return kiln_broadcast(b, m->bias ? m->bias->in[1] : kiln_scalar(b, result->dtype, 0), &shape);
}

static kiln_value *merge(const survey *s, kiln_builder *b, const family *f, kiln_value *input) {
    const member *eldest = f->members.items[0];
    kiln_values parts[MOST_OPERANDS] = {0}, biases = {0};
    kiln_node product = *eldest->product;
    kiln_builder after = {b->graph, b->region, eldest->last->origin};
    bool any_bias = false;
    KILN_EACH (each, &f->members) {
        const member *m = *each;
        for (size_t i = 1; i < product.in_count; i++)
            KILN_PUSH(s->arena, &parts[i], m->product->in[i]);
        KILN_PUSH(s->arena, &biases, bias_of(b, m));
        any_bias |= m->bias != NULL;
        product.origin = kiln_origin_join(b->graph->arena, product.origin, m->product->origin);
        if (m->bias)
            after.origin = kiln_origin_join(b->graph->arena, after.origin, m->bias->origin);
        after.origin = kiln_origin_join(b->graph->arena, after.origin, m->last->origin);
    }
    kiln_value *in[MOST_OPERANDS] = {input};
    for (size_t i = 1; i < product.in_count; i++)
        in[i] = is_by_filter(&product, i)
                    ? kiln_concat(b, parts[i].items, parts[i].count, filter_axis(&product))
                    : product.in[i];
    kiln_value *y = kiln_redo(b, &product, in);
    if (any_bias)
        y = kiln_binary(&after, KILN_ADD, y,
                        kiln_concat(b, biases.items, biases.count, channel_axis(&product)));
    return eldest->activation ? kiln_unary(&after, eldest->activation->attrs.unary.function, y) : y;
}

static bool replace_member(void *user, kiln_builder *b, const kiln_node *node,
                           kiln_value *const *in, kiln_value **out) {
    const survey *s = user;
    const member *m = s->member_of[node->id];
    if (!m || m->family->members.count < 2) return false;
    family *f = m->family;
    if (node == m->product && !f->merged && kiln_may_rewrite(b->graph, s->config)) {
        f->merged = merge(s, b, f, in[0]);
        kiln_count_rewrite(b->graph, s->config, "merge-siblings", node->origin);
    }
    if (!f->merged) return false;
    if (node == m->concat) {
        kiln_value **parts = kiln_copy(s->arena, in, node->in_count, sizeof(kiln_value *));
        int axis = node->attrs.concat.axis;
        parts[node->in_count - 1] = f->merged;
        out[0] = kiln_slice(b, kiln_redo(b, node, parts), axis, kiln_size(b, 0),
                            node->out[0]->shape.dim[axis], 1);
        return true;
    }
    if (node != m->last) return false;
    out[0] = kiln_slice(b, f->merged, channel_axis(m->product), kiln_size(b, m->first),
                        kiln_size(b, m->width), 1);
    return true;
}

void kiln_merge_siblings(kiln_graph *graph, const kiln_config *config) {
    survey s = {.arena = kiln_arena_create(kiln_scratch()), .config = config};
    s.reader = KILN_NEW(s.arena, const kiln_node *, graph->value_count);
    s.member_of = KILN_NEW(s.arena, member *, graph->node_count);
    find_readers(&s, &graph->body);
    find_families(&s, &graph->body);
    if (s.any_family) {
        kiln_graph_rewrite(graph, replace_member, &s);
        kiln_apply_rules(graph, (const kiln_rule *const[]){kiln_view_rules, NULL}, config);
    }
    kiln_arena_destroy(s.arena);
}
