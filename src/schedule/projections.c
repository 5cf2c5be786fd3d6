#include "schedule/projections.h"

#include "schedule/view.h"

#include <string.h>

enum { FARTHEST_PRODUCT = 64 };

typedef __typeof__(((kiln_schedule *)0)->tasks) task_list;

static bool is_lone(const kiln_group *group, kiln_op op) {
    return group && group->anchor && group->anchor->op == op && !group->parts.count &&
           !group->when && !group->overwrites && group->anchor == group->nodes.items[0];
}

static const kiln_value *source_of(const kiln_value *value) {
    while (value->producer && kiln_op_is_view(value->producer->op)) value = value->producer->in[0];
    return value;
}

/* The product's task, if it could as well run last. */
static kiln_task *find_product(const task_list *tasks, const kiln_value *result) {
    for (size_t age = 2; age <= tasks->count && age <= FARTHEST_PRODUCT; age++) {
        kiln_task *task = &tasks->items[tasks->count - age];
        if (!task->group || task->replaces || task->group->overwrites || task->group->is_in_place)
            break;
        if (task->group->outputs.count == 1 && task->group->outputs.items[0].value == result)
            return is_lone(task->group, KILN_OP_MATMUL) ? task : NULL;
    }
    return NULL;
}

static void add_views(kiln_arena *arena, kiln_group *whole, const kiln_value *value) {
    KILN_EACH (node, &whole->nodes)
        if (*node == value->producer) return;
    add_views(arena, whole, value->producer->in[0]);
    KILN_PUSH(arena, &whole->nodes, value->producer);
}

/* Whether only the views, and the attention as its q, k or v, read the value. */
static bool stays_inside(const kiln_group *whole, size_t first_view, const kiln_value *value) {
    uint32_t uses = 0;
    for (size_t i = first_view; i < whole->nodes.count; i++)
        uses += whole->nodes.items[i]->in[0] == value;
    for (int i = 0; i < 3; i++) uses += whole->anchor->in[i] == value;
    return uses == value->uses;
}

static kiln_group *join(kiln_arena *arena, const kiln_group *product, const kiln_group *attention) {
    const kiln_operand *result = product->outputs.items;
    kiln_group *whole = KILN_NEW(arena, kiln_group, 1);
    *whole = (kiln_group){attention->anchor, .outputs = attention->outputs,
                          .fusion = KILN_FUSION_PROJECTED};
    KILN_PUSH(arena, &whole->parts, product);
    KILN_PUSH(arena, &whole->parts, attention);
    KILN_EACH (node, &product->nodes) KILN_PUSH(arena, &whole->nodes, *node);
    for (int i = 0; i < 3; i++) {
        const kiln_operand *operand = kiln_group_input(attention, whole->anchor->in[i]);
        if (source_of(operand->value) != result->value ||
            operand->view.buffer != result->view.buffer)
            return NULL;
        add_views(arena, whole, operand->value);
    }
    for (size_t i = product->nodes.count - 1; i < whole->nodes.count; i++) {
        const kiln_value *value =
            i < product->nodes.count ? result->value : whole->nodes.items[i]->out[0];
        if (!stays_inside(whole, product->nodes.count, value)) return NULL;
    }
    KILN_EACH (node, &attention->nodes) KILN_PUSH(arena, &whole->nodes, *node);
    KILN_EACH (part, &whole->parts) {
        KILN_EACH (input, &(*part)->inputs) {
            const kiln_operand *known = kiln_group_input(whole, input->value);
            if (known && !kiln_view_equal(&known->view, &input->view, input->value->shape.rank))
                return NULL;
            if (!known && source_of(input->value) != result->value)
                KILN_PUSH(arena, &whole->inputs, *input);
        }
        KILN_EACH (overflow, &(*part)->overflows) KILN_PUSH(arena, &whole->overflows, *overflow);
    }
    KILN_EACH (node, &whole->nodes)
        if (kiln_group_input(whole, (*node)->out[0])) return NULL;
    return whole;
}

static void join_last(kiln_arena *arena, const kiln_target *target, const kiln_backend *backend,
                      task_list *tasks) {
    kiln_task *last = &tasks->items[tasks->count - 1], joined = *last;
    kiln_task *first = find_product(tasks, source_of(last->group->anchor->in[0]));
    joined.group = first ? join(arena, first->group, last->group) : NULL;
    kiln_dim pays = joined.group ? backend->projection_pays(target, joined.group) : NULL;
    if (!pays || !kiln_dim_usual(pays) || kiln_dim_is_late(pays)) return;
    joined.origin = kiln_origin_join(arena, first->origin, last->origin);
    if (kiln_dim_is_constant(pays)) {
        kiln_task product = *first;
        memmove(first, first + 1, (size_t)(last - first - 1) * sizeof *first);
        last[-1] = product;
        joined.replaces = 2;
    } else {
        joined.group->when = pays;
        first->group->when = last->group->when = kiln_dim_plus(kiln_dim_times(pays, -1), 1);
    }
    KILN_PUSH(arena, tasks, joined);
}

void kiln_join_projections(kiln_arena *arena, const kiln_target *target,
                           const kiln_backend *backend, kiln_schedule *schedule) {
    if (!backend->projection_pays) return;
    task_list tasks = {0};
    KILN_EACH (task, &schedule->tasks) {
        KILN_PUSH(arena, &tasks, *task);
        if (is_lone(task->group, KILN_OP_ATTENTION)) join_last(arena, target, backend, &tasks);
    }
    schedule->tasks = tasks;
}

kiln_group kiln_projection_part(kiln_arena *arena, const kiln_group *whole, size_t index,
                                kiln_buffer *between) {
    kiln_group part = *whole->parts.items[index];
    part.inputs.items =
        kiln_copy(arena, part.inputs.items, part.inputs.count, sizeof(kiln_operand));
    KILN_EACH (input, &part.inputs) {
        const kiln_operand *known = kiln_group_input(whole, input->value);
        if (known)
            *input = *known;
        else if (between)
            input->view.buffer = between;
    }
    if (index) {
        part.outputs = whole->outputs;
    } else if (between) {
        part.outputs.items = kiln_copy(arena, part.outputs.items, 1, sizeof(kiln_operand));
        part.outputs.items->view.buffer = between;
    }
    return part;
}

bool kiln_make_plain_projected(const kiln_target *target, const kiln_backend *backend,
                               const kiln_group *whole, kiln_program_builder *out) {
    const kiln_operand *result = whole->parts.items[0]->outputs.items;
    kiln_buffer *between = kiln_add_workspace(out, result->view.buffer->bytes);
    for (size_t i = 0; i < whole->parts.count; i++) {
        kiln_group part = kiln_projection_part(kiln_scratch(), whole, i, between);
        if (!backend->make(target, &part, KILN_PLAIN_TACTIC, out)) return false;
    }
    return true;
}
