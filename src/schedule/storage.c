/* The second pass: from the last node to the first, decides which values are stored. */
#include "schedule/storage.h"

#include <math.h>

enum { MOST_RECOMPUTATIONS = 8, LARGEST_NEST = 64 };

void kiln_add_demand(scheduler *s, const job *by, const kiln_value *value, kiln_layout layout) {
    KILN_PUSH(s->arena, &edit_storage(s, value)->demands, {by, value, layout});
}

void kiln_add_reader(scheduler *s, const kiln_value *value, reader read) {
    if (value->constant) return;
    value_storage *storage = edit_storage(s, value);
    for (size_t i = 0; i < storage->readers.count && i <= MOST_RECOMPUTATIONS; i++) {
        const reader *known = &storage->readers.items[i];
        if (known->job == read.job && known->role == read.role && known->path == read.path &&
            known->stored == read.stored)
            return;
    }
    KILN_PUSH(s->arena, &storage->readers, read);
}

/* The reader computes the node, and so reads its operands. */
static void read_operands(scheduler *s, const kiln_node *node, reader read) {
    read.stored = NULL;
    read.job->size += node->op == KILN_OP_CONCAT ? node->in_count : 1;
    for (size_t i = 0; i < node->in_count; i++) {
        reader of_operand = read;
        if (!kiln_op_is_pointwise(node->op)) {
            uint64_t turn[] = {node->id, i};
            of_operand.path = kiln_hash(turn, sizeof turn, read.path) | 1;
        }
        if (node->op == KILN_OP_CONCAT)
            of_operand.evaluations *=
                kiln_usual_elements(node->in[i]) / kiln_usual_elements(node->out[0]);
        kiln_add_reader(s, node->in[i], of_operand);
    }
}

static void demand_for_prologues(scheduler *s, const kiln_value *value) {
    value_storage *storage = edit_storage(s, value);
    KILN_EACH (read, &storage->readers) {
        if (read->stored) KILN_PUSH(s->arena, &storage->demands, *read->stored);
        read->stored = NULL;
    }
}

/* A nest at the value's place in the graph, or earlier if an anchor that runs earlier reads it. */
static job nest_for(const scheduler *s, const kiln_value *value) {
    const value_facts *facts = facts_of(s, value);
    const value_storage *storage = storage_of(s, value);
    job nest = {.kind = JOB_NEST, .time = facts->position, .position = facts->position};
    KILN_EACH (read, &storage->readers)
        if (read->job->time < nest.time) nest.time = read->job->time;
    KILN_EACH (wanted, &storage->demands)
        if (wanted->job->time < nest.time) nest.time = wanted->job->time;
    nest.region = facts->region;
    return nest;
}

/* A nest that computes the value at its own index, before anything else needs it, can store it too.
 */
static job *nest_to_share(const scheduler *s, const kiln_value *value) {
    const value_facts *facts = facts_of(s, value);
    const value_storage *storage = storage_of(s, value);
    job *first = NULL;
    KILN_EACH (read, &storage->readers)
        if (!first || kiln_job_compare(read->job, first) < 0) first = read->job;
    if (!first || first->kind != JOB_NEST || first->region != facts->region ||
        first->size > LARGEST_NEST ||
        !kiln_shape_equal(&first->outputs.items[0]->shape, &value->shape))
        return NULL;
    KILN_EACH (read, &storage->readers)
        if (read->job == first ? read->path != 0 : kiln_job_compare(read->job, first) == 0)
            return NULL;
    KILN_EACH (wanted, &storage->demands)
        if (kiln_job_compare(wanted->job, first) <= 0) return NULL;
    return first;
}

static void store_in_nest(scheduler *s, const kiln_node *node) {
    kiln_value *value = node->out[0];
    const value_facts *facts = facts_of(s, value);
    value_storage *storage = edit_storage(s, value);
    demand_for_prologues(s, value);
    job *nest = nest_to_share(s, value);
    if (!nest) nest = kiln_add_job(s, facts->region, nest_for(s, value));
    storage->stored = true;
    KILN_PUSH(s->arena, &nest->outputs, value);
    read_operands(s, node, (reader){nest, READ_IN_NEST, 0, kiln_usual_elements(value)});
}

static bool is_own_epilogue(const value_facts *facts, const reader *read) {
    return read->job == facts->member_of;
}

static bool can_compute(const scheduler *s, const reader *read, const kiln_node *node) {
    const value_facts *facts = facts_of(s, node->out[0]);
    const value_storage *storage = storage_of(s, node->out[0]);
    if (read->job->region != facts->region || read->job->size > LARGEST_NEST) return false;
    if (read->role != READ_IN_EPILOGUE) return true;
    KILN_EACH (other, &storage->readers)
        if (other->job == read->job && other->role == READ_IN_PROLOGUE) return false;
    return kiln_op_is_pointwise(node->op) &&
           kiln_shape_equal(&node->out[0]->shape, &read->job->node->out[0]->shape) &&
           kiln_backend_for(s->backend, read->job->node)
               ->takes_epilogue(s->target, &read->job->draft, node);
}

static bool all_can_compute(const scheduler *s, const kiln_node *node) {
    const value_facts *facts = facts_of(s, node->out[0]);
    const value_storage *storage = storage_of(s, node->out[0]);
    if (storage->demands.count || storage->readers.count > MOST_RECOMPUTATIONS) return false;
    KILN_EACH (read, &storage->readers)
        if (!is_own_epilogue(facts, read) && !can_compute(s, read, node)) return false;
    return true;
}

static bool cheaper_to_recompute(const scheduler *s, const kiln_value *value) {
    const value_facts *facts = facts_of(s, value);
    const value_storage *storage = storage_of(s, value);
    double elements = kiln_usual_elements(value), recomputing = 0;
    double storing =
        launch_cost(s) + elements * facts->work + ACCESS_COST * (facts->reads + elements);
    KILN_EACH (read, &storage->readers) {
        double touched = fmin(elements, read->evaluations);
        recomputing +=
            read->evaluations * facts->work + ACCESS_COST * facts->reads * touched / elements;
        storing += ACCESS_COST * touched;
    }
    return recomputing <= storing;
}

/* A back end takes a prologue over constants in order to pack them, which costs nothing to run. */
static bool is_packed(const scheduler *s, const kiln_value *value) {
    const value_facts *facts = facts_of(s, value);
    const value_storage *storage = storage_of(s, value);
    KILN_EACH (read, &storage->readers)
        if (read->role != READ_IN_PROLOGUE || read->job->size > LARGEST_NEST) return false;
    return facts->from_constants && !storage->demands.count;
}

static void leave_to_readers(scheduler *s, const kiln_node *node) {
    const value_facts *facts = facts_of(s, node->out[0]);
    const value_storage *storage = storage_of(s, node->out[0]);
    KILN_EACH (read, &storage->readers) {
        if (read->role == READ_IN_EPILOGUE && !is_own_epilogue(facts, read))
            KILN_PUSH(s->arena, &read->job->draft.nodes, node);
        read_operands(s, node, *read);
    }
}

static void visit_loose(scheduler *s, const kiln_node *node) {
    if (is_packed(s, node->out[0]) ||
        (node->op == KILN_OP_STATISTIC && !storage_of(s, node->out[0])->demands.count) ||
        (all_can_compute(s, node) && cheaper_to_recompute(s, node->out[0])))
        leave_to_readers(s, node);
    else
        store_in_nest(s, node);
}

static void visit_concat(scheduler *s, const kiln_node *node) {
    value_storage *storage = edit_storage(s, node->out[0]);
    bool needed = !all_can_compute(s, node);
    size_t firm_demands = storage->demands.count;
    KILN_EACH (read, &storage->readers)
        if (read->stored) KILN_PUSH(s->arena, &storage->demands, *read->stored);
    job by = nest_for(s, node->out[0]);
    if (kiln_elide_concat(s, node, kiln_copy(s->arena, &by, 1, sizeof by), needed)) return;
    storage->demands.count = firm_demands;
    visit_loose(s, node);
}

/* If only this view reads a computed base, its nest may as well write the view itself. That is
 * better where the view is a small part of the base, or no strides for the base would do. */
static bool better_stored_itself(const scheduler *s, const kiln_value *value) {
    const value_facts *facts = facts_of(s, value);
    const value_storage *storage = storage_of(s, value);
    const kiln_value *base = facts->base;
    if (!facts->has_private_base || !is_loose(s, base) || storage_of(s, base)->placed ||
        kiln_made_by(base, KILN_OP_CONCAT) || facts_of(s, base)->region != facts->region)
        return false;
    KILN_EACH (wanted, &storage->demands)
        if (wanted->top == value && (kiln_usual_elements(value) < kiln_usual_elements(base) ||
                                     !kiln_demand_reaches_base(s, wanted)))
            return true;
    return false;
}

static void visit_view(scheduler *s, const kiln_node *node) {
    const kiln_value *value = node->out[0];
    const value_facts *facts = facts_of(s, value);
    const value_storage *storage = storage_of(s, value);
    value_storage *operand = edit_storage(s, node->in[0]);
    KILN_EACH (read, &storage->readers)
        if (read->role == READ_IN_EPILOGUE)
            kiln_add_demand(s, read->job, value, kiln_row_major(KILN_LAYOUT_ANY));
    if (facts->base == value || better_stored_itself(s, value)) {
        store_in_nest(s, node);
        return;
    }
    KILN_EACH (wanted, &storage->demands) KILN_PUSH(s->arena, &operand->demands, *wanted);
    KILN_EACH (read, &storage->readers) {
        reader through = *read;
        through.path = kiln_hash(&node->id, sizeof node->id, read->path) | 1;
        if (read->role != READ_IN_EPILOGUE) kiln_add_reader(s, node->in[0], through);
    }
}

static void store_in_anchor(scheduler *s, kiln_value *value) {
    const value_facts *facts = facts_of(s, value);
    value_storage *storage = edit_storage(s, value);
    demand_for_prologues(s, value);
    storage->stored = true;
    KILN_PUSH(s->arena, &facts->member_of->outputs, value);
}

static bool is_read_outside(const scheduler *s, const kiln_value *value) {
    const value_facts *facts = facts_of(s, value);
    const value_storage *storage = storage_of(s, value);
    KILN_EACH (read, &storage->readers)
        if (!is_own_epilogue(facts, read)) return true;
    return storage->demands.count > 0;
}

static void visit_epilogue(scheduler *s, const kiln_node *node) {
    kiln_value *value = node->out[0];
    const value_facts *facts = facts_of(s, value);
    if (!is_read_outside(s, value) || (widens(value) && all_can_compute(s, node))) {
        leave_to_readers(s, node);
        return;
    }
    store_in_anchor(s, value);
    read_operands(s, node,
                  (reader){facts->member_of, READ_IN_EPILOGUE, 0, kiln_usual_elements(value)});
}

/* The prologue ends at values that are stored, laid out as the operand would have been. */
static bool demand_for_scaling(scheduler *s, const demand *wanted) {
    scaling found;
    if (!kiln_find_scaling(s, wanted->job->node, &found)) return false;
    kiln_add_demand(s, wanted->job, found.source, wanted->layout);
    for (int i = 0; i < found.vector_count; i++)
        if (!found.vectors[i]->constant)
            kiln_add_demand(s, wanted->job, found.vectors[i], wanted->layout);
    return true;
}

static bool demand_for_padding(scheduler *s, const demand *wanted) {
    if (!s->backend->takes_padding || !s->backend->takes_padding(wanted->job->node) ||
        facts_of(s, wanted->top)->region != wanted->job->region)
        return false;
    kiln_add_demand(s, wanted->job, wanted->top->producer->in[0], wanted->layout);
    return true;
}

static void visit_anchor(scheduler *s, const kiln_node *node) {
    job *anchor = facts_of(s, node->out[0])->member_of;
    for (size_t i = node->out_count; i-- > 0;)
        if (node->out_count > 1 || is_read_outside(s, node->out[i]))
            store_in_anchor(s, node->out[i]);
    for (int i = 0; i < (int)node->in_count; i++) {
        const kiln_value *operand = node->in[i], *base = facts_of(s, operand)->base;
        demand wanted = {anchor, operand, kiln_anchor_layout(s, node, i)};
        if (updates(anchor, i)) {
            kiln_add_demand(s, anchor, operand, kiln_row_major(KILN_LAYOUT_DENSE));
        } else if (((is_loose(s, base) || widens(base)) &&
                    kiln_backend_for(s->backend, node)
                        ->takes_prologue(s->target, node, i, operand->producer)) ||
                   (i == 0 && (demand_for_scaling(s, &wanted) || demand_for_padding(s, &wanted)))) {
            anchor->prologues |= 1u << i;
            kiln_add_reader(s, operand,
                            (reader){anchor, READ_IN_PROLOGUE, (uint64_t)i + 1,
                                     kiln_usual_elements(operand),
                                     kiln_copy(s->arena, &wanted, 1, sizeof wanted)});
        } else {
            kiln_add_demand(s, anchor, operand, wanted.layout);
        }
    }
}

static void visit(scheduler *s, const kiln_node *node) {
    if (node->op == KILN_OP_SEED) kiln_bind_seed(s, node->out[0]);
    if (node->op == KILN_OP_CHECK || node->op == KILN_OP_SEED) return;
    if (node->op == KILN_OP_READ_SIZES || node->regions[0]) {
        kiln_prepare_control(s,
                             kiln_map_find(&s->region_jobs, (const void *)&node, sizeof(void *)));
        return;
    }
    const value_facts *facts = facts_of(s, node->out[0]);
    if (facts->member_of)
        (facts->member_of->node == node ? visit_anchor : visit_epilogue)(s, node);
    else if (!is_wanted(s, node->out[0]))
        return;
    else if (kiln_op_is_view(node->op))
        visit_view(s, node);
    else if (node->op == KILN_OP_CONCAT)
        visit_concat(s, node);
    else
        visit_loose(s, node);
}

void kiln_decide_storage(scheduler *s, const kiln_region *region) {
    for (size_t i = region->nodes.count; i-- > 0;) visit(s, region->nodes.items[i]);
}
