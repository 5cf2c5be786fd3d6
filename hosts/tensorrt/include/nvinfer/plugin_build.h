/* A kiln_plugin's `describe`, for a TensorRT plugin. */
#pragma once

#include "plugin_record.h"

#include <climits>

namespace nvinfer1 {
namespace kiln {

/* Its methods return NULL, or why the plugin cannot serve. */
class PluginBuild {
  public:
    /* The node's last `shape_inputs` inputs give only their values. */
    PluginBuild(kiln_plugin_node *node, Plugin plugin, int32_t shape_inputs)
        : node_(node), plugin_(std::move(plugin)), exprs_(node),
          inputs_(int32_t(node->layer->input_count) - shape_inputs),
          outputs_(int32_t(node->layer->output_count)) {}

    const char *describe() {
        if (!plugin_.can_build()) return "no plugin could be made for it";
        if (inputs_ < 0 || plugin_.output_count() != outputs_)
            return "the plugin has another number of inputs or outputs";
        kind_ = plugin_.kind();
        const char *refusal = kind_ < V2_DYNAMIC ? find_fixed_shapes() : find_open_shapes();
        if (refusal || (refusal = note_ranges()) || (refusal = choose_types())) return refusal;
        if (node_->is_query) return nullptr;
        if ((refusal = kind_ == V3 ? configure_v3() : configure_v2())) return refusal;
        record_.kind = kind_, record_.input_count = inputs_, record_.layer = node_->layer->name;
        saved = record_.write();
        node_->save_fields(node_, saved.data(), saved.size());
        return nullptr;
    }

    std::string saved;

  private:
    /* The first axis is the batch, which these plugins do not see. */
    const char *find_fixed_shapes() {
        kiln_extent batch = node_->constant(node_, 1);
        std::vector<Dims> shapes;
        for (int32_t i = 0; i < inputs_; i++) {
            const kiln_plugin_tensor &input = node_->inputs[i];
            shapes.push_back(fixed_part(input, 1));
            if (!is_known(shapes.back()))
                return "only an IPluginV2DynamicExt or IPluginV3 takes scalars, or open sizes besides the batch";
            if (node_->fixed_size(input.shape[0]) != 1) batch = input.shape[0];
        }
        for (int32_t i = 0; i < inputs_; i++) node_->wanted_inputs[i].shape[0] = batch;
        for (int32_t i = 0; i < outputs_; i++) {
            Dims dims = plugin_.v2->getOutputDimensions(i, shapes.data(), inputs_);
            if (!is_known(dims) || dims.nbDims == Dims::MAX_DIMS)
                return "getOutputDimensions failed";
            kiln_plugin_tensor &output = node_->outputs[i];
            output.shape[output.rank++] = batch;
            for (int64_t size : sizes_of(dims))
                output.shape[output.rank++] = node_->constant(node_, size);
        }
        return nullptr;
    }

    const char *find_open_shapes() {
        std::vector<DimsExprs> in(node_->layer->input_count), out(node_->layer->output_count);
        for (size_t i = 0; i < in.size(); i++) {
            const kiln_plugin_tensor &input = node_->inputs[i];
            bool is_shape = int32_t(i) >= inputs_;
            int64_t length = !is_shape    ? input.rank
                             : input.rank ? node_->fixed_size(input.shape[0])
                                          : 1;
            if (length < 0 || length > Dims::MAX_DIMS)
                return "a shape input must hold at most 8 sizes";
            for (int32_t &n = in[i].nbDims; n < length; n++)
                in[i].d[n] =
                    exprs_.wrap(is_shape ? node_->element(node_, i, size_t(n)) : input.shape[n]);
        }
        for (int32_t i = 0; kind_ != V3 && i < outputs_; i++)
            out[size_t(i)] = plugin_.dynamic().getOutputDimensions(i, in.data(), inputs_, exprs_);
        if (kind_ == V3 && plugin_.build()->getOutputShapes(in.data(), inputs_, in.data() + inputs_,
                                                            count(in) - inputs_, out.data(),
                                                            outputs_, exprs_) != 0)
            return "getOutputShapes failed";
        for (size_t i = 0; i < out.size(); i++) exprs_.give_shape(i, out[i]);
        return nullptr;
    }

    Dims fixed_part(const kiln_plugin_tensor &tensor, int skipped) const {
        int64_t sizes[KILN_MAX_RANK] = {};
        for (int32_t axis = 0; axis < tensor.rank; axis++)
            sizes[axis] = node_->fixed_size(tensor.shape[axis]);
        return dims_of(sizes + skipped, tensor.rank - skipped);
    }

    kiln_plugin_tensor &tensor_at(int32_t place) const {
        return place < inputs_ ? node_->wanted_inputs[place] : node_->outputs[place - inputs_];
    }

    const char *note_ranges() {
        for (int32_t place = 0; place < inputs_ + outputs_; place++) {
            const kiln_plugin_tensor &tensor = tensor_at(place);
            int64_t low[KILN_MAX_RANK], usual[KILN_MAX_RANK], high[KILN_MAX_RANK];
            if (tensor.rank < 0 || tensor.rank > KILN_MAX_RANK) return "it gave an output no shape";
            for (int32_t axis = 0; axis < tensor.rank; axis++) {
                if (!tensor.shape[axis])
                    return "an output's size is missing, or is computed from a size tensor";
                node_->range(tensor.shape[axis], &low[axis], &usual[axis], &high[axis]);
                if (high[axis] >= INT_MAX / 2) high[axis] = usual[axis], record_.is_limited = 1;
            }
            record_.tensors.push_back(DynamicPluginTensorDesc{
                describe_tensor(fixed_part(tensor, kind_ < V2_DYNAMIC), tensor.dtype),
                dims_of(low, tensor.rank), dims_of(high, tensor.rank),
                dims_of(usual, tensor.rank)});
        }
        return nullptr;
    }

    std::vector<PluginTensorDesc> descriptions(bool at_largest = false) const {
        std::vector<PluginTensorDesc> list;
        for (const DynamicPluginTensorDesc &tensor : record_.tensors) {
            list.push_back(tensor.desc);
            if (at_largest) list.back().dims = tensor.max;
        }
        return list;
    }

    DataType float_type() const {
        for (const DynamicPluginTensorDesc &tensor : record_.tensors)
            if (is_float(dtype_of(tensor.desc.type))) return tensor.desc.type;
        return DataType::kFLOAT;
    }

    /* Tries the types with floats as `floats` and int64 as `integers`, where those are not 0. */
    bool takes(kiln_dtype floats, kiln_dtype integers) {
        std::vector<DynamicPluginTensorDesc> &tensors = record_.tensors;
        types_.assign(tensors.size(), DataType::kFLOAT);
        for (size_t i = 0; i < size_t(inputs_); i++) {
            kiln_dtype given = node_->inputs[i].dtype;
            kiln_dtype other = is_float(given) ? floats : given == KILN_INT64 ? integers : 0;
            if (!find_type(other ? other : given, types_[i])) return false;
        }
        DataType *in = types_.data(), *out = in + inputs_;
        if (kind_ == V3 && plugin_.build()->getOutputDataTypes(out, outputs_, in, inputs_) != 0)
            return false;
        for (int32_t i = 0; kind_ != V3 && i < outputs_; i++)
            out[i] = kind_ == V2 ? *in : plugin_.ext().getOutputDataType(i, in, inputs_);
        for (size_t i = 0; i < tensors.size(); i++) tensors[i].desc.type = types_[i];
        if (kind_ <= V2_EXT) return plugin_.v2->supportsFormat(float_type(), TensorFormat::kLINEAR);
        std::vector<PluginTensorDesc> list = descriptions();
        bool fits = true;
        for (int32_t i = 0; fits && i < count(list); i++)
            fits =
                kind_ == V3 ? plugin_.build()->supportsFormatCombination(i, tensors.data(), inputs_,
                                                                         outputs_)
                : kind_ == V2_DYNAMIC
                    ? plugin_.dynamic().supportsFormatCombination(i, list.data(), inputs_, outputs_)
                    : plugin_.io().supportsFormatCombination(i, list.data(), inputs_, outputs_);
        return fits;
    }

    const char *choose_types() {
        for (kiln_dtype integers : {kiln_dtype(0), kiln_dtype(KILN_INT32)})
            for (kiln_dtype floats :
                 {kiln_dtype(0), kiln_dtype(KILN_FLOAT32), kiln_dtype(KILN_FLOAT16)}) {
                if (!takes(floats, integers)) continue;
                for (int32_t i = 0; i < count(types_); i++)
                    tensor_at(i).dtype = dtype_of(types_[size_t(i)]);
                return nullptr;
            }
        return "it takes neither its inputs' types, nor FP32, nor FP16, in the format kLINEAR";
    }

    size_t configure_fixed() {
        std::vector<PluginTensorDesc> list = descriptions();
        std::vector<Dims> dims;
        for (const PluginTensorDesc &tensor : list) dims.push_back(tensor.dims);
        std::unique_ptr<bool[]> never(new bool[list.size()]());
        int32_t batch = list.empty() ? 1 : int32_t(record_.tensors[0].max.d[0]);
        if (kind_ == V2)
            plugin_.v2->configureWithFormat(dims.data(), inputs_, dims.data() + inputs_, outputs_,
                                            float_type(), TensorFormat::kLINEAR, batch);
        else if (kind_ == V2_EXT)
            plugin_.ext().configurePlugin(dims.data(), inputs_, dims.data() + inputs_, outputs_,
                                          types_.data(), types_.data() + inputs_, never.get(),
                                          never.get(), TensorFormat::kLINEAR, batch);
        else
            plugin_.io().configurePlugin(list.data(), inputs_, list.data() + inputs_, outputs_);
        return plugin_.v2->getWorkspaceSize(batch);
    }

    size_t configure_dynamic() {
        const DynamicPluginTensorDesc *tensors = record_.tensors.data();
        plugin_.dynamic().configurePlugin(tensors, inputs_, tensors + inputs_, outputs_);
        std::vector<PluginTensorDesc> list = descriptions(true);
        return plugin_.dynamic().getWorkspaceSize(list.data(), inputs_, list.data() + inputs_,
                                                  outputs_);
    }

    void ask_for(size_t workspace) {
        node_->workspace_bytes = node_->constant(node_, int64_t(workspace));
        if (!workspace && kind_ >= V2_DYNAMIC) record_.is_limited = 0;
    }

    const char *configure_v2() {
        ask_for(kind_ == V2_DYNAMIC ? configure_dynamic() : configure_fixed());
        if (plugin_.v2->initialize() != 0) return "initialize failed";
        record_.serialized.resize(plugin_.v2->getSerializationSize());
        plugin_.v2->serialize(&record_.serialized[0]);
        plugin_.v2->terminate();
        return nullptr;
    }

    /* Tactics are not timed: the first serves. */
    const char *configure_v3() {
        IPluginV3OneBuild &build = *plugin_.build();
        for (int32_t i = 0; build.getInterfaceInfo().major >= 2 && i < outputs_; i++)
            if (static_cast<IPluginV3OneBuildV2 &>(build).getAliasedInput(i) >= 0)
                return "Kiln does not support an output that is aliased to an input";
        const DynamicPluginTensorDesc *in = record_.tensors.data(), *out = in + inputs_;
        if (build.configurePlugin(in, inputs_, out, outputs_) != 0) return "configurePlugin failed";
        ask_for(build.getWorkspaceSize(in, inputs_, out, outputs_));
        std::vector<int32_t> tactics(size_t((std::max)(build.getNbTactics(), 0)));
        if (!tactics.empty() && build.getValidTactics(tactics.data(), count(tactics)) != 0)
            return "getValidTactics failed";
        record_.tactic = tactics.empty() ? 0 : tactics[0];
        record_.fields = Field::all_of(plugin_.runtime()->getFieldsToSerialize());
        return nullptr;
    }

    kiln_plugin_node *node_;
    Plugin plugin_;
    PluginKind kind_ = V2;
    IExprBuilder exprs_;
    int32_t inputs_, outputs_;
    std::vector<DataType> types_;
    PluginRecord record_ = PluginRecord();
};

inline const kiln_attribute *find_attribute(const kiln_network_layer &layer,
                                            const std::string &name) {
    for (size_t i = 0; i < layer.attribute_count; i++)
        if (name == layer.attributes[i].name) return &layer.attributes[i];
    return nullptr;
}

inline int64_t int_attribute(const kiln_network_layer &layer, const char *name, int64_t fallback) {
    const kiln_attribute *found = find_attribute(layer, name);
    bool is_int = found && found->kind == KILN_ATTRIBUTE_INTS && found->count == 1;
    return is_int ? *static_cast<const int64_t *>(found->values) : fallback;
}

/* A model's attribute, for the field that a creator lists. False if a field cannot hold it. */
inline bool field_from(const kiln_attribute &attribute, const PluginField &listed, Field &field) {
    using Type = PluginFieldType;
    PluginField view(listed.name, attribute.values, Type::kFLOAT32, int32_t(attribute.count));
    std::vector<int32_t> narrow;
    if (attribute.kind == KILN_ATTRIBUTE_INTS) {
        const int64_t *wide = static_cast<const int64_t *>(attribute.values);
        for (size_t i = 0; i < attribute.count; i++) narrow.push_back(int32_t(wide[i]));
        view.type = listed.type == Type::kINT64 ? Type::kINT64 : Type::kINT32;
        if (view.type == Type::kINT32) view.data = narrow.data();
    } else if (attribute.kind == KILN_ATTRIBUTE_STRING) {
        view.type = Type::kCHAR, view.length++;
    } else if (attribute.kind == KILN_ATTRIBUTE_TENSOR) {
        static const std::map<kiln_dtype, Type> types = {
            {KILN_FLOAT16, Type::kFLOAT16}, {KILN_FLOAT32, Type::kFLOAT32},
            {KILN_FLOAT64, Type::kFLOAT64}, {KILN_INT8, Type::kINT8},
            {KILN_INT16, Type::kINT16},     {KILN_INT32, Type::kINT32},
            {KILN_INT64, Type::kINT64},     {KILN_BFLOAT16, Type::kBF16}};
        const kiln_tensor &tensor = *static_cast<const kiln_tensor *>(attribute.values);
        if (!types.count(tensor.dtype)) return false;
        view =
            PluginField(listed.name, tensor.data, types.at(tensor.dtype), int32_t(volume(tensor)));
    } else if (attribute.kind != KILN_ATTRIBUTE_FLOATS) {
        return false;
    }
    return field = Field::of(view), true;
}

/* For a model's node, which a registered creator supplies. */
inline const char *describe_by_creator(kiln_plugin_node *node) {
    const kiln_network_layer &layer = *node->layer;
    if (!std::strcmp(layer.domain, "trt.plugin"))
        return "it was added as an object, which only its own network has, so it cannot be refitted";
    if (find_attribute(layer, "tensorrt_plugin_shape_input_indices"))
        return "Kiln takes a plugin's shape inputs from addPluginV3, but not from a model";
    auto *any = static_cast<IPluginCreatorInterface *>(node->user);
    IPluginCreator *v2 = as_v2_creator(any);
    auto *v3 = v2 ? nullptr : static_cast<IPluginCreatorV3One *>(any);
    const PluginFieldCollection *listed = v2 ? v2->getFieldNames() : v3->getFieldNames();
    std::vector<Field> fields;
    for (int32_t i = 0; listed && i < listed->nbFields; i++) {
        const kiln_attribute *attribute = find_attribute(layer, text(listed->fields[i].name));
        if (!attribute) continue;
        fields.emplace_back();
        if (!field_from(*attribute, listed->fields[i], fields.back()))
            return "no plugin field can hold one of its attributes";
    }
    FieldView view(fields);
    Plugin plugin =
        v2 ? Plugin(v2->createPlugin(layer.name, &view.collection))
           : Plugin(v3->createPlugin(layer.name, &view.collection, TensorRTPhase::kBUILD));
    return PluginBuild(node, plugin, 0).describe();
}

} // namespace kiln
} // namespace nvinfer1
