/* Groups with no anchor. The outputs' axes, in memory order, are cut into rows and columns, and a
 * thread covers a small tile of them. Usually all axes are columns. Where an input runs along
 * another axis, that axis ends the rows: the thread then loads along rows and stores along columns,
 * transposing in registers. */
#include "base/numbers.h"
#include "cuda/emit/emit.h"
#include "schedule/limits.h"

#include <math.h>

enum { MOST_STATEMENTS = 2048, SHORT_AXIS = 8 };

typedef struct {
    int row_axes, row_lanes, lanes;
    int spaced; /* lanes lie a block apart, for operands that allow no wide access */
    int block;
} loops_plan;

static const kiln_tactic_form form = {
    "loops",
    {KILN_NUMBER(" row_axes=", loops_plan, row_axes, 0, KILN_MAX_RANK),
     KILN_NUMBER(" row_lanes=", loops_plan, row_lanes, 1, 16),
     KILN_NUMBER(" lanes=", loops_plan, lanes, 1, 16),
     KILN_NUMBER(" spaced=", loops_plan, spaced, 0, 1),
     KILN_NUMBER(" block=", loops_plan, block, 128, 512)}};

static kiln_walk walk_of(const kiln_group *group, const loops_plan *plan) {
    int order[KILN_MAX_RANK];
    kiln_output_order(group, order);
    kiln_walk walk = {&group->outputs.items[0].value->shape};
    kiln_walk_add(&walk, order, plan->row_axes, plan->row_lanes);
    kiln_walk_add(&walk, order + plan->row_axes, walk.shape->rank - plan->row_axes, plan->lanes);
    walk.coordinate[1].spacing = plan->spaced ? plan->block : 0;
    return walk;
}

/* Long groups get fewer lanes, to keep compiling quick. */
static int most_lanes(const kiln_group *group, int most) {
    while (most > 1 && (size_t)most * group->nodes.count > MOST_STATEMENTS) most /= 2;
    return most;
}

static int dividing_lanes(kiln_dim size, int most) {
    while (most > 1 && !kiln_dim_is_multiple_of(size, most)) most /= 2;
    return most;
}

/* Columns are counted in 32 bits, so the outer axes of a long tensor are rows. */
static int fewest_row_axes(const kiln_group *group) {
    loops_plan plan = {0, 1, 1};
    if (!kiln_operand_is_long(group, &group->outputs.items[0])) return 0;
    for (; plan.row_axes + 1 < group->outputs.items[0].value->shape.rank; plan.row_axes++) {
        kiln_walk walk = walk_of(group, &plan);
        if (kiln_dim_highest(kiln_walk_size(group, &walk, 1)) <= INT32_MAX) break;
    }
    return plan.row_axes;
}

static loops_plan flat_plan(const kiln_target *target, const kiln_group *group, double elements) {
    loops_plan plan = {fewest_row_axes(group), 1, 1, 0};
    kiln_walk walk = walk_of(group, &plan);
    kiln_choose_lanes(target, group, NULL, &walk, 1, most_lanes(group, 16));
    plan.lanes = walk.coordinate[1].lanes;
    if (plan.lanes == 1 && !plan.row_axes && elements > 2048.0 * target->multiprocessors)
        plan = (loops_plan){0, 1, most_lanes(group, 4), 1};
    return plan;
}

/* A short axis, such as an image's three colours, is covered whole. */
static int whole_if_short(kiln_dim size) {
    bool is_short = kiln_dim_is_constant(size) && kiln_dim_usual(size) < SHORT_AXIS;
    return is_short ? (int)kiln_max(kiln_dim_usual(size), 1) : 1;
}

static bool tiled_plan(const kiln_target *target, const kiln_group *group, int side,
                       loops_plan *plan) {
    const kiln_shape *shape = &group->outputs.items[0].value->shape;
    if (shape->rank < 2 || most_lanes(group, side * side) < side * side) return false;
    int order[KILN_MAX_RANK];
    kiln_output_order(group, order);
    int crossing = kiln_crossing_axis(target, group, order[shape->rank - 1]);
    if (crossing < 0) return false;

    *plan = (loops_plan){1, whole_if_short(shape->dim[crossing]), 1, 0};
    while (order[plan->row_axes - 1] != crossing) plan->row_axes++;
    kiln_walk walk = walk_of(group, plan);
    walk.coordinate[1].lanes = whole_if_short(kiln_walk_size(group, &walk, 1));
    for (int i = 1; i >= 0; i--)
        if (walk.coordinate[i].lanes == 1)
            kiln_choose_lanes(target, group, NULL, &walk, i,
                              dividing_lanes(kiln_walk_size(group, &walk, i), side));
    plan->row_lanes = walk.coordinate[0].lanes;
    plan->lanes = walk.coordinate[1].lanes;
    return true;
}

/* Small tensors are bound by the work of one thread, and large ones by memory. */
static void offer(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                  loops_plan plan, double waste, kiln_arena *arena, kiln_offers *offers) {
    int lanes = plan.row_lanes * plan.lanes;
    plan.block =
        kiln_block_for(target, kiln_elements_at(group->outputs.items[0].value, symbols) / lanes);
    if (lanes > 8) plan.block = (int)kiln_min(plan.block, lanes > 16 ? 128 : 256);
    kiln_tactic tactic = kiln_tactic_of(&form, &plan);
    KILN_EACH (earlier, offers)
        if (kiln_tactic_equal(earlier->tactic, tactic)) return;
    double thread_us = 0.002 * lanes * (double)group->nodes.count;
    double memory_us = waste * kiln_group_traffic(group, symbols) / target->costs.bytes_per_us;
    KILN_PUSH(arena, offers, (kiln_offer){tactic, target->costs.launch_us + thread_us + memory_us});
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    if (group->anchor) return;
    double elements = kiln_elements_at(group->outputs.items[0].value, symbols);
    loops_plan plan;
    bool crosses = false;
    for (int side = 8; side >= 4; side /= 2) {
        if (!tiled_plan(target, group, side, &plan)) continue;
        offer(target, group, symbols, plan, 1 + 1 / sqrt(plan.row_lanes * plan.lanes), arena,
              offers);
        crosses = true;
    }
    plan = flat_plan(target, group, elements);
    if (plan.lanes > 1) offer(target, group, symbols, plan, crosses ? 3 : 1, arena, offers);
    double memory_us = kiln_group_traffic(group, symbols) / target->costs.bytes_per_us;
    kiln_offer_plain(target, group, symbols, 1, memory_us * (crosses ? 5 : 1.5), arena, offers);
}

/* The threads of a warp along columns: it touches whole sectors in both directions. */
static int block_width(const kiln_group *group, const loops_plan *plan, kiln_dim column_tiles) {
    if (!plan->row_axes) return plan->block;
    int width = plan->lanes == 1 && plan->row_lanes > 1   ? 16
                : plan->row_lanes == 1 && plan->lanes > 1 ? 4
                                                          : 8;
    if (plan->row_lanes > 1 && plan->row_lanes < 4) width = 32;
    if (plan->row_lanes == 1 && plan->row_axes == fewest_row_axes(group)) width = 128;
    while (width > 1 && width / 2 >= kiln_dim_highest(column_tiles)) width /= 2;
    return width;
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    if (group->anchor) return false;
    loops_plan plan = {
        fewest_row_axes(group), 1, 1, 0,
        kiln_block_for(target, kiln_elements_at(group->outputs.items[0].value, NULL))};
    if (!kiln_is_plain(tactic) && !kiln_tactic_read(tactic, &form, &plan)) return false;
    if (plan.row_axes > group->outputs.items[0].value->shape.rank ||
        plan.row_lanes * plan.lanes > KILN_MAX_LANES || (plan.spaced && plan.row_axes) ||
        plan.block % 128)
        return false;

    kiln_walk walk = walk_of(group, &plan);
    kiln_dim rows = kiln_walk_size(group, &walk, 0), columns = kiln_walk_size(group, &walk, 1);
    int width = block_width(group, &plan, kiln_dim_ceil_div(columns, plan.lanes));
    kiln_dim blocks_across = kiln_dim_ceil_div(columns, (int64_t)width * plan.lanes);
    kiln_dim blocks_down = kiln_dim_ceil_div(rows, (int64_t)plan.block / width * plan.row_lanes);

    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    kiln_define_size(kernel, "ROWS", rows);
    kiln_define_size(kernel, "COLUMNS", columns);
    kiln_define_size(kernel, "BLOCKS_ACROSS", blocks_across);
    kiln_define(kernel, "FLAT", !plan.row_axes);
    kiln_define(kernel, "ROW_LANES", plan.row_lanes);
    kiln_define(kernel, "LANES", plan.lanes);
    kiln_define(kernel, "SPACED", plan.spaced);
    kiln_define(kernel, "WIDTH", width);
    kiln_define(kernel, "BLOCK", plan.block);
    kiln_emit_nest(kernel, "nest", &walk);
    kernel->launch.block = plan.block;
    kernel->launch.grid[0] = kiln_dim_mul(blocks_across, blocks_down);
    kiln_kernel_finish(kernel, "loops.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_loops = {&form, list, make};
