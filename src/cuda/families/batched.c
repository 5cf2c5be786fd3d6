/* Matmul of two computed operands, on sm_90's warpgroup products and TMA. */
#include "base/numbers.h"
#include "cuda/product/product.h"

#include <math.h>

enum {
    PANEL = 64,
    PANEL_BYTES = 2 * PANEL * PANEL,
    BATCH_AXES = 3,
    MOST_STAGES = 6,
    BARRIER_BYTES = 128
};

typedef struct {
    const kiln_target *target;
    kiln_product product;
    const kiln_shape *result;
    int row_axis, column_axis;
    const kiln_operand *operands[2];
    int inner_axes[2]; /* along which their memory runs */
} problem;

typedef struct {
    int tile_m, tile_n, blocks_per_sm;
    int stages, stage_bytes;
} tiling;

static const kiln_tactic_form form = {"batched",
                                      {KILN_NUMBER(" ", tiling, tile_m, PANEL, 2 * PANEL),
                                       KILN_NUMBER("x", tiling, tile_n, PANEL, 4 * PANEL),
                                       KILN_NUMBER(" b", tiling, blocks_per_sm, 1, 4)}};

static bool describe(const kiln_target *target, const kiln_group *group, problem *it) {
    const kiln_node *node = group->anchor;
    if (!kiln_target_has(target, KILN_HAS_WGMMA) || !node || node->op != KILN_OP_MATMUL ||
        !kiln_product_of(group, &it->product) || it->product.packs_weights ||
        it->product.element_bytes != 2)
        return false;
    it->target = target;
    it->result = &node->out[0]->shape;
    it->column_axis = it->result->rank - 1, it->row_axis = it->column_axis - 1;
    for (int i = 0; i < 2; i++) {
        const kiln_operand *operand = it->operands[i] = kiln_group_input(group, node->in[i]);
        if (!operand || kiln_dim_is(operand->view.stride[it->row_axis], 0) ||
            kiln_dim_is(operand->view.stride[it->column_axis], 0))
            return false;
        it->inner_axes[i] =
            kiln_fits_tensor_map(operand, it->column_axis) ? it->column_axis : it->row_axis;
        if (!kiln_fits_tensor_map(operand, it->inner_axes[i])) return false;
    }
    return it->row_axis <= BATCH_AXES && kiln_dim_lowest(node->in[1]->shape.dim[it->row_axis]) > 0;
}

static bool complete(const problem *it, tiling *t) {
    if (t->tile_m % PANEL || t->tile_n % PANEL) return false;
    int64_t warps = kiln_ceil_div((int64_t)(t->tile_m / 16 + 1) * t->blocks_per_sm, 4);
    int available =
        (it->target->shared_bytes_per_block + 1024) / t->blocks_per_sm - 1024 - BARRIER_BYTES;
    t->stage_bytes = (t->tile_m + t->tile_n) / PANEL * PANEL_BYTES;
    t->stages = (int)kiln_min(available / t->stage_bytes, MOST_STAGES);
    return t->stages >= 2 && t->tile_n / 2 + 32 <= 512 / warps / 8 * 8;
}

static kiln_dim tiles_of(const problem *it, const tiling *t) {
    const kiln_dim *sizes = it->result->dim;
    return kiln_dim_mul(kiln_shape_product(kiln_dims_of(sizes[0]), it->result, 0, it->row_axis),
                        kiln_dim_mul(kiln_dim_ceil_div(sizes[it->row_axis], t->tile_m),
                                     kiln_dim_ceil_div(sizes[it->column_axis], t->tile_n)));
}

static double estimate_us(const problem *it, const tiling *t, const int64_t *symbols) {
    kiln_product_load load = kiln_product_load_at(it->target, &it->product, symbols);
    const kiln_costs *costs = &it->target->costs;
    double rounds =
        ceil((double)kiln_dim_eval(tiles_of(it, t), symbols) / it->target->multiprocessors);
    double together = fmax(fmin(rounds, t->blocks_per_sm), 1), area = t->tile_m * t->tile_n;
    double step = fmax(fmax(area / 32, t->stage_bytes / costs->tile_bytes_per_cycle),
                       costs->tile_latency / (t->stages * together));
    double products = ceil(load.depth / PANEL) * step;
    double epilogue = 300 + area * (load.epilogue_cycles + 0.04) *
                                (t->tile_m == PANEL ? costs->wgmma_lone_epilogue : 1);
    double us = (rounds * fmax(products, (products + epilogue) / together) +
                 (together > 1 ? epilogue : 0)) /
                costs->cycles_per_us;
    return costs->launch_us + 0.5 + fmax(us, load.memory_us) +
           costs->memory_overlap * fmin(us, load.memory_us);
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    problem it;
    if (!describe(target, group, &it)) return;
    int64_t rows = kiln_dim_eval(it.result->dim[it.row_axis], symbols);
    int64_t columns = kiln_dim_eval(it.result->dim[it.column_axis], symbols);
    for (int m = PANEL; m <= 2 * PANEL && m - PANEL < rows; m += PANEL)
        for (int n = PANEL; n <= 4 * PANEL && n - PANEL < columns; n += PANEL)
            for (int blocks = 1; blocks <= 4; blocks *= 2) {
                tiling t = {m, n, blocks};
                if (complete(&it, &t))
                    KILN_PUSH(
                        arena, offers,
                        (kiln_offer){kiln_tactic_of(&form, &t), estimate_us(&it, &t, symbols)});
            }
}

/* Returns whether the operand lies across its depth. */
static bool define_operand(kiln_kernel *kernel, const problem *it, int index) {
    const char *name = index ? "B" : "A";
    const kiln_operand *operand = it->operands[index];
    int inner = it->inner_axes[index], varies = 0;
    int axes[2 + BATCH_AXES] = {inner, it->row_axis + it->column_axis - inner};
    for (int i = 0; i < BATCH_AXES; i++) {
        int axis = axes[2 + i] = it->row_axis - 1 - i;
        varies |= (axis >= 0 && !kiln_dim_is(operand->view.stride[axis], 0)) << i;
    }
    bool across = inner == (index ? it->column_axis : it->row_axis);
    kiln_define_strided_map(kernel, kiln_format(kernel->arena, "%s_MAP", name), operand, axes,
                            KILN_COUNT(axes), 2 * PANEL, PANEL);
    kiln_define(kernel, kiln_format(kernel->arena, "%s_VARIES", name), varies);
    kiln_define(kernel, kiln_format(kernel->arena, "%s_ACROSS", name), across);
    return across;
}

static void define_problem(kiln_kernel *kernel, const problem *it, const tiling *t) {
    const kiln_node *node = kernel->group->anchor;
    const kiln_dim *sizes = it->result->dim;
    kiln_dim one = kiln_dim_constant(kiln_dims_of(sizes[0]), 1);
    kiln_define_size(kernel, "ROWS", sizes[it->row_axis]);
    kiln_define_size(kernel, "COLUMNS", sizes[it->column_axis]);
    kiln_define_size(kernel, "DEPTH", node->in[0]->shape.dim[it->column_axis]);
    kiln_define_size(kernel, "BATCH_SIZE_0", it->row_axis > 0 ? sizes[it->row_axis - 1] : one);
    kiln_define_size(kernel, "BATCH_SIZE_1", it->row_axis > 1 ? sizes[it->row_axis - 2] : one);
    bool a_across = define_operand(kernel, it, 0), b_across = define_operand(kernel, it, 1);
    kiln_define_transposing_wgmma(kernel, it->product.type, t->tile_n, a_across, b_across);
    kiln_walk walk = {it->result};
    kiln_walk_add_range(&walk, 0, it->row_axis, 1);
    kiln_walk_add(&walk, &it->row_axis, 1, 1);
    kiln_walk_add(&walk, &it->column_axis, 1, 8);
    kiln_emit_writer_over(kernel, "write", node->out[0], &walk);
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    problem it;
    tiling t;
    if (!kiln_tactic_read(tactic, &form, &t) || !describe(target, group, &it) || !complete(&it, &t))
        return false;
    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    kiln_dim tiles = tiles_of(&it, &t);
    int64_t resident = (int64_t)target->multiprocessors * t.blocks_per_sm;
    kernel->launch.grid[0] = kiln_dim_min(tiles, kiln_dim_constant(kiln_dims_of(tiles), resident));
    kernel->launch.block = 2 * t.tile_m + 32;
    kernel->launch.shared_bytes = t.stages * t.stage_bytes + BARRIER_BYTES;
    const kiln_constant_macro macros[] = {
        {"GROUPS", t.tile_m / PANEL},
        {"TILE_N", t.tile_n},
        {"STAGES", t.stages},
        {"BLOCKS_PER_SM", t.blocks_per_sm},
        {"SHARED_BYTES", kernel->launch.shared_bytes},
    };
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    kiln_define_size(kernel, "TILES", tiles);
    define_problem(kernel, &it, &t);
    kiln_define_upcoming_weights(kernel);
    kiln_kernel_finish(kernel, "batched.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_batched = {&form, list, make};
