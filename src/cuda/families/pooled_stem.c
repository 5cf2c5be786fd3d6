/* A first layer of stride 2 and the max pooling after it, in one kernel on sm_90. */
#include "cuda/product/pooled_stem.h"

#include "base/dtype.h"
#include "base/numbers.h"
#include "cuda/emit/family.h"
#include "cuda/product/product.h"

#include <math.h>

enum { STRIP = 28, FILTER_TILE = 64, LINE_BYTES = 2304, RING_LINES = 16 };

typedef struct {
    int band; /* pooled rows in a block */
} tiling;

static const kiln_tactic_form form = {"pooled_stem", {KILN_NUMBER(" ", tiling, band, 1, 32)}};

static bool is_positive(const kiln_value *constant) {
    double number;
    return kiln_value_is_uniform(constant, &number) && number > 0;
}

/* Whether a larger first operand never gives a smaller result, whatever the weights are. */
static bool keeps_order(const kiln_node *node) {
    switch (node->op) {
    case KILN_OP_UNARY: return node->attrs.unary.function == KILN_RELU;
    case KILN_OP_CAST: return kiln_dtype_is_float(node->out[0]->dtype);
    case KILN_OP_QUANTIZE: return is_positive(node->in[1]);
    case KILN_OP_BINARY: {
        kiln_binary_function f = node->attrs.binary.function;
        return f == KILN_ADD || f == KILN_MIN || f == KILN_MAX;
    }
    default: return false;
    }
}

static bool commutes_with_maximum(const kiln_product *product) {
    const kiln_value *at = product->group->outputs.items[0].value;
    for (; at->producer != product->anchor; at = at->producer->in[0]) {
        if (kiln_group_input(product->group, at) || !keeps_order(at->producer)) return false;
        for (size_t i = 1; i < at->producer->in_count; i++) {
            const kiln_operand *other = kiln_group_input(product->group, at->producer->in[i]);
            if (!other || !other->view.constant || !kiln_is_same_for_all_rows(product, other))
                return false;
        }
    }
    return true;
}

static bool windows_fit(const kiln_product *product, const kiln_node *pool) {
    const kiln_window *first = &product->window, *second = &pool->attrs.pool.window;
    for (int i = 0; i < 2; i++)
        if (first->stride[i] != 2 || first->dilation[i] != 1 || first->size[i] > 8 ||
            !kiln_dim_is_constant(first->pad[i]) || second->size[i] != 3 ||
            second->stride[i] != 2 || !kiln_dim_is_constant(second->pad[i]) ||
            kiln_dim_usual(second->pad[i]) < 0 || kiln_dim_usual(second->pad[i]) > 1)
            return false;
    /* A product takes four taps of a line, of which the last may be missing. */
    return (first->size[1] + 1) % 4 < 2 && kiln_pool_repeats_edges(pool);
}

/* The convolution with the views of the whole, which may be a copy. Its writer stores each result
 * where the pool's would go. */
static bool describe(const kiln_target *target, const kiln_group *group, kiln_product *product) {
    if (group->fusion != KILN_FUSION_POOLED || !kiln_target_has(target, KILN_HAS_WGMMA))
        return false;
    const kiln_group *pool = group->parts.items[1];
    kiln_group *conv = kiln_copy(kiln_scratch(), group->parts.items[0], 1, sizeof *conv);
    if (!kiln_is_stem(conv->anchor) || conv->outputs.count != 1 || group->outputs.count != 1 ||
        pool->nodes.count != 1)
        return false;
    kiln_operand result = {conv->outputs.items[0].value, group->outputs.items[0].view};
    conv->inputs = group->inputs;
    conv->outputs.items = kiln_copy(kiln_scratch(), &result, 1, sizeof result);
    return kiln_product_of(conv, product) && product->packs_weights &&
           kiln_dim_usual(product->filters) > FILTER_TILE / 4 &&
           windows_fit(product, pool->anchor) && commutes_with_maximum(product);
}

bool kiln_pooled_stem_fits(const kiln_target *target, const kiln_group *group) {
    kiln_product product;
    return describe(target, group, &product);
}

static const kiln_window *pool_of(const kiln_group *group) {
    return &group->parts.items[1]->anchor->attrs.pool.window;
}

static kiln_dim blocks_of(const kiln_group *group, const kiln_product *product, tiling t) {
    const kiln_dim *size = pool_of(group)->out;
    return kiln_dim_mul(
        kiln_dim_mul(product->images, kiln_dim_ceil_div(product->filters, FILTER_TILE)),
        kiln_dim_mul(kiln_dim_ceil_div(size[0], t.band), kiln_dim_ceil_div(size[1], STRIP)));
}

/* Three leave room for 56 registers of weights, and none for open sizes. */
static int blocks_per_sm(const kiln_product *product) {
    int64_t weights = 4 * product->window.size[0] * kiln_ceil_div(product->window.size[1], 4);
    return weights <= 56 && kiln_dim_is_constant(product->in_y) &&
                   kiln_dim_is_constant(product->in_x)
               ? 3
               : 2;
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    static const int bands[] = {1, 2, 4, 7, 10, 14, 19, 28};
    enum { STEP_CYCLES = 32, OTHER_CYCLES = 600 };
    const kiln_costs *costs = &target->costs;
    kiln_product product;
    if (!describe(target, group, &product)) return;
    double products =
        (double)(STEP_CYCLES * product.window.size[0] * kiln_ceil_div(product.window.size[1], 4));
    for (size_t i = 0; i < KILN_COUNT(bands); i++) {
        tiling t = {bands[i]};
        double blocks = ceil((double)kiln_size_at(blocks_of(group, &product, t), symbols) /
                             target->multiprocessors);
        double rows = 2 * t.band + 1,
               alone = rows * (products + OTHER_CYCLES) + 2 * costs->tile_latency;
        double cycles =
            fmax(blocks * rows * (products + OTHER_CYCLES / 4.0) + 2 * costs->tile_latency,
                 ceil(blocks / blocks_per_sm(&product)) * alone);
        double us = fmax(cycles / costs->cycles_per_us,
                         kiln_group_traffic(group, symbols) / costs->bytes_per_us);
        KILN_PUSH(
            arena, offers,
            (kiln_offer){kiln_tactic_of(&form, &t), costs->launch_us + us, KILN_PACKED_FOR_STEM});
    }
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    kiln_product product;
    tiling t;
    if (!kiln_tactic_read(tactic, &form, &t) || !describe(target, group, &product)) return false;
    const kiln_window *pool = pool_of(group);
    const kiln_value *sums = product.anchor->out[0];
    kiln_kernel *kernel = kiln_kernel_begin(target, product.group, out);
    kiln_product_define(kernel, &product);
    kiln_define_argument(kernel, "BAND", t.band);
    kiln_define(kernel, "BLOCKS_PER_SM", blocks_per_sm(&product));
    kiln_define(kernel, "LINE_BYTES", LINE_BYTES);
    kiln_define_size(kernel, "POOLED_Y", pool->out[0]);
    kiln_define_size(kernel, "POOLED_X", pool->out[1]);
    kiln_define_size(kernel, "POOL_PAD_Y", pool->pad[0]);
    kiln_define_size(kernel, "POOL_PAD_X", pool->pad[1]);
    kiln_define_wgmma_from_registers(kernel, product.type, 64, false);
    kiln_weight_layout rows = kiln_product_rows(&product, 8, 32);
    kiln_product_define_rows(kernel, &product, &rows);
    kiln_emit_reader(kernel, "read_pixels", product.anchor->in[0], 3, 4);
    kiln_walk walk = kiln_walk_by_axes(sums, 1, 2);
    kernel->defers_overflow = true;
    kiln_emit_preloaded_writer(kernel, "write_result", sums, &walk, KILN_PRELOAD_WEIGHTS);
    kiln_define_upcoming_weights(kernel);
    kernel->launch.grid[0] = blocks_of(group, &product, t);
    kernel->launch.block = 128;
    kernel->launch.shared_bytes = RING_LINES * LINE_BYTES;
    kiln_kernel_finish(kernel, "pooled_stem.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_pooled_stem = {&form, list, make};
