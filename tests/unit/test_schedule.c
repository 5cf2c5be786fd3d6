#include "cpu/device.h"
#include "expect.h"
#include "graph/build.h"
#include "schedule/schedule.h"

static kiln_layout rows_by_columns(const kiln_target *target, const kiln_node *anchor,
                                   int operand) {
    (void)target;
    (void)anchor;
    return (kiln_layout){KILN_LAYOUT_DENSE, .order = {operand == 1, operand != 1}};
}

static void an_operand_in_two_layouts_leaves_the_graph_as_it_was(void) {
    kiln_graph *graph = kiln_graph_create(kiln_scratch());
    kiln_builder b = {graph, &graph->body};
    kiln_shape shape = kiln_shape_of_ints(&b, 2, (const int64_t[]){8, 8});
    kiln_value *x = kiln_parameter(&b, KILN_FLOAT32, &shape), *square = kiln_matmul(&b, x, x);
    KILN_PUSH(graph->arena, &graph->body.results, kiln_unary(&b, KILN_RELU, square));
    kiln_graph_prune(graph);
    uint32_t value_count = graph->value_count, node_count = graph->node_count;

    kiln_backend backend = kiln_cpu_backend;
    backend.layout = rows_by_columns;
    const kiln_target *target = kiln_cpu_open(kiln_scratch(), 1)->target;
    const kiln_schedule *schedule = kiln_schedule_graph(kiln_scratch(), graph, target, &backend);
    EXPECT(square->producer->in[0] == x && square->producer->in[1] == x);
    EXPECT(graph->value_count == value_count && graph->node_count == node_count);

    EXPECT(schedule->tasks.count == 2);
    const kiln_group *group = schedule->tasks.items[1].group;
    const kiln_node *anchor = group->anchor, *relu = group->outputs.items[0].value->producer;
    EXPECT(kiln_dim_is(kiln_group_input(group, anchor->in[0])->view.stride[1], 1));
    EXPECT(kiln_dim_is(kiln_group_input(group, anchor->in[1])->view.stride[0], 1));
    EXPECT(group->nodes.items[0] == anchor && group->nodes.items[1] == relu);
    EXPECT(relu->in[0]->producer == anchor);
}

int main(void) { return RUN(an_operand_in_two_layouts_leaves_the_graph_as_it_was); }
