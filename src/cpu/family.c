#include "cpu/family.h"

#include "base/numbers.h"

/* Several for each thread, so that a slow one can be helped. */
enum { TASKS_PER_THREAD = 4 };

void kiln_cpu_offer_add(kiln_cpu_survey *survey, kiln_cpu_offer offer) {
    KILN_PUSH(survey->arena, &survey->offers, offer);
}

double kiln_cpu_size_of(const kiln_cpu_survey *survey, kiln_dim size) {
    int64_t value = survey->symbols ? kiln_dim_eval(size, survey->symbols) : kiln_dim_usual(size);
    return (double)kiln_max(value, 1);
}

double kiln_cpu_count_of(const kiln_cpu_survey *survey, const kiln_value *value) {
    double count = 1;
    for (int axis = 0; axis < value->shape.rank; axis++)
        count *= kiln_cpu_size_of(survey, value->shape.dim[axis]);
    return count;
}

const kiln_operand *kiln_cpu_operand(const kiln_group *group, int index) {
    const kiln_value *value = group->anchor->in[index];
    const kiln_operand *operand = kiln_group_input(group, value);
    if (operand || !(kiln_made_by(value, KILN_OP_CAST) || kiln_made_by(value, KILN_OP_PAD)))
        return operand;
    return kiln_group_input(group, value->producer->in[0]);
}

const kiln_node *kiln_cpu_only_reader(const kiln_group *group, const kiln_value *value) {
    KILN_EACH (output, &group->outputs)
        if (output->value == value) return NULL;
    const kiln_node *reader = NULL;
    KILN_EACH (node, &group->nodes)
        for (size_t i = 0; i < (*node)->in_count; i++) {
            if ((*node)->in[i] != value) continue;
            if (reader) return NULL;
            reader = *node;
        }
    return reader;
}

void kiln_cpu_order_ending(int rank, int last, int *order) {
    for (int i = 0; i < rank - 1; i++) order[i] = i < last ? i : i + 1;
    if (rank) order[rank - 1] = last;
}

bool kiln_cpu_is_unit(const kiln_shape *shape, const kiln_view *view, int axis) {
    return kiln_dim_is(view->stride[axis], 1) || kiln_dim_is(shape->dim[axis], 1);
}

int64_t kiln_cpu_task_count(double cycles, int threads) {
    if (threads == 1 || cycles < KILN_CPU_SHARED_CYCLES) return 1;
    double worthwhile = 2 * cycles / KILN_CPU_SHARED_CYCLES;
    int64_t most = (int64_t)threads * TASKS_PER_THREAD;
    if (worthwhile >= (double)most) return most;
    return worthwhile > threads ? (int64_t)worthwhile / threads * threads : (int64_t)worthwhile;
}
