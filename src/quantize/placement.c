#include "quantize/placement.h"

#include "base/dtype.h"
#include "passes/floors.h"
#include "passes/match.h"
#include "passes/passes.h"
#include "passes/quantized.h"
#include "quantize/filter_scales.h"
#include "quantize/gains.h"
#include "quantize/outliers.h"

#include <math.h>

enum { FEWEST_CHANNELS = 16, FEWEST_FILTERS = 8, SLIGHT_WORK = 50 };

static bool is_candidate(const kiln_node *node) {
    if (node->op != KILN_OP_CONV && node->op != KILN_OP_MATMUL) return false;
    const kiln_value *w = node->in[1];
    return w->constant && w->constant->size && kiln_is_real(w->dtype) && w->dtype != KILN_FLOAT64;
}

static void note_residual(const kiln_node *sum, kiln_eight_bit_layers *list, const size_t *place) {
    const kiln_node *conv =
        kiln_made_by_binary(sum->out[0], KILN_ADD) ? kiln_anchor_before(sum) : NULL;
    if (!conv || conv->op != KILN_OP_CONV || !place[conv->id]) return;
    kiln_value *residual = sum->in[kiln_anchor_of(sum->in[0], false) == conv];
    kiln_eight_bit_layer *candidate = &list->items[place[conv->id] - 1];
    if (residual->constant || !kiln_same_shape(residual, sum->out[0]) || candidate->sum) return;
    candidate->sum = sum;
    candidate->residual = residual;
}

static const kiln_node *conv_behind(const kiln_value *x) {
    const kiln_node *node = kiln_anchor_before(x->producer);
    return node && node->op == KILN_OP_CONV ? node : NULL;
}

kiln_eight_bit_layers kiln_find_eight_bit_layers(kiln_arena *arena, const kiln_graph *graph) {
    kiln_eight_bit_layers list = {0};
    size_t *place = KILN_NEW(arena, size_t, graph->node_count); /* counting from 1 */
    KILN_EACH (node, &graph->body.nodes) {
        if ((*node)->op == KILN_OP_BINARY) note_residual(*node, &list, place);
        const kiln_node *conv = kiln_is_average_pool(*node) ? conv_behind((*node)->in[0]) : NULL;
        if (conv && place[conv->id] && conv->attrs.conv.groups == 1)
            list.items[place[conv->id] - 1].averaged = (*node)->in[0];
        if (!is_candidate(*node)) continue;
        KILN_PUSH(arena, &list, {*node});
        place[(*node)->id] = list.count;
    }
    return list;
}

/* The 8-bit type that the config asks or permits for the layer, or 0. Stems, depthwise and narrow
 * layers gain no speed for their error, so they get one only if it is asked for by name. */
static kiln_dtype eight_bit_type(const kiln_config *config, const kiln_node *product) {
    kiln_dtype pinned = kiln_pinned_precision(config, product->origin);
    if (pinned) return kiln_dtype_size(pinned) == 1 ? pinned : 0;
    const kiln_shape *w = &product->in[1]->shape;
    bool is_conv = product->op == KILN_OP_CONV;
    if (is_conv && config->quantized_type != KILN_INT8) return 0;
    if (kiln_dim_usual(w->dim[is_conv ? 1 : w->rank - 2]) < FEWEST_CHANNELS ||
        kiln_dim_usual(w->dim[kiln_filter_axis(product)]) < FEWEST_FILTERS)
        return 0;
    return config->quantized_type;
}

double kiln_work_of(const kiln_node *node) {
    double results = (double)kiln_usual_count(&node->out[0]->shape);
    if (node->op != KILN_OP_CONV && node->op != KILN_OP_MATMUL) return results;
    const kiln_shape *w = &node->in[1]->shape;
    if (node->op == KILN_OP_MATMUL) return results * (double)kiln_dim_usual(w->dim[w->rank - 2]);
    return results * (double)kiln_usual_count(w) / fmax(1, (double)kiln_dim_usual(w->dim[0]));
}

typedef struct {
    double work, weights;
} layer_size;

static layer_size size_of(const kiln_node *product) {
    return (layer_size){kiln_work_of(product), (double)kiln_usual_count(&product->in[1]->shape)};
}

static layer_size mean_size(kiln_eight_bit_layers layers) {
    layer_size mean = {0};
    KILN_EACH (layer, &layers) {
        mean.work += size_of(layer->product).work / (double)layers.count;
        mean.weights += size_of(layer->product).weights / (double)layers.count;
    }
    return mean;
}

/* Such as a transformer's classifier or a squeeze-and-excite gate. It errs as much as any layer. */
static bool is_slight(const kiln_node *product, layer_size mean) {
    layer_size own = size_of(product);
    return own.work * SLIGHT_WORK < mean.work && own.weights <= mean.weights;
}

/* Tensors that are cut from or joined into one another share a scale, so that each is written once
 * and a concat costs nothing. The groups are a union-find forest over values. */
typedef struct group {
    struct group *parent;
    double range, depth;
    bool is_padded, walked;
} group;

typedef struct {
    const kiln_config *config;
    group *groups;                       /* by value */
    const kiln_eight_bit_layer **chosen; /* by node: for its product, and for its sum */
    kiln_balance *balances;              /* by node */
    bool *averaged;                      /* by value: whether average pools may read it in 8 bits */
    kiln_gains *gains;
    kiln_moment **moments; /* by node */
    kiln_map *known_scales;
} placing;

static group *group_of(const placing *p, const kiln_value *value) {
    group *g = &p->groups[value->id];
    for (; g->parent; g = g->parent)
        if (g->parent->parent) g->parent = g->parent->parent;
    return g;
}

static void merge_groups(group *into, group *from) {
    if (into == from) return;
    from->parent = into;
    into->range = fmax(into->range, from->range);
    into->depth = fmax(into->depth, from->depth);
    into->is_padded |= from->is_padded;
}

static bool observe(placing *p, const kiln_ranges *ranges, const kiln_value *value) {
    double range = kiln_range_of(ranges, value);
    if (range < 0) return false;
    group *g = &p->groups[value->id];
    g->range = range;
    g->depth = kiln_depth_below_zero(value);
    g->walked = true;
    kiln_limit_gains(p->gains, ranges, value);
    return true;
}

static bool may_pad(const kiln_node *product) {
    const kiln_window *window = &product->attrs.conv.window;
    for (int i = 0; product->op == KILN_OP_CONV && i < window->rank; i++)
        if (window->size[i] != 1 || !kiln_dim_is(window->pad[i], 0) ||
            window->out[i] != product->in[0]->shape.dim[2 + i])
            return true;
    return false;
}

static void share_scales(placing *p, const kiln_graph *graph) {
    for (size_t n = graph->body.nodes.count; n-- > 0;) {
        const kiln_node *node = graph->body.nodes.items[n];
        for (size_t i = 0; i < kiln_picked_operands(node); i++) {
            if (!p->groups[node->out[0]->id].walked || node->in[i]->constant) continue;
            p->groups[node->in[i]->id].walked = true;
            merge_groups(group_of(p, node->out[0]), group_of(p, node->in[i]));
        }
    }
}

/* `divisors`, which may be NULL, stay taken out of the result. */
static kiln_value *through_eight_bits(kiln_builder *b, kiln_value *x, kiln_value *scale,
                                      kiln_value *divisors, kiln_value *zero, bool optional) {
    kiln_shape ones = {x->shape.rank};
    for (int axis = 0; axis < ones.rank; axis++) ones.dim[axis] = kiln_size(b, 1);
    if (!scale->shape.rank) scale = kiln_reshape(b, scale, &ones);
    kiln_value *in[3] = {x, divisors ? kiln_binary(b, KILN_MUL, scale, divisors) : scale}, *q;
    in[2] = kiln_reshape(b, zero, &ones);
    kiln_add_node(b, KILN_OP_QUANTIZE, &(kiln_attrs){.quantize.optional = optional}, in, 3, &q);
    return kiln_dequantize(b, q, scale, in[2], x->dtype);
}

static kiln_value *place_on_activation(kiln_builder *b, const group *g, kiln_value *x,
                                       kiln_value *divisors, kiln_dtype dtype, bool optional) {
    double zero = dtype == KILN_INT8 ? kiln_zero_point_for(g->range, g->depth) : -1;
    /* On a GPU, padding is cheap only if it is the code 0. */
    if (zero == 0 || (zero > 0 && !g->is_padded))
        dtype = KILN_UINT8;
    else
        zero = 0;
    /* FP8 is as precise at any scale, so it can leave room for inputs larger than the samples. */
    double levels = kiln_dtype_highest(dtype) / (dtype == KILN_FLOAT8_E4M3 ? 2 : 1) - zero;
    kiln_builder own = {b->graph, b->region, x->producer ? x->producer->origin : b->origin};
    kiln_value *scale = kiln_scalar(b, KILN_FLOAT32, kiln_scale_for(g->range, levels));
    return through_eight_bits(&own, x, scale, divisors, kiln_scalar(b, dtype, zero), optional);
}

/* The moments of the product's input, once it has its gains and has been divided. */
static const kiln_moment *moments_met(const placing *p, const kiln_node *product) {
    kiln_moment *moments = p->moments[product->id];
    const kiln_value *x = product->in[0];
    const float *gains = kiln_gains_of(p->gains, x), *divisors = p->balances[product->id].divisors;
    if (!moments || !(gains || divisors)) return moments;
    for (int64_t c = kiln_dim_usual(x->shape.dim[gains ? 1 : x->shape.rank - 1]); c-- > 0;) {
        float factor = gains ? gains[c] : 1 / divisors[c];
        moments[c] = (kiln_moment){moments[c].mean * factor, moments[c].deviation * factor};
    }
    return moments;
}

static void place_on_product(const placing *p, kiln_builder *b, const kiln_node *node,
                             kiln_value **operands) {
    kiln_dtype dtype = eight_bit_type(p->config, node);
    bool optional = !kiln_pinned_precision(p->config, node->origin);
    const kiln_balance *balance = &p->balances[node->id];
    group g = *group_of(p, node->in[0]);
    kiln_value *w = operands[1], *divisors = NULL;
    if (balance->divisors) {
        g = (group){.range = balance->range, .depth = kiln_depth_below_zero(node->in[0])};
        int64_t channels = kiln_dim_usual(w->shape.dim[w->shape.rank - 2]);
        divisors = kiln_constant(b, &(kiln_tensor){KILN_FLOAT32, 1, {channels}, balance->divisors});
        w = kiln_scale_rows(b, w, divisors);
    }
    if (!w->constant) return; /* folding has run out of room */
    operands[0] = place_on_activation(b, &g, operands[0], divisors, dtype, optional);
    kiln_filters filters = {node, w, moments_met(p, node), dtype};
    kiln_value *scales = kiln_filter_scales(b, &filters, p->known_scales, p->config->threads);
    operands[1] = through_eight_bits(b, w, scales, NULL, kiln_scalar(b, dtype, 0), optional);
}

static bool place(void *user, kiln_builder *b, const kiln_node *node, kiln_value *const *in,
                  kiln_value **out) {
    const placing *p = user;
    const kiln_eight_bit_layer *c = p->chosen[node->id];
    if (!node->in_count) return false;
    kiln_value *operands[2] = {in[0], node->in_count > 1 ? in[1] : NULL};
    bool has_gains = kiln_apply_gains(p->gains, b, node, operands);
    bool averages = kiln_is_average_pool(node) && p->averaged[node->in[0]->id];
    if (!c && !averages && !has_gains) return false;
    if (c && node == c->product) {
        place_on_product(p, b, node, operands);
    } else if (c || averages) {
        int side = c && node->in[1] == c->residual;
        kiln_dtype dtype =
            c && p->chosen[c->product->id] ? eight_bit_type(p->config, c->product) : KILN_INT8;
        operands[side] =
            place_on_activation(b, group_of(p, node->in[side]), in[side], NULL, dtype, true);
    }
    out[0] = kiln_redo(b, node, operands);
    return true;
}

static void choose(placing *p, kiln_arena *arena, const kiln_ranges *ranges,
                   const kiln_eight_bit_layer *c) {
    const kiln_value *x = c->product->in[0];
    kiln_dtype dtype = eight_bit_type(p->config, c->product);
    double range = kiln_range_of(ranges, x);
    /* A layer whose values are too much for 16 bits would fare no better in 8. */
    bool kept_wide = p->config->float_type != KILN_FLOAT32 && x->dtype == KILN_FLOAT32 &&
                     !kiln_pinned_precision(p->config, c->product->origin);
    if (kept_wide || !dtype || range < 0) return;
    p->chosen[c->product->id] = c;
    p->moments[c->product->id] = kiln_moments_of(arena, ranges, c->product);
    kiln_balance *balance = &p->balances[c->product->id];
    if (dtype == KILN_INT8) *balance = kiln_balance_of(arena, ranges, c->product);
    balance->range = fmin(balance->range, range);
    if (balance->divisors) return;
    observe(p, ranges, x);
    p->groups[x->id].is_padded |= may_pad(c->product);
    if (c->sum && observe(p, ranges, c->residual)) p->chosen[c->sum->id] = c;
    if (c->averaged && dtype == KILN_INT8)
        p->averaged[c->averaged->id] = observe(p, ranges, c->averaged);
}

/* A layer that is too narrow for 8 bits need not keep its residual in floats. */
static void share_residual(placing *p, const kiln_eight_bit_layer *c) {
    if (c->sum && !p->chosen[c->product->id] && p->groups[c->residual->id].walked &&
        p->config->quantized_type == KILN_INT8 &&
        !kiln_pinned_precision(p->config, c->product->origin))
        p->chosen[c->sum->id] = c;
}

void kiln_place_quantization(kiln_graph *graph, const kiln_config *config,
                             const kiln_ranges *ranges, kiln_map *known_scales) {
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    placing p = {config,
                 KILN_NEW(arena, group, graph->value_count),
                 KILN_NEW(arena, const kiln_eight_bit_layer *, graph->node_count),
                 KILN_NEW(arena, kiln_balance, graph->node_count),
                 KILN_NEW(arena, bool, graph->value_count),
                 kiln_find_gains(arena, graph),
                 KILN_NEW(arena, kiln_moment *, graph->node_count),
                 known_scales};
    kiln_eight_bit_layers candidates = kiln_find_eight_bit_layers(arena, graph);
    layer_size mean = mean_size(candidates);
    KILN_EACH (c, &candidates)
        if (!is_slight(c->product, mean) || kiln_pinned_precision(config, c->product->origin))
            choose(&p, arena, ranges, c);
    KILN_EACH (c, &candidates) /* those that stay in floats must not overflow either */
        if (!p.chosen[c->product->id] && kiln_gains_of(p.gains, c->product->in[0]))
            kiln_limit_gains(p.gains, ranges, c->product->in[0]);
    share_scales(&p, graph);
    KILN_EACH (c, &candidates) share_residual(&p, c);
    kiln_graph_rewrite(graph, place, &p);
    kiln_arena_destroy(arena);
}
