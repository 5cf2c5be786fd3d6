/* A walk forwards bounds what each value can hold; a walk backwards finds the part of its range
 * that its readers tell apart. A check is needed only where both reach past FP16's. Neither looks
 * at the weights of a product, so that a refit keeps its kernels. */
#include "schedule/overflow.h"

#include "base/dtype.h"
#include "base/map.h"

#include <math.h>

static const double HALF_MAX = 65504, SATURATED = 128, MASK_DEPTH = 1e4;
/* Where a masked score stops mattering; no clamp in FP16 has this very bound. */
static const double MASKED = -65503;
enum { LARGEST_SCANNED = 1 << 20 };

/* Readers give the same results for all that is below `low`, and for all that is above `high`. */
typedef struct {
    double low, high;
} range;
static const range NOTHING = {INFINITY, -INFINITY}, EVERYTHING = {-INFINITY, INFINITY};

typedef struct {
    double bound; /* of its finite magnitudes, once stored */
    bool has_bound, holds_mask, is_read;
    range matters;
} facts;

typedef struct {
    kiln_arena *arena;
    kiln_map of; /* by a value's id */
} analysis;

static facts *facts_of(analysis *a, const kiln_value *value) {
    void **slot = kiln_map_slot(&a->of, &value->id, sizeof value->id);
    if (!*slot) *slot = kiln_copy(a->arena, &(facts){.matters = NOTHING}, 1, sizeof(facts));
    return *slot;
}

static double constant_bound(analysis *a, const kiln_value *value) {
    facts *f = facts_of(a, value);
    if (!f->has_bound)
        f->bound = value->constant->size > LARGEST_SCANNED ? kiln_dtype_highest(value->dtype)
                                                           : kiln_largest_magnitude(value);
    f->has_bound = true;
    return f->bound;
}

/* Bounds */

static double bound_of(analysis *a, const kiln_value *value) {
    while (value->producer && !facts_of(a, value)->has_bound && value->producer->in_count == 1 &&
           kiln_op_is_movement(value->producer->op))
        value = value->producer->in[0];
    if (value->constant) return constant_bound(a, value);
    const facts *f = facts_of(a, value);
    return f->has_bound ? f->bound : kiln_dtype_highest(value->dtype);
}

static double unary_bound(kiln_unary_function function, double x) {
    switch (function) {
    case KILN_SIGMOID:
    case KILN_TANH:
    case KILN_ERF:
    case KILN_SIGN:
    case KILN_SIN:
    case KILN_COS: return 1;
    case KILN_ASIN:
    case KILN_ACOS:
    case KILN_ATAN:
    case KILN_LOG:
    case KILN_ASINH:
    case KILN_ACOSH:
    case KILN_ATANH: return SATURATED;
    case KILN_EXP:
    case KILN_SINH:
    case KILN_COSH:
    case KILN_TAN: return INFINITY;
    default: return fmax(ceil(x), SATURATED);
    }
}

/* The bound of a value between two clamps. */
static double clip_bound(const kiln_node *node) {
    const kiln_node *inner = node->in[0]->producer;
    if (!inner || !node->in[1]->constant) return INFINITY;
    kiln_binary_function outer = node->attrs.binary.function;
    double limit, other = 0;
    bool is_relu = inner->op == KILN_OP_UNARY && inner->attrs.unary.function == KILN_RELU;
    bool opposes =
        is_relu ? outer == KILN_MIN
                : inner->op == KILN_OP_BINARY &&
                      inner->attrs.binary.function == (outer == KILN_MIN ? KILN_MAX : KILN_MIN) &&
                      kiln_value_is_uniform(inner->in[1], &other);
    if (!opposes || !kiln_value_is_uniform(node->in[1], &limit)) return INFINITY;
    return fmax(fabs(limit), fabs(other));
}

static double binary_bound(analysis *a, const kiln_node *node) {
    double x = bound_of(a, node->in[0]), y = bound_of(a, node->in[1]), divisor;
    switch (node->attrs.binary.function) {
    case KILN_ADD:
    case KILN_SUB: return x + y;
    case KILN_MUL: return x * y;
    case KILN_DIV:
        return kiln_value_is_uniform(node->in[1], &divisor) ? x / fabs(divisor) : INFINITY;
    case KILN_MIN:
    case KILN_MAX: return fmin(fmax(x, y), clip_bound(node));
    case KILN_POW: return INFINITY;
    default: return y;
    }
}

static double combined_bound(kiln_combine combine, double x) {
    return combine == KILN_COMBINE_SUM || combine == KILN_COMBINE_PRODUCT ? INFINITY : x;
}

static double norm_bound(const kiln_node *node) {
    double count = 1;
    for (int axis = 0; axis < node->in[0]->shape.rank; axis++)
        if (node->attrs.norm.axes >> axis & 1)
            count *= (double)kiln_dim_highest(node->in[0]->shape.dim[axis]);
    return sqrt(count);
}

static double result_bound(analysis *a, const kiln_node *node) {
    if (!kiln_dtype_is_float(node->out[0]->dtype)) return kiln_dtype_highest(node->out[0]->dtype);
    double largest = 0;
    switch (node->op) {
    case KILN_OP_UNARY: return unary_bound(node->attrs.unary.function, bound_of(a, node->in[0]));
    case KILN_OP_BINARY: return binary_bound(a, node);
    case KILN_OP_DEQUANTIZE:
        return 2 * (kiln_dtype_highest(node->in[0]->dtype) + 1) * bound_of(a, node->in[1]);
    case KILN_OP_IOTA: return (double)kiln_dim_highest(node->attrs.iota.count);
    case KILN_OP_REDUCE:
        return combined_bound(node->attrs.reduce.combine, bound_of(a, node->in[0]));
    case KILN_OP_POOL: return combined_bound(node->attrs.pool.combine, bound_of(a, node->in[0]));
    case KILN_OP_CUMULATIVE:
        return combined_bound(node->attrs.cumulative.combine, bound_of(a, node->in[0]));
    case KILN_OP_SOFTMAX: return node->attrs.softmax.log ? INFINITY : 1;
    case KILN_OP_NORM: return norm_bound(node);
    case KILN_OP_ATTENTION: return bound_of(a, node->in[2]);
    case KILN_OP_RECURRENT: return HALF_MAX; /* a cell grows by at most 1 a step */
    case KILN_OP_SCATTER:
        return combined_bound(node->attrs.scatter.combine,
                              fmax(bound_of(a, node->in[0]), bound_of(a, node->in[2])));
    case KILN_OP_CAST:
    case KILN_OP_TOP_K: return bound_of(a, node->in[0]);
    default:
        if (node->op != KILN_OP_SELECT && !kiln_op_is_movement(node->op)) return INFINITY;
        for (size_t i = 0; i < node->in_count; i++)
            if (node->in[i]->dtype == node->out[0]->dtype)
                largest = fmax(largest, bound_of(a, node->in[i]));
        return largest;
    }
}

/* What matters */

static void find_masks(analysis *a, const kiln_region *region) {
    KILN_EACH (param, &region->params) facts_of(a, *param)->holds_mask = true;
    KILN_EACH (each, &region->nodes) {
        const kiln_node *node = *each;
        for (int r = 0; r < 2 && node->regions[r]; r++) find_masks(a, node->regions[r]);
        if (!kiln_op_is_pointwise(node->op) && !kiln_op_is_movement(node->op)) continue;
        for (size_t i = 0; i < node->in_count; i++) {
            const kiln_value *x = node->in[i];
            if (x->constant && kiln_dtype_is_float(x->dtype))
                facts_of(a, x)->holds_mask = constant_bound(a, x) >= MASK_DEPTH;
            facts_of(a, node->out[0])->holds_mask |= facts_of(a, x)->holds_mask;
        }
    }
}

static range mirrored(range r) { return (range){-r.high, -r.low}; }
static range widened(range r, double by) { return (range){r.low - by, r.high + by}; }

static range unary_operand(kiln_unary_function function, range result) {
    switch (function) {
    case KILN_SIGMOID:
    case KILN_TANH:
    case KILN_ERF:
    case KILN_SIGN: return (range){-SATURATED, SATURATED};
    case KILN_IS_NAN:
    case KILN_IS_INF: return NOTHING; /* the model deals with it */
    case KILN_NEG: return mirrored(result);
    case KILN_RELU: return (range){0, fmax(result.high, 0)};
    case KILN_EXP:
    case KILN_SOFTPLUS: return (range){-SATURATED, INFINITY};
    default: return EVERYTHING;
    }
}

static range binary_operand(analysis *a, const kiln_node *node, size_t side, range result) {
    const kiln_value *other = node->in[!side];
    kiln_binary_function function = node->attrs.binary.function;
    double number;
    bool is_number = kiln_value_is_uniform(other, &number);
    double limit = other->constant ? constant_bound(a, other) : kiln_dtype_highest(other->dtype);
    if (is_number && isinf(number)) limit = INFINITY;
    switch (function) {
    case KILN_SUB:
        if (side) result = mirrored(result);
        /* fall through */
    case KILN_ADD:
        /* Nothing that is added to a mask lifts it again. */
        if (result.low == MASKED && facts_of(a, node->in[side])->holds_mask)
            return (range){result.low, other->constant ? result.high + limit : INFINITY};
        return other->constant ? widened(result, limit) : EVERYTHING;
    case KILN_MUL:
    case KILN_DIV:
        if (!is_number || !isnormal(number) || (function == KILN_DIV && side)) return EVERYTHING;
        if (function == KILN_MUL) number = 1 / number;
        result = (range){result.low * fabs(number), result.high * fabs(number)};
        return number < 0 ? mirrored(result) : result;
    case KILN_MIN: return (range){result.low, fmin(result.high, limit)};
    case KILN_MAX: return (range){fmax(result.low, -limit), result.high};
    case KILN_EQUAL:
    case KILN_LESS:
    case KILN_LESS_EQUAL: return other->constant ? (range){-limit, limit} : EVERYTHING;
    default: return EVERYTHING;
    }
}

static range operand_range(analysis *a, const kiln_node *node, size_t index) {
    if (!node->out_count || node->regions[0]) return EVERYTHING;
    kiln_dtype to = node->out[0]->dtype;
    range result = facts_of(a, node->out[0])->matters;
    range masked = {MASKED, INFINITY};
    switch (node->op) {
    case KILN_OP_UNARY: return unary_operand(node->attrs.unary.function, result);
    case KILN_OP_BINARY: return binary_operand(a, node, index, result);
    case KILN_OP_CAST:
        return kiln_dtype_is_float(to) ? result
                                       : (range){kiln_dtype_lowest(to), kiln_dtype_highest(to)};
    case KILN_OP_QUANTIZE:
        return widened((range){0, 0}, 2 * (kiln_dtype_highest(to) + 1) * bound_of(a, node->in[1]));
    case KILN_OP_SOFTMAX:
        return !node->attrs.softmax.log && facts_of(a, node->in[0])->holds_mask ? masked
                                                                                : EVERYTHING;
    case KILN_OP_ATTENTION: return index == 3 ? masked : EVERYTHING;
    case KILN_OP_POOL: return node->attrs.pool.combine == KILN_COMBINE_MAX ? result : EVERYTHING;
    case KILN_OP_REDUCE: {
        kiln_combine combine = node->attrs.reduce.combine;
        return combine == KILN_COMBINE_MIN || combine == KILN_COMBINE_MAX ? result : EVERYTHING;
    }
    default:
        return node->op == KILN_OP_SELECT || kiln_op_is_movement(node->op) ? result : EVERYTHING;
    }
}

static void add_reader(analysis *a, const kiln_value *value, range needed) {
    facts *f = facts_of(a, value);
    f->is_read = true;
    f->matters = (range){fmin(f->matters.low, needed.low), fmax(f->matters.high, needed.high)};
}

static void find_what_matters(analysis *a, const kiln_region *region) {
    /* An output that is FP16 itself is rightly infinite. */
    KILN_EACH (result, &region->results)
        add_reader(a, *result,
                   !region->parent && (*result)->dtype == KILN_FLOAT16
                       ? (range){-HALF_MAX, HALF_MAX}
                       : EVERYTHING);
    for (size_t n = region->nodes.count; n-- > 0;) {
        const kiln_node *node = region->nodes.items[n];
        for (int r = 0; r < 2 && node->regions[r]; r++) find_what_matters(a, node->regions[r]);
        for (size_t i = 0; i < node->in_count; i++)
            if (kiln_dtype_is_float(node->in[i]->dtype) && !node->in[i]->constant)
                add_reader(a, node->in[i], operand_range(a, node, i));
    }
}

/* Groups */

/* ONNX defines its result as infinity. */
static bool is_users_cast(const kiln_node *node) {
    const char *type = node->origin.count ? node->origin.items[0]->type : NULL;
    return node->op == KILN_OP_CAST && type && (!strcmp(type, "Cast") || !strcmp(type, "CastLike"));
}

static bool is_rounded(const kiln_group *group, const kiln_value *value) {
    KILN_EACH (output, &group->outputs)
        if (output->value == value) return true;
    const kiln_node *anchor = group->anchor;
    return value->producer->op == KILN_OP_CAST ||
           (anchor && anchor->op == KILN_OP_CONV && anchor->in[0] == value);
}

static void check_group(analysis *a, kiln_arena *arena, kiln_group *group) {
    KILN_EACH (input, &group->inputs) {
        double bound = fmin(bound_of(a, input->value), kiln_dtype_highest(input->value->dtype));
        facts_of(a, input->value)->bound = bound;
        facts_of(a, input->value)->has_bound = true;
    }
    KILN_EACH (each, &group->nodes) {
        const kiln_value *value = (*each)->out[0];
        double bound = result_bound(a, *each);
        if (isnan(bound)) bound = INFINITY;
        if (is_users_cast(*each)) bound = fmin(bound, kiln_dtype_highest(value->dtype));
        facts *f = facts_of(a, value);
        f->bound = bound;
        f->has_bound = true;
        if (value->dtype != KILN_FLOAT16 || bound < HALF_MAX + 16 || !is_rounded(group, value))
            continue;
        range matters = f->is_read ? f->matters : EVERYTHING;
        kiln_overflow overflow = {value, matters.high > HALF_MAX, matters.low < -HALF_MAX};
        if (overflow.above || overflow.below) KILN_PUSH(arena, &group->overflows, overflow);
    }
}

static bool has_half(const kiln_schedule *schedule) {
    KILN_EACH (task, &schedule->tasks)
        for (size_t i = 0; task->group && i < task->group->nodes.count; i++)
            if (task->group->nodes.items[i]->out[0]->dtype == KILN_FLOAT16) return true;
    return false;
}

void kiln_find_overflows(kiln_arena *arena, const kiln_graph *graph, kiln_schedule *schedule) {
    if (!has_half(schedule)) return;
    analysis a = {kiln_arena_create(kiln_scratch())};
    a.of.arena = a.arena;
    find_masks(&a, &graph->body);
    find_what_matters(&a, &graph->body);
    KILN_EACH (task, &schedule->tasks)
        if (task->kind == KILN_TASK_GROUP) check_group(&a, arena, task->group);
    kiln_arena_destroy(a.arena);
}
