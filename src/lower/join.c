#include "lower/join.h"

#include "base/numbers.h"
#include "lower/formula.h"

enum { MOST_SYMBOLS = 4, LONGEST_LIST = 64 };

kiln_fork kiln_fork_at(kiln_arena *arena, const kiln_path *way, kiln_question question) {
    kiln_graph *graph = way->b.graph;
    return (kiln_fork){arena,
                       way->scope,
                       {graph, way->b.region, question.origin},
                       question,
                       .common_sizes.arena = arena,
                       .symbol_count = kiln_symbol_count(graph->dims),
                       .value_count = graph->value_count};
}

/* Sizes */

/* Whether the size has a value outside the sides. */
static bool is_visible(const kiln_fork *fork, kiln_dim size) {
    if (!kiln_dim_is_late(size)) return true;
    kiln_symbol_list symbols = kiln_symbols_in(fork->arena, size);
    KILN_EACH (symbol, &symbols)
        if (*symbol >= fork->symbol_count) return false;
    return true;
}

static kiln_dim leads_to(kiln_fork *fork, bool truth) {
    kiln_dim condition = fork->question.condition;
    return truth ? condition : kiln_dim_sub(kiln_size(&fork->b, 1), condition);
}

/* Every mix of a few telling values, for a few symbols. */
typedef struct {
    const kiln_dims *dims;
    kiln_symbol_list symbols;
    int64_t *values;
} grid;

static bool holds(const grid *g, size_t symbol) {
    KILN_EACH (each, &g->symbols)
        if (*each == symbol) return true;
    return false;
}

static void span(kiln_arena *arena, grid *g, kiln_dim size) {
    kiln_symbol_list symbols = kiln_symbols_in(arena, size);
    KILN_EACH (symbol, &symbols)
        if (!holds(g, *symbol)) KILN_PUSH(arena, &g->symbols, *symbol);
}

static bool spans(const grid *g, const kiln_symbol_list *symbols) {
    KILN_EACH (symbol, symbols)
        if (!holds(g, *symbol)) return false;
    return true;
}

/* False past the last. */
static bool go_to_point(grid *g, size_t point) {
    KILN_EACH (index, &g->symbols) {
        const kiln_symbol *symbol = kiln_symbol_at(g->dims, *index);
        const int64_t telling[] = {2, 1, 0, 3, 32, 101, symbol->usual};
        g->values[*index] =
            kiln_min(kiln_max(telling[point % KILN_COUNT(telling)], symbol->min), symbol->max);
        point /= KILN_COUNT(telling);
    }
    return !point;
}

/* Whether the grid sees both answers to each question that the sizes may depend on. */
static bool is_telling(grid *g, const kiln_lowering *lowering) {
    KILN_EACH (asked, &lowering->asked) {
        if (!spans(g, &asked->symbols)) continue;
        unsigned answers = 0;
        for (size_t point = 0; answers != 3 && go_to_point(g, point); point++)
            answers |= 1U << (kiln_dim_eval(asked->condition, g->values) != 0);
        if (answers != 3) return false;
    }
    return true;
}

/* The algebra cannot tell that max(n, t) is t where n is 1 and t is not 0, but trying can. */
static bool are_equal_in(kiln_fork *fork, bool truth, kiln_dim x, kiln_dim y) {
    kiln_dim condition = fork->question.condition;
    kiln_dim applies = leads_to(fork, truth);
    if (applies == kiln_dim_equal(x, y) || applies == kiln_dim_equal(y, x)) return true;
    grid g = {fork->b.graph->dims, .values = KILN_NEW(fork->arena, int64_t, fork->symbol_count)};
    span(fork->arena, &g, x);
    span(fork->arena, &g, y);
    span(fork->arena, &g, condition);
    if (g.symbols.count > MOST_SYMBOLS) return false;
    KILN_LIST(const kiln_assumption *) known = {0};
    for (const kiln_assumption *each = fork->sides[truth]->scope->assumed; each;
         each = each->outer) {
        kiln_symbol_list symbols = kiln_symbols_in(fork->arena, each->condition);
        if (spans(&g, &symbols)) KILN_PUSH(fork->arena, &known, each);
    }
    bool is_reached = false;
    for (size_t point = 0; go_to_point(&g, point); point++) {
        bool is_inside = true;
        KILN_EACH (each, &known)
            is_inside =
                is_inside && (kiln_dim_eval((*each)->condition, g.values) != 0) == (*each)->truth;
        if (is_inside && kiln_dim_eval(x, g.values) != kiln_dim_eval(y, g.values)) return false;
        is_reached |= is_inside;
    }
    return is_reached && is_telling(&g, fork->scope->lowering);
}

/* The size of one side if it serves the other too, as n does for 1 where n is 1; or NULL. */
static kiln_dim common_size(kiln_fork *fork, const kiln_dim *sizes) {
    if (sizes[0] == sizes[1]) return sizes[0];
    if (!is_visible(fork, sizes[0]) || !is_visible(fork, sizes[1])) return NULL;
    void **slot = kiln_map_slot(&fork->common_sizes, sizes, 2 * sizeof(kiln_dim));
    if (!*slot) {
        kiln_dim *common = KILN_NEW(fork->arena, kiln_dim, 1);
        bool first = kiln_dim_is_constant(sizes[1]);
        if (are_equal_in(fork, !first, sizes[0], sizes[1]))
            *common = sizes[first];
        else if (are_equal_in(fork, first, sizes[0], sizes[1]))
            *common = sizes[!first];
        *slot = common;
    }
    return *(kiln_dim *)*slot;
}

/* By minima and maxima where it can, since the products of nested choices multiply out. */
static kiln_dim chosen_size(kiln_fork *fork, kiln_dim if_false, kiln_dim if_true) {
    enum { BITS = 48 }; /* past the size of any tensor */
    bool are_constant = kiln_dim_is_constant(if_false) && kiln_dim_is_constant(if_true);
    if (are_constant || kiln_dim_lowest(if_false) < 0 || kiln_dim_lowest(if_true) < 0)
        return choose_size(fork->question.condition, if_true, if_false);
    if_false = kiln_dim_min(if_false, kiln_dim_times(leads_to(fork, false), INT64_C(1) << BITS));
    if_true = kiln_dim_min(if_true, kiln_dim_times(leads_to(fork, true), INT64_C(1) << BITS));
    return kiln_dim_max(if_false, if_true);
}

/* NULL if only a side can tell. */
static kiln_dim joined_size(kiln_fork *fork, kiln_dim if_false, kiln_dim if_true) {
    const kiln_dim sizes[] = {if_false, if_true};
    if (!is_visible(fork, if_false) || !is_visible(fork, if_true)) return NULL;
    kiln_dim common = common_size(fork, sizes);
    if (!common) return chosen_size(fork, if_false, if_true);
    for (int truth = 0; truth < 2; truth++) /* trying is no proof */
        kiln_require_equal(
            &fork->sides[truth]->b, sizes[truth], common,
            "this engine does not hold the rank that these inputs give; build one for them with --shape");
    return common;
}

/* A later layer may need to know it, as a convolution does its channels. */
static bool loses_a_constant(kiln_fork *fork, kiln_dim if_false, kiln_dim if_true) {
    const kiln_dim sizes[] = {if_false, if_true};
    return kiln_dim_is_constant(sizes[fork->question.usual]) && !common_size(fork, sizes);
}

/* Tensors */

/* How many elements both hold, if they are alike and known without running; else 0. */
static int64_t known_elements(kiln_fork *fork, const kiln_lowered *x, const kiln_dim **elements) {
    const kiln_shape *shape = &x[0].tensor->shape;
    if (!kiln_shape_is_constant(shape) || !kiln_shape_equal(shape, &x[1].tensor->shape)) return 0;
    int64_t count = kiln_dim_usual(kiln_element_count(&fork->b, x[0].tensor));
    for (int truth = 0; truth < 2; truth++) {
        if (count > LONGEST_LIST) return 0;
        elements[truth] = kiln_known_sizes(&fork->sides[truth]->b, x[truth].tensor);
        if (!elements[truth]) return 0;
        for (int64_t i = 0; i < count; i++)
            if (!is_visible(fork, elements[truth][i])) return 0;
    }
    return count;
}

static void operands_of(kiln_fork *fork, const char *name, kiln_lowered *x) {
    for (int truth = 0; truth < 2; truth++)
        x[truth] = kiln_look_up_name(fork->sides[truth]->scope, &fork->sides[truth]->b, name);
}

static bool can_join(kiln_fork *fork, const kiln_live *live) {
    kiln_lowered x[2];
    operands_of(fork, live->name, x);
    if (x[0].present != x[1].present) return false;
    if (!x[0].tensor || !x[1].tensor) return !memcmp(&x[0], &x[1], sizeof *x);
    const kiln_shape *no = &x[0].tensor->shape, *yes = &x[1].tensor->shape;
    if (!live->is_read) return !fork->scope->depth || no->rank == yes->rank;
    if (no->rank != yes->rank) return false;
    for (int axis = 0; axis < no->rank; axis++)
        if (loses_a_constant(fork, no->dim[axis], yes->dim[axis])) return false;
    const kiln_dim *elements[2];
    int64_t count = x[0].tensor->dtype == KILN_BOOL ? 0 : known_elements(fork, x, elements);
    for (int64_t i = 0; i < count; i++)
        if (loses_a_constant(fork, elements[0][i], elements[1][i])) return false;
    return true;
}

bool kiln_can_join(kiln_fork *fork) {
    KILN_EACH (live, &fork->live)
        if (!can_join(fork, live)) return false;
    return true;
}

static kiln_shape with_leading_ones(kiln_builder *b, const kiln_shape *shape, int rank) {
    kiln_shape padded = {rank};
    for (int axis = 0, from = shape->rank - rank; axis < rank; axis++, from++)
        padded.dim[axis] = from < 0 ? kiln_size(b, 1) : shape->dim[from];
    return padded;
}

/* The tensor from before the fork that a side has only reshaped, or NULL. */
static kiln_value *source_outside(const kiln_fork *fork, kiln_value *x) {
    while (x->id >= fork->value_count && kiln_made_by(x, KILN_OP_RESHAPE)) x = x->producer->in[0];
    return x->id < fork->value_count || x->constant ? x : NULL;
}

static void give(kiln_fork *fork, bool truth, kiln_value *result) {
    KILN_PUSH(fork->b.graph->arena, &fork->sides[truth]->b.region->results, result);
}

static kiln_value *joined_list(kiln_fork *fork, const kiln_lowered *x) {
    const kiln_dim *elements[2];
    int64_t count = known_elements(fork, x, elements);
    if (!count) return NULL;
    kiln_dim *joined = KILN_NEW(fork->arena, kiln_dim, (size_t)count);
    for (int64_t i = 0; i < count; i++)
        joined[i] = joined_size(fork, elements[0][i], elements[1][i]);
    return kiln_sizes(&fork->b, x[0].tensor->dtype, &x[0].tensor->shape, joined);
}

/* NULL if the sides have to give it, which they then do. */
static kiln_value *joined_tensor(kiln_fork *fork, const kiln_lowered *x) {
    kiln_value *list = joined_list(fork, x);
    if (list) return list;
    int rank = (int)kiln_max(x[0].tensor->shape.rank, x[1].tensor->shape.rank);
    kiln_shape shapes[2];
    for (int truth = 0; truth < 2; truth++)
        shapes[truth] = with_leading_ones(&fork->b, &x[truth].tensor->shape, rank);
    bool is_known = true;
    for (int axis = 0; axis < rank; axis++) {
        kiln_dim size = joined_size(fork, shapes[0].dim[axis], shapes[1].dim[axis]);
        if (size) shapes[0].dim[axis] = shapes[1].dim[axis] = size;
        is_known &= size != NULL;
    }
    kiln_value *source = source_outside(fork, x[0].tensor);
    if (is_known && source && source == source_outside(fork, x[1].tensor))
        return kiln_reshape(&fork->b, source, &shapes[0]);
    for (int truth = 0; truth < 2; truth++)
        give(fork, truth, kiln_reshape(&fork->sides[truth]->b, x[truth].tensor, &shapes[truth]));
    return NULL;
}

static bool rank_varies(const kiln_lowered *x) {
    return x[0].tensor &&
           (x[0].rank || x[1].rank || x[0].tensor->shape.rank != x[1].tensor->shape.rank);
}

/* Likewise. */
static kiln_dim joined_rank(kiln_fork *fork, const kiln_lowered *x) {
    kiln_dim ranks[2];
    for (int truth = 0; truth < 2; truth++)
        ranks[truth] =
            x[truth].rank ? x[truth].rank : kiln_size(&fork->b, x[truth].tensor->shape.rank);
    if (is_visible(fork, ranks[0]) && is_visible(fork, ranks[1]))
        return chosen_size(fork, ranks[0], ranks[1]);
    for (int truth = 0; truth < 2; truth++)
        give(fork, truth, kiln_size_value(&fork->sides[truth]->b, KILN_INT64, ranks[truth]));
    return NULL;
}

/* Sides that compute nothing need no if: their checks are made outside, where they apply. */
static void hoist_checks(kiln_fork *fork) {
    for (int truth = 0; truth < 2; truth++) {
        KILN_EACH (node, &fork->sides[truth]->b.region->nodes) {
            if ((*node)->op != KILN_OP_CHECK) continue;
            const kiln_check_attrs *check = &(*node)->attrs.check;
            if (!is_visible(fork, check->a) || !is_visible(fork, check->b)) continue;
            kiln_dim excess = kiln_dim_sub(check->a, check->b);
            if (check->relation == KILN_CHECK_EQUAL)
                excess = kiln_dim_max(excess, kiln_dim_times(excess, -1));
            kiln_builder b = {fork->b.graph, fork->b.region, (*node)->origin};
            kiln_require_at_most(&b, kiln_dim_min(excess, leads_to(fork, truth)), kiln_size(&b, 0),
                                 check->what);
        }
    }
}

static kiln_value **close_sides(kiln_fork *fork) {
    kiln_region *no = fork->sides[0]->b.region, *yes = fork->sides[1]->b.region;
    kiln_value **results = KILN_NEW(fork->arena, kiln_value *, yes->results.count);
    if (yes->results.count)
        kiln_if(&fork->b, kiln_size_value(&fork->b, KILN_BOOL, fork->question.condition), yes, no,
                results);
    else
        hoist_checks(fork);
    return results;
}

void kiln_join_sides(kiln_fork *fork) {
    kiln_lowered *joined = KILN_NEW(fork->arena, kiln_lowered, fork->live.count), x[2];
    for (size_t i = 0; i < fork->live.count; i++) {
        operands_of(fork, fork->live.items[i].name, x);
        joined[i] = x[0];
        if (x[0].tensor) joined[i].tensor = joined_tensor(fork, x);
        if (rank_varies(x)) joined[i].rank = joined_rank(fork, x);
    }
    kiln_value **results = close_sides(fork);
    for (size_t i = 0; i < fork->live.count; i++) {
        operands_of(fork, fork->live.items[i].name, x);
        if (x[0].tensor && !joined[i].tensor) joined[i].tensor = *results++;
        if (rank_varies(x) && !joined[i].rank)
            joined[i].rank = *kiln_read_sizes(&fork->b, *results++, 0, KILN_MAX_RANK);
        kiln_bind(fork->scope, fork->live.items[i].name, joined[i]);
    }
}
