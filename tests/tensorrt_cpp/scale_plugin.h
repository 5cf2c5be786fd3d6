/* y = x * factor, as an IPluginV2IOExt. It works on the host, so that it needs no CUDA compiler. */
#pragma once

#include "common.h"

#include <cstring>

#if NV_TENSORRT_MAJOR >= 8
#define OUTPUTS void *const *
#else
#define OUTPUTS void **
#endif

static int plugins_started;

class ScalePlugin : public nvinfer1::IPluginV2IOExt {
    using DataType = nvinfer1::DataType;
    using Desc = nvinfer1::PluginTensorDesc;
    using Dims = nvinfer1::Dims;

  public:
    struct State {
        float factor;
        int32_t volume;
    };
    explicit ScalePlugin(State state, const char *type = "Scale2") : state_(state), type_(type) {}

    const char *getPluginType() const override { return type_; }
    const char *getPluginVersion() const override { return "1"; }
    const char *getPluginNamespace() const override { return ""; }
    void setPluginNamespace(const char *) override {}
    ScalePlugin *clone() const override { return new ScalePlugin(*this); }
    void destroy() override { delete this; }

    int getNbOutputs() const override { return 1; }
    Dims getOutputDimensions(int, const Dims *inputs, int) override { return inputs[0]; }
    DataType getOutputDataType(int, const DataType *, int) const override {
        return DataType::kFLOAT;
    }
    bool isOutputBroadcastAcrossBatch(int, const bool *, int) const override { return false; }
    bool canBroadcastInputAcrossBatch(int) const override { return false; }
    bool supportsFormatCombination(int pos, const Desc *inOut, int, int) const override {
        return inOut[pos].type == DataType::kFLOAT &&
               inOut[pos].format == nvinfer1::TensorFormat::kLINEAR;
    }
    void configurePlugin(const Desc *in, int, const Desc *, int) override {
        state_.volume = 1;
        for (int i = 0; i < in->dims.nbDims; i++) state_.volume *= int32_t(in->dims.d[i]);
    }
    size_t getWorkspaceSize(int maxBatchSize) const override {
        return size_t(maxBatchSize * state_.volume) * sizeof(float);
    }
    size_t getSerializationSize() const override { return sizeof state_; }
    void serialize(void *buffer) const override { std::memcpy(buffer, &state_, sizeof state_); }

    int initialize() override { return plugins_started++, 0; }
    void terminate() override { plugins_started--; }
    int enqueue(int batchSize, const void *const *inputs, OUTPUTS outputs, void *workspace,
                cudaStream_t stream) override {
        if (state_.factor == 0) throw 0;
        cudaStreamSynchronize(stream);
        Floats values = fetch<float>(inputs[0], size_t(batchSize * state_.volume));
        for (float &value : values) value *= state_.factor;
        send(workspace, values), send(outputs[0], values);
        return cudaStreamSynchronize(nullptr);
    }

  private:
    State state_;
    const char *type_;
};

class ScaleCreator : public nvinfer1::IPluginCreator {
  public:
    const char *getPluginName() const override { return "Scale2"; }
    const char *getPluginVersion() const override { return "1"; }
    const char *getPluginNamespace() const override { return ""; }
    void setPluginNamespace(const char *) override {}
    const nvinfer1::PluginFieldCollection *getFieldNames() override { return &fields_; }
    nvinfer1::IPluginV2 *createPlugin(const char *,
                                      const nvinfer1::PluginFieldCollection *given) override {
        return new ScalePlugin({*static_cast<const float *>(given->fields[0].data), 0});
    }
    nvinfer1::IPluginV2 *deserializePlugin(const char *, const void *data, size_t size) override {
        ScalePlugin::State state;
        EXPECT(size == sizeof state);
        return std::memcpy(&state, data, size), new ScalePlugin(state);
    }

  private:
    nvinfer1::PluginField factor_{"factor", nullptr, nvinfer1::PluginFieldType::kFLOAT32, 1};
    nvinfer1::PluginFieldCollection fields_{1, &factor_};
};
