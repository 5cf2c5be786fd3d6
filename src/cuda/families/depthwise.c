/* Convolution with one filter for each channel, which may begin an excitation. */
#include "cuda/product/depthwise.h"
#include "base/dtype.h"
#include "base/numbers.h"
#include "cuda/emit/family.h"
#include "cuda/product/excitation.h"

#include <math.h>

typedef kiln_depthwise_patch tiling;

static const kiln_tactic_form form = {"depthwise",
                                      {KILN_NUMBER(" ", tiling, tile_y, 1, 8),
                                       KILN_NUMBER("x", tiling, tile_x, 1, 8),
                                       KILN_NUMBER("x", tiling, lanes, 1, 8)}};

static const tiling tilings[] = {{2, 1, 1}, {2, 1, 2}, {2, 2, 2}, {2, 1, 7}, {2, 2, 4}, {2, 4, 4},
                                 {2, 2, 7}, {2, 4, 7}, {2, 7, 7}, {4, 1, 1}, {4, 1, 2}, {4, 2, 2},
                                 {4, 1, 7}, {4, 2, 4}, {4, 4, 4}, {4, 2, 7}, {8, 1, 1}, {8, 1, 2},
                                 {8, 2, 2}, {8, 1, 4}, {8, 2, 4}};

/* An excitation's convolution is its first part, with the views of the whole, which may be a copy.
 */
static const kiln_group *convolution_of(const kiln_group *group) {
    if (!group->is_excitation) return group;
    kiln_group *part = kiln_copy(kiln_scratch(), group->parts.items[0], 1, sizeof *part);
    part->inputs.items = group->inputs.items;
    part->outputs.items = group->outputs.items;
    return part;
}

static bool applies(const kiln_group *group, kiln_product *product) {
    return kiln_product_of(convolution_of(group), product) && product->is_conv &&
           kiln_is_depthwise(group->anchor) && kiln_dtype_is_float(product->type) &&
           kiln_product_pitch(product, product->input);
}

int64_t kiln_depthwise_span(const kiln_window *window, int axis, int outputs) {
    return kiln_min((outputs - 1) * window->stride[axis] +
                        (window->size[axis] - 1) * window->dilation[axis] + 1,
                    outputs * window->size[axis]);
}

static int64_t inputs_of(const kiln_product *product, const tiling *t) {
    return kiln_depthwise_span(&product->window, 0, t->tile_y) *
           kiln_depthwise_span(&product->window, 1, t->tile_x);
}

bool kiln_depthwise_fits(const kiln_product *product, const tiling *t) {
    const kiln_window *w = &product->window;
    int64_t outputs = (int64_t)t->tile_y * t->tile_x;
    int64_t live = (outputs > 1 ? product->taps + outputs : 1) * t->lanes +
                   kiln_min(inputs_of(product, t), 48) * t->lanes * product->element_bytes / 4;
    /* This bounds the unrolled code, which covers the gaps of a dilated window too. */
    int64_t visits = inputs_of(product, t) * outputs * w->dilation[0] * w->dilation[1];
    return t->lanes * product->element_bytes <= 16 && product->groups % t->lanes == 0 &&
           live <= 230 && visits <= 6000;
}

double kiln_depthwise_instructions(const kiln_product *product, const tiling *t) {
    double loads = (double)(inputs_of(product, t) + product->taps), outputs = t->tile_y * t->tile_x;
    return 60 + loads * (3 + t->lanes) + outputs * (6 + t->lanes * ((double)product->taps + 6));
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

/* A block that sums its results has `runs` runs of channels in `patches` patches of one image. */
typedef struct {
    int runs, patches;
    int64_t parts; /* of an image's patches */
    double waste;
} summing_block;

static summing_block summing_block_for(const kiln_product *product, const tiling *t) {
    enum { LARGEST_BLOCK = 256, SECTOR = 32, LINE = 128 };
    int64_t runs = product->groups / t->lanes;
    int64_t patches = kiln_ceil_div(kiln_dim_usual(product->window.out[0]), t->tile_y) *
                      kiln_ceil_div(kiln_dim_usual(product->window.out[1]), t->tile_x);
    summing_block best = {0}, b;
    double least = INFINITY;
    for (b.runs = 1; b.runs <= kiln_min(runs, LARGEST_BLOCK); b.runs++)
        for (b.patches = 1;
             runs % b.runs == 0 && b.patches <= patches && b.runs * b.patches <= LARGEST_BLOCK;
             b.patches++) {
            int64_t threads = (int64_t)b.runs * b.patches, bytes = 2LL * b.runs * t->lanes;
            b.parts = kiln_ceil_div(patches, b.patches);
            b.waste = (double)(b.parts * kiln_round_up(threads, 32)) / (double)(patches * b.runs);
            double scatter =
                b.runs == runs ? 1 : (double)kiln_round_up(bytes, SECTOR) / (double)bytes;
            double cost = b.waste * scatter *
                          (1 + 8.0 / (double)(b.runs == runs ? LINE : kiln_min(bytes, LINE))) *
                          (1 + 0.002 * (double)b.parts) *
                          (1 + 0.04 * fabs(log2((double)threads / 128)));
            if (cost < least) least = cost, best = b;
        }
    return best;
}

bool kiln_depthwise_squeezes(const kiln_target *target, const kiln_group *group) {
    kiln_product product;
    if (group->parts.count != 4 || !kiln_excitation_fits(target, group) ||
        group->outputs.items[0].value != group->parts.items[0]->outputs.items[0].value ||
        !applies(group, &product) || product.element_bytes != 2 ||
        !kiln_depthwise_fits(&product, tilings))
        return false;
    const kiln_group *mean = group->parts.items[1];
    return mean->nodes.count == 1 && mean->anchor->attrs.reduce.combine == KILN_COMBINE_MEAN &&
           mean->anchor->attrs.reduce.axes == 3u << 2 &&
           kiln_dim_is_constant(product.window.out[0]) &&
           kiln_dim_is_constant(product.window.out[1]) && kiln_dim_usual(product.rows) > 0;
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    kiln_product product;
    if (!applies(group, &product)) return;
    kiln_product_load load = kiln_product_load_at(target, &product, symbols);
    for (const tiling *t = tilings; t < tilings + KILN_COUNT(tilings); t++) {
        if (!kiln_depthwise_fits(&product, t)) continue;
        double warps = (double)kiln_dim_eval(threads_of(&product, t), symbols) / 32;
        double excitation_us = 0;
        if (group->is_excitation) {
            summing_block block = summing_block_for(&product, t);
            warps *= block.waste;
            excitation_us = kiln_excitation_us(target, group, block.parts, symbols);
        }
        double instructions = kiln_depthwise_instructions(&product, t);
        double us = fmax(warps / (4 * target->multiprocessors), 2) * instructions * 1.3 /
                    target->costs.cycles_per_us;
        us = fmax(us, warps * 32 / block_size(&product, t) * target->costs.block_start_us);
        KILN_PUSH(arena, offers,
                  (kiln_offer){kiln_tactic_of(&form, t),
                               target->costs.launch_us + excitation_us + fmax(us, load.memory_us) +
                                   0.3 * fmin(us, load.memory_us),
                               KILN_PACKED_BY_TAP});
    }
}

void kiln_depthwise_finish(kiln_kernel *kernel, const char *file, const kiln_product *product,
                           const tiling *t, const kiln_group *whole, int runs, int64_t parts) {
    kiln_product own = *product;
    own.merged = 1;
    own.tf32 = false;
    const kiln_constant_macro macros[] = {
        {"LANES", t->lanes},   {"TILE_Y", t->tile_y},
        {"TILE_X", t->tile_x}, {"THREADS", kernel->launch.block},
        {"BLOCK_RUNS", runs},  {"PRELOADS", kiln_has_column_constants(&own)}};
    kiln_product_define(kernel, &own);
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    kiln_weight_layout layout = kiln_product_by_tap(&own);
    kiln_view weights = kiln_product_pack(kernel, &own, &layout);
    kiln_define_pointer(kernel, "WEIGHTS", &weights, own.type);
    kiln_define_upcoming_weights(kernel);
    kiln_define_direction(kernel);

    const kiln_value *sum = own.anchor->out[0], *result = whole->outputs.items[0].value;
    kiln_walk walk = kiln_walk_by_axes(sum, 1, t->lanes);
    kernel->defers_overflow = true;
    if (!whole->is_excitation) {
        kiln_emit_preloaded_writer(kernel, "write_result", sum, &walk, KILN_PRELOAD_WEIGHTS);
        kiln_kernel_finish(kernel, file);
        return;
    }
    const kiln_target *target = kernel->target;
    kiln_program_builder *out = kernel->out;
    kiln_view sums = kiln_workspace_view(out, kiln_dim_times(own.images, 4 * parts * own.groups));
    kiln_define_pointer(kernel, "SUMS", &sums, KILN_FLOAT32);
    kiln_emit_preloaded_map(kernel, "write_result", sum, result, &walk);
    kiln_kernel_finish(kernel, file);
    kiln_make_excitation(target, whole, &sums, parts, out);
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    kiln_product product;
    const tiling *t = KILN_TACTIC_IN(tactic, &form, tilings);
    if (!t || !applies(group, &product) || !kiln_depthwise_fits(&product, t)) return false;

    kiln_kernel *kernel = kiln_kernel_begin(target, product.group, out);
    summing_block block = {0};
    if (group->is_excitation) {
        block = summing_block_for(&product, t);
        kernel->launch.block = block.runs * block.patches;
        kernel->launch.grid[0] =
            kiln_dim_times(product.images, block.parts * product.groups / t->lanes / block.runs);
    } else {
        kernel->launch.block = block_size(&product, t);
        kernel->launch.grid[0] = kiln_dim_ceil_div(threads_of(&product, t), kernel->launch.block);
    }
    kiln_define_operand(kernel, "INPUT", product.input);
    kiln_define_size(kernel, "INPUT_PITCH", kiln_product_pitch(&product, product.input));
    kiln_depthwise_finish(kernel, "depthwise.cu", &product, t, group, block.runs, block.parts);
    return true;
}

const kiln_cuda_family kiln_cuda_depthwise = {&form, list, make};
