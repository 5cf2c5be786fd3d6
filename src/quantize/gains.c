#include "quantize/gains.h"

#include "base/dtype.h"
#include "passes/match.h"

#include <math.h>

enum { MOST_GAIN = 8, WIDEST_RANGE = 1000 /* a wider one leaves FP16 too little room */ };

/* A union-find forest over values. */
typedef struct set {
    struct set *parent;
    uint32_t known_reads; /* of this value alone */
    bool is_open;
    float *gains; /* NULL while all are 1 */
} set;

struct kiln_gains {
    kiln_arena *arena;
    set *sets;
};

static set *set_of(const kiln_gains *g, const kiln_value *value) {
    set *s = &g->sets[value->id];
    for (; s->parent; s = s->parent)
        if (s->parent->parent) s->parent = s->parent->parent;
    return s;
}

static bool can_be_scaled(const kiln_value *x) {
    return x->constant && kiln_is_real(x->dtype) &&
           (kiln_dtype_size(x->dtype) > 2 ||
            kiln_largest_magnitude(x) * MOST_GAIN <= kiln_dtype_highest(x->dtype));
}

/* How many leading operands hand their channels' gains on to the result. */
static size_t handed_on(const kiln_node *node) {
    if (node->out_count != 1 || !kiln_is_real(node->out[0]->dtype)) return 0;
    const kiln_value *y = node->out[0];
    if (node->op == KILN_OP_POOL || node->op == KILN_OP_CAST || kiln_made_by_unary(y, KILN_RELU))
        return 1;
    bool adds = kiln_made_by_binary(y, KILN_ADD);
    if (!(adds || kiln_made_by_binary(y, KILN_MUL)) || !kiln_same_shape(node->in[0], y)) return 0;
    if (node->in[1]->constant) return can_be_scaled(node->in[1]);
    return adds && kiln_same_shape(node->in[1], y) ? 2 : 0;
}

static void join(kiln_gains *g, const kiln_value *result, const kiln_value *operand) {
    g->sets[operand->id].known_reads++;
    set *into = set_of(g, operand), *from = set_of(g, result);
    if (into == from) return;
    from->parent = into;
    into->is_open &= from->is_open;
}

kiln_gains *kiln_find_gains(kiln_arena *arena, const kiln_graph *graph) {
    kiln_gains *g = KILN_NEW(arena, kiln_gains, 1);
    *g = (kiln_gains){arena, KILN_NEW(arena, set, graph->value_count)};
    KILN_EACH (each, &graph->body.nodes) {
        const kiln_node *node = *each;
        bool is_conv = node->op == KILN_OP_CONV && can_be_scaled(node->in[1]);
        size_t count = handed_on(node);
        if (is_conv || count) g->sets[node->out[0]->id].is_open = true;
        if (is_conv && node->attrs.conv.groups == 1) g->sets[node->in[0]->id].known_reads++;
        for (size_t i = 0; i < count; i++) join(g, node->out[0], node->in[i]);
    }
    KILN_EACH (node, &graph->body.nodes)
        for (size_t i = 0; i < (*node)->out_count; i++) {
            const kiln_value *y = (*node)->out[i];
            if (g->sets[y->id].known_reads != y->uses) set_of(g, y)->is_open = false;
        }
    return g;
}

bool kiln_may_gain(const kiln_gains *g, const kiln_value *value) {
    return set_of(g, value)->is_open;
}

const float *kiln_gains_of(const kiln_gains *g, const kiln_value *value) {
    return kiln_may_gain(g, value) ? set_of(g, value)->gains : NULL;
}

static const char *channel_name(kiln_arena *arena, const char *tensor, int64_t channel) {
    return kiln_format(arena, "%s (small channel %lld)", tensor, (long long)channel);
}

void kiln_record_small_channels(kiln_ranges *ranges, const char *name,
                                const kiln_channel_peaks *peaks) {
    double range = kiln_range_named(ranges, name);
    /* A channel that the samples left at zero is not small: its size is unknown. */
    for (int64_t c = 0; peaks->rows >= KILN_FEWEST_ROWS && c < peaks->channels; c++)
        if (peaks->largest[c] > 0 && peaks->largest[c] <= range / 4)
            kiln_set_range(ranges, channel_name(ranges->by_name.arena, name, c), peaks->largest[c]);
}

void kiln_limit_gains(kiln_gains *g, const kiln_ranges *ranges, const kiln_value *value) {
    set *s = set_of(g, value);
    if (!s->is_open) return;
    const char *name = kiln_calibrated_name(value);
    double range = kiln_range_named(ranges, name);
    int64_t channels = kiln_dim_usual(value->shape.dim[1]);
    bool is_first = !s->gains;
    if (is_first) s->gains = KILN_NEW(g->arena, float, (size_t)channels);
    s->is_open = false;
    for (int64_t c = 0; range > 0 && range <= WIDEST_RANGE && c < channels; c++) {
        double peak = kiln_range_named(ranges, channel_name(g->arena, name, c));
        /* Half of the room, on a logarithmic scale, is left for inputs that were not seen. */
        double gain = peak > 0 ? exp2(floor(log2(range / peak) / 2)) : 1;
        s->gains[c] = (float)fmin(fmax(gain, 1), is_first ? MOST_GAIN : s->gains[c]);
        s->is_open |= s->gains[c] > 1;
    }
}

/* x, multiplied or divided along `axis` by the gains that `value` has. */
static kiln_value *with_gains(const kiln_gains *g, kiln_builder *b, kiln_value *x,
                              kiln_binary_function function, const kiln_value *value, int axis) {
    if (!kiln_gains_of(g, value)) return x;
    kiln_tensor gains = {KILN_FLOAT32, value->shape.rank, .data = set_of(g, value)->gains};
    for (int i = 0; i < gains.rank; i++)
        gains.shape[i] = i == axis ? kiln_dim_usual(value->shape.dim[1]) : 1;
    return kiln_binary(b, function, x, kiln_cast(b, kiln_constant(b, &gains), x->dtype));
}

bool kiln_apply_gains(const kiln_gains *g, kiln_builder *b, const kiln_node *node,
                      kiln_value **in) {
    if (node->out_count != 1) return false;
    kiln_value *y = node->out[0];
    if (kiln_gains_of(g, y)) y->name = NULL;
    bool is_bias = kiln_made_by_binary(y, KILN_ADD) && node->in[1]->constant;
    if (!is_bias && node->op != KILN_OP_CONV) return false;
    const kiln_value *before = in[1];
    if (!is_bias) in[1] = with_gains(g, b, in[1], KILN_DIV, node->in[0], 1);
    in[1] = with_gains(g, b, in[1], KILN_MUL, y, is_bias);
    return in[1] != before;
}
