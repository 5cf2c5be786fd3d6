#include "cpu/plain.h"

#include <string.h>

static bool runs_whole(const kiln_device *device, const kiln_node *attention) {
    (void)device, (void)attention;
    return true;
}

static kiln_layout layout(const kiln_device *device, const kiln_node *anchor, int operand) {
    (void)device;
    int rank = (operand < 0 ? anchor->out[0] : anchor->in[operand])->shape.rank;
    kiln_layout wanted = {.need = KILN_LAYOUT_ANY};
    for (int axis = 0; axis < rank; axis++) wanted.order[axis] = axis;
    if ((anchor->op == KILN_OP_CONV || anchor->op == KILN_OP_POOL) && operand < 1) {
        for (int axis = 1; axis < rank - 1; axis++) wanted.order[axis] = axis + 1;
        wanted.order[rank - 1] = 1;
        wanted.prefers = true;
    }
    return wanted;
}

static bool takes_prologue(const kiln_device *device, const kiln_node *anchor, int operand,
                           const kiln_node *producer) {
    (void)device, (void)anchor, (void)operand, (void)producer;
    return false;
}

static bool takes_epilogue(const kiln_device *device, const kiln_group *group,
                           const kiln_node *node) {
    (void)device, (void)node;
    return group->anchor->op == KILN_OP_CONV || group->anchor->op == KILN_OP_MATMUL;
}

static void list(const kiln_device *device, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_tactics *tactics) {
    (void)device, (void)group, (void)symbols;
    KILN_PUSH(arena, tactics, (kiln_tactic){KILN_PLAIN_TACTIC, 1e3});
}

static bool make(const kiln_device *device, const kiln_group *group, const char *tactic,
                 kiln_program_builder *out) {
    (void)device;
    if (strcmp(tactic, KILN_PLAIN_TACTIC) != 0) return false;
    kiln_cpu_make_plain(group, out);
    return true;
}

const kiln_backend kiln_cpu_backend = {.runs_whole = runs_whole,
                                       .layout = layout,
                                       .takes_prologue = takes_prologue,
                                       .takes_epilogue = takes_epilogue,
                                       .list = list,
                                       .make = make};
