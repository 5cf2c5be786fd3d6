#include "builder/points.h"

#include "base/numbers.h"

#include <math.h>
#include <string.h>

static int64_t common_factor(int64_t a, int64_t b) { return b ? common_factor(b, a % b) : a; }

/* Keeps the factor that both ends share, which the network may well require. */
static int64_t half_way(int64_t a, int64_t b) {
    int64_t unit = common_factor(a, b);
    return unit ? unit * llround(sqrt((double)a * (double)b) / (double)unit) : 0;
}

typedef enum { AT_OPT, AT_MIN, AT_MAX, TOWARDS_MIN, TOWARDS_MAX, PLACE_COUNT } place;

static int64_t size_at(const kiln_range *range, int axis, place where) {
    int64_t end = where == AT_MIN || where == TOWARDS_MIN ? range->min[axis] : range->max[axis];
    if (where == AT_OPT) return range->opt[axis];
    return where >= TOWARDS_MIN ? half_way(end, range->opt[axis]) : end;
}

static void add_if_new(kiln_points *points, const int64_t *symbols, size_t count) {
    for (int i = 0; i < points->count; i++)
        if (memcmp(points->symbols[i], symbols, count * sizeof *symbols) == 0) return;
    if (points->count < KILN_MOST_POINTS) points->symbols[points->count++] = symbols;
}

/* The symbol `least`, if it is not negative, stays at its least. */
static void add_point(kiln_arena *arena, const kiln_graph *graph, size_t profile, place where,
                      int least, kiln_points *points) {
    size_t count = kiln_symbol_count(graph->dims);
    int64_t *symbols = kiln_copy(arena, points->symbols[0], count, sizeof *symbols);
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const kiln_port *port = &graph->inputs.items[i];
        const kiln_shape *shape = &graph->body.params.items[i]->shape;
        for (int axis = 0; axis < shape->rank && profile < port->ranges.count; axis++) {
            int symbol = kiln_dim_symbol_index(shape->dim[axis]);
            if (symbol >= 0)
                symbols[symbol] =
                    size_at(&port->ranges.items[profile], axis, symbol == least ? AT_MIN : where);
        }
    }
    add_if_new(points, symbols, count);
}

kiln_dim kiln_rows_on_rungs(const kiln_group *group) {
    enum { LARGE_WEIGHTS = 256 << 10 };
    const kiln_node *node = group ? group->anchor : NULL;
    if (!node || (node->op != KILN_OP_MATMUL && node->op != KILN_OP_PACKED_MATMUL)) return NULL;
    const kiln_operand *weights = kiln_group_input(group, node->in[1]);
    if (!weights || !weights->view.constant || weights->view.constant->size < LARGE_WEIGHTS)
        return NULL;
    const kiln_shape *x = &node->in[0]->shape;
    kiln_dim rows = kiln_shape_product(kiln_dims_of(x->dim[0]), x, 0, x->rank - 1);
    return kiln_dim_is_constant(rows) || kiln_dim_is_late(rows) ? NULL : rows;
}

/* A serving step has any count of rows, and FP8 products are too quick to hide a poor tile. */
int64_t kiln_last_tight_rung(const kiln_group *group) {
    return kiln_may_round_to_fp8(group->anchor) ? 512 : 64;
}

/* Brings the rows as near to `most` as they come from below, by the symbols that count them. */
static void add_rung(kiln_arena *arena, kiln_dim rows, int64_t most, kiln_points *points) {
    const kiln_dims *dims = kiln_dims_of(rows);
    size_t count = kiln_symbol_count(dims);
    int64_t *symbols = kiln_copy(arena, points->symbols[0], count, sizeof *symbols);
    bool *counts = KILN_NEW(arena, bool, count);
    for (size_t i = 0; i < count; i++) {
        int64_t usual = symbols[i], before = kiln_dim_eval(rows, symbols);
        symbols[i] = 2 * usual + 1;
        counts[i] = kiln_dim_eval(rows, symbols) != before;
        const kiln_symbol *symbol = kiln_symbol_at(dims, i);
        symbols[i] = counts[i] ? kiln_min(kiln_max(symbol->min, 1), symbol->max) : usual;
    }
    for (size_t i = 0; i < count; i++)
        for (int64_t step = most; counts[i] && step; step /= 2) {
            symbols[i] += step;
            if (symbols[i] > kiln_symbol_at(dims, i)->max || kiln_dim_eval(rows, symbols) > most)
                symbols[i] -= step;
        }
    int64_t reached = kiln_dim_eval(rows, symbols);
    if (reached > most / 2 && reached <= most) add_if_new(points, symbols, count);
}

/* With no range, two more stand for long prompts. */
static void add_rungs(kiln_arena *arena, const kiln_schedule *schedule, kiln_points *points) {
    static const int64_t rungs[] = {1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512, 2048};
    KILN_EACH (task, &schedule->tasks) {
        kiln_dim rows = kiln_rows_on_rungs(task->group);
        if (!rows) continue;
        bool is_unbounded = kiln_dim_highest(rows) >= INT32_MAX;
        for (const int64_t *rung = rungs; rung < rungs + KILN_COUNT(rungs); rung++)
            if (*rung <= kiln_last_tight_rung(task->group) ||
                (is_unbounded && (*rung == 256 || *rung == 2048)))
                add_rung(arena, rows, *rung, points);
        return;
    }
}

kiln_points kiln_tuning_points(kiln_arena *arena, const kiln_graph *graph,
                               const kiln_schedule *schedule, const int64_t *usual) {
    size_t count = kiln_symbol_count(graph->dims), profiles = 0;
    if (!usual) {
        int64_t *own = KILN_NEW(arena, int64_t, count);
        for (size_t i = 0; i < count; i++) own[i] = kiln_symbol_at(graph->dims, i)->usual;
        usual = own;
    }
    kiln_points points = {1, {usual}};
    KILN_EACH (port, &graph->inputs)
        if (port->ranges.count > profiles) profiles = port->ranges.count;
    for (place where = AT_OPT; where < PLACE_COUNT; where++)
        for (size_t profile = 0; profile < profiles; profile++)
            add_point(arena, graph, profile, where, -1, &points);
    points.first_rung = points.count;
    add_rungs(arena, schedule, &points);
    points.first_corner = points.count;
    for (place where = AT_OPT; where < PLACE_COUNT; where++)
        for (size_t profile = 0; profile < profiles; profile++)
            for (size_t symbol = 0; symbol < count; symbol++)
                if (!kiln_symbol_at(graph->dims, symbol)->late)
                    add_point(arena, graph, profile, where, (int)symbol, &points);
    return points;
}

static uint32_t points_that_pass(const kiln_check_attrs *check, const kiln_points *points) {
    if (kiln_dim_is_late(check->a) || kiln_dim_is_late(check->b)) return UINT32_MAX;
    uint32_t passing = 0;
    for (int i = 0; i < points->count; i++) {
        int64_t a = kiln_dim_eval(check->a, points->symbols[i]),
                b = kiln_dim_eval(check->b, points->symbols[i]);
        if (check->relation == KILN_CHECK_EQUAL ? a == b : a <= b) passing |= 1u << i;
    }
    return passing;
}

uint32_t *kiln_valid_points(kiln_arena *arena, const kiln_schedule *schedule,
                            const kiln_points *points) {
    uint32_t *valid = KILN_NEW(arena, uint32_t, schedule->tasks.count);
    KILN_LIST(uint32_t) by_depth = {0};
    KILN_PUSH(arena, &by_depth, UINT32_MAX);
    KILN_EACH (step, &schedule->shape_checks)
        by_depth.items[0] &= points_that_pass(&step->check, points);
    for (size_t i = 0; i < schedule->tasks.count; i++) {
        const kiln_task *task = &schedule->tasks.items[i];
        size_t depth = (size_t)task->depth;
        while (by_depth.count <= depth)
            KILN_PUSH(arena, &by_depth, by_depth.items[by_depth.count - 1]);
        by_depth.count = depth + 1;
        if (task->kind == KILN_TASK_STEP && task->step.kind == KILN_STEP_CHECK)
            by_depth.items[depth] &= points_that_pass(&task->step.check, points);
        valid[i] = by_depth.items[depth];
    }
    return valid;
}
