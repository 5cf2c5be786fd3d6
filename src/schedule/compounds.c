#include "schedule/compounds.h"

#include "base/dtype.h"
#include "schedule/view.h"

typedef __typeof__(((kiln_schedule *)0)->tasks) task_list;

/* The group that many tasks from the end, if it can be a part. */
static const kiln_group *recent(const task_list *tasks, size_t age) {
    const kiln_task *task = age < tasks->count ? &tasks->items[tasks->count - 1 - age] : NULL;
    return task && task->kind == KILN_TASK_GROUP && !task->group->parts.count ? task->group : NULL;
}

static bool is_product_of_stored_rows(const kiln_group *group) {
    const kiln_node *anchor = group ? group->anchor : NULL;
    return anchor && anchor == group->nodes.items[0] &&
           (anchor->op == KILN_OP_MATMUL || anchor->op == KILN_OP_PACKED_MATMUL);
}

static const kiln_value *only_output(const kiln_group *group, uint32_t uses) {
    const kiln_value *value =
        group && group->outputs.count == 1 ? group->outputs.items[0].value : NULL;
    return value && value->uses == uses ? value : NULL;
}

static bool is_sibling(const kiln_group *first, const kiln_group *last) {
    const kiln_value *gate = only_output(first, 1);
    return gate && is_product_of_stored_rows(first) && kiln_group_input(last, gate) &&
           first->anchor->in[0] == last->anchor->in[0] && gate != last->anchor->in[1] &&
           kiln_shape_equal(&gate->shape, &last->anchor->out[0]->shape);
}

static bool is_between_parts(const kiln_group *compound, const kiln_value *value) {
    for (size_t i = 0; i + 1 < compound->parts.count; i++)
        if (compound->parts.items[i]->outputs.items[0].value == value) return true;
    return false;
}

static bool add_part(kiln_arena *arena, kiln_group *compound, const kiln_group *part) {
    KILN_EACH (input, &part->inputs) {
        const kiln_operand *known = kiln_group_input(compound, input->value);
        if (known && !kiln_view_equal(&known->view, &input->view, input->value->shape.rank))
            return false;
        if (!known && !is_between_parts(compound, input->value))
            KILN_PUSH(arena, &compound->inputs, *input);
    }
    KILN_EACH (node, &part->nodes) KILN_PUSH(arena, &compound->nodes, *node);
    KILN_EACH (overflow, &part->overflows) KILN_PUSH(arena, &compound->overflows, *overflow);
    return true;
}

/* Of the last `count` tasks. NULL if a value would come from two places, or be overwritten while
 * a part reads it. */
static kiln_group *join(kiln_arena *arena, const task_list *tasks, size_t count, bool has_sibling) {
    const kiln_group *last = recent(tasks, 0);
    kiln_group *compound = KILN_NEW(arena, kiln_group, 1);
    *compound = (kiln_group){last->anchor, .outputs = last->outputs,
                             .sibling = has_sibling ? recent(tasks, 1)->anchor : NULL};
    while (count--) KILN_PUSH(arena, &compound->parts, recent(tasks, count));
    KILN_EACH (part, &compound->parts)
        if (!add_part(arena, compound, *part)) return NULL;
    compound->overwrites = last->overwrites;
    KILN_EACH (output, &compound->outputs)
        KILN_EACH (input, &compound->inputs)
            if (last->overwrites && input->view.buffer == output->view.buffer) return NULL;
    KILN_EACH (node, &compound->nodes)
        if (kiln_group_input(compound, (*node)->out[0])) return NULL;
    return compound;
}

static bool add_compound(kiln_arena *arena, task_list *tasks, kiln_group *compound,
                         int64_t most_rows) {
    const kiln_shape *x = &compound->anchor->in[0]->shape;
    kiln_dims *dims = kiln_dims_of(x->dim[0]);
    kiln_dim rows = kiln_shape_product(dims, x, 0, x->rank - 1);
    if (!most_rows || kiln_dim_lowest(rows) > most_rows || kiln_dim_is_late(rows)) return false;
    kiln_task whole = tasks->items[tasks->count - 1];
    whole.group = compound;
    kiln_dim has_many = kiln_dim_less(kiln_dim_constant(dims, most_rows), rows);
    for (size_t age = 1; age <= compound->parts.count; age++) {
        kiln_task *part = &tasks->items[tasks->count - age];
        whole.step.origin = kiln_origin_join(arena, whole.step.origin, part->step.origin);
        part->group->when = has_many;
    }
    if (kiln_dim_highest(rows) <= most_rows)
        tasks->count -= compound->parts.count;
    else
        compound->when = kiln_dim_plus(kiln_dim_times(has_many, -1), 1);
    KILN_PUSH(arena, tasks, whole);
    return true;
}

void kiln_add_compounds(kiln_arena *arena, const kiln_target *target, const kiln_backend *backend,
                        kiln_schedule *schedule) {
    if (!backend->compound_rows) return;
    task_list tasks = {0};
    KILN_EACH (task, &schedule->tasks) {
        KILN_PUSH(arena, &tasks, *task);
        const kiln_group *last = recent(&tasks, 0);
        if (!is_product_of_stored_rows(last)) continue;
        size_t products = 1 + is_sibling(recent(&tasks, 1), last);
        bool has_prologue =
            only_output(recent(&tasks, products), (uint32_t)products) == last->anchor->in[0];
        for (size_t count = products + has_prologue; count >= 2; count--) {
            kiln_group *compound = join(arena, &tasks, count, products == 2);
            if (compound &&
                add_compound(arena, &tasks, compound, backend->compound_rows(target, compound)))
                break;
        }
    }
    schedule->tasks = tasks;
}

bool kiln_make_plain_parts(const kiln_target *target, const kiln_backend *backend,
                           const kiln_group *compound, kiln_program_builder *out) {
    kiln_arena *arena = kiln_scratch();
    kiln_dims *dims = kiln_program_of(out)->dims;
    /* The compound may be a copy with buffers of its own, so the parts take their views from it. */
    kiln_group known = {0};
    KILN_EACH (input, &compound->inputs) KILN_PUSH(arena, &known.inputs, *input);
    KILN_EACH (each, &compound->parts) {
        kiln_group part = **each;
        part.inputs.items =
            kiln_copy(arena, part.inputs.items, part.inputs.count, sizeof(kiln_operand));
        KILN_EACH (input, &part.inputs) *input = *kiln_group_input(&known, input->value);
        kiln_operand between = {part.outputs.items[0].value};
        if (part.anchor == compound->anchor) {
            part.outputs = compound->outputs;
        } else {
            const kiln_value *value = between.value;
            kiln_dim count = kiln_shape_product(dims, &value->shape, 0, value->shape.rank);
            between.view = kiln_dense_view(dims, value);
            between.view.buffer = kiln_add_workspace(
                out, kiln_dim_times(count, (int64_t)kiln_dtype_size(value->dtype)));
            part.outputs.items = &between;
            KILN_PUSH(arena, &known.inputs, between);
        }
        if (!backend->make(target, &part, KILN_PLAIN_TACTIC, out)) return false;
    }
    return true;
}
