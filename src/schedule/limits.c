/* Kernels count with 32 bits, so a run checks the sizes that could be larger. */
#include "schedule/scheduler.h"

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

static void limit_operand(limiter *l, const kiln_task *task, const kiln_operand *operand) {
    if (!is_page_pool(task->group, operand))
        limit(l, task, kiln_view_extent(operand->value, &operand->view));
}

static void limit_group(limiter *l, const kiln_task *task) {
    KILN_EACH (input, &task->group->inputs) limit_operand(l, task, input);
    KILN_EACH (output, &task->group->outputs) limit_operand(l, task, output);
    KILN_EACH (node, &task->group->nodes) {
        const kiln_shape *shape = &(*node)->out[0]->shape;
        limit(l, task, kiln_shape_product(l->s->graph->dims, shape, 0, shape->rank));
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
