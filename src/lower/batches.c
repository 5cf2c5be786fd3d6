/* Kernels are better for knowing that a batch is not empty. That costs nothing where an empty one
 * gives only empty outputs, since such a run is skipped. */
#include "lower/lowering.h"

kiln_symbol_list kiln_assumed_batches(kiln_arena *arena, const kiln_graph *graph) {
    kiln_symbol_list batches = {0};
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const kiln_shape *shape = &graph->body.params.items[i]->shape;
        int symbol = shape->rank ? kiln_dim_symbol_index(shape->dim[0]) : -1;
        if (symbol >= 0 && !graph->inputs.items[i].ranges.count && kiln_dim_lowest(shape->dim[0]))
            KILN_PUSH(arena, &batches, (size_t)symbol);
    }
    return batches;
}

static bool gives_nothing(const kiln_graph *graph, const kiln_graph *general,
                          const int64_t *values) {
    if (graph->outputs.count != general->outputs.count) return false;
    for (size_t i = 0; i < graph->outputs.count; i++) {
        const kiln_shape *x = &graph->body.results.items[i]->shape,
                         *y = &general->body.results.items[i]->shape;
        if (x->rank != y->rank || graph->outputs.items[i].rank) return false;
        bool is_empty = false;
        for (int axis = 0; axis < x->rank; axis++) {
            if (kiln_dim_is_late(x->dim[axis]) || kiln_dim_is_late(y->dim[axis])) return false;
            int64_t size = kiln_dim_eval(x->dim[axis], values);
            if (size != kiln_dim_eval(y->dim[axis], values)) return false;
            is_empty |= size == 0;
        }
        if (!is_empty) return false;
    }
    return true;
}

static size_t failed_checks(const kiln_graph *graph, const int64_t *values) {
    size_t count = 0;
    KILN_EACH (node, &graph->body.nodes) {
        if ((*node)->op != KILN_OP_CHECK) continue;
        const kiln_check_attrs *check = &(*node)->attrs.check;
        if (kiln_dim_is_late(check->a) || kiln_dim_is_late(check->b)) continue;
        int64_t a = kiln_dim_eval(check->a, values), b = kiln_dim_eval(check->b, values);
        count += check->relation == KILN_CHECK_EQUAL ? a != b : a > b;
    }
    return count;
}

/* Whether something that a batch must match, such as a Reshape's count, stays when it is empty. */
static bool leaves_elements(const kiln_graph *graph, const int64_t *empty, const int64_t *full) {
    KILN_EACH (node, &graph->body.nodes) {
        if ((*node)->op != KILN_OP_CHECK) continue;
        const kiln_check_attrs *check = &(*node)->attrs.check;
        if (check->relation != KILN_CHECK_EQUAL || kiln_dim_is_late(check->a) ||
            kiln_dim_is_late(check->b))
            continue;
        if (!kiln_dim_eval(check->a, empty) != !kiln_dim_eval(check->b, empty) &&
            kiln_dim_eval(check->a, full) && kiln_dim_eval(check->b, full))
            return true;
    }
    return false;
}

bool kiln_empty_batches_give_nothing(const kiln_graph *graph, const kiln_graph *general) {
    kiln_symbol_list batches = kiln_assumed_batches(kiln_scratch(), graph);
    size_t count = kiln_symbol_count(graph->dims);
    int64_t *values = KILN_NEW(kiln_scratch(), int64_t, count);
    for (size_t i = 0; i < count; i++) values[i] = kiln_symbol_at(graph->dims, i)->usual;
    int64_t *empty = kiln_copy(kiln_scratch(), values, count, sizeof *values);
    KILN_EACH (batch, &batches) empty[*batch] = 0, values[*batch] = 2;
    if (!gives_nothing(graph, general, empty) || leaves_elements(general, empty, values))
        return false;

    /* None may be empty alone. The usual sizes may be a guess that fails some checks itself. */
    size_t failures = failed_checks(general, values);
    KILN_EACH (batch, &batches) {
        values[*batch] = 0;
        if (memcmp(values, empty, count * sizeof *values) != 0 &&
            failed_checks(general, values) <= failures)
            return false;
        values[*batch] = 2;
    }
    return true;
}
