/* Kernels count with 32 bits, so a run checks the sizes that could be larger. */
#include "schedule/limits.h"
#include "schedule/scheduler.h"

enum { VOCABULARY = 1 << 15 };

/* Any size with no range could be large, and wider offsets cost a little. So they go to tensors
 * whose ranges ask for them, and to those with an axis as long as a vocabulary. */
static bool may_be_long(const kiln_shape *shape, kiln_dim extent) {
    if (shape->rank < 2 || kiln_dim_highest(extent) <= INT32_MAX) return false;
    bool is_bounded = true;
    for (int axis = 0; axis < shape->rank; axis++) {
        if (kiln_dim_lowest(shape->dim[axis]) >= VOCABULARY) return true;
        is_bounded &= kiln_dim_highest(shape->dim[axis]) < INT32_MAX;
    }
    return is_bounded;
}

static bool takes_long_tensors(const kiln_node *anchor) {
    if (!anchor) return true;
    int last = anchor->in_count ? anchor->in[0]->shape.rank - 1 : -1;
    switch (anchor->op) {
    case KILN_OP_MATMUL:
    case KILN_OP_PACKED_MATMUL: return true;
    case KILN_OP_SOFTMAX: return anchor->attrs.softmax.axis == last;
    case KILN_OP_ARG_REDUCE: return anchor->attrs.arg_reduce.axis == last;
    case KILN_OP_REDUCE: return last >= 0 && anchor->attrs.reduce.axes == 1u << last;
    default: return false;
    }
}

/* A product reaches its factors by offsets of its own. */
static bool is_factor(const kiln_group *group, const kiln_value *value) {
    KILN_EACH (at, &group->nodes) {
        const kiln_node *node = *at;
        bool is_product = node->op == KILN_OP_MATMUL || node->op == KILN_OP_PACKED_MATMUL;
        for (size_t i = 0; is_product && i < node->in_count; i++)
            if (node->in[i] == value) return true;
    }
    return false;
}

bool kiln_operand_is_long(const kiln_group *group, const kiln_operand *operand) {
    return takes_long_tensors(group->anchor) && operand->view.buffer &&
           may_be_long(&operand->value->shape, kiln_view_extent(operand->value, &operand->view)) &&
           !is_factor(group, operand->value);
}

typedef struct {
    scheduler *s;
    kiln_map checked;
    size_t stretch; /* of groups with no host step between them */
} limiter;

static void limit(limiter *l, const kiln_task *task, kiln_dim count) {
    scheduler *s = l->s;
    if (kiln_dim_highest(count) <= INT32_MAX) return;
    if (kiln_dim_is_constant(count))
        kiln_raise(
            KILN_ERROR_UNSUPPORTED,
            "%s: a tensor of %lld elements is over the limit of 2^31 - 1; use a smaller batch",
            kiln_origin_describe(s->arena, task->origin), (long long)kiln_dim_usual(count));
    bool waits_for_the_run = task->depth || kiln_dim_is_late(count);
    uintptr_t key[] = {(uintptr_t)count, waits_for_the_run ? l->stretch : 0};
    void **checked = kiln_map_slot(&l->checked, key, sizeof key);
    if (*checked) return;
    *checked = l;
    kiln_step step = {.kind = KILN_STEP_CHECK, .origin = task->origin};
    step.check =
        (kiln_check_attrs){count, kiln_dim_constant(s->graph->dims, INT32_MAX), KILN_CHECK_AT_MOST,
                           "a tensor must have fewer than 2^31 elements"};
    if (waits_for_the_run)
        KILN_PUSH(s->arena, &s->out->tasks, {KILN_TASK_STEP, task->depth, .step = step});
    else
        KILN_PUSH(s->arena, &s->out->shape_checks, step);
}

static bool is_page_pool(const kiln_group *group, const kiln_operand *operand) {
    return group->anchor && group->anchor->op == KILN_OP_PAGED_ATTENTION &&
           kiln_update_of(group, operand);
}

static kiln_dim count_of(const limiter *l, const kiln_shape *shape) {
    return kiln_shape_product(l->s->graph->dims, shape, 0, shape->rank);
}

static void limit_rows(limiter *l, const kiln_task *task, const kiln_shape *shape) {
    limit(l, task, kiln_shape_product(l->s->graph->dims, shape, 0, shape->rank - 1));
    limit(l, task, shape->dim[shape->rank - 1]);
}

static void limit_operand(limiter *l, const kiln_task *task, const kiln_operand *operand) {
    if (kiln_operand_is_long(task->group, operand))
        limit_rows(l, task, &operand->value->shape);
    else if (!is_page_pool(task->group, operand))
        limit(l, task, kiln_view_extent(operand->value, &operand->view));
}

/* A reshape counts all its elements in one index. */
static void limit_group(limiter *l, const kiln_task *task) {
    const kiln_group *group = task->group;
    KILN_EACH (input, &group->inputs) limit_operand(l, task, input);
    KILN_EACH (output, &group->outputs) limit_operand(l, task, output);
    KILN_EACH (node, &group->nodes) {
        const kiln_shape *shape = &(*node)->out[0]->shape;
        if (takes_long_tensors(group->anchor) && (*node)->op != KILN_OP_RESHAPE &&
            may_be_long(shape, count_of(l, shape)))
            limit_rows(l, task, shape);
        else
            limit(l, task, count_of(l, shape));
    }
}

void kiln_limit_sizes(scheduler *s) {
    limiter l = {s, {.arena = s->arena}, 1};
    __typeof__(s->out->tasks) tasks = s->out->tasks;
    memset(&s->out->tasks, 0, sizeof tasks);
    KILN_EACH (task, &tasks) {
        if (task->group)
            limit_group(&l, task);
        else
            l.stretch++;
        KILN_PUSH(s->arena, &s->out->tasks, *task);
    }
}
