/* What TensorRT's API can ask about any network's layers. */
#include "kiln/tensorrt.h"
#include "network/network.h"

const char *kiln_trt_layer_kind(const char *type) {
    static const struct {
        const char *kind, *operators;
    } kinds[] = {
        {"Activation", " Relu Sigmoid Tanh LeakyRelu Elu Selu Softplus Softsign Clip HardSigmoid "
                       "ThresholdedRelu Gelu "},
        {"Cast", " Cast CastLike "},
        {"Concatenation", " Concat "},
        {"Constant", " Constant "},
        {"Convolution", " Conv "},
        {"Cumulative", " CumSum "},
        {"Deconvolution", " ConvTranspose "},
        {"Dequantize", " DequantizeLinear "},
        {"Einsum", " Einsum "},
        {"ElementWise", " Add Sub Mul Div Pow Max Min Sum Mod And Or Xor Equal Greater Less "},
        {"Fill", " ConstantOfShape Range "},
        {"Gather", " Gather GatherElements GatherND "},
        {"GridSample", " GridSample "},
        {"Identity", " Identity Dropout "},
        {"LRN", " LRN "},
        {"MatrixMultiply", " MatMul Gemm "},
        {"NMS", " NonMaxSuppression "},
        {"NonZero", " NonZero "},
        {"Normalization", " LayerNormalization GroupNormalization InstanceNormalization "},
        {"OneHot", " OneHot "},
        {"ParametricReLU", " PRelu "},
        {"Pooling", " MaxPool AveragePool "},
        {"Quantize", " QuantizeLinear "},
        {"Reduce", " ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd GlobalAveragePool "},
        {"Resize", " Resize Upsample "},
        {"ReverseSequence", " ReverseSequence "},
        {"Scale", " BatchNormalization "},
        {"Scatter", " ScatterND ScatterElements "},
        {"Select", " Where "},
        {"Shape", " Shape "},
        {"Shuffle", " Reshape Transpose Flatten Squeeze Unsqueeze DepthToSpace SpaceToDepth "},
        {"Slice", " Slice Split Expand Pad Tile "},
        {"Softmax", " Softmax LogSoftmax "},
        {"TopK", " TopK ArgMax ArgMin "},
        {"Unary", " Exp Log Sqrt Reciprocal Abs Neg Sin Cos Tan Ceil Floor Erf Not Sign Round "},
    };
    size_t length = type ? strlen(type) : 0;
    for (size_t i = 0; length && i < KILN_COUNT(kinds); i++)
        for (const char *space = kinds[i].operators; space; space = strchr(space + 1, ' '))
            if (!strncmp(space + 1, type, length) && space[1 + length] == ' ') return kinds[i].kind;
    return "Plugin";
}

static bool is(const kiln_network_layer *layer, const char *domain, const char *type) {
    return !strcmp(layer->type, type) && !strcmp(layer->domain, domain);
}

int32_t kiln_trt_weights_role(const kiln_network_layer *layer, size_t input) {
    enum { NONE = -1, KERNEL, BIAS, SHIFT, SCALE, CONSTANT };
    static const struct {
        const char *domain, *type;
        int32_t roles[3];
    } layers[] = {
        {"trt", "Constant", {CONSTANT, NONE, NONE}},
        {"trt", "Convolution", {NONE, KERNEL, BIAS}},
        {"trt", "Deconvolution", {NONE, KERNEL, BIAS}},
        {"trt", "FullyConnected", {NONE, KERNEL, BIAS}},
        {"trt", "Scale", {NONE, SHIFT, SCALE}},
        {"", "Conv", {NONE, KERNEL, BIAS}},
        {"", "ConvTranspose", {NONE, KERNEL, BIAS}},
    };
    for (size_t i = 0; layer && input < 3 && i < KILN_COUNT(layers); i++)
        if (is(layer, layers[i].domain, layers[i].type)) return layers[i].roles[input];
    return NONE;
}

/* A bit for each input that holds sizes. */
static uint32_t size_inputs(const kiln_network_layer *layer) {
    static const struct {
        const char *domain, *type;
        uint32_t inputs;
    } layers[] = {
        {"trt", "Fill", 1},   {"trt", "Resize", 2}, {"trt", "Shuffle", 2},
        {"trt", "Slice", 14}, {"trt", "TopK", 2},   {"", "ConstantOfShape", 1},
        {"", "Expand", 2},    {"", "Pad", 2},       {"", "Range", 7},
        {"", "Reshape", 2},   {"", "Resize", 8},    {"", "Slice", 22},
        {"", "Split", 2},     {"", "Tile", 2},      {"", "TopK", 2},
    };
    for (size_t i = 0; i < KILN_COUNT(layers); i++)
        if (is(layer, layers[i].domain, layers[i].type)) return layers[i].inputs;
    return 0;
}

static kiln_status follow_values(const kiln_network *network, const char *name, bool *found) {
    KILN_GUARD(NULL);
    kiln_map reached = {.arena = kiln_scratch()};
    kiln_map_put(&reached, name, &reached);
    for (size_t before = 0; !*found && before < reached.count;) {
        before = reached.count;
        KILN_EACH (layer, &network->body.layers) {
            bool reads = false;
            for (size_t i = 0; i < layer->input_count; i++) {
                if (!*layer->inputs[i] || !kiln_map_get(&reached, layer->inputs[i])) continue;
                *found |= i < 32 && size_inputs(layer) >> i & 1;
                reads = strcmp(layer->type, "Shape") != 0;
            }
            for (size_t i = 0; reads && i < layer->output_count; i++)
                kiln_map_put(&reached, layer->outputs[i], &reached);
        }
    }
    return kiln_guard_leave();
}

int32_t kiln_trt_is_shape_tensor(const kiln_network *network, const char *name) {
    bool found = false;
    if (network && name) follow_values(network, name, &found);
    return found;
}

const char *kiln_trt_stock_plugin(size_t index, int32_t *version, int32_t *outputs) {
    static const struct {
        const char *name, *versions; /* a digit for each */
        int32_t outputs;
    } plugins[] = {
        {"BatchedNMSDynamic_TRT", "1", 4},
        {"BatchedNMS_TRT", "1", 4},
        {"CropAndResize", "1", 1},
        {"CropAndResizeDynamic", "12", 1},
        {"CustomEmbLayerNormPluginDynamic", "16", 2},
        {"CustomFCPluginDynamic", "1", 1},
        {"CustomGeluPluginDynamic", "1", 1},
        {"CustomQKVToContextPluginDynamic", "14", 1},
        {"CustomSkipLayerNormPluginDynamic", "15", 1},
        {"DecodeBbox3DPlugin", "1", 2},
        {"DisentangledAttention_TRT", "12", 1},
        {"EfficientNMS_TRT", "1", 4},
        {"FlattenConcat_TRT", "1", 1},
        {"GroupNormalizationPlugin", "1", 1},
        {"InstanceNormalization_TRT", "123", 1},
        {"ModulatedDeformConv2d", "12", 1},
        {"MultilevelCropAndResize_TRT", "1", 1},
        {"MultiscaleDeformableAttnPlugin_TRT", "12", 1},
        {"PillarScatterPlugin", "1", 1},
        {"PyramidROIAlign_TRT", "1", 1},
        {"ROIAlign_TRT", "12", 1},
        {"Reorg_TRT", "12", 1},
        {"ResizeNearest_TRT", "1", 1},
        {"ScatterND", "1", 1},
        {"TopkLastDim", "1", 2},
        {"VoxelGeneratorPlugin", "1", 3},
    };
    for (size_t i = 0; i < KILN_COUNT(plugins); index -= strlen(plugins[i++].versions)) {
        if (index >= strlen(plugins[i].versions)) continue;
        if (version) *version = plugins[i].versions[index] - '0';
        if (outputs) *outputs = plugins[i].outputs;
        return plugins[i].name;
    }
    return NULL;
}
