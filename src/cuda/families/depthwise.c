/* Convolution with one filter for each channel. */
#include "base/dtype.h"
#include "base/numbers.h"
#include "cuda/product/product.h"

#include <math.h>

typedef struct {
    int lanes, tile_y, tile_x;
} tiling;

static const kiln_tactic_form form = {"depthwise",
                                      {KILN_NUMBER(" ", tiling, tile_y, 1, 8),
                                       KILN_NUMBER("x", tiling, tile_x, 1, 8),
                                       KILN_NUMBER("x", tiling, lanes, 1, 8)}};

static const tiling tilings[] = {{2, 1, 1}, {2, 1, 2}, {2, 2, 2}, {2, 1, 7}, {2, 2, 4}, {2, 4, 4},
                                 {2, 2, 7}, {2, 4, 7}, {2, 7, 7}, {4, 1, 1}, {4, 1, 2}, {4, 2, 2},
                                 {4, 1, 7}, {4, 2, 4}, {4, 4, 4}, {4, 2, 7}, {8, 1, 1}, {8, 1, 2},
                                 {8, 2, 2}, {8, 1, 4}, {8, 2, 4}};

static bool applies(const kiln_group *group, kiln_product *product) {
    return kiln_product_of(group, product) && product->is_conv &&
           kiln_is_depthwise(group->anchor) && kiln_dtype_is_float(product->type) &&
           kiln_product_pitch(product, product->input);
}

static int64_t span(const kiln_window *window, int axis, int outputs) {
    return kiln_min((outputs - 1) * window->stride[axis] +
                        (window->size[axis] - 1) * window->dilation[axis] + 1,
                    outputs * window->size[axis]);
}

static int64_t inputs_of(const kiln_product *product, const tiling *t) {
    return span(&product->window, 0, t->tile_y) * span(&product->window, 1, t->tile_x);
}

static bool fits(const kiln_product *product, const tiling *t) {
    const kiln_window *w = &product->window;
    int64_t outputs = (int64_t)t->tile_y * t->tile_x;
    int64_t live = (outputs > 1 ? product->taps + outputs : 1) * t->lanes +
                   kiln_min(inputs_of(product, t), 48) * t->lanes * product->element_bytes / 4;
    /* This bounds the unrolled code, which covers the gaps of a dilated window too. */
    int64_t visits = inputs_of(product, t) * outputs * w->dilation[0] * w->dilation[1];
    return t->lanes * product->element_bytes <= 16 && product->groups % t->lanes == 0 &&
           live <= 230 && visits <= 6000;
}

static kiln_dim threads_of(const kiln_product *product, const tiling *t) {
    kiln_dim patches = kiln_dim_mul(kiln_dim_ceil_div(product->window.out[0], t->tile_y),
                                    kiln_dim_ceil_div(product->window.out[1], t->tile_x));
    return kiln_dim_times(kiln_dim_mul(patches, product->images), product->groups / t->lanes);
}

/* Larger blocks where starting them would take longer than running them. */
static int block_size(const kiln_product *product, const tiling *t) {
    int64_t threads = kiln_dim_usual(threads_of(product, t));
    return threads > 1 << 19 && inputs_of(product, t) * t->lanes <= 128 ? 256 : 128;
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    kiln_product product;
    if (!applies(group, &product)) return;
    kiln_product_load load = kiln_product_load_at(target, &product, symbols);
    for (const tiling *t = tilings; t < tilings + KILN_COUNT(tilings); t++) {
        if (!fits(&product, t)) continue;
        double warps = (double)kiln_dim_eval(threads_of(&product, t), symbols) / 32;
        double loads = (double)(inputs_of(&product, t) + product.taps),
               outputs = t->tile_y * t->tile_x;
        double instructions =
            60 + loads * (3 + t->lanes) + outputs * (6 + t->lanes * ((double)product.taps + 6));
        double us = fmax(warps / (4 * target->multiprocessors), 2) * instructions * 1.3 /
                    target->costs.cycles_per_us;
        us = fmax(us, warps * 32 / block_size(&product, t) * target->costs.block_start_us);
        KILN_PUSH(arena, offers,
                  (kiln_offer){kiln_tactic_of(&form, t),
                               target->costs.launch_us + fmax(us, load.memory_us) +
                                   0.3 * fmin(us, load.memory_us),
                               KILN_PACKED_BY_TAP});
    }
}

/* Whether the epilogue's constants are the same for every pixel. */
static bool constants_vary_only_by_channel(const kiln_product *product) {
    KILN_EACH (input, &product->group->inputs)
        for (int i = 0; i < 3 && input->view.constant && input != product->weights; i++)
            if (!kiln_dim_is(input->view.stride[product->row_axes[i]], 0)) return false;
    return true;
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    kiln_product product;
    const tiling *t = KILN_TACTIC_IN(tactic, &form, tilings);
    if (!t || !applies(group, &product)) return false;
    if (!fits(&product, t)) return false;

    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    product.merged = 1;
    product.tf32 = false;
    const kiln_constant_macro macros[] = {{"LANES", t->lanes},
                                          {"TILE_Y", t->tile_y},
                                          {"TILE_X", t->tile_x},
                                          {"THREADS", block_size(&product, t)},
                                          {"PRELOADS", constants_vary_only_by_channel(&product)}};
    kiln_product_define(kernel, &product);
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    kiln_define_operand(kernel, "INPUT", product.input);
    kiln_define_size(kernel, "INPUT_PITCH", kiln_product_pitch(&product, product.input));
    kiln_weight_layout layout = {.elements = product.taps * product.groups,
                                 .filter_stride = 1,
                                 .tap_stride = product.groups,
                                 .block = 1,
                                 .run = 2};
    kiln_view weights = kiln_product_pack(kernel, &product, &layout);
    kiln_define_pointer(kernel, "WEIGHTS", &weights, product.type);

    const kiln_value *result = group->anchor->out[0];
    kiln_walk walk = {.shape = &result->shape};
    for (int axis = 0; axis < 4; axis++)
        kiln_walk_add_range(&walk, axis, axis + 1, axis == 1 ? t->lanes : 1);
    kernel->defers_overflow = true;
    kiln_emit_preloaded_writer(kernel, "write_result", result, &walk, KILN_PRELOAD_WEIGHTS);
    kiln_define_upcoming_weights(kernel);
    kiln_define_direction(kernel);
    kernel->launch.grid[0] = kiln_dim_ceil_div(threads_of(&product, t), block_size(&product, t));
    kernel->launch.block = block_size(&product, t);
    kiln_kernel_finish(kernel, "depthwise.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_depthwise = {&form, list, make};
