/* Matmul and convolution on sm_90's warpgroup products and TMA. */
#include "cuda/emit/family.h"
#include "cuda/product/moments.h"
#include "cuda/product/wgmma_tiling.h"

/* A map over an operand as rows, or as pixels, of channels. The caller completes the box. */
static kiln_tensor_map map_over(const kiln_product *product, const kiln_operand *operand,
                                bool as_pixels, int box_bytes) {
    const kiln_shape *shape = &operand->value->shape;
    int element_bytes = (int)kiln_dtype_size(operand->value->dtype);
    kiln_tensor_map map = {
        .dtype = operand->value->dtype,
        .rank = as_pixels ? shape->rank : 2,
        .swizzle_bytes = box_bytes,
        .size = {shape->dim[product->column_axis], product->rows},
        .stride_bytes = {NULL, kiln_dim_times(kiln_product_pitch(product, operand), element_bytes)},
        .box = {box_bytes / element_bytes, 1, 1, 1, 1},
        .element_stride = {1, 1, 1, 1, 1},
    };
    if (!as_pixels) return map;
    for (int i = 1; i < map.rank; i++)
        map.size[i] = shape->dim[i + 1 < map.rank ? map.rank - i : 0];
    for (int i = 2; i < map.rank; i++)
        map.stride_bytes[i] = kiln_dim_mul(map.stride_bytes[i - 1], map.size[i - 1]);
    return map;
}

void kiln_wgmma_define_input(kiln_kernel *kernel, const kiln_wgmma_problem *problem,
                             const kiln_wgmma_tiling *t) {
    const kiln_product *product = &problem->product;
    const kiln_operand *input = problem->scaling.source;
    kiln_tensor_map map = map_over(product, input, t->feed != KILN_FEED_ROWS, problem->step_bytes);
    map.round_to_tf32 = product->tf32;
    map.im2col = t->feed == KILN_FEED_IM2COL;
    map.box[1] = t->patch ? t->patch_x : t->tile_m;
    if (t->patch) map.box[2] = t->patch_y;
    for (int i = 0; i < map.rank - 2 && map.im2col; i++) {
        const kiln_window *window = &product->anchor->attrs.conv.window;
        int axis = window->rank - 1 - i;
        kiln_dim lower = kiln_dim_times(window->pad[axis], -1);
        kiln_dim reach = kiln_dim_times(kiln_dim_plus(window->out[axis], -1), window->stride[axis]);
        map.element_stride[1 + i] = (int)window->stride[axis];
        map.lower_corner[i] = lower;
        map.upper_corner[i] =
            kiln_dim_sub(kiln_dim_plus(kiln_dim_add(lower, reach), 1), map.size[1 + i]);
    }
    kiln_define_map(kernel, "INPUT_MAP", kiln_operand_address(kernel, input), &map);
    kiln_scaling_emit(kernel, product, &problem->scaling, t->tile_m, problem->step_bytes);
}

/* As [channel block][tap][filter][step], so that a tile of one step is contiguous. */
static void define_weights_in_steps(kiln_kernel *kernel, const char *name,
                                    const kiln_wgmma_problem *problem, const kiln_product *product,
                                    int box_filters) {
    int64_t block = problem->step_bytes / product->element_bytes;
    int64_t filters = kiln_dim_usual(product->filters);
    int64_t rows = problem->channel_blocks * product->taps * filters;
    kiln_weight_layout layout = {.elements = rows * block,
                                 .filter_stride = block,
                                 .tap_stride = filters * block,
                                 .block = block,
                                 .block_stride = product->taps * filters * block,
                                 .run = kiln_wgmma_run(problem)};
    kiln_view view = kiln_product_pack(kernel, product, &layout);
    kiln_dims *dims = kiln_dims_of(product->rows);
    kiln_tensor_map map = {
        .dtype = product->type,
        .rank = 2,
        .swizzle_bytes = problem->step_bytes,
        .size = {kiln_dim_constant(dims, block), kiln_dim_constant(dims, rows)},
        .stride_bytes = {NULL, kiln_dim_constant(dims, problem->step_bytes)},
        .box = {(int)block, box_filters},
        .element_stride = {1, 1},
    };
    kiln_define_map(kernel, name, (kiln_address){view.buffer, view.offset}, &map);
}

/* As [filter][tap][channel]. TMA gives zeros past the end of a tap. */
static void define_weights_in_rows(kiln_kernel *kernel, const char *name,
                                   const kiln_wgmma_problem *problem, const kiln_product *product,
                                   int box_filters) {
    kiln_weight_layout rows = kiln_product_shared_rows(problem->target, &problem->product);
    kiln_view view = kiln_product_pack(kernel, product, &rows);
    kiln_dims *dims = kiln_dims_of(product->rows);
    kiln_tensor_map map = {
        .dtype = product->type,
        .rank = 3,
        .swizzle_bytes = problem->step_bytes,
        .size = {kiln_dim_constant(dims, rows.tap_stride), kiln_dim_constant(dims, product->taps),
                 product->filters},
        .stride_bytes = {NULL, kiln_dim_constant(dims, rows.tap_stride * product->element_bytes),
                         kiln_dim_constant(dims, rows.filter_stride * product->element_bytes)},
        .box = {problem->step_bytes / product->element_bytes, 1, box_filters},
        .element_stride = {1, 1, 1},
    };
    kiln_define_map(kernel, name, (kiln_address){view.buffer, view.offset}, &map);
}

static void define_weights(kiln_kernel *kernel, const kiln_wgmma_problem *problem,
                           const kiln_wgmma_tiling *t) {
    const kiln_group *group = kernel->group;
    int box_filters = t->paired || group->sibling ? t->sum_columns / 2 : t->tile_n;
    kiln_define(kernel, "WEIGHTS_IN_ROWS", group->shares_weights);
    kiln_define(kernel, "GATED", group->sibling != NULL);
    (group->shares_weights ? define_weights_in_rows : define_weights_in_steps)(
        kernel, "WEIGHT_MAP", problem, &problem->product, box_filters);
    if (group->sibling)
        (group->shares_weights ? define_weights_in_rows : define_weights_in_steps)(
            kernel, "GATE_MAP", problem, &problem->gate, box_filters);
    else
        kiln_define_text(kernel, "GATE_MAP", "WEIGHT_MAP");
}

/* Over the columns and three axes of rows, each with a stride of its own. */
static kiln_tensor_map strided_map(const kiln_product *product, const kiln_operand *operand,
                                   int box_bytes) {
    int element_bytes = (int)kiln_dtype_size(operand->value->dtype);
    kiln_dim one = product->batches;
    kiln_tensor_map map = {.dtype = operand->value->dtype,
                           .rank = 4,
                           .swizzle_bytes = box_bytes,
                           .size = {product->filters},
                           .box = {box_bytes / element_bytes, 1, 1, 1},
                           .element_stride = {1, 1, 1, 1}};
    for (int i = 1; i < map.rank; i++) {
        int axis = i <= product->row_rank ? product->row_axes[product->row_rank - i] : -1;
        map.size[i] = axis < 0 ? one : operand->value->shape.dim[axis];
        map.stride_bytes[i] = kiln_dim_is(map.size[i], 1)
                                  ? kiln_dim_times(one, 16)
                                  : kiln_dim_times(operand->view.stride[axis], element_bytes);
    }
    return map;
}

static void define_slab_map(kiln_kernel *kernel, const char *name, const kiln_product *product,
                            const kiln_wgmma_tiling *t, const kiln_operand *operand) {
    kiln_tensor_map map;
    if (kiln_product_pitch(product, operand)) {
        map = map_over(product, operand, t->patch, t->slab_bytes);
        if (t->patch) map.rank = 4, map.size[3] = product->images;
    } else {
        map = strided_map(product, operand, t->slab_bytes);
        kiln_define_size(kernel, "RESULT_X", map.size[1]);
        kiln_define_size(kernel, "RESULT_Y", map.size[2]);
    }
    map.box[1] = t->patch && t->tile_x < KILN_SLAB_ROWS ? t->tile_x : KILN_SLAB_ROWS;
    map.box[2] = KILN_SLAB_ROWS / map.box[1];
    kiln_define_map(kernel, name, kiln_operand_address(kernel, operand), &map);
}

/* Its first rows follow its last again, so that a slab may begin at any row. */
static void define_repeating_residual(kiln_kernel *kernel, const kiln_wgmma_problem *problem,
                                      int box_bytes) {
    const kiln_operand *residual = problem->staged.residual;
    kiln_dtype type = residual->value->dtype;
    int64_t period = problem->staged.residual_period,
            filters = kiln_dim_usual(problem->product.filters);
    int bytes = problem->staged.result_bytes;
    kiln_pack packs[2];
    for (int i = 0; i < 2; i++)
        packs[i] = (kiln_pack){.source = residual->view.constant,
                               .from_type = type,
                               .to_type = type,
                               .rank = 2,
                               .from_offset = kiln_dim_usual(residual->view.offset),
                               .to_offset = i * period * filters,
                               .size = {i ? KILN_SLAB_ROWS : period, filters},
                               .from_stride = {kiln_dim_usual(residual->view.stride[1]),
                                               kiln_dim_usual(residual->view.stride[2])},
                               .to_stride = {filters, 1}};
    int64_t rows = period + KILN_SLAB_ROWS;
    kiln_dims *dims = kiln_dims_of(problem->product.rows);
    kiln_tensor_map map = {.dtype = type,
                           .rank = 2,
                           .swizzle_bytes = box_bytes,
                           .size = {problem->product.filters, kiln_dim_constant(dims, rows)},
                           .stride_bytes = {NULL, kiln_dim_constant(dims, filters * bytes)},
                           .box = {box_bytes / bytes, KILN_SLAB_ROWS},
                           .element_stride = {1, 1}};
    kiln_buffer *buffer = kiln_add_weights(kernel->out, rows * filters * bytes, packs, 2);
    kiln_define_map(kernel, "RESIDUAL_MAP", (kiln_address){buffer, kiln_dim_constant(dims, 0)},
                    &map);
}

void kiln_wgmma_define_epilogue(kiln_kernel *kernel, const kiln_wgmma_problem *problem,
                                const kiln_wgmma_tiling *t, int lanes) {
    const kiln_staged_epilogue *staged = &problem->staged;
    kiln_define(kernel, "STAGED", problem->is_staged);
    kiln_define(kernel, "HAS_RESIDUAL", staged->residual != NULL);
    kiln_define(kernel, "SPARE_SETS", t->spare_sets);
    kiln_define(kernel, "COLUMN_HOME", t->column_home);
    kiln_define(kernel, "STRIDED_RESULT", staged->is_strided);
    if (!staged->is_strided) kiln_append(&kernel->code, "enum { RESULT_X = 1, RESULT_Y = 1 };\n");
    if (!staged->statistic) kiln_define(kernel, "STATISTIC_RUNS", 0);
    kiln_define(kernel, "MEASURES", staged->measures);
    kiln_define(kernel, "MOMENT_COLUMNS", staged->moment_columns ? staged->moment_columns : 8);
    if (!problem->is_staged) {
        kiln_walk walk = kiln_product_result_walk(&problem->product, lanes);
        kiln_emit_writer_over(kernel, "write", problem->product.anchor->out[0], &walk);
        return;
    }
    kiln_define(kernel, "RESULT_STAYS", staged->stays);
    if (staged->stays)
        kiln_define_text(kernel, "RESULT_MAP", "WEIGHT_MAP");
    else
        define_slab_map(kernel, "RESULT_MAP", &problem->product, t, staged->result);
    kiln_define(kernel, "RESIDUAL_PERIOD", staged->residual_period);
    if (staged->residual_period)
        define_repeating_residual(kernel, problem, t->slab_bytes);
    else if (staged->residual)
        define_slab_map(kernel, "RESIDUAL_MAP", &problem->product, t, staged->residual);
    else
        kiln_define_text(kernel, "RESIDUAL_MAP", "RESULT_MAP");
    kiln_staged_epilogue_emit(kernel, &problem->product, staged);
}

static void define_tiling(kiln_kernel *kernel, const kiln_wgmma_tiling *t) {
    const kiln_constant_macro macros[] = {
        {"FEED", t->feed},
        {"TILE_N", t->tile_n},
        {"ROW_BLOCKS", t->row_blocks},
        {"WARPGROUPS", t->warpgroups},
        {"CONSUMERS", t->consumers},
        {"BLOCKS_PER_SM", t->blocks_per_sm},
        {"THREADS", t->threads},
        {"CONSUMER_REGISTERS", t->consumer_registers},
        {"SPARE_REGISTERS", t->spare_registers},
        {"SPLIT", t->split},
        {"PAIRED", t->paired},
        {"RESIDENT", t->resident},
        {"STEPS", t->steps},
        {"STAGES", t->stages},
        {"TAP_STAGES", t->tap_stages},
        {"SCALERS", t->scalers},
        {"TILE_X", t->tile_x},
        {"PATCH_X", t->patch_x},
        {"INPUT_BOX_BYTES", t->input_box_bytes},
        {"INPUT_STAGE_BYTES", t->input_stage_bytes},
        {"SLAB_COLUMNS", t->slab_columns},
        {"SLAB_BYTES", t->slab_bytes},
        {"STAGING_SLOTS", t->staging_slots},
        {"WEIGHTS_AT", t->weights_at},
        {"STAGING_AT", t->staging_at},
        {"PARTS_AT", t->parts_at},
        {"BARRIERS_AT", t->barriers_at},
    };
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
}

void kiln_wgmma_define_product(kiln_kernel *kernel, const kiln_wgmma_problem *problem,
                               const kiln_wgmma_tiling *t) {
    kiln_product_define(kernel, &problem->product);
    kiln_define(kernel, "STEP_BYTES", problem->step_bytes);
    kiln_define(kernel, "VOLUME", problem->product.is_volume);
    define_tiling(kernel, t);
    kiln_define(kernel, "REPEATS_ROWS",
                !t->patch && problem->staged.measures != KILN_MEASURES_COLUMNS);
    define_weights(kernel, problem, t);
    kiln_product_define_own_group(kernel, &problem->product,
                                  problem->channel_blocks * problem->step_bytes /
                                      problem->product.element_bytes);
    kiln_wgmma_define_epilogue(kernel, problem, t, 2);
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    kiln_wgmma_problem problem;
    kiln_wgmma_tiling t = {0};
    if (!kiln_tactic_read(tactic, &kiln_wgmma_form, &t) ||
        !kiln_wgmma_problem_of(target, group, &problem) || !kiln_wgmma_complete(&problem, &t))
        return false;
    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    kiln_wgmma_define_product(kernel, &problem, &t);
    kiln_define_wgmma(kernel, problem.product.input_type, t.sum_columns);
    kiln_wgmma_define_input(kernel, &problem, &t);
    kiln_define_upcoming_weights(kernel);
    kiln_define_direction(kernel);
    kiln_dim row_tiles = kiln_wgmma_row_tiles(&problem, &t);
    kiln_view of_tiles = {0};
    if (problem.staged.measures == KILN_MEASURES_COLUMNS) {
        of_tiles = kiln_workspace_view(
            out, kiln_dim_times(kiln_dim_mul(row_tiles, problem.product.filters), sizeof(float)));
        kiln_define_pointer(kernel, "MOMENTS", &of_tiles, KILN_FLOAT32);
    }

    kiln_dim tiles = kiln_wgmma_tiles(&problem, &t);
    kiln_dim limit = kiln_dim_constant(kiln_dims_of(tiles), kiln_wgmma_cluster_limit(&problem, &t));
    kernel->launch.cluster = t.paired ? 2 : t.split;
    kernel->launch.grid[0] = kiln_dim_times(kiln_dim_min(tiles, limit), kernel->launch.cluster);
    kernel->launch.block = t.threads;
    kernel->launch.shared_bytes = t.shared_bytes;
    kiln_kernel_finish(kernel, "wgmma.cu");
    if (of_tiles.buffer) kiln_join_moments_of_tiles(target, group, &of_tiles, row_tiles, out);
    return true;
}

const kiln_cuda_family kiln_cuda_wgmma = {&kiln_wgmma_form, kiln_wgmma_list, make};
