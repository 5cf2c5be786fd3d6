#include "cuda/product/scaling.h"

#include "base/numbers.h"

enum { ELEMENT_BYTES = 2, RUN = 8, FEWEST_PIXELS = 16, FEW_FILTERS = 128 };

static int64_t fewest_pixels(const kiln_value *images) {
    const kiln_shape *shape = &images->shape;
    return kiln_dim_lowest(kiln_shape_product(kiln_dims_of(shape->dim[0]), shape, 2, shape->rank));
}

/* Whether patches can feed the convolution, and waste little at the edges of its images. */
static bool has_patches(const kiln_node *conv) {
    const kiln_window *window = &conv->attrs.conv.window;
    for (int i = 0; i < window->rank; i++)
        if (window->stride[i] != 1 || window->dilation[i] != 1 || window->size[i] < 3 ||
            window->size[i] > 5 || kiln_dim_usual(window->out[i]) < 32)
            return false;
    return window->rank == 2;
}

bool kiln_scaling_pays(const kiln_target *target, const kiln_node *anchor, bool is_widened) {
    if (!kiln_target_has(target, KILN_HAS_WGMMA) || anchor->op != KILN_OP_CONV ||
        anchor->attrs.conv.groups > 1 || !anchor->in[1]->constant)
        return false;
    kiln_dtype type = anchor->in[0]->dtype;
    int64_t filters = kiln_dim_usual(anchor->in[1]->shape.dim[0]),
            channels = kiln_dim_usual(anchor->in[1]->shape.dim[1]);
    if ((type != KILN_FLOAT16 && type != KILN_BFLOAT16) || channels % RUN) return false;
    if (is_widened) return has_patches(anchor);
    /* Every column of tiles repeats the arithmetic, and takes shared memory's time from wgmma. */
    return kiln_is_pointwise_conv(anchor) && fewest_pixels(anchor->in[0]) >= FEWEST_PIXELS &&
           (filters <= FEW_FILTERS || 4 * filters <= channels);
}

static int vector_index(const kiln_scaling *scaling, const kiln_operand *operand) {
    for (int i = 0; i < scaling->vector_count; i++)
        if (scaling->vectors[i] == operand) return i;
    return -1;
}

static bool is_vector(const kiln_operand *operand) {
    for (int axis = 2; axis < operand->value->shape.rank; axis++)
        if (!kiln_dim_is(operand->view.stride[axis], 0)) return false;
    return kiln_dim_is(operand->view.stride[1], 1) && kiln_view_is_aligned(operand, 1, RUN);
}

static bool admit(const kiln_product *product, kiln_scaling *scaling, const kiln_operand *operand) {
    if (operand == scaling->source || vector_index(scaling, operand) >= 0 ||
        kiln_cuda_literal(kiln_scratch(), operand->value))
        return true;
    /* A stage has room only for vectors of its own type. */
    bool is_alike = operand->value->dtype == product->input_type;
    if (is_vector(operand) && (is_alike || !product->is_pointwise) &&
        scaling->vector_count < KILN_MAX_SCALING_VECTORS) {
        scaling->vectors[scaling->vector_count++] = operand;
        return true;
    }
    if (scaling->source || !is_alike) return false;
    scaling->source = operand;
    return kiln_shape_equal(&operand->value->shape, &product->anchor->in[0]->shape);
}

/* Between floats, all is computed in FP32, and rounded and checked once at the end. */
static bool is_idle(const kiln_product *product, const kiln_node *node) {
    return node->op == KILN_OP_CAST && node->in[0]->dtype == KILN_FLOAT32 &&
           node->out[0]->dtype == product->input_type;
}

bool kiln_scaling_of(const kiln_product *product, kiln_scaling *scaling) {
    *scaling = (kiln_scaling){0};
    const kiln_shape *shape = &product->anchor->in[0]->shape;
    if (!product->is_conv || product->is_volume || product->groups > 1 ||
        product->element_bytes != ELEMENT_BYTES || !kiln_dim_is_multiple_of(shape->dim[1], RUN) ||
        (product->is_pointwise && fewest_pixels(product->anchor->in[0]) < FEWEST_PIXELS))
        return false;
    for (const kiln_node **at = product->group->nodes.items; *at != product->anchor; at++) {
        if (!is_idle(product, *at) && !kiln_is_plain_statement(product->group, *at)) return false;
        for (size_t i = 0; i < (*at)->in_count; i++) {
            const kiln_operand *operand = kiln_group_input(product->group, (*at)->in[i]);
            if (operand && !admit(product, scaling, operand)) return false;
        }
    }
    return scaling->source && scaling->vector_count;
}

static bool varies_by_image(const kiln_operand *vector) {
    return !kiln_dim_is(vector->view.stride[0], 0);
}

int kiln_scaling_images(const kiln_product *product, const kiln_scaling *scaling, int tile_m) {
    for (int i = 0; i < scaling->vector_count && product->is_pointwise; i++)
        if (varies_by_image(scaling->vectors[i]))
            return 1 + (int)kiln_ceil_div(tile_m - 1, fewest_pixels(product->anchor->in[0]));
    return 1;
}

static void define_vector_map(kiln_kernel *kernel, const kiln_product *product,
                              const kiln_operand *vector, int index, int images, int step_bytes) {
    bool by_image = varies_by_image(vector);
    kiln_dim pitch = by_image ? vector->view.stride[0] : product->channels;
    kiln_tensor_map map = {
        .dtype = vector->value->dtype,
        .rank = 2,
        .size = {product->channels, by_image ? vector->value->shape.dim[0] : product->batches},
        .stride_bytes = {NULL, kiln_dim_times(pitch, ELEMENT_BYTES)},
        .box = {step_bytes / ELEMENT_BYTES, images},
        .element_stride = {1, 1},
    };
    kiln_define_map(kernel, kiln_format(kernel->arena, "VECTOR_MAP_%d", index),
                    kiln_operand_address(kernel, vector), &map);
    kiln_define(kernel, kiln_format(kernel->arena, "BY_IMAGE_%d", index), by_image);
}

static const char *name_of(kiln_kernel *kernel, const kiln_scaling *scaling,
                           const kiln_value *value) {
    const kiln_operand *operand = kiln_group_input(kernel->group, value);
    if (!operand) return kiln_node_variable(kernel, value->producer);
    if (operand == scaling->source) return "x";
    int index = vector_index(scaling, operand);
    return index < 0 ? kiln_cuda_literal(kernel->arena, value)
                     : kiln_format(kernel->arena, "vectors[%d]", index);
}

static void define_vector_maps(kiln_kernel *kernel, const kiln_product *product,
                               const kiln_scaling *scaling, int tile_m, int step_bytes) {
    int count = scaling->vector_count, images = kiln_scaling_images(product, scaling, tile_m);
    kiln_define(kernel, "SCALING_IMAGES", images);
    for (int i = 0; i < count; i++)
        define_vector_map(kernel, product, scaling->vectors[i], i, images, step_bytes);
    kiln_append(&kernel->code,
                "#define VECTOR_MAP(i) ((i) ? VECTOR_MAP_%d : VECTOR_MAP_0)\n"
                "#define BY_IMAGE(i) ((i) ? BY_IMAGE_%d : BY_IMAGE_0)\n",
                count - 1, count - 1);
}

static void emit_vector_reader(kiln_kernel *kernel, const kiln_scaling *scaling) {
    kiln_text calls = {.arena = kernel->arena};
    for (int i = 0; i < scaling->vector_count; i++) {
        const kiln_operand *vector = scaling->vectors[i];
        const char *name = kiln_format(kernel->arena, "read_vector_%d", i);
        kiln_emit_reader(kernel, name, vector->value, 1, RUN);
        kiln_append(&calls, "    %s(p, %s, channel, 0, 0, v[%d]);\n", name,
                    varies_by_image(vector) ? "image" : "0", i);
    }
    kiln_append(
        &kernel->code,
        "DEVICE void read_vectors(const Params &p, int image, int channel, float (*v)[%d]) {\n"
        "%s}\n",
        RUN, kiln_text_string(&calls));
}

void kiln_scaling_emit(kiln_kernel *kernel, const kiln_product *product,
                       const kiln_scaling *scaling, int tile_m, int step_bytes) {
    kiln_define(kernel, "SCALING_VECTORS", scaling->vector_count);
    if (!scaling->vector_count) return;
    if (product->is_pointwise)
        define_vector_maps(kernel, product, scaling, tile_m, step_bytes);
    else
        emit_vector_reader(kernel, scaling);
    const kiln_value *scaled = product->anchor->in[0];
    int check = kiln_overflow_check(kernel->group, scaled);
    kiln_define(kernel, "SCALED_CHECK", check);
    kiln_define_text(kernel, "SCALED_FAULT",
                     check ? kiln_overflow_fault(kernel, scaled) : "nullptr");
    kiln_append(&kernel->code, "DEVICE float apply_scaling(float x, const float *vectors) {\n");
    for (const kiln_node **at = product->group->nodes.items; *at != product->anchor; at++) {
        const char *operands[3];
        for (size_t i = 0; i < (*at)->in_count; i++)
            operands[i] = name_of(kernel, scaling, (*at)->in[i]);
        if (is_idle(product, *at))
            kiln_append(&kernel->code, "    const float %s = %s;\n",
                        kiln_node_variable(kernel, *at), operands[0]);
        else
            kiln_emit_statement(kernel, *at, operands);
    }
    kiln_append(&kernel->code, "    return %s;\n}\n",
                name_of(kernel, scaling, product->anchor->in[0]));
}
