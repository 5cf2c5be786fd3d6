/* ONNX Runtime's NCHWc operators, whose tensors keep their channels in blocks of 8 or 16. The size
 * is that of the processor which saved the file, and only the shapes in the file can tell it.
 * Tensors stay plain NCHW here, unless a Reshape of the model's looks into their blocks. */
#include "lower/lowering.h"
#include "lower/operators/operators.h"

enum { NARROW = 8, WIDE = 16 };

typedef struct {
    int64_t size; /* 0 if nothing tells */
    bool is_exposed;
} blocking;

static bool is_blocked(const kiln_network_layer *layer, const char *type) {
    return layer && layer->input_count && !strcmp(layer->domain, "com.microsoft.nchwc") &&
           (!type || !strcmp(layer->type, type));
}

static const kiln_tensor *weights_of(const kiln_map *weights, const kiln_network_layer *layer) {
    return layer->input_count > 1 ? kiln_map_get(weights, layer->inputs[1]) : NULL;
}

/* Filters are padded to whole blocks, and so are channels unless there are fewer than a block. */
static int64_t size_from_filters(const kiln_tensor *w, const kiln_network_layer *source) {
    if (!w || w->rank != 4) return 0;
    int64_t channels = w->shape[1];
    if (w->shape[0] % WIDE) return NARROW;
    if (channels < NARROW || channels % WIDE == 0) return 0;
    if (channels > WIDE || (is_blocked(source, NULL) && !is_blocked(source, "ReorderOutput")))
        return NARROW;
    return channels > NARROW || !source ? WIDE : 0;
}

static int64_t size_from_padding(const kiln_network_layer *reorder, const kiln_tensor *w) {
    for (size_t i = 0; w && w->rank == 4 && i < reorder->attribute_count; i++) {
        const kiln_attribute *a = &reorder->attributes[i];
        if (!strcmp(a->name, "channels") && a->kind == KILN_ATTRIBUTE_INTS && a->count == 1 &&
            w->shape[0] - NARROW >= *(const int64_t *)a->values)
            return WIDE;
    }
    return 0;
}

/* To broadcast a blocked tensor, the optimiser reshapes it by [0, -1, 0, 0, size]. */
static int64_t size_from_reshape(const kiln_tensor *shape) {
    if (!shape || shape->dtype != KILN_INT64 || shape->rank != 1 || shape->shape[0] != 5) return 0;
    int64_t size = kiln_load_int(KILN_INT64, shape->data, 4);
    return size == NARROW || size == WIDE ? size : 0;
}

static void survey(kiln_arena *arena, const kiln_block *block, blocking *found) {
    kiln_map weights = {.arena = arena}, makers = {.arena = arena};
    KILN_EACH (weight, &block->weights) kiln_map_put(&weights, weight->name, &weight->tensor);
    KILN_EACH (layer, &block->layers)
        if (layer->output_count) kiln_map_put(&makers, layer->outputs[0], layer);
    KILN_EACH (layer, &block->layers) {
        const kiln_network_layer *source =
            layer->input_count ? kiln_map_get(&makers, layer->inputs[0]) : NULL;
        int64_t size = 0;
        if (is_blocked(layer, "Conv"))
            size = size_from_filters(weights_of(&weights, layer), source);
        if (is_blocked(layer, "ReorderOutput") && is_blocked(source, "Conv"))
            size = size_from_padding(layer, weights_of(&weights, source));
        if (!strcmp(layer->type, "Reshape") && source && !is_blocked(source, "ReorderOutput") &&
            layer->input_count > 1 && !strncmp(layer->inputs[1], "Reshape", strlen("Reshape"))) {
            size = size_from_reshape(weights_of(&weights, layer));
            found->is_exposed |= size != 0;
        }
        if (!found->size) found->size = size;
        for (size_t i = 0; i < layer->attribute_count; i++)
            if (layer->attributes[i].kind == KILN_ATTRIBUTE_GRAPH)
                survey(arena, layer->attributes[i].values, found);
    }
}

static blocking blocking_of(const kiln_call *c) {
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    blocking found = {0};
    survey(arena, &c->scope->lowering->network->body, &found);
    kiln_arena_destroy(arena);
    return found;
}

static kiln_value *into_blocks(kiln_builder *b, blocking how, kiln_value *x) {
    if (!how.is_exposed) return x;
    kiln_value *y = kiln_reshape(b, x,
                                 SHAPE(size_of(x, 0), kiln_dim_floor_div(size_of(x, 1), how.size),
                                       kiln_size(b, how.size), size_between(b, x, 2, 4)));
    return kiln_reshape(b, kiln_swap_axes(b, y, 2, 3), &x->shape);
}

static kiln_value *plain_input(kiln_call *c, blocking how, size_t index) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, index, 4, 4);
    if (!how.is_exposed) return x;
    kiln_value *y = kiln_reshape(b, x,
                                 SHAPE(size_of(x, 0), kiln_dim_floor_div(size_of(x, 1), how.size),
                                       size_between(b, x, 2, 4), kiln_size(b, how.size)));
    return kiln_reshape(b, kiln_swap_axes(b, y, 2, 3), &x->shape);
}

static kiln_value *lower_reorder_input(kiln_call *c) {
    kiln_builder *b = c->b;
    blocking how = blocking_of(c);
    int64_t size = how.size ? how.size : NARROW;
    kiln_value *x = kiln_input_of_rank(c, 0, 4, 4);
    if (kiln_int_attribute(c, "channels_last", 0)) x = kiln_move_axis(b, x, 3, 1);
    kiln_dim padded = kiln_dim_times(kiln_dim_ceil_div(size_of(x, 1), size), size);
    return into_blocks(b, how, kiln_pad_axis(b, x, 1, kiln_size(b, 0), padded, 0));
}

static kiln_value *lower_reorder_output(kiln_call *c) {
    kiln_value *x = slice_k(c->b, plain_input(c, blocking_of(c), 0), 1, 0,
                            kiln_count_attribute(c, "channels", 0));
    return kiln_int_attribute(c, "channels_last", 0) ? kiln_move_axis(c->b, x, 1, 3) : x;
}

/* They lie as [filter block, channel block, tap, channel, filter]. */
static kiln_value *plain_filters(kiln_builder *b, kiln_value *w, int64_t size) {
    int64_t channels = kiln_dim_is_multiple_of(size_of(w, 1), size) ? size : 1;
    kiln_value *y = kiln_reshape(
        b, w,
        SHAPE(kiln_dim_floor_div(size_of(w, 0), size), kiln_dim_floor_div(size_of(w, 1), channels),
              size_between(b, w, 2, 4), kiln_size(b, channels), kiln_size(b, size)));
    return kiln_reshape(b, kiln_transpose(b, y, ORDER(0, 4, 1, 3, 2)), &w->shape);
}

static kiln_value *lower_conv(kiln_call *c) {
    blocking how = blocking_of(c);
    if (!how.size)
        kiln_unsupported(
            c,
            "its weights are shuffled for the processor that saved the file, which does not say which that was; "
            "use the original model, or save it with ONNX Runtime's ORT_ENABLE_EXTENDED rather than ORT_ENABLE_ALL");
    kiln_value *x = kiln_input_of_rank(c, 0, 4, 4);
    if (kiln_dim_is_multiple_of(size_of(x, 1), how.size)) x = plain_input(c, how, 0);
    kiln_value *w = plain_filters(c->b, kiln_input_of_rank(c, 1, 4, 4), how.size);
    kiln_value *sum = kiln_optional_input(c, 3) ? plain_input(c, how, 3) : NULL;
    return into_blocks(c->b, how,
                       kiln_delegate(c, "com.microsoft.FusedConv",
                                     OPERANDS(x, w, kiln_optional_input(c, 2), sum),
                                     NO_ATTRIBUTES));
}

static kiln_value *lower_pool(kiln_call *c) {
    blocking how = blocking_of(c);
    return into_blocks(
        c->b, how,
        kiln_delegate(c, c->layer->type, OPERANDS(plain_input(c, how, 0)), NO_ATTRIBUTES));
}

static kiln_value *lower_upsample(kiln_call *c) {
    blocking how = blocking_of(c);
    const char *rule = kiln_string_attribute(c, "coordinate_transformation_mode", "asymmetric");
    return into_blocks(c->b, how,
                       kiln_delegate(c, "Resize", OPERANDS(plain_input(c, how, 0)),
                                     ATTRIBUTES(WITH_TEXT("coordinate_transformation_mode", rule),
                                                WITH_TEXT("nearest_mode", "floor"))));
}

const kiln_operator kiln_channel_blocks_operators[] = {
    {"com.microsoft.nchwc.AveragePool", lower_pool},
    {"com.microsoft.nchwc.Conv", lower_conv},
    {"com.microsoft.nchwc.GlobalAveragePool", lower_pool},
    {"com.microsoft.nchwc.GlobalMaxPool", lower_pool},
    {"com.microsoft.nchwc.MaxPool", lower_pool},
    {"com.microsoft.nchwc.ReorderInput", lower_reorder_input},
    {"com.microsoft.nchwc.ReorderOutput", lower_reorder_output},
    {"com.microsoft.nchwc.Upsample", lower_upsample},
    {0},
};
