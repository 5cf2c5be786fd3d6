/* One TensorRT plugin in one execution context. */
#pragma once

#include "plugin_record.h"

namespace nvinfer1 {
namespace kiln {

/* Its methods return NULL, or what failed. */
class PluginRun : public INoCopy {
  public:
    /* The plugin comes from `creator` or, with none, is a clone of `built`. */
    static const char *create(IPluginCreatorInterface *creator, const Plugin &built,
                              const void *fields, size_t size, void **state) {
        std::unique_ptr<PluginRun> run(new PluginRun);
        if (!run->record_.read(fields, size)) return "the plan was not built with this plugin";
        const char *failure = run->start(creator, built);
        if (!failure) *state = run.release();
        return failure;
    }
    static const char *run(const kiln_plugin_call *call) {
        return contained("it threw an exception",
                         [&] { return static_cast<PluginRun *>(call->state)->enqueue(*call); });
    }
    static void destroy(void *state) {
        contained(0, [&] { return static_cast<PluginRun *>(state)->stop(), 0; });
        delete static_cast<PluginRun *>(state);
    }

  private:
    const char *start(IPluginCreatorInterface *creator, const Plugin &built) {
        const char *layer = record_.layer.c_str();
        FieldView view(record_.fields);
        if (IPluginCreator *v2 = as_v2_creator(creator)) {
            const std::string &bytes = record_.serialized;
            if (record_.kind != V3)
                source_ = Plugin(v2->deserializePlugin(layer, bytes.data(), bytes.size()));
        } else if (creator && record_.kind == V3) {
            source_ = Plugin(static_cast<IPluginCreatorV3One *>(creator)->createPlugin(
                layer, &view.collection, TensorRTPhase::kRUNTIME));
        } else if (built) {
            source_ = built.clone();
        }
        if (!source_ || source_.kind() != record_.kind) return "its creator could not restore it";
        PluginResources &resources = PluginResources::instance();
        if (source_.v3) {
            if (source_.runtime()) plugin_ = Plugin(source_.runtime()->attachToContext(&resources));
            if (!plugin_ || !plugin_.runtime()) return "attachToContext failed";
            return plugin_.runtime()->setTactic(int32_t(record_.tactic)) ? "setTactic failed"
                                                                         : nullptr;
        }
        if (source_.v2->initialize() != 0) return "initialize failed";
        plugin_ = source_;
        if (record_.kind != V2)
            plugin_.ext().attachToContext(nullptr, nullptr, resources.getGpuAllocator());
        return nullptr;
    }

    void stop() {
        if (record_.kind == V3) return;
        if (record_.kind != V2) plugin_.ext().detachFromContext();
        plugin_.v2->terminate();
    }

    /* Notes the call's tensors, and whether a shape has changed. */
    const char *take(const kiln_plugin_call &call, bool &has_changed) {
        size_t inputs = size_t(record_.input_count), total = record_.tensors.size();
        if (call.input_count < inputs || call.output_count != total - inputs)
            return "the plan was not built with this plugin";
        has_changed = descriptions_.size() != total;
        descriptions_.resize(total), addresses_.resize(total);
        for (size_t i = 0; i < total; i++) {
            const kiln_tensor &tensor = i < inputs ? call.inputs[i] : call.outputs[i - inputs];
            DynamicPluginTensorDesc &known = record_.tensors[i];
            for (int32_t axis = 0; axis < tensor.rank; axis++) {
                if (record_.is_limited && tensor.shape[axis] > known.max.d[axis])
                    return "it was configured for smaller tensors; build again with a shape range";
                has_changed |= descriptions_[i].dims.d[axis] != tensor.shape[axis];
            }
            known.desc = descriptions_[i] = describe_tensor(dims_of(tensor), tensor.dtype);
            addresses_[i] = tensor.data;
        }
        return nullptr;
    }

    const char *enqueue(const kiln_plugin_call &call) {
        bool has_changed = false;
        if (const char *failure = take(call, has_changed)) return descriptions_.clear(), failure;
        int32_t inputs = int32_t(record_.input_count), outputs = int32_t(call.output_count), status;
        const PluginTensorDesc *in = descriptions_.data(), *out = in + inputs;
        void **from = addresses_.data(), **to = from + inputs;
        auto stream = static_cast<cudaStream_t>(call.stream);
        if (record_.kind == V3) {
            IPluginV3OneRuntime &runtime = *plugin_.runtime();
            if (has_changed && runtime.onShapeChange(in, inputs, out, outputs) != 0)
                return descriptions_.clear(), "onShapeChange failed";
            status = runtime.enqueue(in, out, from, to, call.workspace, stream);
        } else if (record_.kind == V2_DYNAMIC) {
            const DynamicPluginTensorDesc *ranges = record_.tensors.data();
            if (has_changed)
                plugin_.dynamic().configurePlugin(ranges, inputs, ranges + inputs, outputs);
            status = plugin_.dynamic().enqueue(in, out, from, to, call.workspace, stream);
        } else {
            status = plugin_.v2->enqueue(int32_t(out->dims.d[0]), from, to, call.workspace, stream);
        }
        return status ? "enqueue returned an error" : nullptr;
    }

    PluginRecord record_ = PluginRecord();
    Plugin source_, plugin_;
    std::vector<PluginTensorDesc> descriptions_;
    std::vector<void *> addresses_;
};

} // namespace kiln
} // namespace nvinfer1
