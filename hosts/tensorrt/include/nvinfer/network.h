/* Defining a network, layer by layer. */
#pragma once

#include "added_plugins.h"
#include "control_flow.h"

namespace nvinfer1 {

KILN_ENUM(NetworkDefinitionCreationFlag, kEXPLICIT_PRECISION, kEXPLICIT_BATCH, kSTRONGLY_TYPED,
          kPREFER_JIT_PYTHON_PLUGINS, kPREFER_AOT_PYTHON_PLUGINS, kEXPLICIT_PRECISION);
using NetworkDefinitionCreationFlags = uint32_t;

class INetworkDefinition : public kiln::Graph {
    using Flag = NetworkDefinitionCreationFlag;
    using Type = LayerType;

  public:
    INetworkDefinition(IBuilder &builder, const Reporter *parent,
                       NetworkDefinitionCreationFlags flags)
        : Graph(parent, NV_TENSORRT_MAJOR < 10 && !(flags & kiln::bit(Flag::kEXPLICIT_BATCH))),
          builder_(builder), flags_(flags) {}
    void destroy() noexcept { delete this; }

    IBuilder &getBuilder() const noexcept { return builder_; }
    const char *getName() const noexcept { return name_.c_str(); }
    void setName(const char *name) noexcept { name_ = kiln::text(name); }
    NetworkDefinitionCreationFlags getFlags() const noexcept { return flags_; }
    bool getFlag(Flag flag) const noexcept { return (flags_ & kiln::bit(flag)) != 0; }
    bool hasImplicitBatchDimension() const noexcept { return batch_axes_ != 0; }
    bool hasExplicitPrecision() const noexcept { return getFlag(Flag::kEXPLICIT_PRECISION); }

    int32_t getNbInputs() const noexcept { return kiln::count(inputs_); }
    int32_t getNbOutputs() const noexcept { return kiln::count(outputs_); }
    int32_t getNbLayers() const noexcept { return kiln::count(layers_); }
    ITensor *getInput(int32_t index) const noexcept { return kiln::at(inputs_, index); }
    ITensor *getOutput(int32_t index) const noexcept { return kiln::at(outputs_, index); }
    ILayer *getLayer(int32_t index) const noexcept { return kiln::at(layers_, index); }

    ITensor *addInput(const char *name, DataType type, const Dims &dims) noexcept {
        if (by_key_.count(kiln::text(name)))
            return fail("the network already has a tensor " + kiln::in_quotes(name)), nullptr;
        ITensor *tensor = new_tensor(kiln::text(name));
        if (!tensor->declare(kiln::dtype_of(type), dims)) return nullptr;
        tensor->holds_codes_ = type == DataType::kINT8;
        return inputs_.push_back(tensor), tensor;
    }
    void markOutput(ITensor &tensor) noexcept {
        if (!tensor.isNetworkOutput()) outputs_.push_back(&tensor);
    }
    void unmarkOutput(ITensor &tensor) noexcept {
        outputs_.erase(std::remove(outputs_.begin(), outputs_.end(), &tensor), outputs_.end());
    }
    bool markOutputForShapes(ITensor &tensor) noexcept {
        return markOutput(tensor), tensor.setLocation(TensorLocation::kHOST), true;
    }
    bool unmarkOutputForShapes(ITensor &tensor) noexcept { return unmarkOutput(tensor), true; }
    void removeTensor(ITensor &tensor) noexcept {
        if (tensor.isNetworkInput())
            spoil("Kiln cannot remove the input " + kiln::in_quotes(tensor.name_));
    }
    bool setWeightsName(Weights weights, const char *name) noexcept {
        if (!weights.values || !name || !*name)
            return fail("setWeightsName needs weights and a name");
        weight_names_[weights.values] = name;
        for (auto layer = layers_.rbegin(); layer != layers_.rend(); ++layer)
            for (auto &entry : (*layer)->weights_)
                if (entry.second.values == weights.values) touch(*layer);
        return true;
    }
    /* With any of the flags for refitting, all weights can be refitted. */
    bool markWeightsRefittable(const char *) noexcept { return true; }
    bool markDebug(ITensor &) noexcept { return refuse("debug tensors; see `kiln check`"); }
    bool isDebugTensor(const ITensor &) const noexcept { return false; }

    /* Images */
    IConvolutionLayer *addConvolutionNd(ITensor &input, kiln::Size nbOutputMaps,
                                        const Dims &kernelSize, Weights kernel,
                                        Weights bias) noexcept {
        return with_kernel(add<IConvolutionLayer>(Type::kCONVOLUTION, {&input}), nbOutputMaps,
                           kernelSize, kernel, bias);
    }
    IDeconvolutionLayer *addDeconvolutionNd(ITensor &input, kiln::Size nbOutputMaps,
                                            const Dims &kernelSize, Weights kernel,
                                            Weights bias) noexcept {
        return with_kernel(add<IDeconvolutionLayer>(Type::kDECONVOLUTION, {&input}), nbOutputMaps,
                           kernelSize, kernel, bias);
    }
    IFullyConnectedLayer *addFullyConnected(ITensor &input, int32_t nbOutputs, Weights kernel,
                                            Weights bias) noexcept {
        auto *layer = add<IFullyConnectedLayer>(Type::kFULLY_CONNECTED, {&input});
        return layer->setNbOutputChannels(nbOutputs), layer->setKernelWeights(kernel),
               layer->setBiasWeights(bias), layer;
    }
    IPoolingLayer *addPoolingNd(ITensor &input, PoolingType type, const Dims &windowSize) noexcept {
        return with(add<IPoolingLayer>(Type::kPOOLING, {&input}), "op", type, "window_size",
                    windowSize);
    }
    IPaddingLayer *addPaddingNd(ITensor &input, const Dims &prePadding,
                                const Dims &postPadding) noexcept {
        return with(add<IPaddingLayer>(Type::kPADDING, {&input}), "pre_padding", prePadding,
                    "post_padding", postPadding);
    }
    ILRNLayer *addLRN(ITensor &input, kiln::Size window, float alpha, float beta,
                      float k) noexcept {
        return with(add<ILRNLayer>(Type::kLRN, {&input}), "window_size", window, "alpha", alpha,
                    "beta", beta, "k", k);
    }
    IResizeLayer *addResize(ITensor &input) noexcept {
        return add<IResizeLayer>(Type::kRESIZE, {&input});
    }
    IGridSampleLayer *addGridSample(ITensor &input, ITensor &grid) noexcept {
        return add<IGridSampleLayer>(Type::kGRID_SAMPLE, {&input, &grid});
    }
    IConvolutionLayer *addConvolution(ITensor &input, int32_t nbOutputMaps, DimsHW kernelSize,
                                      Weights kernel, Weights bias) noexcept {
        return addConvolutionNd(input, nbOutputMaps, kernelSize, kernel, bias);
    }
    IDeconvolutionLayer *addDeconvolution(ITensor &input, int32_t nbOutputMaps, DimsHW kernelSize,
                                          Weights kernel, Weights bias) noexcept {
        return addDeconvolutionNd(input, nbOutputMaps, kernelSize, kernel, bias);
    }
    IPoolingLayer *addPooling(ITensor &input, PoolingType type, DimsHW windowSize) noexcept {
        return addPoolingNd(input, type, windowSize);
    }
    IPaddingLayer *addPadding(ITensor &input, DimsHW prePadding, DimsHW postPadding) noexcept {
        return addPaddingNd(input, prePadding, postPadding);
    }

    /* Arithmetic */
    IActivationLayer *addActivation(ITensor &input, ActivationType type) noexcept {
        return with(add<IActivationLayer>(Type::kACTIVATION, {&input}), "op", type);
    }
    IParametricReLULayer *addParametricReLU(ITensor &input, ITensor &slope) noexcept {
        return add<IParametricReLULayer>(Type::kPARAMETRIC_RELU, {&input, &slope});
    }
    IElementWiseLayer *addElementWise(ITensor &input1, ITensor &input2,
                                      ElementWiseOperation op) noexcept {
        return with(add<IElementWiseLayer>(Type::kELEMENTWISE, {&input1, &input2}), "op", op);
    }
    IUnaryLayer *addUnary(ITensor &input, UnaryOperation op) noexcept {
        return with(add<IUnaryLayer>(Type::kUNARY, {&input}), "op", op);
    }
    ISelectLayer *addSelect(ITensor &condition, ITensor &thenInput, ITensor &elseInput) noexcept {
        return add<ISelectLayer>(Type::kSELECT, {&condition, &thenInput, &elseInput});
    }
    IScaleLayer *addScale(ITensor &input, ScaleMode mode, Weights shift, Weights scale,
                          Weights power) noexcept {
        auto *layer = with(add<IScaleLayer>(Type::kSCALE, {&input}), "mode", mode);
        return layer->setShift(shift), layer->setScale(scale), layer->setPower(power), layer;
    }
    IScaleLayer *addScaleNd(ITensor &input, ScaleMode mode, Weights shift, Weights scale,
                            Weights power, int32_t channelAxis) noexcept {
        return with(addScale(input, mode, shift, scale, power), "channel_axis", channelAxis);
    }
    IMatrixMultiplyLayer *addMatrixMultiply(ITensor &input0, MatrixOperation op0, ITensor &input1,
                                            MatrixOperation op1) noexcept {
        return with(add<IMatrixMultiplyLayer>(Type::kMATRIX_MULTIPLY, {&input0, &input1}), "op0",
                    op0, "op1", op1);
    }
    IMatrixMultiplyLayer *addMatrixMultiply(ITensor &input0, bool transpose0, ITensor &input1,
                                            bool transpose1) noexcept {
        return addMatrixMultiply(input0, MatrixOperation(transpose0), input1,
                                 MatrixOperation(transpose1));
    }
    IEinsumLayer *addEinsum(ITensor *const *inputs, int32_t nbInputs,
                            const char *equation) noexcept {
        return with(add<IEinsumLayer>(Type::kEINSUM, listed(inputs, nbInputs)), "equation",
                    equation);
    }
    ISoftMaxLayer *addSoftMax(ITensor &input) noexcept {
        return add<ISoftMaxLayer>(Type::kSOFTMAX, {&input});
    }
    IRaggedSoftMaxLayer *addRaggedSoftMax(ITensor &input, ITensor &bounds) noexcept {
        return add<IRaggedSoftMaxLayer>(Type::kRAGGED_SOFTMAX, {&input, &bounds});
    }
    IReduceLayer *addReduce(ITensor &input, ReduceOperation op, uint32_t reduceAxes,
                            bool keepDimensions) noexcept {
        return with(add<IReduceLayer>(Type::kREDUCE, {&input}), "op", op, "axes", reduceAxes,
                    "keep_dims", keepDimensions);
    }
    ICumulativeLayer *addCumulative(ITensor &input, ITensor &axis, CumulativeOperation op,
                                    bool exclusive, bool reverse) noexcept {
        return with(add<ICumulativeLayer>(Type::kCUMULATIVE, {&input, &axis}), "op", op,
                    "exclusive", exclusive, "reverse", reverse);
    }
    INormalizationLayer *addNormalization(ITensor &input, ITensor &scale, ITensor &bias,
                                          uint32_t axesMask) noexcept {
        return with(add<INormalizationLayer>(Type::kNORMALIZATION, {&input, &scale, &bias}), "axes",
                    axesMask);
    }
    INormalizationLayer *addNormalizationV2(ITensor &input, ITensor &scale, ITensor &bias,
                                            uint32_t axesMask) noexcept {
        return addNormalization(input, scale, bias, axesMask);
    }
    IRNNv2Layer *addRNNv2(ITensor &input, int32_t layerCount, int32_t hiddenSize, int32_t maxSeqLen,
                          RNNOperation op) noexcept {
        auto *layer = add<IRNNv2Layer>(Type::kRNN_V2, {&input});
        return layer->setOperation(op), with(layer, "num_layers", layerCount, "hidden_size",
                                             hiddenSize, "max_seq_length", maxSeqLen);
    }

    /* Types */
    IIdentityLayer *addIdentity(ITensor &input) noexcept {
        return add<IIdentityLayer>(Type::kIDENTITY, {&input});
    }
    ICastLayer *addCast(ITensor &input, DataType toType) noexcept {
        return with(add<ICastLayer>(Type::kCAST, {&input}), "to_type", toType);
    }
    IQuantizeLayer *addQuantize(ITensor &input, ITensor &scale,
                                DataType outputType = DataType::kINT8) noexcept {
        return with(add<IQuantizeLayer>(Type::kQUANTIZE, {&input, &scale}), "to_type", outputType);
    }
    IDequantizeLayer *addDequantize(ITensor &input, ITensor &scale,
                                    DataType outputType = DataType::kFLOAT) noexcept {
        return with(add<IDequantizeLayer>(Type::kDEQUANTIZE, {&input, &scale}), "to_type",
                    outputType);
    }

    /* Making and moving data */
    IConstantLayer *addConstant(const Dims &dims, Weights weights) noexcept {
        auto *layer = with(add<IConstantLayer>(Type::kCONSTANT, {}), "shape", dims);
        return layer->setWeights(weights), layer;
    }
    IFillLayer *addFill(const Dims &dims, FillOperation op) noexcept {
        return with(add<IFillLayer>(Type::kFILL, {}), "shape", dims, "operation", op);
    }
    IFillLayer *addFill(const Dims &dims, FillOperation op, DataType outputType) noexcept {
        return with(addFill(dims, op), "to_type", outputType);
    }
    IShapeLayer *addShape(ITensor &input) noexcept {
        return with(add<IShapeLayer>(Type::kSHAPE, {&input}), "to_type",
                    NV_TENSORRT_MAJOR < 10 ? DataType::kINT32 : DataType::kINT64);
    }
    IShuffleLayer *addShuffle(ITensor &input) noexcept {
        return add<IShuffleLayer>(Type::kSHUFFLE, {&input});
    }
    ISqueezeLayer *addSqueeze(ITensor &input, ITensor &axes) noexcept {
        return add<ISqueezeLayer>(Type::kSQUEEZE, {&input, &axes});
    }
    IUnsqueezeLayer *addUnsqueeze(ITensor &input, ITensor &axes) noexcept {
        return add<IUnsqueezeLayer>(Type::kUNSQUEEZE, {&input, &axes});
    }
    IConcatenationLayer *addConcatenation(ITensor *const *inputs, int32_t nbInputs) noexcept {
        return add<IConcatenationLayer>(Type::kCONCATENATION, listed(inputs, nbInputs));
    }
    ISliceLayer *addSlice(ITensor &input, const Dims &start, const Dims &size,
                          const Dims &stride) noexcept {
        auto *layer = add<ISliceLayer>(Type::kSLICE, {&input});
        /* Where an input will replace one of them, programs pass anything. */
        if (kiln::is_valid(start)) layer->setStart(start);
        if (kiln::is_valid(size)) layer->setSize(size);
        if (kiln::is_valid(stride)) layer->setStride(stride);
        return layer;
    }

    /* Indices */
    IGatherLayer *addGather(ITensor &data, ITensor &indices, int32_t axis) noexcept {
        return with(add<IGatherLayer>(Type::kGATHER, {&data, &indices}), "axis", axis);
    }
    IGatherLayer *addGatherV2(ITensor &data, ITensor &indices, GatherMode mode) noexcept {
        return with(addGather(data, indices, 0), "mode", mode);
    }
    IScatterLayer *addScatter(ITensor &data, ITensor &indices, ITensor &updates,
                              ScatterMode mode) noexcept {
        return with(add<IScatterLayer>(Type::kSCATTER, {&data, &indices, &updates}), "mode", mode);
    }
    IOneHotLayer *addOneHot(ITensor &indices, ITensor &values, ITensor &depth,
                            int32_t axis) noexcept {
        return with(add<IOneHotLayer>(Type::kONE_HOT, {&indices, &values, &depth}), "axis", axis);
    }
    IReverseSequenceLayer *addReverseSequence(ITensor &input, ITensor &sequenceLens) noexcept {
        return add<IReverseSequenceLayer>(Type::kREVERSE_SEQUENCE, {&input, &sequenceLens});
    }
    ITopKLayer *addTopK(ITensor &input, TopKOperation op, int32_t k, uint32_t reduceAxes,
                        DataType indicesType = DataType::kINT32) noexcept {
        return with(add<ITopKLayer>(Type::kTOPK, {&input}, 2), "op", op, "k", k, "axes", reduceAxes,
                    "indices_type", indicesType);
    }
    INonZeroLayer *addNonZero(ITensor &input, DataType indicesType = DataType::kINT32) noexcept {
        return with(add<INonZeroLayer>(Type::kNON_ZERO, {&input}), "indices_type", indicesType);
    }
    INMSLayer *addNMS(ITensor &boxes, ITensor &scores, ITensor &maxOutputBoxesPerClass,
                      DataType indicesType = DataType::kINT32) noexcept {
        return with(add<INMSLayer>(Type::kNMS, {&boxes, &scores, &maxOutputBoxesPerClass}, 2),
                    "indices_type", indicesType);
    }

    /* Control flow */
    ILoop *addLoop() noexcept { return add_scope<ILoop>("Loop"); }
    IIfConditional *addIfConditional() noexcept { return add_scope<IIfConditional>("Conditional"); }
    IAssertionLayer *addAssertion(ITensor &condition, const char *message) noexcept {
        return with(add<IAssertionLayer>(Type::kASSERTION, {&condition}, 0), "message", message);
    }

    /* Plugins. The network keeps a clone. */
    IPluginV2Layer *addPluginV2(ITensor *const *inputs, int32_t nbInputs,
                                IPluginV2 &plugin) noexcept {
        return add_plugin<IPluginV2Layer>(Type::kPLUGIN_V2, listed(inputs, nbInputs),
                                          kiln::Plugin(plugin.clone()));
    }
    IPluginV3Layer *addPluginV3(ITensor *const *inputs, int32_t nbInputs,
                                ITensor *const *shapeInputs, int32_t nbShapeInputs,
                                IPluginV3 &plugin) noexcept {
        std::vector<ITensor *> all = listed(inputs, nbInputs),
                               shapes = listed(shapeInputs, nbShapeInputs);
        all.insert(all.end(), shapes.begin(), shapes.end());
        auto *layer =
            add_plugin<IPluginV3Layer>(Type::kPLUGIN_V3, all, kiln::Plugin(plugin.clone()));
        return layer ? with(layer, "shape_inputs", shapes.size()) : nullptr;
    }

  private:
    friend class kiln::Build;

    static std::vector<ITensor *> listed(ITensor *const *tensors, int32_t count) {
        return std::vector<ITensor *>(tensors, tensors + (tensors && count > 0 ? count : 0));
    }

    /* Takes pairs of a key and a value. */
    template <typename Layer> static Layer *with(Layer *layer) { return layer; }
    template <typename Layer, typename Value, typename... Rest>
    static Layer *with(Layer *layer, const char *key, Value value, Rest... rest) {
        return static_cast<ILayer *>(layer)->put(key, value), with(layer, rest...);
    }

    template <typename Layer>
    static Layer *with_kernel(Layer *layer, kiln::Size maps, const Dims &size, Weights kernel,
                              Weights bias) {
        layer->setKernelWeights(kernel), layer->setBiasWeights(bias);
        return with(layer, "num_output_maps", maps, "kernel_size", size);
    }

    template <typename Scope> Scope *add_scope(const std::string &kind) {
        auto scope = std::make_shared<Scope>(*this, "(Unnamed " + kind + "* " +
                                                        std::to_string(scope_count_++) + ")");
        return owned_.push_back(scope), scope.get();
    }

    template <typename Layer>
    Layer *add_plugin(LayerType type, std::vector<ITensor *> inputs, kiln::Plugin plugin) {
        if (!plugin.can_build() || plugin.output_count() < 1)
            return fail(
                       "a plugin must have a clone, an output and, if it is an IPluginV3, all three capabilities"),
                   nullptr;
        Layer *layer = add<Layer>(type, std::move(inputs), size_t(plugin.output_count()), plugin);
        static_cast<ILayer *>(layer)->domain_ =
            "trt.plugin"; /* where no operator of Kiln's has its name */
        return (plugin.kind() == kiln::STOCK ? take_fields(*layer) : supply(*layer)) ? layer
                                                                                     : nullptr;
    }

    bool supply(ILayer &layer) {
        std::unique_ptr<kiln::AddedPlugins> fresh(new kiln::AddedPlugins(layer.plugin_));
        kiln::AddedPlugins *group = nullptr;
        for (auto &known : *plugins_)
            if (known->name == fresh->name && known->version == fresh->version &&
                known->name_space == fresh->name_space)
                group = known.get();
        if (!group) {
            if (!call(kiln_network_add_plugin, handle_.get(), &fresh->table)) return false;
            group = fresh.get(), plugins_->push_back(std::move(fresh));
        }
        layer.node_type_ = group->name;
        with(&layer, "plugin_version", group->version.c_str(), "plugin_namespace",
             group->name_space.c_str(), "instance", group->instances.size());
        return group->instances.push_back(&layer.plugin_), true;
    }

    bool take_fields(ILayer &layer) {
        layer.node_type_ = layer.plugin_.v2->getPluginType();
        for (const kiln::Field &field :
             static_cast<kiln::StockPlugin &>(*layer.plugin_.v2).fields) {
            const char *key = field.name.c_str(), *bytes = field.bytes.data();
            size_t length = field.bytes.size() / kiln::Field::width(field.type);
            if (field.type == PluginFieldType::kFLOAT32)
                append<float>(layer.edit(key, KILN_ATTRIBUTE_FLOATS).floats, bytes, length);
            else if (field.type == PluginFieldType::kINT32)
                append<int32_t>(layer.edit(key, KILN_ATTRIBUTE_INTS).ints, bytes, length);
            else if (field.type == PluginFieldType::kINT64)
                append<int64_t>(layer.edit(key, KILN_ATTRIBUTE_INTS).ints, bytes, length);
            else if (field.type == PluginFieldType::kCHAR)
                layer.put(key, field.bytes.c_str());
            else
                return spoil("the field " + kiln::in_quotes(key) +
                             " of a stock plugin must be kFLOAT32, kINT32, kINT64 or kCHAR");
        }
        return true;
    }
    template <typename Element, typename List>
    static void append(List &list, const char *bytes, size_t length) {
        for (Element element; length--; bytes += sizeof element)
            std::memcpy(&element, bytes, sizeof element), list.push_back(element);
    }

    IBuilder &builder_;
    NetworkDefinitionCreationFlags flags_;
    std::string name_ = "Unnamed Network 0";
    size_t scope_count_ = 0;
    std::shared_ptr<kiln::PluginList> plugins_ = std::make_shared<kiln::PluginList>();
};

} // namespace nvinfer1
