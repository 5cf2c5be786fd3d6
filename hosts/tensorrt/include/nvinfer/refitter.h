/* New weights for an engine that was built with kREFIT, whose plan keeps its network. */
#pragma once

#include "engine.h"

namespace nvonnxparser {
class IParserRefitter;
}

namespace nvinfer1 {

class IRefitter : public kiln::Reporter {
  public:
    IRefitter(ICudaEngine &engine, ILogger &logger) : Reporter(&logger), state_(engine.state_) {
        if (!call(kiln_engine_network, state_->handle.get(), kiln::into(network_))) return;
        kiln_tensor tensor;
        const char *name;
        for (size_t i = 0; (name = kiln_network_constant(network_.get(), i, &tensor)); i++)
            originals_[name] = tensor;
        const kiln_network_layer *layer;
        for (size_t i = 0; (layer = kiln_network_layer_at(network_.get(), i)); i++)
            for (size_t input = 0; input < layer->input_count; input++) {
                int32_t role = kiln_trt_weights_role(layer, input);
                if (role >= 0 && originals_.count(layer->inputs[input]))
                    roles_.push_back(Role{layer->name, WeightsRole(role), layer->inputs[input]});
            }
    }
    void destroy() noexcept { delete this; }
    explicit operator bool() const { return network_ != nullptr; }

    bool setNamedWeights(const char *name, Weights weights,
                         TensorLocation location = TensorLocation::kHOST) noexcept {
        return set(kiln::text(name), weights, location);
    }
    bool setWeights(const char *layerName, WeightsRole role, Weights weights) noexcept {
        for (const Role &known : roles_)
            if (known.layer == kiln::text(layerName) && known.role == role)
                return setNamedWeights(known.name.c_str(), weights);
        return fail("layer " + kiln::in_quotes(kiln::text(layerName)) +
                    " has no weights in that role");
    }
    bool unsetNamedWeights(const char *name) noexcept {
        return given_.erase(kiln::text(name)) != 0;
    }
    Weights getNamedWeights(const char *name) const noexcept {
        auto found = given_.find(kiln::text(name));
        return found == given_.end() ? Weights() : found->second.first;
    }
    TensorLocation getWeightsLocation(const char *name) const noexcept {
        auto found = given_.find(kiln::text(name));
        return found == given_.end() ? TensorLocation::kHOST : found->second.second;
    }
    Weights getWeightsPrototype(const char *name) const noexcept {
        auto found = originals_.find(kiln::text(name));
        if (found == originals_.end()) return Weights{DataType::kFLOAT, nullptr, -1};
        return Weights{kiln::type_of(found->second.dtype), nullptr, kiln::volume(found->second)};
    }

    int32_t getAllWeights(int32_t size, const char **weightsNames) noexcept {
        int32_t total = 0;
        for (auto &known : originals_)
            if (total++ < size) *weightsNames++ = known.first.c_str();
        return total;
    }
    int32_t getAll(int32_t size, const char **layerNames, WeightsRole *roles) noexcept {
        for (size_t i = 0; int64_t(i) < size && i < roles_.size(); i++)
            layerNames[i] = roles_[i].layer.c_str(), roles[i] = roles_[i].role;
        return kiln::count(roles_);
    }
    /* The plan has every weight, so none is ever missing. */
    int32_t getMissingWeights(int32_t, const char **) noexcept { return 0; }
    int32_t getMissing(int32_t, const char **, WeightsRole *) noexcept { return 0; }

    bool refitCudaEngine() noexcept { return refitCudaEngineAsync(nullptr); }
    /* It has finished when it returns. */
    bool refitCudaEngineAsync(cudaStream_t stream) noexcept {
        for (auto &entry : given_) {
            kiln_tensor tensor = originals_[entry.first];
            tensor.data = const_cast<void *>(entry.second.first.values);
            std::vector<char> copy(
                entry.second.second == TensorLocation::kDEVICE ? kiln::byte_size(tensor) : 0);
            if (!copy.empty()) {
                if (!call(kiln_engine_copy, state_->handle.get(), copy.data(), tensor.data,
                          copy.size(), stream))
                    return false;
                tensor.data = copy.data();
            }
            if (!call(kiln_network_set_constant, network_.get(), entry.first.c_str(), &tensor))
                return false;
        }
        given_.clear();
        kiln::ConfigHandle config = new_config(state_->allocator);
        if (!config || !call(kiln_refit, state_->handle.get(), network_.get(), config.get(),
                             kiln::into(state_->handle)))
            return false;
        return ++state_->refits != 0;
    }

    bool setDynamicRange(const char *, float, float) noexcept {
        return refuse("refitting dynamic ranges");
    }
    int32_t getTensorsWithDynamicRange(int32_t, const char **) const noexcept { return 0; }
    KILN_KEPT_CHECKED(int32_t, MaxThreads, 1);
    KILN_KEPT(bool, WeightsValidation, true);

  private:
    friend class nvonnxparser::IParserRefitter;
    struct Role {
        std::string layer;
        WeightsRole role;
        std::string name;
    };

    bool set(const std::string &name, Weights weights, TensorLocation location) {
        Weights wanted = getWeightsPrototype(name.c_str());
        if (wanted.count < 0) return fail("the engine has no weights " + kiln::in_quotes(name));
        if (weights.type == DataType::kINT4) return refuse("refitting INT4 weights");
        if (!weights.values || weights.count != wanted.count ||
            kiln::dtype_of(weights.type) != originals_[name].dtype)
            return fail("weights " + kiln::in_quotes(name) + " must be " +
                        std::to_string(wanted.count) + " values of " +
                        kiln_dtype_name(originals_[name].dtype));
        return given_[name] = std::make_pair(weights, location), true;
    }

    std::shared_ptr<kiln::EngineState> state_;
    kiln::NetworkHandle network_;
    std::map<std::string, kiln_tensor> originals_;
    std::map<std::string, std::pair<Weights, TensorLocation>> given_;
    std::vector<Role> roles_;
};

inline IRefitter *createInferRefitter(ICudaEngine &engine, ILogger &logger) noexcept {
    std::unique_ptr<IRefitter> refitter(new IRefitter(engine, logger));
    return *refitter ? refitter.release() : nullptr;
}

} // namespace nvinfer1
