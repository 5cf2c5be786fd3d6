/* Inputs and outputs in TensorRT's other formats. The network's metadata asks for one, a node at
 * the edge converts it, and the graph's metadata keeps the layout for whoever loads the plan. */
#include "lower/tensorrt/domain.h"

#include "base/numbers.h"

#include <stdlib.h>

#define FORMAT_KEY "tensorrt.format:"

typedef struct {
    const char *name;
    int components, spatial_axes;
    bool channels_are_last;
} format_info;

/* Linear for a format that Kiln lacks. */
static const format_info *info_of(int64_t format) {
    static const format_info formats[] = {{"Row major linear", 1}, {"CHW2", 2, 2},
                                          {"HWC8", 8, 2, true},    {"CHW4", 4, 2},
                                          {"CHW16", 16, 2},        {"CHW32", 32, 2},
                                          {"DHWC8", 8, 3, true},   {"CDHW32", 32, 3},
                                          {"HWC", 1, 2, true},     [11] = {"HWC16", 16, 2, true},
                                          {"DHWC", 1, 3, true}};
    bool is_known = format >= 0 && format < (int64_t)KILN_COUNT(formats) && formats[format].name;
    return &formats[is_known ? format : 0];
}

const char *kiln_trt_format_name(int32_t format) { return info_of(format)->name; }

kiln_status kiln_trt_set_format(kiln_network *network, const char *name, int32_t format,
                                kiln_error *error) {
    KILN_GUARD(error);
    if (!name) kiln_raise(KILN_ERROR_ARGUMENT, "a tensor needs a name");
    if (format && format != KILN_TRT_SHAPE_VALUES && !info_of(format)->spatial_axes)
        kiln_raise(KILN_ERROR_UNSUPPORTED,
                   "\"%s\" needs a format among its allowed_formats that is not the DLA's", name);
    kiln_error cause;
    if (kiln_network_set_metadata(network, kiln_format(kiln_scratch(), FORMAT_KEY "%s", name),
                                  format ? kiln_format(kiln_scratch(), "%d", format) : NULL,
                                  &cause))
        kiln_raise(cause.code, "%s", cause.message);
    return kiln_guard_leave();
}

kiln_trt_layout kiln_trt_layout_for(int32_t format, const kiln_tensor *logical) {
    const format_info *info = info_of(format);
    int axis = logical->rank - info->spatial_axes - 1;
    if (format == KILN_TRT_SHAPE_VALUES)
        return (kiln_trt_layout){format, 1, logical->rank ? 0 : -1,
                                 logical->rank ? logical->shape[0] : 1};
    if (!info->spatial_axes || axis < 0 || logical->rank >= KILN_MAX_RANK)
        return (kiln_trt_layout){0, 1, -1};
    return (kiln_trt_layout){format, info->components, axis, logical->shape[axis]};
}

kiln_trt_layout kiln_trt_parse_layout(const char *text, const kiln_tensor *stored) {
    kiln_trt_layout linear = {0, 1, -1};
    if (!text) return linear;
    char *rest;
    int32_t format = (int32_t)strtol(text, &rest, 10);
    const format_info *info = info_of(format);
    int64_t channels = strtoll(rest, &rest, 10), rank = strtol(rest, &rest, 10);
    if (format == KILN_TRT_SHAPE_VALUES)
        return stored->rank > 1 ? (kiln_trt_layout){format, 1, rank ? 0 : -1, stored->rank - 1}
                                : linear;
    if (!info->spatial_axes || rank <= info->spatial_axes ||
        rank != stored->rank - !info->channels_are_last)
        return linear;
    return (kiln_trt_layout){format, info->components, (int32_t)rank - info->spatial_axes - 1,
                             channels};
}

void kiln_trt_to_stored(const kiln_trt_layout *layout, kiln_tensor *tensor) {
    const format_info *info = info_of(layout->format);
    int axis = layout->channel_axis;
    if (!info->spatial_axes || tensor->rank != axis + 1 + info->spatial_axes) return;
    int64_t *channels = &tensor->shape[axis], vectors = kiln_ceil_div(*channels, info->components);
    if (!info->channels_are_last) {
        *channels = vectors;
        tensor->shape[tensor->rank++] = info->components;
        return;
    }
    memmove(channels, channels + 1, (size_t)info->spatial_axes * sizeof *channels);
    tensor->shape[tensor->rank - 1] = vectors * info->components;
}

void kiln_trt_from_stored(const kiln_trt_layout *layout, kiln_tensor *tensor) {
    const format_info *info = info_of(layout->format);
    if (tensor->rank < 0) return;
    if (layout->format == KILN_TRT_SHAPE_VALUES) {
        tensor->rank = layout->channel_axis + 1;
        tensor->shape[0] = layout->channels;
    } else if (info->spatial_axes) {
        int64_t *channels = &tensor->shape[layout->channel_axis];
        if (info->channels_are_last)
            memmove(channels + 1, channels, (size_t)info->spatial_axes * sizeof *channels);
        tensor->rank -= !info->channels_are_last;
        *channels = layout->channels;
    }
}

void kiln_trt_strides(const kiln_trt_layout *layout, const kiln_tensor *logical, int64_t *strides) {
    const format_info *info = info_of(layout->format);
    int channels = info->spatial_axes ? layout->channel_axis : -1;
    int64_t vectors = channels < 0 ? 1 : kiln_ceil_div(layout->channels, info->components);
    int64_t step = info->channels_are_last ? vectors : 1;
    for (int axis = logical->rank - 1; axis >= 0; axis--) {
        bool is_innermost = axis == channels && info->channels_are_last;
        strides[axis] = is_innermost ? 1 : step;
        if (!is_innermost) step *= axis == channels ? vectors : logical->shape[axis];
    }
}

static const format_info *format_of(kiln_call *c) {
    const format_info *info = info_of(kiln_int_attribute(c, "format", 0));
    if (!info->spatial_axes) kiln_invalid(c, "it has no format");
    return info;
}

static const char *layout_text(kiln_arena *arena, int64_t format, int64_t channels, int rank) {
    return kiln_format(arena, "%d %lld %d", (int)format, (long long)channels, rank);
}

static kiln_value *lower_unpack(kiln_call *c) {
    kiln_builder *b = c->b;
    const format_info *info = format_of(c);
    bool is_planar = !info->channels_are_last;
    kiln_value *x = kiln_input_of_rank(c, 0, info->spatial_axes + 1 + is_planar, KILN_MAX_RANK);
    int last = x->shape.rank - 1, axis = last - is_planar - info->spatial_axes;
    kiln_shape shape = x->shape;
    x = kiln_move_axis(b, x, last, axis + is_planar);
    if (is_planar) {
        shape.dim[axis] = size_between(b, x, axis, axis + 2);
        shape.rank--;
        x = kiln_reshape(b, x, &shape);
    }
    x = slice_k(b, x, axis, 0, kiln_count_attribute(c, "channels", 0));
    x->name = c->layer->inputs[0]; /* by which calibration knows it */
    return x;
}

static kiln_value *lower_pack(kiln_call *c) {
    kiln_builder *b = c->b;
    const format_info *info = format_of(c);
    kiln_value *x = kiln_input_of_rank(c, 0, info->spatial_axes + 1, KILN_MAX_RANK - 1);
    int rank = x->shape.rank, axis = rank - 1 - info->spatial_axes;
    int64_t channels = kiln_fixed_size(c, size_of(x, axis), "the count of channels");
    int64_t vectors = kiln_ceil_div(channels, info->components);
    kiln_arena *arena = b->graph->arena;
    KILN_PUSH(arena, &b->graph->metadata,
              {kiln_format(arena, KILN_TRT_LAYOUT_KEY "%s", c->layer->name),
               layout_text(arena, kiln_int_attribute(c, "format", 0), channels, rank)});
    x = kiln_pad_axis(b, x, axis, kiln_size(b, 0), kiln_size(b, vectors * info->components), 0);
    if (info->channels_are_last) return kiln_move_axis(b, x, axis, rank - 1);
    kiln_shape split = kiln_unsqueeze(b, x, axis)->shape;
    split.dim[axis] = kiln_size(b, vectors);
    split.dim[axis + 1] = kiln_size(b, info->components);
    return kiln_move_axis(b, kiln_reshape(b, x, &split), axis + 1, rank);
}

static kiln_value *lower_shape_values(kiln_call *c) {
    kiln_value *x = kiln_input_of_rank(c, 0, 2, KILN_MAX_RANK);
    kiln_value *values =
        kiln_sizes(c->b, x->dtype, SHAPE(kiln_size(c->b, x->shape.rank - 1)), x->shape.dim + 1);
    return kiln_int_attribute(c, "rank", 1) ? values : as_scalar(c->b, values);
}

const kiln_operator kiln_trt_formats_operators[] = {
    {"trt.Pack", lower_pack},
    {"trt.ShapeValues", lower_shape_values},
    {"trt.Unpack", lower_unpack},
    {0},
};

#define UNSHARE(arena, list)                                                                       \
    ((list)->items = kiln_copy(arena, (list)->items, (list)->count, sizeof *(list)->items),        \
     (list)->capacity = (list)->count)

static const char **renamed(kiln_arena *arena, const char *const *names, size_t count,
                            const char *from, const char *to) {
    const char **copy = kiln_copy(arena, names, count, sizeof *names);
    for (size_t i = 0; i < count; i++)
        if (!strcmp(copy[i], from)) copy[i] = to;
    return copy;
}

/* Everywhere but in the outermost block's declarations, and in copies of what it changes. */
static void rename_inside(kiln_arena *arena, kiln_block *block, const char *from, const char *to,
                          bool is_outermost) {
    UNSHARE(arena, &block->inputs), UNSHARE(arena, &block->outputs);
    UNSHARE(arena, &block->weights), UNSHARE(arena, &block->layers);
    KILN_EACH (input, &block->inputs)
        if (!is_outermost && !strcmp(input->name, from)) input->name = to;
    KILN_EACH (output, &block->outputs)
        if (!is_outermost && !strcmp(output->name, from)) output->name = to;
    KILN_EACH (weight, &block->weights)
        if (!strcmp(weight->name, from)) weight->name = to;
    KILN_EACH (layer, &block->layers) {
        layer->inputs = renamed(arena, layer->inputs, layer->input_count, from, to);
        layer->outputs = renamed(arena, layer->outputs, layer->output_count, from, to);
        kiln_attribute *attributes =
            kiln_copy(arena, layer->attributes, layer->attribute_count, sizeof *attributes);
        layer->attributes = attributes;
        for (size_t i = 0; i < layer->attribute_count; i++) {
            if (attributes[i].kind != KILN_ATTRIBUTE_GRAPH) continue;
            kiln_block *inner = kiln_copy(arena, attributes[i].values, 1, sizeof *inner);
            rename_inside(arena, inner, from, to, false);
            attributes[i].values = inner;
        }
    }
}

static kiln_trt_layout store_input(kiln_declaration *input, int32_t format) {
    kiln_tensor tensor = {.rank = input->rank};
    memcpy(tensor.shape, input->shape, sizeof tensor.shape);
    kiln_trt_layout layout = kiln_trt_layout_for(format, &tensor);
    bool is_values = format == KILN_TRT_SHAPE_VALUES;
    if (!layout.format || layout.channels < 1 ||
        (is_values && (input->rank > 1 || layout.channels >= KILN_MAX_RANK)))
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "input \"%s\" has the wrong number of axes for its format, or open channels",
                   input->name);
    kiln_trt_to_stored(&layout, &tensor);
    if (is_values)
        tensor = (kiln_tensor){0, 1 + (int32_t)layout.channels, {0, -1, -1, -1, -1, -1, -1, -1}};
    input->rank = tensor.rank;
    memcpy(input->shape, tensor.shape, sizeof tensor.shape);
    for (int axis = is_values ? 0 : layout.channel_axis; axis < KILN_MAX_RANK; axis++)
        input->size_names[axis] = NULL;
    return layout;
}

static void apply(kiln_network *view, const char *name, int32_t format) {
    kiln_arena *arena = view->arena;
    const char *linear = kiln_format(arena, "%s (linear)", name);
    kiln_declaration *input = NULL, *output = NULL;
    KILN_EACH (each, &view->body.inputs)
        if (!strcmp(each->name, name)) input = each;
    KILN_EACH (each, &view->body.outputs)
        if (!strcmp(each->name, name)) output = each;
    if (!input && !output) return;
    if (input && output)
        kiln_raise(KILN_ERROR_UNSUPPORTED, "\"%s\" is an input and an output, so it must be linear",
                   name);
    size_t place = input ? (size_t)(input - view->body.inputs.items) : 0;
    rename_inside(arena, &view->body, name, linear, true);
    int rank = input ? input->rank : 0;
    int64_t channels = input ? store_input(&view->body.inputs.items[place], format).channels : 0;
    if (input)
        KILN_PUSH(arena, &view->metadata,
                  {kiln_format(arena, KILN_TRT_LAYOUT_KEY "%s", name),
                   layout_text(arena, format, channels, rank)});
    kiln_attribute attributes[] = {INT("format", format), INT("channels", channels),
                                   INT("rank", rank)};
    const char *type = !input ? "Pack" : format == KILN_TRT_SHAPE_VALUES ? "ShapeValues" : "Unpack";
    kiln_block_add_layer(arena, &view->body,
                         &(kiln_network_layer){name, type, "trt", 1, 1, 1, KILN_COUNT(attributes),
                                               input ? &name : &linear, input ? &linear : &name,
                                               attributes});
}

const kiln_network *kiln_trt_apply_formats(kiln_arena *arena, const kiln_network *network) {
    kiln_network *view = NULL;
    KILN_EACH (entry, &network->metadata) {
        if (strncmp(entry->key, FORMAT_KEY, strlen(FORMAT_KEY)) != 0) continue;
        if (!view) {
            view = kiln_trt_view(arena, network);
            UNSHARE(view->arena, &view->metadata);
        }
        apply(view, entry->key + strlen(FORMAT_KEY), (int32_t)strtol(entry->value, NULL, 10));
    }
    return view ? view : network;
}
