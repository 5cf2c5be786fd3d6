/* Takes a float image as the bytes that a decoder gives, which are a quarter as much to copy. */
#include "passes/match.h"
#include "passes/passes.h"

#include <math.h>
#include <string.h>

enum { MOST_CHANNELS = 4, LARGEST_SCALE = 16 };

_Noreturn static void refuse(const kiln_image_option *image, const char *fault) {
    kiln_raise(KILN_ERROR_ARGUMENT, "image-input \"%s\": %s", image->input, fault);
}

static bool could_be_channels(kiln_dim size) {
    return kiln_dim_is_constant(size) && kiln_dim_usual(size) <= MOST_CHANNELS;
}

static kiln_value *per_channel(kiln_builder *b, const kiln_image_option *image,
                               const float *numbers, int count, const kiln_value *x, int axis) {
    if (count != 1 && !kiln_dim_is(x->shape.dim[axis], count))
        refuse(image, "give one mean and scale, or one for each of the model's channels");
    kiln_tensor tensor = {KILN_FLOAT32, 4, {1, 1, 1, 1}, (void *)numbers};
    tensor.shape[axis] = count;
    return kiln_constant(b, &tensor);
}

static void put_channels_last(int64_t *sizes) {
    int64_t channels = sizes[1];
    sizes[1] = sizes[2];
    sizes[2] = sizes[3];
    sizes[3] = channels;
}

/* No picture has such a mean and no model wants such a scale, so the numbers mean something else.
 */
static void check_units(const kiln_image_option *image) {
    bool fractional = true, centres = false, enlarges = true;
    for (int i = 0; i < image->mean_count; i++) {
        fractional &= image->mean[i] >= 0 && image->mean[i] < 1;
        centres |= image->mean[i] > 0;
    }
    for (int i = 0; i < image->scale_count; i++) enlarges &= fabsf(image->scale[i]) > LARGEST_SCALE;
    if (fractional && centres)
        refuse(image, "the mean is for pixels from 0 to 1, but they run to 255: for torchvision's "
                      "Normalize(mean, std), give 255 * mean and a scale of 1 / (255 * std)");
    if (enlarges) refuse(image, "the scale multiplies the pixels: to divide by 255, give 1/255");
}

/* Adds nodes to the builder's region, the last of which makes the old parameter. */
static void take_as_bytes(kiln_builder *b, const kiln_image_option *image, size_t input) {
    kiln_value *old = b->graph->body.params.items[input];
    const kiln_dim *size = old->shape.dim;
    if (!kiln_is_real(old->dtype) || old->shape.rank != 4 || b->graph->inputs.items[input].fixed ||
        (!could_be_channels(size[1]) && !could_be_channels(size[3])))
        refuse(image, "the model must take it as floats, NCHW or NHWC, with 1 to 4 channels");
    int axis = could_be_channels(size[1]) ? 1 : 3;
    kiln_shape shape =
        axis == 3 ? old->shape : (kiln_shape){4, {size[0], size[2], size[3], size[1]}};
    kiln_value *x = b->graph->body.params.items[input] = kiln_parameter(b, KILN_UINT8, &shape);
    x->name = old->name;
    if (axis == 1) {
        x = kiln_transpose(b, x, (int[]){0, 3, 1, 2});
        KILN_EACH (range, &b->graph->inputs.items[input].ranges) {
            put_channels_last(range->min);
            put_channels_last(range->opt);
            put_channels_last(range->max);
        }
    }
    x = kiln_cast(b, x, KILN_FLOAT32);
    x = kiln_binary(b, KILN_SUB, x, per_channel(b, image, image->mean, image->mean_count, x, axis));
    x = kiln_binary(b, KILN_MUL, x,
                    per_channel(b, image, image->scale, image->scale_count, x, axis));
    old->producer = kiln_cast(b, x, old->dtype)->producer;
    old->producer->out[0] = old;
}

void kiln_take_images_as_bytes(kiln_graph *graph, const kiln_config *config) {
    if (!config->images.count) return;
    kiln_builder b = {graph, &graph->body};
    b.region = kiln_region_create(&b);
    KILN_EACH (image, &config->images) {
        size_t input = 0;
        while (input < graph->inputs.count &&
               strcmp(graph->inputs.items[input].name, image->input) != 0)
            input++;
        if (input == graph->inputs.count) refuse(image, "the model has no such input");
        const kiln_source **source = KILN_NEW(graph->arena, const kiln_source *, 1);
        kiln_source named = {graph->inputs.items[input].name, "image-input"};
        *source = kiln_copy(graph->arena, &named, 1, sizeof named);
        KILN_PUSH(graph->arena, &graph->sources, *source);
        b.origin = (kiln_origin){1, source};
        check_units(image);
        take_as_bytes(&b, image, input);
    }
    KILN_EACH (node, &graph->body.nodes) KILN_PUSH(graph->arena, &b.region->nodes, *node);
    graph->body.nodes = b.region->nodes;
    kiln_graph_rewrite(graph, NULL, NULL);
}
