#include "lower/join.h"

#include "base/numbers.h"
#include "lower/formula.h"
#include "lower/operators/stack.h"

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

static bool is_absent(const kiln_lowered *x) { return !x->tensor && !kiln_is_sequence(*x); }

/* Whether they are sequences of one known length, whose items agree in rank. */
static bool have_like_items(const kiln_lowered *x) {
    const kiln_values *no = x[0].sequence, *yes = x[1].sequence;
    if (!no || !yes || no->count != yes->count) return false;
    for (size_t i = 0; i < no->count; i++)
        if (no->items[i]->shape.rank != yes->items[i]->shape.rank) return false;
    return true;
}

static bool can_join(kiln_fork *fork, const kiln_live *live) {
    kiln_lowered x[2];
    operands_of(fork, live->name, x);
    if (!memcmp(&x[0], &x[1], sizeof *x)) return true;
    bool leaves_the_model = !live->is_read && !fork->scope->depth;
    if (x[0].present != x[1].present || is_absent(&x[0]) || is_absent(&x[1]))
        return leaves_the_model;
    if (!x[0].tensor || !x[1].tensor)
        return have_like_items(x) || (leaves_the_model && !x[0].tensor && !x[1].tensor);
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

/* The two sides' values for a name, and what they come to. */
typedef struct {
    kiln_lowered x[2], joined;
    kiln_values parts; /* its tensor, its items, or its stack's two; NULL where the sides give it */
    uint32_t ragged;
    bool is_shared; /* from before the fork */
    bool gives_rank, gives_presence;
} meeting;

/* NULL if the sides have to give it, which they then do. */
static kiln_dim joined_number(kiln_fork *fork, const kiln_dim *numbers) {
    if (numbers[0] == numbers[1] && is_visible(fork, numbers[0])) return numbers[0];
    if (is_visible(fork, numbers[0]) && is_visible(fork, numbers[1]))
        return chosen_size(fork, numbers[0], numbers[1]);
    for (int truth = 0; truth < 2; truth++)
        give(fork, truth, kiln_size_value(&fork->sides[truth]->b, KILN_INT64, numbers[truth]));
    return NULL;
}

/* Of the other side's form, for a side that has nothing to give. */
static kiln_lowered stand_in(kiln_fork *fork, kiln_builder *b, const kiln_lowered *other) {
    if (!other->tensor) return (kiln_lowered){.sequence = KILN_NEW(fork->arena, kiln_values, 1)};
    kiln_shape shape = other->tensor->shape;
    for (int axis = 0; axis < shape.rank; axis++)
        if (!kiln_dim_is_constant(shape.dim[axis])) shape.dim[axis] = kiln_size(b, 0);
    return (kiln_lowered){filled(b, other->tensor->dtype, &shape, 0)};
}

static void add_part(kiln_fork *fork, meeting *m, kiln_value *if_false, kiln_value *if_true) {
    KILN_PUSH(fork->scope->lowering->arena, &m->parts,
              joined_tensor(fork, (kiln_lowered[]){{if_false}, {if_true}}));
}

static void add_stacks(kiln_fork *fork, meeting *m) {
    kiln_call c = {&fork->b, fork->arena};
    int first =
        m->x[0].sequence && !m->x[0].sequence->count; /* an empty one takes after the other */
    kiln_stack stacks[2];
    stacks[first] = kiln_as_stack(&c, &fork->sides[first]->b, m->x[first], NULL);
    stacks[!first] = kiln_as_stack(&c, &fork->sides[!first]->b, m->x[!first], &stacks[first]);
    m->ragged = kiln_ragged_together(&fork->b, &stacks[0], &stacks[1]);
    add_part(fork, m, stacks[0].items, stacks[1].items);
    add_part(fork, m, stacks[0].sizes, stacks[1].sizes);
}

static void begin_meeting(kiln_fork *fork, meeting *m) {
    kiln_lowered *x = m->x;
    kiln_dim present[2], ranks[2];
    bool is_optional = false;
    for (int truth = 0; truth < 2; truth++) {
        is_optional |= x[truth].present || is_absent(&x[truth]);
        present[truth] =
            x[truth].present ? x[truth].present : kiln_size(&fork->b, !is_absent(&x[truth]));
        if (is_absent(&x[truth])) x[truth] = stand_in(fork, &fork->sides[truth]->b, &x[!truth]);
        int rank = x[truth].tensor ? x[truth].tensor->shape.rank : 0;
        ranks[truth] = x[truth].rank ? x[truth].rank : kiln_size(&fork->b, rank);
    }
    if (x[0].tensor) {
        add_part(fork, m, x[0].tensor, x[1].tensor);
    } else if (have_like_items(x)) {
        for (size_t i = 0; i < x[0].sequence->count; i++)
            add_part(fork, m, x[0].sequence->items[i], x[1].sequence->items[i]);
    } else {
        add_stacks(fork, m);
    }
    if (ranks[0] != ranks[1] || x[0].rank)
        m->gives_rank = !(m->joined.rank = joined_number(fork, ranks));
    if (is_optional) m->gives_presence = !(m->joined.present = joined_number(fork, present));
}

/* Returns the results that follow its own. */
static kiln_value **end_meeting(kiln_fork *fork, meeting *m, kiln_value **results) {
    kiln_arena *arena = fork->scope->lowering->arena;
    KILN_EACH (part, &m->parts)
        if (!*part) *part = *results++;
    kiln_value **parts = m->parts.items;
    if (m->x[0].tensor)
        m->joined.tensor = parts[0];
    else if (have_like_items(m->x))
        m->joined.sequence = kiln_copy(arena, &m->parts, 1, sizeof m->parts);
    else
        m->joined.stack =
            kiln_copy(arena, &(kiln_stack){parts[0], parts[1], m->ragged}, 1, sizeof(kiln_stack));
    if (m->gives_rank) m->joined.rank = *kiln_read_sizes(&fork->b, *results++, 0, KILN_MAX_RANK);
    if (m->gives_presence) m->joined.present = *kiln_read_sizes(&fork->b, *results++, 0, 1);
    return results;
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
    meeting *meetings = KILN_NEW(fork->arena, meeting, fork->live.count);
    for (size_t i = 0; i < fork->live.count; i++) {
        meeting *m = &meetings[i];
        operands_of(fork, fork->live.items[i].name, m->x);
        m->is_shared = !memcmp(&m->x[0], &m->x[1], sizeof *m->x);
        if (!m->is_shared) begin_meeting(fork, m);
    }
    kiln_value **results = close_sides(fork);
    for (size_t i = 0; i < fork->live.count; i++) {
        meeting *m = &meetings[i];
        if (!m->is_shared) results = end_meeting(fork, m, results);
        kiln_bind(fork->scope, fork->live.items[i].name, m->is_shared ? m->x[0] : m->joined);
    }
}
