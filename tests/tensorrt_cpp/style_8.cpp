/* A program as for TensorRT 8.6: ONNX, bindings, profiles, shape inputs, a dynamic V2 plugin. */
#include "common.h"

#include <NvInferPlugin.h>
#include <NvOnnxParser.h>

#include <memory>

using namespace nvinfer1;

template <typename T> std::unique_ptr<T> own(T *object) {
    EXPECT(object);
    return std::unique_ptr<T>(object);
}

struct Job {
    Job() { config->clearFlag(BuilderFlag::kTF32); }
    void parse(const char *name) {
        EXPECT(own(nvonnxparser::createParser(*network, logger))
                   ->parseFromFile((folder + "/" + name).c_str(), 0));
    }
    void add_profile(const char *input, Dims low, Dims high) {
        IOptimizationProfile *profile = builder->createOptimizationProfile();
        profile->setDimensions(input, OptProfileSelector::kMIN, low);
        profile->setDimensions(input, OptProfileSelector::kOPT, high);
        profile->setDimensions(input, OptProfileSelector::kMAX, high);
        EXPECT(config->addOptimizationProfile(profile) >= 0);
    }
    std::unique_ptr<ICudaEngine> build() {
        auto plan = own(builder->buildSerializedNetwork(*network, *config));
        return own(runtime->deserializeCudaEngine(plan->data(), plan->size()));
    }
    std::unique_ptr<IRuntime> runtime = own(createInferRuntime(logger));
    std::unique_ptr<IBuilder> builder = own(createInferBuilder(logger));
    std::unique_ptr<INetworkDefinition> network =
        own(builder->createNetworkV2(1U << int(NetworkDefinitionCreationFlag::kEXPLICIT_BATCH)));
    std::unique_ptr<IBuilderConfig> config = own(builder->createBuilderConfig());
};

struct Allocator : IGpuAllocator {
    void *allocate(uint64_t size, uint64_t, AllocatorFlags) noexcept override {
        void *memory;
        return held++, cudaMalloc(&memory, size) == cudaSuccess ? memory : nullptr;
    }
    void free(void *memory) noexcept override { held--, cudaFree(memory); }
    int held = 0;
};

struct Profiler : IProfiler {
    void reportLayerTime(const char *name, float) noexcept override { names += name; }
    std::string names;
};

static void test_profiles_and_bindings() {
    Allocator allocator;
    Job job;
    job.runtime->setGpuAllocator(&allocator);
    job.parse("net.onnx");
    EXPECT(job.network->getLayer(0)->getType() == LayerType::kCONVOLUTION);
    EXPECT(!job.builder->buildSerializedNetwork(*job.network, *job.config) &&
           logger.said("has open sizes"));
    job.add_profile("x", Dims4{1, 2, 2, 2}, Dims4{2, 2, 2, 2});
    job.add_profile("x", Dims4{3, 2, 2, 2}, Dims4{5, 2, 2, 2});
    auto engine = job.build();
    EXPECT(engine->getNbBindings() == 4 && engine->getBindingIndex("y [profile 1]") == 3);
    EXPECT(has_shape(engine->getBindingDimensions(1), {-1, 3, 2, 2}));
    EXPECT(has_shape(engine->getProfileDimensions(2, 1, OptProfileSelector::kMAX), {5, 2, 2, 2}));

    auto context = own(engine->createExecutionContextWithoutDeviceMemory());
    Buffer<char> arena(engine->getDeviceMemorySize());
    context->setDeviceMemory(arena.data);
    Buffer<> in(noise(4 * 8)), out(4 * 12);
    void *bindings[] = {nullptr, nullptr, in.data, out.data};
    EXPECT(!context->setBindingDimensions(0, Dims4{4, 2, 2, 2}) && logger.said("profile 0 takes"));
    EXPECT(context->setOptimizationProfileAsync(1, nullptr) &&
           !context->allInputDimensionsSpecified());
    EXPECT(!context->enqueueV2(bindings, nullptr, nullptr) && logger.said("has no shape"));
    EXPECT(context->setBindingDimensions(2, Dims4{4, 2, 2, 2}));
    EXPECT(has_shape(context->getBindingDimensions(3), {4, 3, 2, 2}) &&
           has_shape(context->getStrides(3), {12, 4, 2, 1}));
    Profiler profiler;
    context->setProfiler(&profiler);
    EXPECT(context->executeV2(bindings) && profiler.names.find("mix") != std::string::npos);
    EXPECT(near(out.read(), mix_channels(noise(4 * 8), read_floats("kernel"), 2, 4)));
    std::string json =
        own(engine->createEngineInspector())->getEngineInformation(LayerInformationFormat::kJSON);
    EXPECT(json.find("\"Bindings\": [\"x\",\n\"y\"]") != std::string::npos && allocator.held > 0);
    context.reset(), engine.reset();
    EXPECT(allocator.held == 0);
}

static void test_a_shape_input() {
    Job job;
    ITensor *x = job.network->addInput("x", DataType::kFLOAT, Dims{1, {12}});
    ITensor *sizes = job.network->addInput("sizes", DataType::kINT32, Dims{1, {2}});
    IShuffleLayer *shuffle = job.network->addShuffle(*x);
    shuffle->setInput(1, *sizes);
    shuffle->setSecondTranspose({{1, 0}});
    job.network->markOutput(*shuffle->getOutput(0));
    EXPECT(sizes->isShapeTensor() && !x->isShapeTensor());
    IOptimizationProfile *profile = job.builder->createOptimizationProfile();
    int32_t bounds[3][2] = {{1, 1}, {3, 4}, {12, 12}}, wanted[] = {2, 6};
    for (int i = 0; i < 3; i++)
        profile->setShapeValues("sizes", OptProfileSelector(i), bounds[i], 2);
    job.config->addOptimizationProfile(profile);
    auto engine = job.build();
    EXPECT(engine->isShapeBinding(1) && has_shape(engine->getBindingDimensions(1), {2}));
    EXPECT(engine->getProfileShapeValues(0, 1, OptProfileSelector::kOPT)[1] == 4);
    auto context = own(engine->createExecutionContext());
    EXPECT(!context->allInputShapesSpecified() && context->setInputShapeBinding(1, wanted));
    EXPECT(has_shape(context->getBindingDimensions(2), {6, 2}));
    Buffer<> in(Floats{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}), out(12);
    void *bindings[] = {in.data, nullptr, out.data};
    EXPECT(context->executeV2(bindings) && near(out.read(4), {0, 6, 1, 7}));
}

/* Keeps every `step`th element of a vector. */
class Thin final : public IPluginV2DynamicExt {
  public:
    explicit Thin(int32_t step) : step_(step) {}
    const char *getPluginType() const noexcept override { return "Thin"; }
    const char *getPluginVersion() const noexcept override { return "2"; }
    const char *getPluginNamespace() const noexcept override { return "tests"; }
    void setPluginNamespace(const char *) noexcept override {}
    IPluginV2DynamicExt *clone() const noexcept override { return new Thin(*this); }
    void destroy() noexcept override { delete this; }
    int32_t getNbOutputs() const noexcept override { return 1; }
    DataType getOutputDataType(int32_t, const DataType *types, int32_t) const noexcept override {
        return *types;
    }
    DimsExprs getOutputDimensions(int32_t, const DimsExprs *inputs, int32_t,
                                  IExprBuilder &exprs) noexcept override {
        return {1,
                {exprs.operation(DimensionOperation::kCEIL_DIV, *inputs->d[0],
                                 *exprs.constant(step_))}};
    }
    bool supportsFormatCombination(int32_t pos, const PluginTensorDesc *inOut, int32_t,
                                   int32_t) noexcept override {
        return inOut[pos].type == DataType::kFLOAT;
    }
    void configurePlugin(const DynamicPluginTensorDesc *in, int32_t,
                         const DynamicPluginTensorDesc *, int32_t) noexcept override {
        EXPECT(in->min.d[0] == 1 && in->max.d[0] == 9);
        length_ = in->desc.dims.d[0];
    }
    size_t getWorkspaceSize(const PluginTensorDesc *, int32_t, const PluginTensorDesc *,
                            int32_t) const noexcept override {
        return 0;
    }
    int32_t initialize() noexcept override { return 0; }
    void terminate() noexcept override {}
    size_t getSerializationSize() const noexcept override { return sizeof step_; }
    void serialize(void *buffer) const noexcept override {
        *static_cast<int32_t *>(buffer) = step_;
    }
    int32_t enqueue(const PluginTensorDesc *, const PluginTensorDesc *, const void *const *inputs,
                    void *const *outputs, void *, cudaStream_t stream) noexcept override {
        cudaStreamSynchronize(stream);
        Floats all = fetch<float>(inputs[0], size_t(length_)), kept;
        for (size_t i = 0; i < all.size(); i += size_t(step_)) kept.push_back(all[i]);
        return send(outputs[0], kept), cudaStreamSynchronize(nullptr);
    }

  private:
    int32_t step_, length_ = 0;
};

struct ThinCreator : IPluginCreator {
    const char *getPluginName() const noexcept override { return "Thin"; }
    const char *getPluginVersion() const noexcept override { return "2"; }
    const char *getPluginNamespace() const noexcept override { return "tests"; }
    void setPluginNamespace(const char *) noexcept override {}
    const PluginFieldCollection *getFieldNames() noexcept override { return &fields; }
    IPluginV2 *createPlugin(const char *, const PluginFieldCollection *given) noexcept override {
        return deserializePlugin("", given->fields[0].data, 0);
    }
    IPluginV2 *deserializePlugin(const char *, const void *data, size_t) noexcept override {
        return new Thin(*static_cast<const int32_t *>(data));
    }
    PluginField step{"step", nullptr, PluginFieldType::kINT32, 1};
    PluginFieldCollection fields{1, &step};
};

/* The model's node is FP16, which the plugin does not take. */
static void test_a_models_plugin() {
    Job job;
    auto parser = own(nvonnxparser::createParser(*job.network, logger));
    std::string model = read_file("thin.onnx");
    EXPECT(!parser->parse(model.data(), model.size()) && logger.said("Thin"));
    EXPECT(parser->getNbErrors() == 1 &&
           parser->getError(0)->code() == nvonnxparser::ErrorCode::kUNSUPPORTED_NODE);
    static ThinCreator creator;
    EXPECT(getPluginRegistry()->registerCreator(creator, "tests") &&
           !getPluginRegistry()->registerCreator(creator, "tests"));
    EXPECT(parser->parse(model.data(), model.size()));
    job.add_profile("x", Dims{1, {1}}, Dims{1, {9}});
    auto engine = job.build();
    auto context = own(engine->createExecutionContext());
    Buffer<> in(Floats{0, 1, 2, 3, 4, 5, 6}), out(3);
    void *bindings[] = {in.data, out.data};
    for (int32_t length : {4, 7}) {
        EXPECT(context->setBindingDimensions(0, Dims{1, {length}}) && context->executeV2(bindings));
        EXPECT(context->getBindingDimensions(1).d[0] == (length + 2) / 3);
    }
    EXPECT(near(out.read(), {0, 3, 6}));
    auto plan = own(engine->serialize());
    EXPECT(getPluginRegistry()->deregisterCreator(creator));
    EXPECT(!job.runtime->deserializeCudaEngine(plan->data(), plan->size()) &&
           logger.said("tests::Thin version 2"));
}

static void test_a_stock_plugin() {
    Job job;
    EXPECT(initLibNvInferPlugins(&logger, ""));
    int32_t most = 2;
    float threshold = 0.1F;
    PluginField given[] = {{"max_output_boxes", &most, PluginFieldType::kINT32, 1},
                           {"score_threshold", &threshold, PluginFieldType::kFLOAT32, 1}};
    PluginFieldCollection fields{2, given};
    IPluginV2 *plugin = getPluginRegistry()
                            ->getPluginCreator("EfficientNMS_TRT", "1")
                            ->createPlugin("nms", &fields);
    ITensor *inputs[] = {job.network->addInput("boxes", DataType::kFLOAT, Dims3{1, 3, 4}),
                         job.network->addInput("scores", DataType::kFLOAT, Dims3{1, 3, 1})};
    job.network->markOutput(*job.network->addPluginV2(inputs, 2, *plugin)->getOutput(2));
    plugin->destroy();
    auto engine = job.build();
    Buffer<> boxes(Floats{0, 0, 4, 4, 0, 0, 4, 5, 9, 9, 12, 12}), scores(Floats{0.75, 0.5, 0.25}),
        kept(2);
    void *bindings[] = {boxes.data, scores.data, kept.data};
    EXPECT(own(engine->createExecutionContext())->executeV2(bindings) &&
           near(kept.read(), {0.75, 0.25}));
}

static void test_int8_in_vectors() {
    Job job;
    job.config->setFlag(BuilderFlag::kINT8);
    ITensor *x = job.network->addInput("x", DataType::kINT8, Dims4{1, 3, 1, 2});
    x->setAllowedFormats(1U << int(TensorFormat::kCHW4));
    job.network->markOutput(*job.network->addActivation(*x, ActivationType::kRELU)->getOutput(0));
    EXPECT(!job.builder->buildSerializedNetwork(*job.network, *job.config) &&
           logger.said("needs a dynamic range"));
    x->setDynamicRange(-254, 254);
    auto engine = job.build();
    EXPECT(engine->getBindingFormat(0) == TensorFormat::kCHW4 &&
           has_shape(engine->getBindingDimensions(0), {1, 3, 1, 2}));
    EXPECT(engine->getBindingVectorizedDim(0) == 1 &&
           engine->getBindingComponentsPerElement(0) == 4);
    Buffer<int8_t> in(std::vector<int8_t>{1, 2, 3, 99, 4, -5, 6, 99});
    Buffer<> out(6);
    void *bindings[] = {in.data, out.data};
    EXPECT(own(engine->createExecutionContext())->executeV2(bindings) &&
           near(out.read(), {2, 8, 4, 0, 6, 12}));
}

struct Recorder : IErrorRecorder {
    int32_t getNbErrors() const noexcept override { return errors; }
    ErrorCode getErrorCode(int32_t) const noexcept override { return code; }
    ErrorDesc getErrorDesc(int32_t) const noexcept override { return ""; }
    bool hasOverflowed() const noexcept override { return false; }
    void clear() noexcept override { errors = 0; }
    bool reportError(ErrorCode given, ErrorDesc) noexcept override {
        return code = given, errors++, false;
    }
    RefCount incRefCount() noexcept override { return ++references; }
    RefCount decRefCount() noexcept override { return --references; }
    int32_t errors = 0, references = 0;
    ErrorCode code = ErrorCode::kSUCCESS;
};

static void test_what_cannot_be_honoured_fails() {
    Recorder recorder;
    {
        Job job;
        job.builder->setErrorRecorder(&recorder);
        job.parse("net.onnx");
        job.add_profile("x", Dims4{1, 2, 2, 2}, Dims4{1, 2, 2, 2});
        job.config->setDefaultDeviceType(DeviceType::kDLA);
        EXPECT(!job.builder->buildEngineWithConfig(*job.network, *job.config) &&
               logger.said("DLA"));
        EXPECT(recorder.errors == 1 && recorder.code == ErrorCode::kUNSUPPORTED_STATE);
        job.config->setFlag(BuilderFlag::kGPU_FALLBACK);
        EXPECT(job.builder->isNetworkSupported(*job.network, *job.config));
        EXPECT(!job.runtime->deserializeCudaEngine("not a plan", 10) && logger.said("plan"));
    }
    EXPECT(recorder.references == 0);
}

int main(int, char **argv) {
    folder = argv[1];
    test_profiles_and_bindings();
    test_a_shape_input();
    test_a_models_plugin();
    test_a_stock_plugin();
    test_int8_in_vectors();
    test_what_cannot_be_honoured_fails();
    EXPECT(logger.last_error.empty());
}
