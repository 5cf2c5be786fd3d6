/* Which input sizes of one name are one size. Exporters reuse a name for lengths that differ, so
 * the name is believed only where the model relates the sizes, as the checks of a trial lowering
 * show. A wrong answer here costs speed or refuses a run; it never changes a result. */
#include "lower/lowering.h"

enum { PROBE = 64 };

typedef struct {
    kiln_arena *arena;
    const kiln_dims *dims;
    int64_t *values;
    size_t *related;  /* by symbol: sets that checks connect */
    size_t *equal;    /* sets of one name that checks hold equal */
    kiln_map unequal; /* names of which a check needs two values, as in n = past + n */
} survey;

static size_t *new_sets(kiln_arena *arena, size_t count) {
    size_t *sets = KILN_NEW(arena, size_t, count);
    for (size_t i = 0; i < count; i++) sets[i] = i;
    return sets;
}

static size_t find(size_t *sets, size_t item) {
    while (sets[item] != item) item = sets[item] = sets[sets[item]];
    return item;
}

static bool unite(size_t *sets, size_t first, size_t second) {
    first = find(sets, first);
    second = find(sets, second);
    sets[second] = first;
    return first != second;
}

static double gap(const survey *s, const kiln_check_attrs *check) {
    return (double)kiln_dim_eval(check->a, s->values) - (double)kiln_dim_eval(check->b, s->values);
}

static bool matters(survey *s, const kiln_check_attrs *check, size_t symbol, double before) {
    s->values[symbol] = 2L * PROBE;
    bool changes = gap(s, check) != before;
    s->values[symbol] = PROBE / 2;
    changes = changes || gap(s, check) != before;
    s->values[symbol] = PROBE;
    return changes;
}

static void survey_check(survey *s, const kiln_check_attrs *check) {
    kiln_symbol_list symbols = kiln_symbols_in(s->arena, check->a), found = {0};
    kiln_symbol_list others = kiln_symbols_in(s->arena, check->b);
    KILN_EACH (symbol, &others) KILN_PUSH(s->arena, &symbols, *symbol);
    double before = gap(s, check);
    KILN_EACH (symbol, &symbols) {
        if (!matters(s, check, *symbol, before)) continue;
        const kiln_symbol *own = kiln_symbol_at(s->dims, *symbol);
        KILN_EACH (earlier, &found) {
            const kiln_symbol *other = kiln_symbol_at(s->dims, *earlier);
            unite(s->related, *earlier, *symbol);
            if (other == own || own->late || other->late || strcmp(own->name, other->name) != 0)
                continue;
            if (before == 0)
                unite(s->equal, *earlier, *symbol);
            else
                kiln_map_put(&s->unequal, own->name, s);
        }
        KILN_PUSH(s->arena, &found, *symbol);
    }
}

static void survey_region(survey *s, const kiln_region *region) {
    KILN_EACH (each, &region->nodes) {
        const kiln_node *node = *each;
        if (node->op == KILN_OP_CHECK && node->attrs.check.relation == KILN_CHECK_EQUAL)
            survey_check(s, &node->attrs.check);
        for (int r = 0; r < 2 && node->regions[r]; r++) survey_region(s, node->regions[r]);
    }
}

size_t kiln_tie_of(kiln_lowering *lowering, size_t input, int axis) {
    return lowering->ties ? find(lowering->ties, input * KILN_MAX_RANK + (size_t)axis) : 0;
}

void kiln_untie_sizes(kiln_lowering *lowering, size_t input_count) {
    lowering->ties = new_sets(lowering->arena, input_count * KILN_MAX_RANK);
}

bool kiln_tie_sizes(kiln_lowering *lowering) {
    const kiln_graph *graph = lowering->graph;
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    size_t count = kiln_symbol_count(graph->dims);
    survey s = {arena,
                graph->dims,
                KILN_NEW(arena, int64_t, count),
                new_sets(arena, count),
                new_sets(arena, count),
                {.arena = arena}};
    for (size_t i = 0; i < count; i++) s.values[i] = PROBE;
    survey_region(&s, &graph->body);

    bool has_tied = false;
    kiln_map firsts = {.arena = arena};
    KILN_EACH (size, &lowering->labelled) {
        const char *name = kiln_symbol_at(graph->dims, size->symbol)->name;
        size_t set = find(kiln_map_get(&s.unequal, name) ? s.equal : s.related, size->symbol);
        const char *key = kiln_format(arena, "%zu %s", set, name);
        const kiln_labelled_size *first = kiln_map_get(&firsts, key);
        if (first)
            has_tied |= unite(lowering->ties, first->input * KILN_MAX_RANK + (size_t)first->axis,
                              size->input * KILN_MAX_RANK + (size_t)size->axis);
        else
            kiln_map_put(&firsts, key, size);
    }
    kiln_arena_destroy(arena);
    return has_tied;
}
