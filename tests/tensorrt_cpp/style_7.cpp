/* A program as for TensorRT 7: an implicit batch, destroy(), Caffe, UFF, a calibrator, a V2 plugin.
 */
#include "scale_plugin.h"

#include <NvCaffeParser.h>
#include <NvUffParser.h>

using namespace nvinfer1;

REGISTER_TENSORRT_PLUGIN(ScaleCreator);

static Floats infer(ICudaEngine &engine, int batch, const Floats &input) {
    Dims dims = engine.getBindingDimensions(1);
    size_t count = size_t(batch);
    for (int i = 0; i < dims.nbDims; i++) count *= size_t(dims.d[i]);
    Buffer<> in(input), out(count);
    void *bindings[] = {in.data, out.data};
    IExecutionContext *context = engine.createExecutionContext();
    EXPECT(context && context->execute(batch, bindings));
    EXPECT(!context->execute(engine.getMaxBatchSize() + 1, bindings) &&
           logger.said("the batch must be"));
    context->destroy();
    return out.read();
}

/* By way of a plan. It destroys the network. */
static ICudaEngine *build(IBuilder &builder, INetworkDefinition *network,
                          IInt8Calibrator *calibrator = nullptr) {
    IBuilderConfig *config = builder.createBuilderConfig();
    config->setMaxWorkspaceSize(1 << 20);
    config->clearFlag(BuilderFlag::kTF32);
    if (calibrator) config->setFlag(BuilderFlag::kINT8), config->setInt8Calibrator(calibrator);
    builder.setMaxBatchSize(4);
    ICudaEngine *built = builder.buildEngineWithConfig(*network, *config);
    EXPECT(built);
    network->destroy(), config->destroy();
    IHostMemory *plan = built->serialize();
    IRuntime *runtime = createInferRuntime(logger);
    ICudaEngine *engine = runtime->deserializeCudaEngine(plan->data(), plan->size(), nullptr);
    EXPECT(engine && engine->hasImplicitBatchDimension() && engine->getMaxBatchSize() == 4);
    built->destroy(), plan->destroy(), runtime->destroy();
    return engine;
}

static ITensor *add_scale_plugin(INetworkDefinition &network, ITensor *x, float factor) {
    PluginField field("factor", &factor, PluginFieldType::kFLOAT32, 1);
    PluginFieldCollection fields{1, &field};
    IPluginV2 *plugin =
        getPluginRegistry()->getPluginCreator("Scale2", "1")->createPlugin("scale", &fields);
    ITensor *y = network.addPluginV2(&x, 1, *plugin)->getOutput(0);
    plugin->destroy();
    return y;
}

/* Axes, shapes and constants leave out the batch. */
static void test_layers(IBuilder &builder) {
    INetworkDefinition *network = builder.createNetworkV2(0);
    Floats kernel = noise(6), extra = {1, 2, 3, 4};
    ITensor *x = network->addInput("data", DataType::kFLOAT, DimsCHW(2, 2, 2));
    x = network->addConvolution(*x, 3, DimsHW{1, 1}, weights(kernel), Weights{})->getOutput(0);
    x = add_scale_plugin(*network, network->addActivation(*x, ActivationType::kRELU)->getOutput(0),
                         3);
    ITensor *parts[] = {x, network->addConstant(Dims3{1, 2, 2}, weights(extra))->getOutput(0)};
    x = network->addConcatenation(parts, 2)->getOutput(0);
    EXPECT(has_shape(x->getDimensions(), {4, 2, 2}));
    IShuffleLayer *shuffle = network->addShuffle(*x);
    shuffle->setReshapeDimensions(Dims2{0, -1});
    shuffle->setSecondTranspose(Permutation{{1, 0}});
    x = network->addSlice(*shuffle->getOutput(0), Dims2{1, 0}, Dims2{2, 4}, Dims2{2, 1})
            ->getOutput(0);
    x = network->addReduce(*x, ReduceOperation::kSUM, 1 << 1, false)->getOutput(0);
    x->setName("sums");
    network->markOutput(*x);

    ICudaEngine *engine = build(builder, network);
    EXPECT(engine->getNbBindings() == 2 && engine->getBindingIndex("sums") == 1 &&
           engine->bindingIsInput(0));
    Floats input = noise(3 * 8), mixed = mix_channels(input, kernel, 2, 4), expected;
    for (size_t image = 0; image < 3; image++)
        for (size_t place : {1, 3}) {
            const float *pixel = &mixed[image * 12 + place];
            expected.push_back(3 * (pixel[0] + pixel[4] + pixel[8]) + extra[place]);
        }
    EXPECT(near(infer(*engine, 3, input), expected));
    engine->destroy();
    EXPECT(plugins_started == 0);
}

static void test_weights_may_be_freed_before_the_engine_is_saved(IBuilder &builder) {
    INetworkDefinition *network = builder.createNetwork();
    auto *matrix = new Floats{1, 2, 3, 4};
    ITensor *x = network->addInput("x", DataType::kFLOAT, Dims3{2, 1, 1});
    network->markOutput(
        *network->addFullyConnected(*x, 2, weights(*matrix), Weights{})->getOutput(0));
    EXPECT(has_shape(network->getOutput(0)->getDimensions(), {2, 1, 1}));
    (*matrix)[0] = 5;
    ICudaEngine *engine = builder.buildCudaEngine(*network);
    delete matrix;
    EXPECT(engine && has_shape(network->getOutput(0)->getDimensions(), {2, 1, 1}));
    engine->serialize()->destroy();
    EXPECT(near(infer(*engine, 2, {1, 0, 1, 1}), {5, 3, 7, 7}));
    network->destroy(), engine->destroy();
}

static void test_rnn(IBuilder &builder) {
    INetworkDefinition *network = builder.createNetworkV2(0);
    Floats w = {0.5F}, r = {-0.25F}, bias = {0.125F}, steps = {1, 2, 3}, expected;
    IRNNv2Layer *rnn = network->addRNNv2(*network->addInput("x", DataType::kFLOAT, Dims2{3, 1}), 1,
                                         1, 3, RNNOperation::kLSTM);
    for (RNNGateType gate :
         {RNNGateType::kINPUT, RNNGateType::kOUTPUT, RNNGateType::kFORGET, RNNGateType::kCELL}) {
        rnn->setWeightsForGate(0, gate, true, weights(w));
        rnn->setWeightsForGate(0, gate, false, weights(r));
    }
    rnn->setBiasForGate(0, RNNGateType::kFORGET, false, weights(bias));
    EXPECT(rnn->getNbOutputs() == 3 && has_shape(rnn->getOutput(2)->getDimensions(), {1, 1}));
    network->markOutput(*rnn->getOutput(0));
    float h = 0, c = 0;
    auto sigmoid = [](float x) { return 1 / (1 + std::exp(-x)); };
    for (float x : steps) {
        float sum = w[0] * x + r[0] * h;
        c = sigmoid(sum + bias[0]) * c + sigmoid(sum) * std::tanh(sum);
        expected.push_back(h = sigmoid(sum) * std::tanh(c));
    }
    ICudaEngine *engine = build(builder, network);
    EXPECT(near(infer(*engine, 1, steps), expected));
    engine->destroy();
}

struct Calibrator : IInt8EntropyCalibrator2 {
    int getBatchSize() const override { return 2; }
    bool getBatch(void *bindings[], const char *names[], int count) override {
        EXPECT(count == 1 && std::string(names[0]) == "data");
        send(bindings[0] = batch.data, noise(batch.count, batches));
        return batches++ < 4;
    }
    const void *readCalibrationCache(size_t &length) override {
        return length = cache.size(), cache.data();
    }
    void writeCalibrationCache(const void *data, size_t length) override {
        cache.assign(static_cast<const char *>(data), length);
    }
    Buffer<> batch{2 * 32 * 64};
    int batches = 0;
    std::string cache;
};

static void test_calibration(IBuilder &builder) {
    Calibrator calibrator;
    Floats kernel = noise(32 * 32), input = noise(32 * 64), results[2];
    for (float &weight : kernel) weight /= 8;
    for (Floats &result : results) {
        INetworkDefinition *network = builder.createNetworkV2(0);
        ITensor *x = add_scale_plugin(
            *network, network->addInput("data", DataType::kFLOAT, Dims3{32, 8, 8}), 1);
        x = network->addConvolution(*x, 32, DimsHW{1, 1}, weights(kernel), Weights{})->getOutput(0);
        network->markOutput(*network->addActivation(*x, ActivationType::kRELU)->getOutput(0));
        ICudaEngine *engine = build(builder, network, &calibrator);
        EXPECT(near(result = infer(*engine, 1, input), mix_channels(input, kernel, 32, 64), 0.05F));
        engine->destroy();
    }
    EXPECT(calibrator.batches == 5 &&
           results[0] == results[1]); /* the second came from the cache */
    EXPECT(calibrator.cache.find("\n(Unnamed Layer* 0) [PluginV2IOExt]_output: 3") !=
           std::string::npos);
}

static void test_caffe(IBuilder &builder) {
    std::string deploy = read_file("net.prototxt"), model = read_file("net.caffemodel");
    for (bool from_memory : {false, true}) {
        INetworkDefinition *network = builder.createNetworkV2(0);
        nvcaffeparser1::ICaffeParser *parser = nvcaffeparser1::createCaffeParser();
        auto *blobs = from_memory ? parser->parseBuffers(deploy.data(), deploy.size(), model.data(),
                                                         model.size(), *network, DataType::kFLOAT)
                                  : parser->parse((folder + "/net.prototxt").c_str(),
                                                  (folder + "/net.caffemodel").c_str(), *network,
                                                  DataType::kFLOAT);
        EXPECT(blobs && !blobs->find("absent") &&
               has_shape(blobs->find("mixed")->getDimensions(), {3, 2, 2}));
        network->markOutput(*blobs->find("mixed"));
        nvcaffeparser1::IBinaryProtoBlob *mean =
            parser->parseBinaryProto((folder + "/mean.binaryproto").c_str());
        EXPECT(mean && mean->getDimensions().c() == 2 &&
               static_cast<const float *>(mean->getData())[7] == 7);
        mean->destroy(), parser->destroy();
        ICudaEngine *engine = build(builder, network);
        EXPECT(near(infer(*engine, 2, noise(16)),
                    mix_channels(noise(16), read_floats("kernel"), 2, 4)));
        engine->destroy();
    }
}

/* The model adds a bias to the last axis, which is the program's first. */
static void test_uff(IBuilder &builder) {
    INetworkDefinition *network = builder.createNetworkV2(0);
    nvuffparser::IUffParser *parser = nvuffparser::createUffParser();
    parser->registerInput("x", Dims3(2, 1, 3), nvuffparser::UffInputOrder::kNCHW);
    parser->registerOutput("y");
    EXPECT(parser->parse((folder + "/net.uff").c_str(), *network, DataType::kFLOAT));
    parser->destroy();
    ICudaEngine *engine = build(builder, network);
    EXPECT(near(infer(*engine, 1, {1, 2, 3, 4, 5, 6}), {11, 24, 12, 25, 13, 26}));
    engine->destroy();
}

static void test_plugins_without_a_creator(IBuilder &builder) {
    for (float factor : {2.0F, 0.0F}) {
        INetworkDefinition *network = builder.createNetworkV2(0);
        ITensor *x = network->addInput("x", DataType::kFLOAT, Dims2{1, 2});
        ScalePlugin plugin({factor, 0}, "Relu");
        network->markOutput(*network->addPluginV2(&x, 1, plugin)->getOutput(0));
        ICudaEngine *engine = builder.buildCudaEngine(*network);
        network->destroy();
        EXPECT(engine);
        Buffer<> in(Floats{-1, 2}), out(2);
        void *bindings[] = {in.data, out.data};
        IExecutionContext *context = engine->createExecutionContext();
        engine->destroy();
        if (factor != 0) EXPECT(context->execute(1, bindings) && near(out.read(), {-2, 4}));
        if (factor == 0)
            EXPECT(!context->execute(1, bindings) && logger.said("threw an exception"));
        context->destroy();
    }
}

int main(int, char **argv) {
    folder = argv[1];
    IBuilder *builder = createInferBuilder(logger);
    test_layers(*builder);
    test_weights_may_be_freed_before_the_engine_is_saved(*builder);
    test_rnn(*builder);
    test_calibration(*builder);
    test_caffe(*builder);
    test_uff(*builder);
    test_plugins_without_a_creator(*builder);
    builder->destroy();
    EXPECT(logger.last_error.empty());
}
