/* Recipes that pack a product's constant weights. */
#include "base/numbers.h"
#include "cuda/product/wgmma_tiling.h"

typedef struct {
    int64_t filter, channel;
} source_strides;

static source_strides strides_of(const kiln_product *product) {
    const kiln_dim *stride = product->weights->view.stride;
    if (product->is_conv)
        return (source_strides){kiln_dim_usual(stride[0]), kiln_dim_usual(stride[1])};
    return (source_strides){kiln_dim_usual(stride[product->column_axis]),
                            kiln_dim_usual(stride[product->column_axis - 1])};
}

static void add_axis(kiln_pack *pack, int64_t size, int64_t from_stride, int64_t to_stride) {
    if (size == 1) return;
    pack->size[pack->rank] = size;
    pack->from_stride[pack->rank] = from_stride;
    pack->to_stride[pack->rank++] = to_stride;
}

/* The filters of each group whose place among those merged is `member`. */
static void add_filter_axes(kiln_pack *pack, const kiln_product *product,
                            const kiln_weight_layout *layout, int64_t member) {
    int64_t from = strides_of(product).filter, to = layout->filter_stride;
    int64_t filters = kiln_dim_usual(product->filters) / product->groups;
    pack->from_offset += member * filters * from;
    pack->to_offset += member * filters * to;
    if (layout->run == 4) {
        add_axis(pack, filters / 16, 16 * from, 16 * to);
        add_axis(pack, 2, 2 * from, 8 * to);
        add_axis(pack, 4, 4 * from, 2 * to);
        add_axis(pack, 2, from, to);
    } else if (layout->run == 1) {
        add_axis(pack, filters / 8, 8 * from, 8 * to);
        add_axis(pack, 4, from, 2 * to);
        add_axis(pack, 2, 4 * from, to);
    } else {
        int64_t span = product->merged * filters;
        add_axis(pack, kiln_ceil_div(product->groups - member, product->merged), span * from,
                 span * to);
        add_axis(pack, filters, from, to);
    }
}

static void add_tap_axes(kiln_pack *pack, const kiln_product *product,
                         const kiln_weight_layout *layout) {
    const kiln_operand *weights = product->weights;
    int64_t taps_inside = product->taps;
    for (int axis = 2; axis < weights->value->shape.rank; axis++) {
        int64_t size = kiln_dim_usual(weights->value->shape.dim[axis]);
        taps_inside /= size;
        add_axis(pack, size, kiln_dim_usual(weights->view.stride[axis]),
                 taps_inside * layout->tap_stride);
    }
}

kiln_view kiln_product_pack(kiln_kernel *kernel, const kiln_product *product,
                            const kiln_weight_layout *layout) {
    KILN_ASSERT(layout->run == 2 || product->groups == 1);
    source_strides from = strides_of(product);
    const int64_t channels = kiln_dim_usual(product->channels);
    KILN_LIST(kiln_pack) packs = {0};
    for (int64_t member = 0; member < product->merged; member++) {
        kiln_pack filters = {.source = product->weights->view.constant,
                             .from_type = product->type,
                             .to_type = product->type,
                             .round_to_tf32 = product->tf32,
                             .from_offset = kiln_dim_usual(product->weights->view.offset)};
        add_filter_axes(&filters, product, layout, member);
        if (product->is_conv) add_tap_axes(&filters, product, layout);
        /* Part of a block, whole blocks, and part of a block. */
        for (int64_t done = 0; done < channels;) {
            int64_t at = member * channels + done, within = at % layout->block;
            int64_t length = kiln_min(layout->block - within, channels - done);
            int64_t blocks = length == layout->block ? (channels - done) / length : 1;
            kiln_pack pack = filters;
            pack.from_offset += done * from.channel;
            pack.to_offset += at / layout->block * layout->block_stride + within;
            add_axis(&pack, blocks, layout->block * from.channel, layout->block_stride);
            add_axis(&pack, length, from.channel, 1);
            KILN_PUSH(kernel->arena, &packs, pack);
            done += blocks * length;
        }
    }
    int64_t bytes = layout->elements * product->element_bytes;
    return (kiln_view){.buffer = kiln_add_weights(kernel->out, bytes, packs.items, packs.count),
                       .offset = kiln_dim_times(product->batches, 0)};
}

kiln_weight_layout kiln_product_rows(const kiln_product *product, int tap_alignment,
                                     int row_alignment) {
    int64_t tap =
        kiln_round_up(kiln_product_width(product), tap_alignment / product->element_bytes);
    int64_t pitch = kiln_round_up(tap * product->taps, row_alignment / product->element_bytes);
    return (kiln_weight_layout){.elements = pitch * kiln_dim_usual(product->filters),
                                .filter_stride = pitch,
                                .tap_stride = tap,
                                .block = tap,
                                .run = 2};
}

kiln_weight_layout kiln_product_by_tap(const kiln_product *product) {
    return (kiln_weight_layout){.elements = product->taps * product->groups,
                                .filter_stride = 1,
                                .tap_stride = product->groups,
                                .block = 1,
                                .run = 2};
}

/* TMA cannot reorder filters as it loads them, and the others can, so wgmma's order is theirs. */
kiln_weight_layout kiln_product_shared_rows(const kiln_target *target,
                                            const kiln_product *product) {
    kiln_weight_layout rows = kiln_product_rows(product, 16, 16);
    kiln_wgmma_problem problem;
    if (product->group->shares_weights && kiln_wgmma_problem_of(target, product->group, &problem))
        rows.run = kiln_wgmma_run(&problem);
    return rows;
}

void kiln_product_define_rows(kiln_kernel *kernel, const kiln_product *product,
                              const kiln_weight_layout *rows) {
    kiln_view view = kiln_product_pack(kernel, product, rows);
    kiln_define_pointer(kernel, "WEIGHTS", &view, product->type);
    kiln_define(kernel, "WEIGHT_PITCH", rows->filter_stride);
    kiln_define(kernel, "WEIGHT_RUN", rows->run);
}
