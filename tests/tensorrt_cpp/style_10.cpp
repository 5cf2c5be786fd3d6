/* A program as for TensorRT 10: named tensors, output allocators, a V3 plugin, loops, refitting. */
#include "common.h"

#include <NvOnnxParser.h>

#include <map>
#include <memory>

using namespace nvinfer1;

template <typename T> std::unique_ptr<T> own(T *object) {
    EXPECT(object);
    return std::unique_ptr<T>(object);
}

struct Job {
    Job() { config->clearFlag(BuilderFlag::kTF32); }
    ITensor &input(const char *name, const Dims &dims, DataType type = DataType::kFLOAT) {
        return *network->addInput(name, type, dims);
    }
    ITensor &constant(const float &value) {
        return *network->addConstant(Dims{}, {DataType::kFLOAT, &value, 1})->getOutput(0);
    }
    ITensor &apply(ITensor &x, ElementWiseOperation op, ITensor &y) {
        return *network->addElementWise(x, y, op)->getOutput(0);
    }
    void output(const char *name, ITensor *tensor) {
        tensor->setName(name), network->markOutput(*tensor);
    }
    void build() {
        plan = own(builder->buildSerializedNetwork(*network, *config));
        engine = own(runtime->deserializeCudaEngine(plan->data(), plan->size()));
        context = own(engine->createExecutionContext());
    }
    bool run(const std::map<std::string, void *> &addresses) {
        for (const auto &[name, address] : addresses)
            EXPECT(context->setTensorAddress(name.c_str(), address));
        cudaStream_t stream;
        cudaStreamSynchronize(nullptr), cudaStreamCreate(&stream);
        bool started = context->enqueueV3(stream);
        return cudaStreamSynchronize(stream), cudaStreamDestroy(stream), started;
    }
    std::unique_ptr<IRuntime> runtime = own(createInferRuntime(logger));
    std::unique_ptr<IBuilder> builder = own(createInferBuilder(logger));
    std::unique_ptr<INetworkDefinition> network = own(builder->createNetworkV2(0));
    std::unique_ptr<IBuilderConfig> config = own(builder->createBuilderConfig());
    std::unique_ptr<IHostMemory> plan;
    std::unique_ptr<ICudaEngine> engine;
    std::unique_ptr<IExecutionContext> context;
};

/* Gives the places and values of the elements above a threshold, as two rows, and their count. */
class Above final : public IPluginV3,
                    public IPluginV3OneCore,
                    public IPluginV3OneBuild,
                    public IPluginV3OneRuntime {
  public:
    explicit Above(float threshold) : threshold_(threshold) {}
    IPluginCapability *getCapabilityInterface(PluginCapabilityType type) noexcept override {
        if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild *>(this);
        if (type == PluginCapabilityType::kCORE) return static_cast<IPluginV3OneCore *>(this);
        return static_cast<IPluginV3OneRuntime *>(this);
    }
    IPluginV3 *clone() noexcept override { return new Above(threshold_); }
    IPluginV3 *attachToContext(IPluginResourceContext *) noexcept override { return clone(); }
    const char *getPluginName() const noexcept override { return "Above"; }
    const char *getPluginVersion() const noexcept override { return "1"; }
    const char *getPluginNamespace() const noexcept override { return ""; }
    int32_t getNbOutputs() const noexcept override { return 2; }
    int32_t getOutputDataTypes(DataType *types, int32_t, const DataType *,
                               int32_t) const noexcept override {
        return types[0] = DataType::kFLOAT, types[1] = DataType::kINT32, 0;
    }
    /* Its shape input is the most that it may find. */
    int32_t getOutputShapes(const DimsExprs *, int32_t, const DimsExprs *shapeInputs, int32_t,
                            DimsExprs *outputs, int32_t, IExprBuilder &exprs) noexcept override {
        const IDimensionExpr &most = *shapeInputs->d[0];
        outputs[0] = {2, {exprs.constant(2), exprs.declareSizeTensor(1, most, most)}};
        return outputs[1].nbDims = 0;
    }
    bool supportsFormatCombination(int32_t, const DynamicPluginTensorDesc *inOut, int32_t,
                                   int32_t) noexcept override {
        return inOut->desc.type == DataType::kFLOAT;
    }
    int32_t configurePlugin(const DynamicPluginTensorDesc *, int32_t,
                            const DynamicPluginTensorDesc *, int32_t) noexcept override {
        return 0;
    }
    int32_t getNbTactics() noexcept override { return 1; }
    int32_t getValidTactics(int32_t *tactics, int32_t) noexcept override { return *tactics = 7, 0; }
    int32_t setTactic(int32_t tactic) noexcept override { return tactic != 7; }
    const PluginFieldCollection *getFieldsToSerialize() noexcept override { return &fields_; }
    int32_t onShapeChange(const PluginTensorDesc *in, int32_t inputs, const PluginTensorDesc *,
                          int32_t) noexcept override {
        return length_ = size_t(in->dims.d[0]), inputs != 1;
    }
    int32_t enqueue(const PluginTensorDesc *, const PluginTensorDesc *, const void *const *inputs,
                    void *const *outputs, void *, cudaStream_t stream) noexcept override {
        cudaStreamSynchronize(stream);
        Floats x = fetch<float>(inputs[0], length_), places, values;
        for (size_t i = 0; i < length_; i++)
            if (x[i] > threshold_) places.push_back(float(i)), values.push_back(x[i]);
        places.insert(places.end(), values.begin(), values.end());
        send(outputs[0], places), send(outputs[1], std::vector{int32_t(values.size())});
        return cudaStreamSynchronize(nullptr);
    }

  private:
    float threshold_;
    size_t length_ = 0;
    PluginField field_{"threshold", &threshold_, PluginFieldType::kFLOAT32, 1};
    PluginFieldCollection fields_{1, &field_};
};

struct AboveCreator : IPluginCreatorV3One {
    const char *getPluginName() const noexcept override { return "Above"; }
    const char *getPluginVersion() const noexcept override { return "1"; }
    const char *getPluginNamespace() const noexcept override { return ""; }
    const PluginFieldCollection *getFieldNames() noexcept override { return nullptr; }
    IPluginV3 *createPlugin(const char *, const PluginFieldCollection *given,
                            TensorRTPhase phase) noexcept override {
        return phase == TensorRTPhase::kRUNTIME
                   ? new Above(*static_cast<const float *>(given->fields->data))
                   : nullptr;
    }
};
REGISTER_TENSORRT_PLUGIN(AboveCreator);

struct OutputAllocator : IOutputAllocator {
    void *reallocateOutputAsync(const char *, void *, uint64_t size, uint64_t,
                                cudaStream_t) noexcept override {
        return (buffer = std::make_unique<Buffer<>>(size / sizeof(float)))->data;
    }
    void notifyShape(const char *, const Dims &dims) noexcept override { shape = dims; }
    std::unique_ptr<Buffer<>> buffer;
    Dims shape{};
};

static void test_a_plugin_whose_size_the_data_decides() {
    Job job;
    ITensor *x = &job.input("x", Dims{1, {5}}), *length = job.network->addShape(*x)->getOutput(0);
    Above plugin(0.5);
    IPluginV3Layer *layer = job.network->addPluginV3(&x, 1, &length, 1, plugin);
    EXPECT(has_shape(layer->getOutput(0)->getDimensions(), {2, -1}));
    job.output("found", layer->getOutput(0));
    job.build();
    Buffer<> in(Floats{0, 3, 0, 0, 4}), out(10);
    EXPECT(job.context->getMaxOutputSize("found") == 10 * sizeof(float));
    EXPECT(job.run({{"x", in.data}, {"found", out.data}}) && near(out.read(4), {1, 4, 3, 4}));
    EXPECT(has_shape(job.context->getTensorShape("found"), {2, 2}));
    OutputAllocator allocator;
    job.context->setOutputAllocator("found", &allocator);
    send(in.data, Floats{1, 0, 2, 0, 3});
    EXPECT(job.run({}) && has_shape(allocator.shape, {2, 3}) &&
           near(allocator.buffer->read(), {0, 2, 4, 1, 2, 3}));
}

/* Doubles x until it reaches 100, and negates the result if x is odd. */
static void test_control_flow() {
    using Op = ElementWiseOperation;
    Job job;
    const float two = 2, limit = 100;
    ITensor &x = job.input("x", Dims{});
    ILoop *loop = job.network->addLoop();
    IRecurrenceLayer *value = loop->addRecurrence(x);
    loop->addTripLimit(job.apply(*value->getOutput(0), Op::kLESS, job.constant(limit)),
                       TripLimit::kWHILE);
    value->setInput(1, job.apply(*value->getOutput(0), Op::kPROD, job.constant(two)));
    ITensor *last =
        loop->addLoopOutput(*value->getOutput(0), LoopOutput::kLAST_VALUE)->getOutput(0);
    IIfConditional *choice = job.network->addIfConditional();
    choice->setCondition(job.apply(
        job.apply(job.apply(x, Op::kFLOOR_DIV, job.constant(two)), Op::kPROD, job.constant(two)),
        Op::kEQUAL, x));
    ITensor *inside = choice->addInput(*last)->getOutput(0);
    job.output("y",
               choice
                   ->addOutput(*inside,
                               *job.network->addUnary(*inside, UnaryOperation::kNEG)->getOutput(0))
                   ->getOutput(0));
    job.network->addAssertion(job.apply(x, Op::kGREATER, job.constant(two)), "x is too small");
    EXPECT(value->getLoop() == loop && has_shape(job.network->getOutput(0)->getDimensions(), {}));
    job.build();
    Buffer<> in(1), out(1);
    for (auto [given, expected] : {std::pair{3.0F, -192.0F}, {6.0F, 192.0F}, {200.0F, 200.0F}}) {
        send(in.data, Floats{given});
        EXPECT(job.run({{"x", in.data}, {"y", out.data}}) && out.read()[0] == expected);
    }
    send(in.data, Floats{1});
    EXPECT(!job.run({}) && logger.said("x is too small"));
}

static void test_refitting() {
    Job job;
    Floats first = noise(6), second = noise(6, 1), third = noise(6, 2), input = noise(8);
    IConvolutionLayer *mix = job.network->addConvolutionNd(job.input("x", Dims4{1, 2, 2, 2}), 3,
                                                           DimsHW{1, 1}, weights(first), {});
    mix->setName("mix");
    job.network->setWeightsName(weights(first), "kernel");
    job.output("y",
               job.network->addActivation(*mix->getOutput(0), ActivationType::kRELU)->getOutput(0));
    job.build();
    EXPECT(!createInferRefitter(*job.engine, logger) && logger.said("REFIT"));
    job.config->setFlag(BuilderFlag::kREFIT);
    job.build();
    auto refitter = own(createInferRefitter(*job.engine, logger));
    const char *name;
    EXPECT(refitter->getAllWeights(1, &name) == 1 && std::string(name) == "kernel");
    EXPECT(!refitter->setNamedWeights("kernel", weights(input)) &&
           logger.said("6 values of float32"));
    Buffer<> in(input), out(12), on_device(third);
    auto gives = [&](const Floats &kernel) {
        return job.run({{"x", in.data}, {"y", out.data}}) &&
               near(out.read(), mix_channels(input, kernel, 2, 4));
    };
    EXPECT(gives(first));
    EXPECT(refitter->setWeights("mix", WeightsRole::kKERNEL, weights(second)) &&
           refitter->refitCudaEngine() && gives(second));
    EXPECT(refitter->setNamedWeights("kernel", {DataType::kFLOAT, on_device.data, 6},
                                     TensorLocation::kDEVICE));
    EXPECT(refitter->refitCudaEngineAsync(nullptr) && gives(third));
}

struct Monitor : IProgressMonitor {
    void phaseStart(const char *, const char *, int32_t) noexcept override { open++; }
    bool stepComplete(const char *, int32_t) noexcept override { return goes_on; }
    void phaseFinish(const char *) noexcept override { open--; }
    int open = 0;
    bool goes_on = false;
};

static void test_a_parsed_model() {
    Job job;
    EXPECT(own(nvonnxparser::createParser(*job.network, logger))
               ->parseFromFile((folder + "/net.onnx").c_str(), 0));
    ITensor *x = job.network->getInput(0), *y = job.network->getOutput(0);
    EXPECT(std::string(x->getDimensionName(0)) == "n");
    x->setDimensions(Dims4{1, 2, 2, 2});
    x->setName("y"), y->setName("x"); /* for a moment, two tensors have one name */
    y->setAllowedFormats(1U << int(TensorFormat::kHWC));
    Monitor monitor;
    auto cache = own(job.config->createTimingCache("TensorRT's own", 14));
    job.config->setTimingCache(*cache, false);
    job.config->setProgressMonitor(&monitor);
    job.config->setFlag(BuilderFlag::kREFIT);
    EXPECT(!job.builder->buildSerializedNetwork(*job.network, *job.config) &&
           logger.said("cancelled") && !monitor.open);
    monitor.goes_on = true;
    job.build();
    EXPECT(!monitor.open && own(cache->serialize())->size() > 14);
    EXPECT(job.engine->getTensorIOMode("y") == TensorIOMode::kINPUT &&
           has_shape(job.context->getTensorStrides("x"), {12, 1, 6, 3}));

    auto refitter = own(createInferRefitter(*job.engine, logger));
    EXPECT(own(nvonnxparser::createParserRefitter(*refitter, logger))
               ->refitFromFile((folder + "/doubled.onnx").c_str()));
    EXPECT(refitter->refitCudaEngine());
    Buffer<> in(noise(8)), out(12);
    EXPECT(job.run({{"y", in.data}, {"x", out.data}}));
    Floats planes = mix_channels(noise(8), read_floats("kernel"), 2, 4), pixels(12);
    for (size_t i = 0; i < 12; i++) pixels[i] = 2 * planes[i % 3 * 4 + i / 3];
    EXPECT(near(out.read(), pixels));
}

static void test_mistakes() {
    Job job;
    ITensor &x = job.input("x", Dims3{2, 2, 2});
    EXPECT(!job.network->addInput("x", DataType::kFLOAT, Dims2{1, 1}) &&
           logger.said("already has"));
    ILayer *pool = job.network->addPoolingNd(x, PoolingType::kMAX, DimsHW{2, 2});
    EXPECT(pool->getOutput(0)->getDimensions().nbDims == -1 && logger.said("kiln sdk 8"));
    job.output("y", job.network->addIdentity(x)->getOutput(0));
    job.build();
    Buffer<> in(8);
    EXPECT(!job.context->setTensorAddress("z", in.data) && logger.said("no tensor \"z\""));
    EXPECT(!job.run({{"x", in.data}}) && logger.said("has no address"));
    job.builder->setMaxBatchSize(2);
    EXPECT(!job.builder->buildSerializedNetwork(*job.network, *job.config) &&
           logger.said("implicit batch"));
}

/* The library was compiled apart from this program, and shares its registry. */
static void test_a_plugin_library(const char *path) {
    Job job;
    EXPECT(!getPluginRegistry()->getCreator("Scale2", "1") &&
           getPluginRegistry()->loadLibrary(path));
    EXPECT(own(nvonnxparser::createParser(*job.network, logger))
               ->parseFromFile((folder + "/scale.onnx").c_str(), 0));
    job.build();
    write_file("scale.plan", *job.plan);
    Buffer<> in(Floats{1, 2, 3, 4}), out(4);
    EXPECT(job.run({{"x", in.data}, {"y", out.data}}) && near(out.read(), {5, 10, 15, 20}));
}

int main(int, char **argv) {
    folder = argv[1];
    test_a_plugin_whose_size_the_data_decides();
    test_control_flow();
    test_refitting();
    test_a_parsed_model();
    test_mistakes();
    test_a_plugin_library(argv[2]);
    EXPECT(logger.last_error.empty());
}
