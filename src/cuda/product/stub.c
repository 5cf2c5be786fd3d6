/* The macros and accessors through which a kernel sees a product. */
#include "cuda/product/product.h"

#include "base/dtype.h"

static void define_axis(kiln_kernel *kernel, char name, kiln_dim size, const kiln_window *window,
                        int i) {
    kiln_arena *arena = kernel->arena;
    kiln_define_size(kernel, kiln_format(arena, "IN_%c", name), size);
    kiln_define_size(kernel, kiln_format(arena, "OUT_%c", name), window->out[i]);
    kiln_define_size(kernel, kiln_format(arena, "PAD_%c", name), window->pad[i]);
    kiln_define(kernel, kiln_format(arena, "WINDOW_%c", name), window->size[i]);
    kiln_define(kernel, kiln_format(arena, "STRIDE_%c", name), window->stride[i]);
    kiln_define(kernel, kiln_format(arena, "DILATION_%c", name), window->dilation[i]);
}

void kiln_product_define(kiln_kernel *kernel, const kiln_product *product) {
    kiln_define_text(kernel, "OPERAND", kiln_cuda_stored_type(product->type));
    kiln_define_text(kernel, "INPUT_TYPE", kiln_cuda_stored_type(product->input_type));
    kiln_define_text(kernel, "SUM", kiln_cuda_value_type(product->anchor->out[0]->dtype));
    kiln_define_overflow(kernel, "INPUT", product->anchor->in[0]);
    kiln_define_size(kernel, "BATCHES", product->batches);
    kiln_define_size(kernel, "ROWS", product->rows);
    kiln_define_size(kernel, "FILTERS", product->filters);
    kiln_define_size(kernel, "GROUP_CHANNELS", kiln_dim_times(product->channels, product->merged));
    kiln_define_size(
        kernel, "GROUP_FILTERS",
        kiln_dim_times(kiln_dim_floor_div(product->filters, product->groups), product->merged));
    kiln_define_size(kernel, "CHANNELS", kiln_dim_times(product->channels, product->groups));
    kiln_define(kernel, "TAPS", product->taps);
    kiln_define_size(kernel, "IMAGES", product->images);
    define_axis(kernel, 'Z', product->in_z, &product->across_planes, 0);
    define_axis(kernel, 'Y', product->in_y, &product->window, 0);
    define_axis(kernel, 'X', product->in_x, &product->window, 1);
}

void kiln_product_define_own_group(kiln_kernel *kernel, const kiln_product *product,
                                   int64_t width) {
    bool meets = product->groups > 1 && width > kiln_dim_usual(product->channels) &&
                 kiln_dtype_is_float(product->type);
    kiln_define(kernel, "MEETS_OTHER_GROUPS", meets);
    if (!meets) return;
    kiln_define(kernel, "OWN_CHANNELS", kiln_dim_usual(product->channels));
    kiln_define(kernel, "OWN_FILTERS", kiln_dim_usual(product->filters) / product->groups);
    static const char *const readers[] = {"read_own_input", "read_own_weight"};
    for (int i = 0; i < 2; i++) {
        kiln_walk walk = {.shape = &product->anchor->in[i]->shape};
        const int rank = walk.shape->rank, cuts[] = {0, 1, 2, rank - 2, rank - 1, rank};
        for (int c = 0; c < 5; c++) kiln_walk_add_range(&walk, cuts[c], cuts[c + 1], 1);
        kiln_emit_reader_over(kernel, readers[i], product->anchor->in[i], &walk);
    }
}

/* Fills index[axis] for the listed axes of the result, which the variable `flat` walks as one. */
static void unflatten(kiln_kernel *kernel, const kiln_product *product, const char *flat,
                      const int *axes, int count, const char **index) {
    const char *rest = kiln_format(kernel->arena, "(u32)(%s)", flat);
    for (int i = count - 1; i > 0; i--) {
        const char *size = kiln_kernel_size(kernel, product->anchor->out[0]->shape.dim[axes[i]]);
        index[axes[i]] = kiln_format(kernel->arena, "%s %% %s", rest, size);
        rest = kiln_format(kernel->arena, "%s / %s", rest, size);
    }
    if (count) index[axes[0]] = rest;
}

static void index_batch(kiln_kernel *kernel, const kiln_product *product, const char **index) {
    static const int leading[KILN_MAX_RANK] = {0, 1, 2, 3, 4, 5, 6, 7};
    unflatten(kernel, product, "batch", leading, product->batch_rank, index);
}

/* A function that passes its run `v` on to `callee`, at `index` of `value`. */
static void emit_adapter(kiln_kernel *kernel, const char *head, const char *callee,
                         const kiln_value *value, int batch_rank, const char **index, int lanes) {
    kiln_append(&kernel->code, "DEVICE void %s, %s (&v)[%d]) {\n    %s(p, ", head,
                kiln_cuda_value_type(value->dtype), lanes, callee);
    for (int axis = 0; axis < value->shape.rank; axis++) {
        bool repeats = axis < batch_rank && kiln_dim_is(value->shape.dim[axis], 1);
        kiln_append(&kernel->code, "%s, ", repeats ? "0" : index[axis]);
    }
    kiln_append(&kernel->code, "v);\n}\n");
}

kiln_walk kiln_product_result_walk(const kiln_product *product, int lanes) {
    kiln_walk walk = {.shape = &product->anchor->out[0]->shape};
    kiln_walk_add_range(&walk, 0, product->batch_rank, 1);
    kiln_walk_add(&walk, product->row_axes, product->row_rank, 1);
    kiln_walk_add(&walk, &product->column_axis, 1, lanes);
    return walk;
}

void kiln_product_emit_input_reader(kiln_kernel *kernel, const kiln_product *product) {
    const kiln_value *input = product->anchor->in[0];
    const char *index[KILN_MAX_RANK] = {"image", "channel", "y", "x"};
    int lanes = 16 / product->element_bytes;
    kiln_emit_reader(kernel, "read_first", input, product->column_axis, lanes);
    if (product->is_volume) {
        index[0] = "image / IN_Z", index[2] = "image % IN_Z", index[3] = "y", index[4] = "x";
    } else if (!product->is_conv) {
        index_batch(kernel, product, index);
        unflatten(kernel, product, "image", product->row_axes, product->row_rank, index);
        index[product->column_axis] = "channel";
    }
    emit_adapter(kernel,
                 "read_input(const Params &p, int batch, int image, int y, int x, int channel",
                 "read_first", input, product->batch_rank, index, lanes);
}

static void index_taps(kiln_kernel *kernel, const kiln_product *product, int lanes,
                       const char **index) {
    const char *padded = kiln_kernel_size(
        kernel, kiln_dim_times(kiln_dim_ceil_div(product->channels, lanes), lanes));
    const char *tap = kiln_format(kernel->arena, "channel / %s", padded);
    index[0] = "filter";
    index[1] = kiln_format(kernel->arena, "channel %% %s", padded);
    index += 2;
    if (product->is_volume) *index++ = kiln_format(kernel->arena, "%s / WINDOW_X / WINDOW_Y", tap);
    index[0] = kiln_format(kernel->arena, "%s / WINDOW_X %% WINDOW_Y", tap);
    index[1] = kiln_format(kernel->arena, "%s %% WINDOW_X", tap);
}

void kiln_product_emit_weight_reader(kiln_kernel *kernel, const kiln_product *product) {
    const kiln_value *weights = product->anchor->in[1];
    const char *index[KILN_MAX_RANK] = {0};
    int lanes = 16 / product->element_bytes;
    int channel_axis = product->is_conv ? 1 : product->column_axis - 1;
    kiln_emit_reader(kernel, "read_second", weights, channel_axis, lanes);
    if (product->is_conv) {
        index_taps(kernel, product, lanes, index);
    } else {
        index_batch(kernel, product, index);
        index[channel_axis] = "channel";
        index[product->column_axis] = "filter";
    }
    emit_adapter(kernel, "read_weights(const Params &p, int batch, int filter, int channel",
                 "read_second", weights, product->batch_rank, index, lanes);
}

void kiln_product_define_batch_offset(kiln_kernel *kernel, const kiln_product *product,
                                      const char *name, const kiln_operand *operand) {
    const char *index[KILN_MAX_RANK] = {0};
    index_batch(kernel, product, index);
    const char *sum = "0";
    for (int axis = 0; axis < product->batch_rank; axis++)
        sum = kiln_format(kernel->arena, "%s + (int)(%s) * %s", sum, index[axis],
                          kiln_kernel_size(kernel, operand->view.stride[axis]));
    kiln_append(&kernel->code, "#define %s(batch) (%s)\n", name, sum);
}
