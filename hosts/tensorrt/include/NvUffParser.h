/* TensorRT's UFF parser, over Kiln's reader. */
#ifndef NV_UFF_PARSER_H
#define NV_UFF_PARSER_H

#include "NvInfer.h"
#include "nvinfer/parser.h"

#define UFF_REQUIRED_VERSION_MAJOR 0
#define UFF_REQUIRED_VERSION_MINOR 6
#define UFF_REQUIRED_VERSION_PATCH 9

namespace nvuffparser {

enum class UffInputOrder : int32_t { kNCHW, kNHWC, kNC };

/* The type of the weights is left to the builder's flags. */
class IUffParser : public nvinfer1::kiln::Parser {
    using Model = nvinfer1::kiln::NetworkHandle;

  public:
    void destroy() noexcept { delete this; }

    /* The sizes leave out the batch, and are in the order of the program's data. */
    bool registerInput(const char *inputName, nvinfer1::Dims inputDims,
                       UffInputOrder inputOrder) noexcept {
        if (!inputName || !nvinfer1::kiln::is_known(inputDims) ||
            inputDims.nbDims == nvinfer1::Dims::MAX_DIMS)
            return false;
        return inputs_[inputName] = std::make_pair(inputDims, inputOrder), true;
    }
    bool registerOutput(const char *outputName) noexcept {
        return outputName && (outputs_.push_back(outputName), true);
    }

    bool parse(const char *file, nvinfer1::INetworkDefinition &network,
               nvinfer1::DataType = nvinfer1::DataType::kFLOAT) noexcept {
        Model model;
        network.call(kiln_network_read, file, nullptr, nvinfer1::kiln::into(model));
        return take(network, std::move(model));
    }
    bool parseBuffer(const char *buffer, std::size_t size, nvinfer1::INetworkDefinition &network,
                     nvinfer1::DataType = nvinfer1::DataType::kFLOAT) noexcept {
        Model model;
        network.call(kiln_network_read_bytes, buffer, size, nullptr, nvinfer1::kiln::into(model));
        return take(network, std::move(model));
    }

    int32_t getUffRequiredVersionMajor() noexcept { return UFF_REQUIRED_VERSION_MAJOR; }
    int32_t getUffRequiredVersionMinor() noexcept { return UFF_REQUIRED_VERSION_MINOR; }
    int32_t getUffRequiredVersionPatch() noexcept { return UFF_REQUIRED_VERSION_PATCH; }
    void setPluginNamespace(const char *) noexcept {}
    KILN_KEPT(nvinfer1::IErrorRecorder *, ErrorRecorder, nullptr);

  private:
    /* TensorFlow's layers read channels last. */
    static void move_channels(nvinfer1::INetworkDefinition &network, nvinfer1::ITensor &input) {
        int32_t parsed = network.getNbLayers();
        nvinfer1::IShuffleLayer *shuffle = network.addShuffle(input);
        shuffle->setFirstTranspose(network.hasImplicitBatchDimension()
                                       ? nvinfer1::Permutation{{1, 2, 0}}
                                       : nvinfer1::Permutation{{0, 2, 3, 1}});
        for (int32_t i = 0; i < parsed; i++)
            for (int32_t j = 0; j < network.getLayer(i)->getNbInputs(); j++)
                if (network.getLayer(i)->getInput(j) == &input)
                    network.getLayer(i)->setInput(j, *shuffle->getOutput(0));
    }

    bool shape_input(nvinfer1::INetworkDefinition &network, nvinfer1::ITensor &input) {
        nvinfer1::Dims stated = declared(input), dims = stated;
        auto given = inputs_.find(input.getName());
        if (given == inputs_.end())
            return stated.nbDims > 0
                       ? declare(input, dims)
                       : network.fail("input " + nvinfer1::kiln::in_quotes(input.getName()) +
                                      " needs registerInput");
        dims.nbDims = 1, dims.d[0] = 1;
        for (int64_t size : nvinfer1::kiln::sizes_of(given->second.first))
            dims.d[dims.nbDims++] = nvinfer1::kiln::Size(size);
        /* Programs pad a vector with sizes of 1. */
        for (int32_t axis = dims.nbDims - 1;
             axis > 0 && stated.nbDims > 0 && dims.nbDims > stated.nbDims; axis--)
            if (dims.d[axis] == 1)
                std::copy(dims.d + axis + 1, dims.d + dims.nbDims--, dims.d + axis);
        if (!declare(input, dims)) return false;
        if (dims.nbDims == 4 && given->second.second == UffInputOrder::kNCHW)
            move_channels(network, input);
        return true;
    }

    bool take(nvinfer1::INetworkDefinition &network, Model model) {
        if (!model || !adopt(network, std::move(model), outputs_.empty())) return false;
        for (auto &given : inputs_)
            if (!find(network, given.first) || !find(network, given.first)->isNetworkInput())
                return network.fail("the model has no input " +
                                    nvinfer1::kiln::in_quotes(given.first));
        for (int32_t i = 0; i < network.getNbInputs(); i++)
            if (!shape_input(network, *network.getInput(i))) return false;
        for (const std::string &name : outputs_) {
            nvinfer1::ITensor *output = find(network, name);
            if (!output)
                return network.fail("the model has no node " + nvinfer1::kiln::in_quotes(name));
            network.markOutput(*output);
        }
        return true;
    }

    std::map<std::string, std::pair<nvinfer1::Dims, UffInputOrder>> inputs_;
    std::vector<std::string> outputs_;
};

inline IUffParser *createUffParser() noexcept { return new IUffParser; }
inline void shutdownProtobufLibrary() noexcept {}

} // namespace nvuffparser

#endif
