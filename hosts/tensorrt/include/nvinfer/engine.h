/* A built engine, by tensors' names and by bindings. */
#pragma once

#include "support.h"

#include <sstream>

namespace nvinfer1 {
namespace kiln {

struct Port {
    std::string name;
    bool is_input, is_on_host;
    kiln_tensor stored; /* as the C library sees it */
    kiln_trt_layout layout;
    bool is_shape;                      /* the program gave a range for its values */
    std::vector<int64_t> value_ranges;  /* by profile and selector */
    std::vector<int32_t> narrow_ranges; /* the same */

    bool values_are_sizes() const { return layout.format == KILN_TRT_SHAPE_VALUES; }
    kiln_tensor logical(kiln_tensor tensor) const {
        return kiln_trt_from_stored(&layout, &tensor), tensor;
    }
};

/* What an engine shares with its contexts, which may outlive it. */
struct EngineState {
    std::shared_ptr<void> plugins; /* those that were added as objects */
    EngineHandle handle;
    IGpuAllocator *allocator = nullptr;
    int64_t refits = 0;
    std::vector<Port> ports; /* the inputs, then the outputs */
    int batch_axes = 0;      /* 1 if the batch is implicit */
    int32_t max_batch = 1, profiles = 1;
    std::string name;

    std::string metadata(const std::string &key) const {
        return text(kiln_engine_metadata(handle.get(), ("tensorrt." + key).c_str()));
    }
    int32_t find(const char *tensor) const {
        for (size_t i = 0; tensor && i < ports.size(); i++)
            if (ports[i].name == tensor) return int32_t(i);
        return -1;
    }
    /* False past the last profile. */
    bool range(size_t input, size_t profile, kiln_tensor (&bounds)[3]) const {
        bounds[0] = bounds[1] = bounds[2] = ports[input].stored;
        return kiln_engine_input_range(handle.get(), input, profile, bounds[0].shape,
                                       bounds[1].shape, bounds[2].shape) != 0;
    }

    void read_ports() {
        name = metadata("name");
        std::istringstream batch(metadata("max_batch_size"));
        batch_axes = int32_t(batch >> max_batch ? 1 : 0);
        if (!batch_axes) max_batch = 1;
        for (auto list : {kiln_engine_input, kiln_engine_output}) {
            kiln_tensor stored;
            const char *tensor;
            for (size_t i = 0; (tensor = list(handle.get(), i, &stored)); i++)
                add_port(tensor, list == kiln_engine_input, stored);
        }
        kiln_tensor bounds[3];
        while (ports[0].is_input && range(0, size_t(profiles), bounds)) profiles++;
    }

  private:
    void add_port(const std::string &tensor, bool is_input, const kiln_tensor &stored) {
        Port port{tensor,
                  is_input,
                  !metadata("host:" + tensor).empty(),
                  stored,
                  kiln_trt_layout_of(handle.get(), tensor.c_str()),
                  false,
                  {},
                  {}};
        std::istringstream values(metadata("values:" + tensor));
        for (int64_t value; values >> value; port.is_shape = port.is_on_host = true)
            port.value_ranges.push_back(value), port.narrow_ranges.push_back(int32_t(value));
        ports.push_back(port);
    }
};

/* The plan that `save` writes, given these arguments and then a kiln_write_fn; NULL if it fails. */
template <typename Save, typename... Arguments>
IHostMemory *plan_of(const Reporter &reporter, Save save, Arguments... arguments) {
    std::string bytes;
    kiln_write_fn *append = [](void *to, const void *data, size_t size, size_t total) {
        return contained<int32_t>(1, [&] {
            std::string &plan = *static_cast<std::string *>(to);
            if (plan.empty()) plan.reserve(total);
            return plan.append(static_cast<const char *>(data), size), 0;
        });
    };
    return reporter.call(save, arguments..., append, &bytes) ? new IHostMemory(std::move(bytes))
                                                             : nullptr;
}

} // namespace kiln

class ISerializationConfig : public INoCopy {
  public:
    KILN_KEPT_CHECKED(SerializationFlags, Flags, 0);
    bool setFlag(SerializationFlag flag) noexcept { return setFlags(getFlags() | kiln::bit(flag)); }
    bool clearFlag(SerializationFlag flag) noexcept {
        return setFlags(getFlags() & ~kiln::bit(flag));
    }
    bool getFlag(SerializationFlag flag) const noexcept {
        return (getFlags() & kiln::bit(flag)) != 0;
    }
};

class IRuntimeConfig : public INoCopy {
  public:
    KILN_KEPT(ExecutionContextAllocationStrategy, ExecutionContextAllocationStrategy,
              ExecutionContextAllocationStrategy::kSTATIC);
};

class ICudaEngine : public kiln::Reporter {
  public:
    ICudaEngine(const Reporter *parent, std::shared_ptr<kiln::EngineState> state)
        : Reporter(parent), state_(std::move(state)) {
        state_->read_ports();
        for (int32_t profile = 0; profile < state_->profiles; profile++)
            for (const kiln::Port &port : state_->ports)
                bindings_.push_back(port.name +
                                    (profile ? " [profile " + std::to_string(profile) + "]" : ""));
        if (!std::strcmp(kiln_engine_device(state_->handle.get()), "cpu"))
            warn(
                "There is no GPU, so the engine runs on the CPU, and its addresses are the host's");
    }
    void destroy() noexcept { delete this; }

    const char *getName() const noexcept { return state_->name.c_str(); }
    int32_t getNbOptimizationProfiles() const noexcept { return state_->profiles; }
    bool hasImplicitBatchDimension() const noexcept { return state_->batch_axes != 0; }
    int32_t getMaxBatchSize() const noexcept { return state_->max_batch; }
    bool isRefittable() const noexcept {
        return kiln_engine_is_refittable(state_->handle.get()) != 0;
    }
    int32_t getNbLayers() const noexcept {
        size_t layers = 0;
        while (kiln_engine_kernel(state_->handle.get(), layers)) layers++;
        return int32_t(layers);
    }

    IHostMemory *serialize() const noexcept {
        return kiln::plan_of(*this, kiln_engine_save_stream, state_->handle.get());
    }
    ISerializationConfig *createSerializationConfig() noexcept { return new ISerializationConfig; }
    IHostMemory *serializeWithConfig(ISerializationConfig &config) const noexcept {
        if (config.getFlag(SerializationFlag::kEXCLUDE_WEIGHTS)) warn("The plan keeps its weights");
        return serialize();
    }

    /* A context takes memory when it first runs, unless it has been given some. */
    IExecutionContext *createExecutionContext(
        ExecutionContextAllocationStrategy = ExecutionContextAllocationStrategy::kSTATIC) noexcept;
    IExecutionContext *createExecutionContext(IRuntimeConfig *) noexcept {
        return createExecutionContext();
    }
    IExecutionContext *createExecutionContextWithoutDeviceMemory() noexcept {
        return createExecutionContext();
    }
    IRuntimeConfig *createRuntimeConfig() noexcept { return new IRuntimeConfig; }
    IEngineInspector *createEngineInspector() const noexcept;

    size_t getDeviceMemorySizeForProfile(int32_t profileIndex) const noexcept {
        kiln::ContextHandle context;
        if (!call(kiln_context_create, state_->handle.get(), kiln::into(context))) return 0;
        kiln_tensor bounds[3];
        for (size_t i = 0; state_->ports[i].is_input; i++) {
            if (!state_->range(i, size_t(profileIndex), bounds))
                return fail("there is no such profile"), 0;
            kiln_tensor &largest = bounds[kiln::volume(bounds[2]) < 0 ? 1 : 2];
            if (!call(kiln_context_set_input, context.get(), state_->ports[i].name.c_str(),
                      &largest))
                return 0;
        }
        size_t size = 0;
        return call(kiln_context_arena_size, context.get(), &size), size;
    }
    size_t getDeviceMemorySize() const noexcept {
        size_t most = 0;
        for (int32_t profile = 0; profile < state_->profiles; profile++)
            most = (std::max)(most, getDeviceMemorySizeForProfile(profile));
        return most;
    }
    int64_t getDeviceMemorySizeV2() const noexcept { return int64_t(getDeviceMemorySize()); }
    int64_t getDeviceMemorySizeForProfileV2(int32_t profileIndex) const noexcept {
        return int64_t(getDeviceMemorySizeForProfile(profileIndex));
    }
    size_t getWorkspaceSize() const noexcept { return getDeviceMemorySize(); }

    /* By name */
    int32_t getNbIOTensors() const noexcept { return kiln::count(state_->ports); }
    const char *getIOTensorName(int32_t index) const noexcept {
        return index < getNbIOTensors() ? getBindingName(index) : nullptr;
    }
    TensorIOMode getTensorIOMode(const char *name) const noexcept {
        int32_t index = state_->find(name);
        return index < 0               ? TensorIOMode::kNONE
               : bindingIsInput(index) ? TensorIOMode::kINPUT
                                       : TensorIOMode::kOUTPUT;
    }
    Dims getTensorShape(const char *name) const noexcept {
        return getBindingDimensions(state_->find(name));
    }
    DataType getTensorDataType(const char *name) const noexcept {
        return getBindingDataType(state_->find(name));
    }
    TensorLocation getTensorLocation(const char *name) const noexcept {
        return getLocation(state_->find(name));
    }
    bool isShapeInferenceIO(const char *name) const noexcept {
        return isShapeBinding(state_->find(name));
    }
    TensorFormat getTensorFormat(const char *name, int32_t = 0) const noexcept {
        return getBindingFormat(state_->find(name));
    }
    const char *getTensorFormatDesc(const char *name, int32_t = 0) const noexcept {
        return getBindingFormatDesc(state_->find(name));
    }
    int32_t getTensorVectorizedDim(const char *name, int32_t = 0) const noexcept {
        return getBindingVectorizedDim(state_->find(name));
    }
    int32_t getTensorBytesPerComponent(const char *name, int32_t = 0) const noexcept {
        return getBindingBytesPerComponent(state_->find(name));
    }
    int32_t getTensorComponentsPerElement(const char *name, int32_t = 0) const noexcept {
        return getBindingComponentsPerElement(state_->find(name));
    }
    Dims getProfileShape(const char *name, int32_t profileIndex,
                         OptProfileSelector select) const noexcept {
        return getProfileDimensions(state_->find(name), profileIndex, select);
    }
    const int32_t *getProfileTensorValues(const char *name, int32_t profileIndex,
                                          OptProfileSelector select) const noexcept {
        return getProfileShapeValues(profileIndex, state_->find(name), select);
    }
    const int64_t *getProfileTensorValuesV2(const char *name, int32_t profileIndex,
                                            OptProfileSelector select) const noexcept {
        const int32_t *narrow = getProfileTensorValues(name, profileIndex, select);
        const kiln::Port &known = port(state_->find(name));
        return narrow ? known.value_ranges.data() + (narrow - known.narrow_ranges.data()) : nullptr;
    }
    const char *getAliasedInputTensor(const char *) const noexcept { return nullptr; }
    bool isDebugTensor(const char *) const noexcept { return false; }

    /* By binding. Each profile has one for every tensor. */
    int32_t getNbBindings() const noexcept { return kiln::count(bindings_); }
    int32_t getBindingIndex(const char *name) const noexcept {
        auto found = std::find(bindings_.begin(), bindings_.end(), kiln::text(name));
        return found == bindings_.end() ? -1 : int32_t(found - bindings_.begin());
    }
    const char *getBindingName(int32_t index) const noexcept {
        return index >= 0 && index < getNbBindings() ? bindings_[size_t(index)].c_str() : nullptr;
    }
    bool bindingIsInput(int32_t index) const noexcept { return port(index).is_input; }
    Dims getBindingDimensions(int32_t index) const noexcept {
        const kiln::Port &known = port(index);
        return kiln::dims_of(known.logical(known.stored), state_->batch_axes);
    }
    DataType getBindingDataType(int32_t index) const noexcept {
        return kiln::type_of(port(index).stored.dtype);
    }
    TensorLocation getLocation(int32_t index) const noexcept {
        return TensorLocation(port(index).is_on_host);
    }
    bool isShapeBinding(int32_t index) const noexcept { return port(index).is_shape; }
    bool isExecutionBinding(int32_t index) const noexcept { return !port(index).is_shape; }
    TensorFormat getBindingFormat(int32_t index) const noexcept {
        const kiln::Port &known = port(index);
        return known.values_are_sizes() ? TensorFormat::kLINEAR : TensorFormat(known.layout.format);
    }
    const char *getBindingFormatDesc(int32_t index) const noexcept {
        return kiln_trt_format_name(int32_t(getBindingFormat(index)));
    }
    int32_t getBindingVectorizedDim(int32_t index) const noexcept {
        const kiln_trt_layout &layout = port(index).layout;
        return layout.components > 1 ? layout.channel_axis - state_->batch_axes : -1;
    }
    int32_t getBindingComponentsPerElement(int32_t index) const noexcept {
        return port(index).layout.components;
    }
    int32_t getBindingBytesPerComponent(int32_t index) const noexcept {
        return int32_t(kiln_dtype_size(port(index).stored.dtype));
    }
    Dims getProfileDimensions(int32_t index, int32_t profileIndex,
                              OptProfileSelector select) const noexcept {
        const kiln::Port &known = port(index);
        kiln_tensor bounds[3];
        if (!known.is_input ||
            !state_->range(size_t(index % getNbIOTensors()), size_t(profileIndex), bounds))
            return fail("only an input has a range, and only in the engine's profiles"),
                   kiln::no_dims();
        return kiln::dims_of(known.logical(bounds[size_t(select) % 3]), state_->batch_axes);
    }
    const int32_t *getProfileShapeValues(int32_t profileIndex, int32_t index,
                                         OptProfileSelector select) const noexcept {
        const std::vector<int32_t> &values = port(index).narrow_ranges;
        if (values.empty() || profileIndex < 0 || profileIndex >= state_->profiles) return nullptr;
        return values.data() + values.size() / size_t(3 * state_->profiles) *
                                   (3 * size_t(profileIndex) + size_t(select));
    }

    /* What is the same for every engine */
    EngineCapability getEngineCapability() const noexcept { return EngineCapability::kSTANDARD; }
    HardwareCompatibilityLevel getHardwareCompatibilityLevel() const noexcept {
        return HardwareCompatibilityLevel::kNONE;
    }
    ProfilingVerbosity getProfilingVerbosity() const noexcept {
        return ProfilingVerbosity::kDETAILED;
    }
    TacticSources getTacticSources() const noexcept { return 0; }
    int32_t getNbAuxStreams() const noexcept { return 0; }
    int64_t getStreamableWeightsSize() const noexcept { return 0; }
    int64_t getWeightStreamingBudgetV2() const noexcept { return 0; }
    int64_t getWeightStreamingAutomaticBudget() const noexcept { return 0; }
    int64_t getWeightStreamingScratchMemorySize() const noexcept { return 0; }
    bool setWeightStreamingBudgetV2(int64_t) noexcept { return refuse("weight streaming"); }
    bool setWeightStreamingBudget(int64_t budget) noexcept {
        return setWeightStreamingBudgetV2(budget);
    }

  private:
    friend class IEngineInspector;
    friend class IExecutionContext;
    friend class IRefitter;

    const kiln::Port &port(int32_t binding) const {
        static const kiln::Port none{"",    false, false, {0, -1, {}, nullptr, 0}, {0, 1, -1, 0},
                                     false, {},    {}};
        if (binding >= 0 && binding < getNbBindings())
            return state_->ports[size_t(binding % getNbIOTensors())];
        std::string names;
        for (const kiln::Port &known : state_->ports) names += " " + kiln::in_quotes(known.name);
        return fail("the engine has no such tensor; it has" + names), none;
    }

    std::shared_ptr<kiln::EngineState> state_;
    std::vector<std::string> bindings_;
};

class IEngineInspector : public kiln::Reporter {
  public:
    explicit IEngineInspector(const ICudaEngine &engine)
        : Reporter(&engine), state_(engine.state_) {}
    KILN_KEPT_CHECKED(const IExecutionContext *, ExecutionContext, nullptr);

    const char *getLayerInformation(int32_t layerIndex,
                                    LayerInformationFormat format) const noexcept {
        const kiln_kernel_info *kernel =
            kiln_engine_kernel(state_->handle.get(), size_t(layerIndex));
        if (!kernel) return fail("the engine has no layer " + std::to_string(layerIndex)), nullptr;
        return (answer_ = describe(*kernel, format == LayerInformationFormat::kJSON)).c_str();
    }
    const char *getEngineInformation(LayerInformationFormat format) const noexcept {
        bool json = format == LayerInformationFormat::kJSON;
        std::string layers, bindings, between = json ? ",\n" : "\n";
        const kiln_kernel_info *kernel;
        for (size_t i = 0; (kernel = kiln_engine_kernel(state_->handle.get(), i)); i++)
            layers += (i ? between : "") + describe(*kernel, json);
        for (const kiln::Port &port : state_->ports)
            bindings += (bindings.empty() ? "" : between) + written(port.name, json);
        answer_ = json ? "{\"Layers\": [" + layers + "],\n\"Bindings\": [" + bindings + "]}\n"
                       : "Layers:\n" + layers + "\n\nBindings:\n" + bindings + "\n";
        return answer_.c_str();
    }

  private:
    static std::string written(const std::string &plain, bool json) {
        std::string escaped;
        for (char c : plain) {
            if (uint8_t(c) < ' ' || c == '"' || c == '\\')
                escaped += std::string("\\u00") + char('0' + (c >> 4)) + "0123456789abcdef"[c & 15];
            else
                escaped += c;
        }
        return json ? kiln::in_quotes(escaped) : plain;
    }
    static std::string describe(const kiln_kernel_info &kernel, bool json) {
        const char *rows[][2] = {{"Name", kernel.name},
                                 {"LayerType", kernel.operations},
                                 {"Precision", kiln_dtype_name(kernel.precision)},
                                 {"TacticName", kernel.tactic}};
        std::string line;
        for (auto &row : rows)
            line += (line.empty() ? "" : ", ") + written(row[0], json) + ": " +
                    written(kiln::text(row[1]), json);
        return json ? "{" + line + "}" : line;
    }

    std::shared_ptr<kiln::EngineState> state_;
    mutable std::string answer_;
};

inline IEngineInspector *ICudaEngine::createEngineInspector() const noexcept {
    return new IEngineInspector(*this);
}

} // namespace nvinfer1
