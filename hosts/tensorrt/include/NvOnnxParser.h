/* TensorRT's ONNX parser, over Kiln's reader. */
#ifndef NV_ONNX_PARSER_H
#define NV_ONNX_PARSER_H

#include "NvInfer.h"
#include "nvinfer/parser.h"

#define NV_ONNX_PARSER_MAJOR 0
#define NV_ONNX_PARSER_MINOR 1
#define NV_ONNX_PARSER_PATCH 0
static constexpr int32_t NV_ONNX_PARSER_VERSION = 100;

using SubGraph_t = std::pair<std::vector<size_t>, bool>;
using SubGraphCollection_t = std::vector<SubGraph_t>;

namespace nvonnxparser {

enum class ErrorCode : int {
    kSUCCESS,
    kINTERNAL_ERROR,
    kMEM_ALLOC_FAILED,
    kMODEL_DESERIALIZE_FAILED,
    kINVALID_VALUE,
    kINVALID_GRAPH,
    kINVALID_NODE,
    kUNSUPPORTED_GRAPH,
    kUNSUPPORTED_NODE,
    kUNSUPPORTED_NODE_ATTR,
    kUNSUPPORTED_NODE_INPUT,
    kUNSUPPORTED_NODE_DATATYPE,
    kUNSUPPORTED_NODE_DYNAMIC,
    kUNSUPPORTED_NODE_SHAPE,
    kREFIT_FAILED
};

enum class OnnxParserFlag : int32_t {
    kNATIVE_INSTANCENORM,
    kENABLE_UINT8_AND_ASYMMETRIC_QUANTIZATION_DLA,
    kREPORT_CAPABILITY_DLA,
    kENABLE_PLUGIN_OVERRIDE,
    kADJUST_FOR_DLA
};
using OnnxParserFlags = uint32_t;

class IParserError {
  public:
    IParserError(ErrorCode code, const std::string &message) : code_(code), message_(message) {
        /* As in: node "fc1" (Gemm) */
        size_t name = message.find("node \""), type = message.find("\" (", name),
               end = message.find(')', type);
        if (end == std::string::npos) return;
        name_ = message.substr(name + 6, type - name - 6),
        type_ = message.substr(type + 3, end - type - 3);
    }
    ErrorCode code() const { return code_; }
    const char *desc() const { return message_.c_str(); }
    const char *nodeName() const { return name_.c_str(); }
    const char *nodeOperator() const { return type_.c_str(); }

    /* Places in TensorRT's own source, and the node's index, which Kiln does not keep. */
    const char *file() const { return ""; }
    const char *func() const { return ""; }
    int line() const { return -1; }
    int node() const { return -1; }
    const char *const *localFunctionStack() const { return nullptr; }
    int32_t localFunctionStackSize() const { return 0; }

  private:
    ErrorCode code_;
    std::string message_, name_, type_;
};

namespace detail {

class Reader : public nvinfer1::kiln::Parser {
  public:
    int getNbErrors() const noexcept { return int(errors_.size()); }
    const IParserError *getError(int index) const noexcept {
        return index >= 0 && index < getNbErrors() ? errors_[size_t(index)].get() : nullptr;
    }
    void clearErrors() noexcept { errors_.clear(); }

  protected:
    using Model = nvinfer1::kiln::NetworkHandle;
    explicit Reader(nvinfer1::ILogger &logger) : logger_(logger) {}

    bool fail(ErrorCode code, const std::string &message) {
        errors_.emplace_back(new IParserError(code, message));
        return logger_.log(nvinfer1::ILogger::Severity::kERROR, message.c_str()), false;
    }

    Model read(const char *path) {
        Model model;
        kiln_error error;
        if (kiln_network_read(path, nullptr, nvinfer1::kiln::into(model), &error))
            fail(ErrorCode::kMODEL_DESERIALIZE_FAILED, error.message);
        return model;
    }
    /* External data is sought beside `path`. */
    Model read(const void *data, size_t size, const char *path) {
        std::string folder = nvinfer1::kiln::text(path);
        folder = folder.substr(0, folder.find_last_of("/\\") + 1) + ".";
        Model model;
        kiln_error error;
        if (kiln_network_read_bytes(data, size, path ? folder.c_str() : nullptr,
                                    nvinfer1::kiln::into(model), &error))
            fail(ErrorCode::kMODEL_DESERIALIZE_FAILED, error.message);
        return model;
    }

  private:
    nvinfer1::ILogger &logger_;
    std::vector<std::unique_ptr<IParserError>> errors_;
};

} // namespace detail

class IParser : public detail::Reader {
  public:
    IParser(nvinfer1::INetworkDefinition &network, nvinfer1::ILogger &logger)
        : Reader(logger), network_(network) {}
    void destroy() noexcept { delete this; }

    bool parseFromFile(const char *onnxModelFile, int) noexcept {
        return take(read(onnxModelFile));
    }
    bool parse(const void *model, size_t size, const char *modelPath = nullptr) noexcept {
        return take(read(model, size, modelPath));
    }
    bool parseWithWeightDescriptors(const void *model, size_t size) noexcept {
        return parse(model, size);
    }

    /* A model is supported whole or not at all. */
    bool supportsModel(const void *model, size_t size, SubGraphCollection_t &subgraphs,
                       const char *modelPath = nullptr) noexcept {
        subgraphs.clear();
        if (!parse(model, size, modelPath)) return false;
        subgraphs.emplace_back(std::vector<size_t>(), true);
        for (int32_t i = 0; i < network_.getNbLayers(); i++)
            subgraphs[0].first.push_back(size_t(i));
        return true;
    }
    bool supportsModelV2(const void *model, size_t size, const char *modelPath = nullptr) noexcept {
        return parse(model, size, modelPath);
    }
    bool supportsOperator(const char *name) const noexcept {
        const char *known;
        for (size_t i = 0; (known = kiln_operator_at(i)) && nvinfer1::kiln::text(name) != known;)
            i++;
        return known != nullptr;
    }

    const nvinfer1::ITensor *getLayerOutputTensor(const char *name, int64_t index) noexcept {
        for (int32_t i = 0; i < network_.getNbLayers(); i++)
            if (nvinfer1::kiln::text(name) == network_.getLayer(i)->getName())
                return network_.getLayer(i)->getOutput(int32_t(index));
        return nullptr;
    }
    const char *const *getUsedVCPluginLibraries(int64_t &nbPluginLibs) const noexcept {
        return nbPluginLibs = 0, nullptr;
    }
    bool setBuilderConfig(const nvinfer1::IBuilderConfig *) noexcept { return true; }

    KILN_KEPT(OnnxParserFlags, Flags, 1);
    void setFlag(OnnxParserFlag flag) noexcept { setFlags(getFlags() | nvinfer1::kiln::bit(flag)); }
    void clearFlag(OnnxParserFlag flag) noexcept {
        setFlags(getFlags() & ~nvinfer1::kiln::bit(flag));
    }
    bool getFlag(OnnxParserFlag flag) const noexcept {
        return (getFlags() & nvinfer1::kiln::bit(flag)) != 0;
    }

  private:
    bool take(Model model) {
        if (!model) return false;
        if (network_.hasImplicitBatchDimension())
            return fail(ErrorCode::kINVALID_VALUE,
                        "an ONNX model needs a network that was created with kEXPLICIT_BATCH");
        if (getFlag(OnnxParserFlag::kENABLE_PLUGIN_OVERRIDE))
            return fail(
                ErrorCode::kINVALID_VALUE,
                "Kiln does not support kENABLE_PLUGIN_OVERRIDE; give the node a type of its own");
        kiln_error error;
        if (kiln_network_infer(model.get(), nullptr, nullptr, &error))
            return fail(error.code == KILN_ERROR_UNSUPPORTED ? ErrorCode::kUNSUPPORTED_NODE
                                                             : ErrorCode::kINVALID_NODE,
                        error.message);
        if (!adopt(network_, std::move(model), true))
            return fail(ErrorCode::kINVALID_GRAPH, "the network is not empty");
        return narrow_ports(network_), true;
    }

    nvinfer1::INetworkDefinition &network_;
};

/* Gives an engine the weights of a model that has the same nodes as its own. */
class IParserRefitter : public detail::Reader {
  public:
    IParserRefitter(nvinfer1::IRefitter &refitter, nvinfer1::ILogger &logger)
        : Reader(logger), refitter_(refitter) {}
    bool refitFromFile(const char *onnxModelFile) noexcept { return take(read(onnxModelFile)); }
    bool refitFromBytes(const void *model, size_t size, const char *modelPath = nullptr) noexcept {
        return take(read(model, size, modelPath));
    }

  private:
    bool take(Model model) {
        kiln_error error;
        if (!model) return false;
        return !kiln_network_take_weights(refitter_.network_.get(), model.get(), &error) ||
               fail(ErrorCode::kREFIT_FAILED, error.message);
    }

    nvinfer1::IRefitter &refitter_;
};

inline IParser *createParser(nvinfer1::INetworkDefinition &network,
                             nvinfer1::ILogger &logger) noexcept {
    return new IParser(network, logger);
}
inline IParserRefitter *createParserRefitter(nvinfer1::IRefitter &refitter,
                                             nvinfer1::ILogger &logger) noexcept {
    return new IParserRefitter(refitter, logger);
}

} // namespace nvonnxparser

extern "C" inline int getNvOnnxParserVersion() noexcept { return NV_ONNX_PARSER_VERSION; }

#endif
