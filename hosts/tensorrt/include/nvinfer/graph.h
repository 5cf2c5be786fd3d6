/* Tensors and layers, kept in step with a kiln_network. A layer is edited after it is added, so it
 * is written there, as one node of the domain "trt", only when a shape is asked for or a build
 * starts. */
#pragma once

#include "plugin_record.h"

#include <cmath>

namespace nvinfer1 {

KILN_ENUM(LayerType, kRNN_V2, kCONVOLUTION, kCAST, kACTIVATION, kPOOLING, kLRN, kSCALE, kSOFTMAX,
          kDECONVOLUTION, kCONCATENATION, kELEMENTWISE, kPLUGIN, kUNARY, kPADDING, kSHUFFLE,
          kREDUCE, kTOPK, kGATHER, kMATRIX_MULTIPLY, kRAGGED_SOFTMAX, kCONSTANT, kIDENTITY,
          kPLUGIN_V2, kSLICE, kSHAPE, kPARAMETRIC_RELU, kRESIZE, kTRIP_LIMIT, kRECURRENCE,
          kITERATOR, kLOOP_OUTPUT, kSELECT, kFILL, kQUANTIZE, kDEQUANTIZE, kCONDITION,
          kCONDITIONAL_INPUT, kCONDITIONAL_OUTPUT, kSCATTER, kEINSUM, kASSERTION, kONE_HOT,
          kNON_ZERO, kGRID_SAMPLE, kNMS, kREVERSE_SEQUENCE, kNORMALIZATION, kPLUGIN_V3, kSQUEEZE,
          kUNSQUEEZE, kCUMULATIVE, kFULLY_CONNECTED, kRNN_V2);

class ILayer;
class ITensor;

namespace kiln {

class Build;
class Parser;
class Scope;

/* As in an unnamed layer's name, which calibration caches hold. Without spaces, its node's type. */
inline const char *title_of(LayerType type) {
    static const char *const titles[] = {"Convolution",
                                         "Cast",
                                         "Activation",
                                         "Pooling",
                                         "LRN",
                                         "Scale",
                                         "Softmax",
                                         "Deconvolution",
                                         "Concatenation",
                                         "ElementWise",
                                         "Plugin",
                                         "Unary",
                                         "Padding",
                                         "Shuffle",
                                         "Reduce",
                                         "TopK",
                                         "Gather",
                                         "Matrix Multiply",
                                         "Ragged Softmax",
                                         "Constant",
                                         "Identity",
                                         "PluginV2",
                                         "Slice",
                                         "Shape",
                                         "Parametric ReLU",
                                         "Resize",
                                         "TripLimit",
                                         "Recurrence",
                                         "Iterator",
                                         "LoopOutput",
                                         "Select",
                                         "Fill",
                                         "Quantize",
                                         "Dequantize",
                                         "Condition",
                                         "ConditionalInput",
                                         "ConditionalOutput",
                                         "Scatter",
                                         "Einsum",
                                         "Assertion",
                                         "OneHot",
                                         "NonZero",
                                         "GridSample",
                                         "NMS",
                                         "ReverseSequence",
                                         "Normalization",
                                         "PluginV3",
                                         "Squeeze",
                                         "Unsqueeze",
                                         "Cumulative",
                                         "Fully Connected",
                                         "RNN"};
    return titles[size_t(type)];
}

inline std::string node_type_of(LayerType type) {
    std::string name = title_of(type);
    return name.erase(std::remove(name.begin(), name.end(), ' '), name.end()), name;
}

struct Setting {
    kiln_attribute_kind kind;
    std::vector<int64_t> ints;
    std::vector<float> floats;
    std::string string;

    kiln_attribute attribute(const std::string &name) const {
        if (kind == KILN_ATTRIBUTE_INTS) return {name.c_str(), kind, ints.size(), ints.data()};
        if (kind == KILN_ATTRIBUTE_FLOATS)
            return {name.c_str(), kind, floats.size(), floats.data()};
        return {name.c_str(), kind, string.size(), string.data()};
    }
};

/* What a network's tensors and layers share. */
class Graph : public Reporter {
  protected:
    Graph(const Reporter *parent, bool has_implicit_batch)
        : Reporter(parent), batch_axes_(has_implicit_batch) {
        call(kiln_network_create, into(handle_));
    }

    /* A setter cannot say that it failed, so the build does. */
    bool spoil(const std::string &why) { return fault_ = why, fail(why); }

    ITensor *new_tensor(const std::string &name);
    ITensor *tensor_named(const std::string &name);
    void enlist(ILayer *layer, LayerType type, std::vector<ITensor *> inputs, size_t outputs,
                Plugin plugin);
    template <typename Layer>
    Layer *add(LayerType type, std::vector<ITensor *> inputs, size_t outputs = 1,
               Plugin plugin = Plugin()) {
        auto layer = std::make_shared<Layer>();
        owned_.push_back(layer);
        return enlist(layer.get(), type, std::move(inputs), outputs, std::move(plugin)),
               layer.get();
    }
    void touch(ILayer *layer);
    void touch_all();
    bool save();
    bool infer(const ITensor &tensor, kiln_tensor &signature);
    bool rename(ITensor &tensor);

    NetworkHandle handle_;
    int batch_axes_;
    bool copies_weights_ = false; /* for an engine that outlives the program's copy */
    std::vector<ITensor *> inputs_, outputs_;
    std::vector<ILayer *> layers_, unsaved_;
    std::vector<ITensor *> tensors_;
    std::map<std::string, ITensor *> by_key_;
    std::map<const void *, std::string> weight_names_;
    std::vector<std::shared_ptr<void>> owned_;
    size_t node_count_ = 0;
    int64_t edits_ = 0;
    std::string fault_;

    friend class nvinfer1::ILayer;
    friend class nvinfer1::ITensor;
    friend class Build;
    friend class Parser;
    friend class Scope;
};

} // namespace kiln

class ITensor : public INoCopy {
  public:
    ITensor(kiln::Graph &graph, const std::string &key) : graph_(graph), key_(key), name_(key) {}

    const char *getName() const noexcept { return name_.c_str(); }
    void setName(const char *name) noexcept { name_ = kiln::text(name), graph_.rename(*this); }
    bool isNetworkInput() const noexcept { return is_among(graph_.inputs_); }
    bool isNetworkOutput() const noexcept { return is_among(graph_.outputs_); }

    Dims getDimensions() const noexcept {
        kiln_tensor signature;
        return graph_.infer(*this, signature) ? kiln::dims_of(signature, graph_.batch_axes_)
                                              : kiln::no_dims();
    }
    void setDimensions(const Dims &dims) noexcept {
        if (!isNetworkInput())
            return (void)graph_.spoil(kiln::in_quotes(name_) +
                                      " is not an input, so its shape cannot be set");
        declare(declared_.dtype, dims);
    }
    const char *getDimensionName(int32_t index) const noexcept {
        return size_names_.count(index) ? size_names_.at(index).c_str() : nullptr;
    }
    void setDimensionName(int32_t index, const char *name) noexcept {
        if (isNetworkInput() &&
            !graph_.call(kiln_network_name_size, graph_.handle_.get(), key_.c_str(), index, name))
            return;
        name ? void(size_names_[index] = name) : void(size_names_.erase(index));
    }

    DataType getType() const noexcept {
        kiln_tensor signature = kiln_tensor();
        return kiln::type_of(outer_ ? outer_ : (graph_.infer(*this, signature), signature.dtype));
    }
    /* Counts for an input or an output, which is converted at the edge of the engine. */
    void setType(DataType type) noexcept {
        if (!(outer_ = kiln::dtype_of(type)))
            graph_.spoil("Kiln does not support the type of " + kiln::in_quotes(name_));
    }

    bool setDynamicRange(float min, float max) noexcept {
        if (!(min <= max) || !std::isfinite(max - min))
            return graph_.fail("a dynamic range must be finite, and in order");
        return low_ = min, high_ = max, has_range_ = true;
    }
    bool dynamicRangeIsSet() const noexcept { return has_range_; }
    void resetDynamicRange() noexcept { has_range_ = false; }
    float getDynamicRangeMin() const noexcept { return has_range_ ? low_ : NAN; }
    float getDynamicRangeMax() const noexcept { return has_range_ ? high_ : NAN; }
    float getDynamicRange() const noexcept { return (std::max)(std::fabs(low_), std::fabs(high_)); }

    KILN_KEPT(TensorFormats, AllowedFormats, 1);
    KILN_KEPT(TensorLocation, Location, TensorLocation::kDEVICE);
    KILN_KEPT(bool, BroadcastAcrossBatch, false);
    bool isShapeTensor() const noexcept;
    bool isExecutionTensor() const noexcept { return !isShapeTensor(); }

  private:
    friend class ILayer;
    friend class INetworkDefinition;
    friend class kiln::Build;
    friend class kiln::Graph;
    friend class kiln::Parser;

    bool is_among(const std::vector<ITensor *> &list) const {
        return std::find(list.begin(), list.end(), this) != list.end();
    }

    bool declare(kiln_dtype dtype, const Dims &dims) {
        kiln_tensor signature = {
            dtype, dims.nbDims + graph_.batch_axes_, {-1}, nullptr, KILN_MEMORY_HOST};
        if (!kiln::is_valid(dims) || signature.rank > KILN_MAX_RANK)
            return graph_.spoil("an input has at most 8 axes, the batch among them");
        std::copy(dims.d, dims.d + dims.nbDims, signature.shape + graph_.batch_axes_);
        kiln_network *network = graph_.handle_.get();
        if (!graph_.call(kiln_network_set_input, network, key_.c_str(), &signature))
            return graph_.spoil("an input is invalid");
        declared_ = signature, is_saved_ = true, graph_.edits_++;
        return !graph_.batch_axes_ ||
               graph_.call(kiln_network_name_size, network, key_.c_str(), 0, "batch");
    }

    kiln::Graph &graph_;
    std::string key_, name_; /* in the kiln_network, and as it will be once that name is free */
    bool is_saved_ = false;  /* the kiln_network mentions it */
    kiln_tensor declared_ = kiln_tensor();
    mutable kiln_tensor inferred_ = kiln_tensor();
    mutable int64_t inferred_at_ = -1;
    kiln_dtype outer_ = 0;
    bool holds_codes_ = false; /* an input that was added as INT8 */
    bool has_range_ = false;
    float low_ = 0, high_ = 0;
    std::map<int32_t, std::string> size_names_;
};

/* A layer's state is all here: its classes only name its settings. */
class ILayer : public INoCopy {
  public:
    LayerType getType() const noexcept { return type_; }
    const char *getName() const noexcept { return name_.c_str(); }
    void setName(const char *name) noexcept { name_ = kiln::text(name), graph_->touch(this); }
    const char *getMetadata() const noexcept { return metadata_.c_str(); }
    void setMetadata(const char *metadata) noexcept { metadata_ = kiln::text(metadata); }

    int32_t getNbInputs() const noexcept { return kiln::count(inputs_); }
    int32_t getNbOutputs() const noexcept { return kiln::count(outputs_); }
    ITensor *getInput(int32_t index) const noexcept { return kiln::at(inputs_, index); }
    ITensor *getOutput(int32_t index) const noexcept { return kiln::at(outputs_, index); }
    void setInput(int32_t index, ITensor &tensor) noexcept {
        enum { OPTIONAL_INPUTS = 6 };
        if (index < 0 || index >= getNbInputs() + OPTIONAL_INPUTS || &tensor.graph_ != graph_)
            return (void)graph_->spoil("layer " + kiln::in_quotes(name_) +
                                       " cannot take that input");
        inputs_.resize((std::max)(inputs_.size(), size_t(index) + 1));
        inputs_[size_t(index)] = &tensor, graph_->touch(this);
    }

    void setPrecision(DataType type) noexcept { precision_ = kiln::dtype_of(type); }
    DataType getPrecision() const noexcept { return kiln::type_of(precision_); }
    bool precisionIsSet() const noexcept { return precision_ != 0; }
    void resetPrecision() noexcept { precision_ = 0; }

    /* Some layers convert to it. Of the others it asks that precision. */
    void setOutputType(int32_t index, DataType type) noexcept {
        output_types_[index] = type;
        if (converts(type)) put("to_type", type);
    }
    DataType getOutputType(int32_t index) const noexcept {
        if (outputTypeIsSet(index)) return output_types_.at(index);
        return getOutput(index) ? getOutput(index)->getType() : DataType::kFLOAT;
    }
    bool outputTypeIsSet(int32_t index) const noexcept { return output_types_.count(index) != 0; }
    void resetOutputType(int32_t index) noexcept {
        if (output_types_.erase(index) && type_ == LayerType::kIDENTITY) forget("to_type");
    }

  protected:
    friend class INetworkDefinition;
    friend class ITensor;
    friend class kiln::Build;
    friend class kiln::Graph;
    friend class kiln::Parser;
    friend class kiln::Scope;

    bool is_editable() const {
        return !is_parsed_ ||
               graph_->spoil(
                   "layer " + kiln::in_quotes(name_) +
                   " comes from a model, so only its name, inputs and precision can change");
    }
    kiln::Setting &edit(const std::string &key, kiln_attribute_kind kind) {
        if (is_editable()) graph_->touch(this);
        return settings_[key] = kiln::Setting{kind, {}, {}, ""};
    }
    void forget(const char *key) { settings_.erase(key), graph_->touch(this); }
    template <typename T> void put(const char *key, T number) {
        edit(key, KILN_ATTRIBUTE_INTS).ints.assign(1, int64_t(number));
    }
    void put(const char *key, float number) {
        edit(key, KILN_ATTRIBUTE_FLOATS).floats.assign(1, number);
    }
    void put(const char *key, const char *string) {
        edit(key, KILN_ATTRIBUTE_STRING).string = kiln::text(string);
    }
    void put(const char *key, DataType type) {
        put(key, kiln::dtype_of(type) ? kiln::dtype_of(type) : -1);
    }
    void put(const char *key, Dims dims) {
        if (!kiln::is_valid(dims))
            graph_->spoil("layer " + kiln::in_quotes(name_) + " was given invalid Dims");
        edit(key, KILN_ATTRIBUTE_INTS).ints = kiln::sizes_of(dims);
    }

    const kiln::Setting *find(const char *key) const {
        if (is_parsed_)
            graph_->refuse("reading the settings of " + kiln::in_quotes(name_) +
                           ", which comes from a model");
        auto found = settings_.find(key);
        return found == settings_.end() ? nullptr : &found->second;
    }
    template <typename T> T get(const char *key, T initial) const {
        const kiln::Setting *found = find(key);
        return found ? T(found->ints[0]) : initial;
    }
    float get(const char *key, float initial) const {
        return find(key) ? find(key)->floats[0] : initial;
    }
    const char *get(const char *key, const char *initial) const {
        return find(key) ? find(key)->string.c_str() : initial;
    }
    DataType get(const char *key, DataType initial) const {
        return kiln::type_of(get(key, kiln::dtype_of(initial)));
    }
    Dims get(const char *key, Dims initial) const {
        const kiln::Setting *found = find(key);
        return found ? kiln::dims_of(found->ints.data(), kiln::count(found->ints)) : initial;
    }

    /* Weights stand in for the input at their place. */
    void put_weights(size_t place, Weights weights) {
        if (is_editable()) weights_[place] = weights, graph_->touch(this);
    }
    Weights get_weights(size_t place) const {
        return find(""), weights_.count(place) ? weights_.at(place) : Weights();
    }

    /* The axis that TensorRT takes for the channels. */
    int32_t channel_axis() const { return (std::max)(inputs_[0]->getDimensions().nbDims - 3, 0); }
    void set_output_count(size_t outputs) {
        for (size_t i = outputs_.size(); i < outputs; i++)
            outputs_.push_back(
                graph_->new_tensor(name_ + "_output" + (i ? "_" + std::to_string(i + 1) : "")));
        outputs_.resize(outputs);
    }

    kiln::Plugin plugin_;
    void *scope_ = nullptr; /* its loop or conditional */

  private:
    bool converts(DataType type) const {
        if (is_parsed_) return false;
        if (type_ == LayerType::kIDENTITY)
            return type != DataType::kINT8; /* that means quantised */
        return type_ == LayerType::kCAST || type_ == LayerType::kFILL ||
               type_ == LayerType::kQUANTIZE || type_ == LayerType::kDEQUANTIZE;
    }

    bool save_weights(size_t place, const Weights &weights, std::string &name) const {
        auto named = graph_->weight_names_.find(weights.values);
        name = named != graph_->weight_names_.end()
                   ? named->second
                   : "(Layer* " + std::to_string(index_) + ") weights " + std::to_string(place);
        kiln_tensor tensor = {kiln::dtype_of(weights.type),
                              1,
                              {weights.count},
                              const_cast<void *>(weights.values),
                              KILN_MEMORY_HOST};
        std::vector<int8_t> unpacked; /* TensorRT has two to a byte */
        for (int64_t i = 0; weights.type == DataType::kINT4 && weights.values && i < weights.count;
             i++)
            unpacked.push_back(int8_t(
                ((static_cast<const uint8_t *>(weights.values)[i / 2] >> i % 2 * 4 & 15) ^ 8) - 8));
        if (!unpacked.empty()) tensor.data = unpacked.data();
        kiln_network *network = graph_->handle_.get();
        if (graph_->copies_weights_ || !unpacked.empty())
            return graph_->call(kiln_network_set_constant, network, name.c_str(), &tensor);
        return graph_->call(kiln_network_lend_constant, network, name.c_str(), &tensor, nullptr,
                            nullptr);
    }

    /* `names` has its inputs, and the node's place is made if it is `npos`. */
    bool save_node(size_t &place, kiln_network_layer node, const std::vector<std::string> &names) {
        std::vector<const char *> inputs;
        for (const std::string &name : names) inputs.push_back(name.c_str());
        node.name = name_.c_str(), node.input_count = inputs.size(), node.inputs = inputs.data();
        kiln_network *network = graph_->handle_.get();
        if (place != std::string::npos)
            return graph_->call(kiln_network_replace_layer, network, place, &node);
        return graph_->call(kiln_network_add_layer, network, &node) &&
               (place = graph_->node_count_++, true);
    }

    bool save() {
        std::vector<std::string> inputs;
        for (ITensor *tensor : inputs_)
            inputs.push_back(tensor ? (tensor->is_saved_ = true, tensor->key_) : "");
        if (is_parsed_)
            return save_node(node_, *kiln_network_layer_at(graph_->handle_.get(), node_), inputs);
        for (auto &entry : weights_) {
            inputs.resize((std::max)(inputs.size(), entry.first + 1));
            bool is_wanted = inputs[entry.first].empty() &&
                             (entry.second.count || type_ == LayerType::kCONSTANT);
            if (is_wanted && !save_weights(entry.first, entry.second, inputs[entry.first]))
                return false;
        }
        std::vector<const char *> outputs;
        for (ITensor *tensor : outputs_)
            outputs.push_back(tensor->key_.c_str()), tensor->is_saved_ = true;
        std::vector<kiln_attribute> attributes;
        for (auto &entry : settings_) attributes.push_back(entry.second.attribute(entry.first));
        kiln_network_layer node = {
            "",      node_type_.c_str(), domain_,          1, 0, outputs.size(), attributes.size(),
            nullptr, outputs.data(),     attributes.data()};
        if (type_ != LayerType::kRECURRENCE || inputs.size() < 2)
            return save_node(node_, node, inputs);
        /* The next value comes by a node of its own, so that the network has no cycle. */
        if (!save_node(node_, node, {inputs[0]})) return false;
        node.type = "Feedback", node.output_count = 0;
        return save_node(feedback_node_, node, {outputs[0], inputs[1]});
    }

    kiln::Graph *graph_ = nullptr;
    LayerType type_ = LayerType::kPLUGIN;
    std::string name_, metadata_, node_type_;
    const char *domain_ = "trt";
    std::vector<ITensor *> inputs_, outputs_;
    std::map<std::string, kiln::Setting> settings_;
    std::map<size_t, Weights> weights_;
    std::map<int32_t, DataType> output_types_;
    kiln_dtype precision_ = 0;
    size_t index_ = 0, node_ = std::string::npos, feedback_node_ = std::string::npos;
    bool is_parsed_ = false, is_unsaved_ = false;
};

/* Whether a few integers reach a place where a layer takes sizes. */
inline bool ITensor::isShapeTensor() const noexcept {
    kiln_tensor signature;
    if (!graph_.infer(*this, signature) || kiln::is_float(signature.dtype) || signature.rank > 1 ||
        kiln::volume(signature) < 0)
        return false;
    return graph_.save() && kiln_trt_is_shape_tensor(graph_.handle_.get(), key_.c_str()) != 0;
}

namespace kiln {

inline ITensor *Graph::new_tensor(const std::string &name) {
    std::string key = name;
    while (by_key_.count(key)) key += "'";
    auto tensor = std::make_shared<ITensor>(*this, key);
    owned_.push_back(tensor), tensors_.push_back(tensor.get());
    return by_key_[key] = tensor.get();
}

inline ITensor *Graph::tensor_named(const std::string &name) {
    ITensor *tensor = by_key_.count(name) ? by_key_[name] : new_tensor(name);
    return tensor->is_saved_ = true, tensor;
}

inline void Graph::enlist(ILayer *layer, LayerType type, std::vector<ITensor *> inputs,
                          size_t outputs, Plugin plugin) {
    layer->plugin_ = std::move(plugin);
    layer->graph_ = this, layer->type_ = type, layer->node_type_ = node_type_of(type);
    layer->index_ = layers_.size(), layer->inputs_ = std::move(inputs);
    static const char *const generations[8] = {"", "Ext", "IOExt", "DynamicExt", "", "DynamicExt"};
    std::string title =
        title_of(type) + text(layer->plugin_ ? generations[layer->plugin_.kind()] : "");
    layer->name_ = "(Unnamed Layer* " + std::to_string(layer->index_) + ") [" + title + "]";
    layer->set_output_count(outputs);
    layers_.push_back(layer);
    for (const ITensor *input : layer->inputs_)
        if (input && &input->graph_ != this)
            spoil("layer " + in_quotes(layer->name_) + " reads a tensor of another network");
    if (batch_axes_) layer->put("implicit_batch", 1);
    touch(layer);
}

inline void Graph::touch(ILayer *layer) {
    if (!layer->is_unsaved_) unsaved_.push_back(layer);
    layer->is_unsaved_ = true, edits_++;
}

inline void Graph::touch_all() {
    for (ILayer *layer : layers_)
        if (!layer->weights_.empty()) touch(layer);
}

inline bool Graph::save() {
    for (ILayer *layer : unsaved_) {
        if (layer->is_unsaved_ && !layer->save())
            return fail("layer " + in_quotes(layer->name_) + " is invalid");
        layer->is_unsaved_ = false;
    }
    return unsaved_.clear(), true;
}

/* Answers last until the next edit, so the program may free its weights after the build. */
inline bool Graph::infer(const ITensor &tensor, kiln_tensor &signature) {
    if (tensor.declared_.dtype && tensor.declared_.rank >= 0)
        return signature = tensor.declared_, true;
    if (tensor.inferred_at_ != edits_ && !(save() && call(kiln_network_infer, handle_.get(),
                                                          tensor.key_.c_str(), &tensor.inferred_)))
        return false;
    return signature = tensor.inferred_, tensor.inferred_at_ = edits_, true;
}

/* False while another tensor has the name. */
inline bool Graph::rename(ITensor &tensor) {
    if (tensor.key_ == tensor.name_) return true;
    if (tensor.name_.empty() || by_key_.count(tensor.name_)) return false;
    if (tensor.is_saved_ && kiln_network_rename_tensor(handle_.get(), tensor.key_.c_str(),
                                                       tensor.name_.c_str(), nullptr))
        return false;
    by_key_.erase(tensor.key_);
    return by_key_[tensor.key_ = tensor.name_] = &tensor, true;
}

} // namespace kiln
} // namespace nvinfer1
