/* The last pass. A result that updates an operand was scheduled as a copy of it, followed by a
 * kernel that changes the copy. Where nothing reads the original afterwards, the two become one
 * buffer and the copy goes. So do a state's input and output. */
#include "base/dtype.h"
#include "schedule/emission.h"

bool kiln_works_in_place(const scheduler *s, const kiln_node *anchor) {
    if (anchor->op != KILN_OP_SCATTER) return anchor->op == KILN_OP_PAGED_ATTENTION;
    const kiln_value *base = facts_of(s, anchor->in[0])->base;
    const job *maker = facts_of(s, base)->member_of;
    KILN_EACH (state, &s->graph->states)
        if (s->graph->body.params.items[state->input] == base) return true;
    return maker && maker->draft.is_in_place;
}

/* The tasks that touch a buffer. */
typedef struct {
    size_t first, last; /* `first` is the count of tasks if there are none */
} span;

static bool lists(const kiln_operand *operands, size_t count, const kiln_buffer *buffer) {
    for (size_t i = 0; i < count; i++)
        if (operands[i].view.buffer == buffer) return true;
    return false;
}

static bool writes(const kiln_task *task, const kiln_buffer *buffer) {
    return task->group && lists(task->group->outputs.items, task->group->outputs.count, buffer);
}

static bool touches(const kiln_task *task, const kiln_buffer *buffer) {
    if (!task->group)
        return task->kind == KILN_TASK_STEP && kiln_step_buffer(&task->step) == buffer;
    return writes(task, buffer) ||
           lists(task->group->inputs.items, task->group->inputs.count, buffer);
}

static span span_of(const scheduler *s, const kiln_buffer *buffer) {
    span found = {s->out->tasks.count, 0};
    for (size_t i = 0; i < s->out->tasks.count; i++) {
        if (!touches(&s->out->tasks.items[i], buffer)) continue;
        if (i < found.first) found.first = i;
        found.last = i;
    }
    return found;
}

static void rename_buffer(scheduler *s, const kiln_buffer *old, kiln_buffer *buffer) {
    KILN_EACH (task, &s->out->tasks) {
        if (!task->group) {
            kiln_step *step = &task->step;
            if (touches(task, old))
                (step->kind == KILN_STEP_READ ? &step->read.from : &step->reserve.at)->buffer =
                    buffer;
            continue;
        }
        KILN_EACH (input, &task->group->inputs)
            if (input->view.buffer == old) input->view.buffer = buffer;
        KILN_EACH (output, &task->group->outputs)
            if (output->view.buffer == old) output->view.buffer = buffer;
    }
}

static void merge(scheduler *s, const kiln_buffer *gone, kiln_buffer *kept) {
    rename_buffer(s, gone, kept);
    KILN_EACH (task, &s->out->tasks)
        if (writes(task, kept)) task->group->overwrites = true;
}

static void remove_task(scheduler *s, size_t index) {
    kiln_task *task = &s->out->tasks.items[index];
    memmove(task, task + 1, (--s->out->tasks.count - index) * sizeof *task);
}

static bool is_plain_copy(const kiln_task *task) {
    const kiln_group *group = task->group;
    if (!group || task->depth || group->nodes.count != 1 || group->outputs.count != 1) return false;
    const kiln_node *node = group->nodes.items[0];
    if (node->op != KILN_OP_CAST || node->in[0]->dtype != node->out[0]->dtype) return false;
    kiln_view from = group->inputs.items[0].view;
    if (!from.buffer) return false;
    from.buffer = group->outputs.items[0].view.buffer;
    return kiln_view_equal(&from, &group->outputs.items[0].view, node->in[0]->shape.rank);
}

static const kiln_state *state_in(const scheduler *s, const kiln_buffer *buffer) {
    const kiln_state *state =
        buffer->kind == KILN_BUFFER_INPUT ? kiln_state_of_input(s->graph, buffer->port) : NULL;
    return state && state->kind != KILN_STATE_REPLACED ? state : NULL;
}

/* Whether the buffer is the scheduler's to write, and holds the operand alone. */
static bool is_private(scheduler *s, const kiln_operand *operand) {
    const kiln_buffer *buffer = operand->view.buffer;
    kiln_view dense = kiln_dense_view(s->graph->dims, operand->value);
    kiln_give_buffer(s, operand->value, &dense);
    if (buffer->kind == KILN_BUFFER_ARENA) return buffer->bytes == dense.buffer->bytes;
    const kiln_shape *shape = &operand->value->shape;
    return (state_in(s, buffer) || buffer->kind == KILN_BUFFER_OUTPUT) &&
           buffer->bytes ==
               kiln_dim_times(kiln_shape_product(s->graph->dims, shape, 0, shape->rank),
                              (int64_t)kiln_dtype_size(operand->value->dtype));
}

static bool is_state(const scheduler *s, const kiln_buffer *input, const kiln_buffer *output) {
    const kiln_state *state = state_in(s, input);
    return state && s->out->outputs.items[state->output] == output;
}

static bool is_updated(const scheduler *s, const kiln_buffer *buffer) {
    KILN_EACH (task, &s->out->tasks)
        if (writes(task, buffer) && task->group->is_in_place) return true;
    return false;
}

static bool coalesce(scheduler *s, size_t index) {
    if (!is_plain_copy(&s->out->tasks.items[index])) return false;
    const kiln_group *copy = s->out->tasks.items[index].group;
    const kiln_operand *from = copy->inputs.items, *to = copy->outputs.items;
    kiln_buffer *source = from->view.buffer, *target = to->view.buffer;
    bool is_pair = is_state(s, source, target);
    if (!is_pair && (source->kind == KILN_BUFFER_OUTPUT || !is_updated(s, target) ||
                     (source->kind == KILN_BUFFER_INPUT && target->kind != KILN_BUFFER_ARENA)))
        return false;
    if (!is_private(s, from) || !is_private(s, to) || span_of(s, source).last != index ||
        span_of(s, target).first != index)
        return false;
    remove_task(s, index);
    if (target->kind == KILN_BUFFER_OUTPUT)
        merge(s, source, target);
    else
        merge(s, target, source);
    return true;
}

static bool is_written(const scheduler *s, const kiln_buffer *buffer) {
    KILN_EACH (task, &s->out->tasks)
        if (writes(task, buffer)) return true;
    return false;
}

/* A run finds the state in the output's memory. If that is written while the old value is still
 * wanted, the run begins by setting the old value aside. */
static void join_ports(scheduler *s, const kiln_state *state) {
    kiln_buffer *input = s->out->inputs.items[state->input],
                *output = s->out->outputs.items[state->output];
    span old = span_of(s, input), next = span_of(s, output);
    if (old.first == s->out->tasks.count) return;
    if (old.last < next.first) {
        merge(s, input, output);
        return;
    }
    const kiln_value *value = s->graph->body.params.items[state->input];
    kiln_operand from = {value, storage_of(s, value)->view};
    kiln_view aside = from.view;
    kiln_give_buffer(s, value, &aside);
    from.view.buffer = output;
    bool is_rewritten = is_written(s, input);
    rename_buffer(s, input, aside.buffer);
    KILN_EACH (task, &s->out->tasks)
        if (writes(task, output) || (is_rewritten && writes(task, aside.buffer)))
            task->group->overwrites = true;
    size_t count = s->out->tasks.count;
    kiln_emit_move(s, &from, &aside, (kiln_origin){0});
    if (s->out->tasks.count == count) return;
    kiln_task *tasks = s->out->tasks.items, move = tasks[count];
    memmove(tasks + 1, tasks, count * sizeof *tasks);
    tasks[0] = move;
}

void kiln_share_buffers(scheduler *s) {
    bool has_updates = s->graph->states.count;
    KILN_EACH (task, &s->out->tasks) has_updates |= task->group && task->group->is_in_place;
    for (size_t i = 0; has_updates && i < s->out->tasks.count;) i += !coalesce(s, i);
    KILN_EACH (state, &s->graph->states)
        if (state->kind != KILN_STATE_REPLACED) join_ports(s, state);
}
