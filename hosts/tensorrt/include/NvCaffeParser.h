/* TensorRT's Caffe parser, over Kiln's reader. */
#ifndef NV_CAFFE_PARSER_H
#define NV_CAFFE_PARSER_H

#include "NvInfer.h"
#include "nvinfer/parser.h"

namespace nvcaffeparser1 {

class IBlobNameToTensor {
  public:
    nvinfer1::ITensor *find(const char *name) const noexcept {
        auto found = tensors_.find(nvinfer1::kiln::text(name));
        return found == tensors_.end() ? nullptr : found->second;
    }

  private:
    friend class ICaffeParser;
    std::map<std::string, nvinfer1::ITensor *> tensors_;
};

class IBinaryProtoBlob {
  public:
    explicit IBinaryProtoBlob(nvinfer1::kiln::NetworkHandle holder) : holder_(std::move(holder)) {
        kiln_network_constant(holder_.get(), 0, &blob_);
    }
    void destroy() noexcept { delete this; }
    const void *getData() noexcept { return blob_.data; }
    nvinfer1::DataType getDataType() noexcept { return nvinfer1::DataType::kFLOAT; }
#if NV_TENSORRT_MAJOR < 8
    using Shape = nvinfer1::DimsNCHW;
#else
    using Shape = nvinfer1::Dims4;
#endif
    Shape getDimensions() noexcept {
        Shape dims(1, 1, 1, 1);
        for (int32_t axis = 0; axis < blob_.rank; axis++)
            dims.d[(std::max)(axis + 4 - blob_.rank, 0)] *= nvinfer1::kiln::Size(blob_.shape[axis]);
        return dims;
    }

  private:
    nvinfer1::kiln::NetworkHandle holder_;
    kiln_tensor blob_ = kiln_tensor();
};

class IPluginFactoryV2 {
  public:
    virtual bool isPluginV2(const char *layerName) = 0;
    virtual nvinfer1::IPluginV2 *createPlugin(const char *layerName,
                                              const nvinfer1::Weights *weights, int32_t nbWeights,
                                              const char *libNamespace = "") = 0;
    virtual ~IPluginFactoryV2() = default;
};

/* The type of the weights is left to the builder's flags. */
class ICaffeParser : public nvinfer1::kiln::Parser {
    using Model = nvinfer1::kiln::NetworkHandle;

  public:
    void destroy() noexcept { delete this; }

    /* With no `model`, the weights are random. */
    const IBlobNameToTensor *parse(const char *deploy, const char *model,
                                   nvinfer1::INetworkDefinition &network,
                                   nvinfer1::DataType) noexcept {
        Model read;
        network.call(kiln_network_read, deploy, model ? model : "", nvinfer1::kiln::into(read));
        return take(network, std::move(read));
    }
    const IBlobNameToTensor *parseBuffers(const void *deploy, std::size_t deployLength,
                                          const void *model, std::size_t modelLength,
                                          nvinfer1::INetworkDefinition &network,
                                          nvinfer1::DataType) noexcept {
        Model read;
        network.call(kiln_trt_read_caffe, deploy, deployLength, model, modelLength,
                     nvinfer1::kiln::into(read));
        return take(network, std::move(read));
    }
    IBinaryProtoBlob *parseBinaryProto(const char *fileName) noexcept {
        Model holder;
        kiln_error error;
        kiln_status status =
            kiln_trt_read_caffe_blob(fileName, nvinfer1::kiln::into(holder), &error);
        if (status == KILN_OK) return new IBinaryProtoBlob(std::move(holder));
        if (getLogger()) getLogger()->log(nvinfer1::ILogger::Severity::kERROR, error.message);
        return nullptr;
    }

    void setPluginFactoryV2(IPluginFactoryV2 *factory) noexcept { factory_ = factory; }
    void setPluginNamespace(const char *) noexcept {}
    void setProtobufBufferSize(size_t) noexcept {}
    KILN_KEPT(nvinfer1::IErrorRecorder *, ErrorRecorder, nullptr);

  private:
    const IBlobNameToTensor *take(nvinfer1::INetworkDefinition &network, Model model) {
        if (!model) return nullptr;
        const kiln_network_layer *node;
        for (size_t i = 0; factory_ && (node = kiln_network_layer_at(model.get(), i)); i++)
            if (factory_->isPluginV2(node->name))
                return network.refuse("a plugin factory, which claims layer " +
                                      nvinfer1::kiln::in_quotes(node->name)),
                       nullptr;
        if (!adopt(network, std::move(model), false)) return nullptr;
        blobs_.tensors_.clear();
        for (int32_t i = 0; i < network.getNbInputs(); i++) {
            nvinfer1::ITensor *input = blobs_.tensors_[network.getInput(i)->getName()] =
                network.getInput(i);
            if (!declare(*input, declared(*input))) return nullptr;
        }
        for (int32_t i = 0; i < network.getNbLayers(); i++)
            for (int32_t j = 0; j < network.getLayer(i)->getNbOutputs(); j++)
                blobs_.tensors_[network.getLayer(i)->getOutput(j)->getName()] =
                    network.getLayer(i)->getOutput(j);
        return &blobs_;
    }

    IBlobNameToTensor blobs_;
    IPluginFactoryV2 *factory_ = nullptr;
};

inline ICaffeParser *createCaffeParser() noexcept { return new ICaffeParser; }
inline void shutdownProtobufLibrary() noexcept {}

} // namespace nvcaffeparser1

#endif
