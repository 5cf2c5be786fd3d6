#include "schedule/joins.h"

#include "base/dtype.h"
#include "schedule/view.h"

enum { FARTHEST_PRODUCER = 64 };

typedef __typeof__(((kiln_schedule *)0)->tasks) task_list;

static bool can_be_part(const kiln_group *group) {
    return group && group->anchor && !group->parts.count && !group->when && !group->overwrites;
}

static bool has_node(const kiln_group *group, const kiln_node *node) {
    KILN_EACH (own, &group->nodes)
        if (*own == node) return true;
    return false;
}

static const kiln_operand *output_for(const kiln_group *group, const kiln_value *value) {
    KILN_EACH (output, &group->outputs)
        if (output->value == value) return output;
    return NULL;
}

static uint32_t uses_in(const kiln_group *group, const kiln_value *value) {
    uint32_t uses = 0;
    KILN_EACH (node, &group->nodes)
        for (size_t i = 0; i < (*node)->in_count; i++) uses += (*node)->in[i] == value;
    return uses;
}

/* It stores only what others read. NULL if a value would come from two places. */
static kiln_group *join(kiln_arena *arena, const kiln_group *const *parts, size_t count) {
    kiln_group *whole = KILN_NEW(arena, kiln_group, 1);
    for (size_t i = 0; i < count; i++) {
        KILN_EACH (input, &parts[i]->inputs) {
            const kiln_operand *known = kiln_group_input(whole, input->value);
            if (known && !kiln_view_equal(&known->view, &input->view, input->value->shape.rank))
                return NULL;
            if (!known && !(i && output_for(parts[i - 1], input->value)))
                KILN_PUSH(arena, &whole->inputs, *input);
        }
        KILN_EACH (node, &parts[i]->nodes)
            if (!has_node(whole, *node)) KILN_PUSH(arena, &whole->nodes, *node);
        KILN_EACH (overflow, &parts[i]->overflows) KILN_PUSH(arena, &whole->overflows, *overflow);
        KILN_PUSH(arena, &whole->parts, parts[i]);
    }
    KILN_EACH (part, &whole->parts)
        KILN_EACH (output, &(*part)->outputs)
            if (uses_in(whole, output->value) < output->value->uses)
                KILN_PUSH(arena, &whole->outputs, *output);
    KILN_EACH (node, &whole->nodes)
        if (kiln_group_input(whole, (*node)->out[0])) return NULL;
    return whole;
}

static bool is_matmul_of_stored_rows(const kiln_group *group) {
    return group->anchor->op == KILN_OP_MATMUL && group->anchor == group->nodes.items[0];
}

static kiln_group *with_gate(kiln_arena *arena, const kiln_group *gate, const kiln_group *product) {
    if (!can_be_part(gate) || !is_matmul_of_stored_rows(gate) ||
        !is_matmul_of_stored_rows(product) || gate->anchor->in[0] != product->anchor->in[0] ||
        gate->outputs.count != 1 ||
        !kiln_shape_equal(&gate->anchor->out[0]->shape, &product->anchor->out[0]->shape))
        return NULL;
    kiln_group *pair = join(arena, (const kiln_group *[]){gate, product}, 2);
    if (!pair || output_for(pair, gate->outputs.items[0].value)) return NULL;
    pair->fusion = KILN_FUSION_PAIR;
    pair->anchor = product->anchor;
    pair->sibling = gate->anchor;
    return pair;
}

static kiln_group *with_moments(kiln_arena *arena, const kiln_group *product,
                                const kiln_group *moments) {
    const kiln_node *reshape = moments->anchor->in[0]->producer;
    if (!can_be_part(product) || moments->nodes.count != 1) return NULL;
    kiln_group *part = KILN_NEW(arena, kiln_group, 1);
    *part = (kiln_group){moments->anchor, .outputs = moments->outputs};
    KILN_PUSH(arena, &part->nodes, reshape);
    KILN_PUSH(arena, &part->nodes, moments->anchor);
    KILN_PUSH(arena, &part->inputs, *output_for(product, reshape->in[0]));
    kiln_group *pair = join(arena, (const kiln_group *[]){product, part}, 2);
    if (!pair) return NULL;
    pair->fusion = KILN_FUSION_PAIR;
    pair->anchor = product->anchor;
    pair->moments = moments->anchor;
    return pair;
}

/* The task that stores what the moments are of, with only groups after it. */
static kiln_task *producer_of(const task_list *tasks, const kiln_node *moments) {
    const kiln_node *reshape = kiln_made_by(moments->in[0], KILN_OP_RESHAPE);
    for (size_t age = 1; reshape && age <= tasks->count && age <= FARTHEST_PRODUCER; age++) {
        kiln_task *task = &tasks->items[tasks->count - age];
        if (task->kind != KILN_TASK_GROUP) break;
        if (output_for(task->group, reshape->in[0])) return task;
    }
    return NULL;
}

static void join_pair(kiln_arena *arena, const kiln_target *target, const kiln_backend *backend,
                      task_list *tasks) {
    kiln_task *last = &tasks->items[tasks->count - 1], *earlier = last - 1;
    kiln_group *pair = NULL;
    if (last->group->anchor->op != KILN_OP_MOMENTS)
        pair = with_gate(arena, earlier->group, last->group);
    else if ((earlier = producer_of(tasks, last->group->anchor)))
        pair = with_moments(arena, earlier->group, last->group);
    if (!pair || !backend->runs_quickly(target, pair)) return;
    earlier->group = pair;
    earlier->origin = kiln_origin_join(arena, earlier->origin, last->origin);
    tasks->count--;
}

/* Layers in one kernel share a type, and none can read its input again in its epilogue. */
static kiln_group *join_chain(kiln_arena *arena, const kiln_group *const *parts, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const kiln_value *x = parts[i]->anchor->in[0];
        if (uses_in(parts[i], x) > 1 || x->dtype != parts[0]->anchor->in[0]->dtype) return NULL;
    }
    return join(arena, parts, count);
}

/* Of the last tasks, each of which reads the one output of the task before. */
static bool join_excitation(kiln_arena *arena, const kiln_target *target,
                            const kiln_backend *backend, task_list *tasks, size_t count) {
    static const kiln_op anchors[] = {KILN_OP_CONV, KILN_OP_REDUCE, KILN_OP_CONV, KILN_OP_CONV};
    if (tasks->count < count) return false;
    kiln_task *first = &tasks->items[tasks->count - count];
    const kiln_group *parts[KILN_COUNT(anchors)];
    for (size_t i = 0; i < count; i++) {
        const kiln_group *part = parts[i] = first[i].group;
        if (!can_be_part(part) || part->anchor->op != anchors[KILN_COUNT(anchors) - count + i] ||
            part->outputs.count != 1 || (i && !output_for(parts[i - 1], part->anchor->in[0])))
            return false;
    }
    kiln_group *whole = join_chain(arena, parts, count);
    if (!whole) return false;
    whole->is_excitation = true;
    whole->anchor = parts[0]->anchor;
    if (!backend->runs_quickly(target, whole)) return false;
    first->group = whole;
    for (size_t i = 1; i < count; i++)
        first->origin = kiln_origin_join(arena, first->origin, first[i].origin);
    tasks->count -= count - 1;
    return true;
}

static void join_expansion(kiln_arena *arena, const kiln_target *target,
                           const kiln_backend *backend, task_list *tasks) {
    enum { MOST_PARTS = 5 };
    kiln_task *last = &tasks->items[tasks->count - 1], *first = last - 1;
    const kiln_group *rest = last->group, *parts[MOST_PARTS] = {first->group, rest};
    if (!can_be_part(first->group) || first->group->anchor->op != KILN_OP_CONV ||
        !(can_be_part(rest) || (rest && rest->is_excitation)) || rest->anchor->op != KILN_OP_CONV ||
        !output_for(first->group, rest->anchor->in[0]))
        return;
    for (size_t i = 0; i < rest->parts.count; i++) parts[1 + i] = rest->parts.items[i];
    kiln_group *whole = join_chain(arena, parts, rest->is_excitation ? 1 + rest->parts.count : 2);
    if (!whole) return;
    whole->fusion = KILN_FUSION_EXPANSION, whole->is_excitation = rest->is_excitation;
    whole->anchor = rest->anchor;
    if (!backend->runs_quickly(target, whole)) return;
    first->group = whole;
    first->origin = kiln_origin_join(arena, first->origin, last->origin);
    tasks->count--;
}

/* A convolution and the pool, or the second convolution, that reads it. */
static kiln_group *with_reader(kiln_arena *arena, const kiln_group *conv,
                               const kiln_group *reader) {
    if (!can_be_part(conv) || !can_be_part(reader) || conv->anchor->op != KILN_OP_CONV) return NULL;
    kiln_op op = reader->anchor->op;
    if ((op != KILN_OP_POOL && op != KILN_OP_CONV) || !output_for(conv, reader->anchor->in[0]))
        return NULL;
    const kiln_group *parts[] = {conv, reader};
    kiln_group *whole = (op == KILN_OP_POOL ? join : join_chain)(arena, parts, 2);
    if (!whole) return NULL;
    whole->fusion = op == KILN_OP_POOL ? KILN_FUSION_POOLED : KILN_FUSION_SEPARABLE;
    whole->anchor = parts[op == KILN_OP_CONV]->anchor;
    return whole;
}

void kiln_join_groups(kiln_arena *arena, const kiln_target *target, const kiln_backend *backend,
                      kiln_schedule *schedule) {
    if (!backend->runs_quickly) return;
    task_list tasks = {0};
    KILN_EACH (task, &schedule->tasks) {
        KILN_PUSH(arena, &tasks, *task);
        if (tasks.count > 1 && can_be_part(task->group) &&
            !join_excitation(arena, target, backend, &tasks, 4) &&
            !join_excitation(arena, target, backend, &tasks, 2))
            join_pair(arena, target, backend, &tasks);
    }
    schedule->tasks = (task_list){0};
    KILN_EACH (task, &tasks) {
        KILN_PUSH(arena, &schedule->tasks, *task);
        if (schedule->tasks.count > 1) join_expansion(arena, target, backend, &schedule->tasks);
    }
    tasks = schedule->tasks;
    schedule->tasks = (task_list){0};
    KILN_EACH (task, &tasks) {
        KILN_PUSH(arena, &schedule->tasks, *task);
        kiln_task whole = *task;
        whole.group = task > tasks.items ? with_reader(arena, task[-1].group, task->group) : NULL;
        if (!whole.group || !backend->runs_quickly(target, whole.group)) continue;
        whole.origin = kiln_origin_join(arena, task[-1].origin, task->origin);
        whole.replaces = 2;
        KILN_PUSH(arena, &schedule->tasks, whole);
    }
}

static bool can_be_link(const kiln_group *group) {
    return (can_be_part(group) || (group && group->fusion == KILN_FUSION_PAIR)) &&
           (group->anchor->op == KILN_OP_CONV || group->anchor->op == KILN_OP_MATMUL);
}

static kiln_group *as_chain(kiln_arena *arena, const kiln_group *first, const kiln_group *second) {
    if (!can_be_link(first) || !can_be_link(second) || first->outputs.count != 1 ||
        !output_for(first, second->anchor->in[0]) || uses_in(second, second->anchor->in[0]) > 1)
        return NULL;
    kiln_group *chain = join(arena, (const kiln_group *[]){first, second}, 2);
    if (chain) chain->fusion = KILN_FUSION_CHAIN, chain->anchor = first->anchor;
    return chain;
}

void kiln_offer_chains(kiln_arena *arena, const kiln_target *target, const kiln_backend *backend,
                       kiln_schedule *schedule) {
    if (!backend->runs_quickly) return;
    task_list tasks = {0};
    const kiln_task *previous = NULL;
    KILN_EACH (task, &schedule->tasks) {
        KILN_PUSH(arena, &tasks, *task);
        if (task->replaces) continue;
        kiln_task whole = *task;
        whole.group = previous ? as_chain(arena, previous->group, task->group) : NULL;
        if (whole.group && backend->runs_quickly(target, whole.group)) {
            whole.origin = kiln_origin_join(arena, previous->origin, task->origin);
            whole.replaces = 2;
            KILN_PUSH(arena, &tasks, whole);
        }
        previous = task;
    }
    schedule->tasks = tasks;
}

static kiln_operand *seen_from(kiln_arena *arena, const kiln_group *whole,
                               const kiln_operand *operands, size_t count) {
    kiln_operand *own = kiln_copy(arena, operands, count, sizeof *operands);
    for (size_t i = 0; i < count; i++) {
        const kiln_operand *found = kiln_group_input(whole, own[i].value);
        if (found || (found = output_for(whole, own[i].value))) own[i] = *found;
    }
    return own;
}

kiln_group kiln_part_within(kiln_arena *arena, const kiln_group *whole, size_t index) {
    kiln_group part = *whole->parts.items[index];
    part.inputs.items = seen_from(arena, whole, part.inputs.items, part.inputs.count);
    part.outputs.items = seen_from(arena, whole, part.outputs.items, part.outputs.count);
    return part;
}

/* The whole may be a copy with buffers of its own, so the parts take their views from it. */
static kiln_operand place_for(kiln_group *known, const kiln_value *value,
                              kiln_program_builder *out) {
    const kiln_operand *found = kiln_group_input(known, value);
    if (found) return *found;
    kiln_dims *dims = kiln_program_of(out)->dims;
    kiln_dim count = kiln_shape_product(dims, &value->shape, 0, value->shape.rank);
    kiln_operand between = {value, kiln_dense_view(dims, value)};
    between.view.buffer =
        kiln_add_workspace(out, kiln_dim_times(count, (int64_t)kiln_dtype_size(value->dtype)));
    KILN_PUSH(kiln_scratch(), &known->inputs, between);
    return between;
}

bool kiln_make_plain_joined(const kiln_target *target, const kiln_backend *backend,
                            const kiln_group *whole, kiln_program_builder *out) {
    kiln_arena *arena = kiln_scratch();
    kiln_group known = {0};
    KILN_EACH (input, &whole->inputs) KILN_PUSH(arena, &known.inputs, *input);
    KILN_EACH (output, &whole->outputs) KILN_PUSH(arena, &known.inputs, *output);
    KILN_EACH (each, &whole->parts) {
        kiln_group part = **each;
        part.inputs = part.outputs = (__typeof__(part.inputs)){0};
        KILN_EACH (input, &(*each)->inputs)
            KILN_PUSH(arena, &part.inputs, place_for(&known, input->value, out));
        KILN_EACH (output, &(*each)->outputs)
            KILN_PUSH(arena, &part.outputs, place_for(&known, output->value, out));
        if (!backend->make(target, &part, KILN_PLAIN_TACTIC, out)) return false;
    }
    return true;
}
