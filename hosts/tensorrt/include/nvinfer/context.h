/* Running an engine on the program's addresses and stream. */
#pragma once

#include "engine.h"

namespace nvinfer1 {

class IExecutionContext : public kiln::Reporter {
  public:
    explicit IExecutionContext(const ICudaEngine &engine)
        : Reporter(&engine), engine_(engine), state_(engine.state_) {
        for (const kiln::Port &port : state_->ports) {
            slots_.push_back(Slot{port.stored, nullptr, nullptr, {}});
            slots_.back().tensor.memory = port.is_on_host ? KILN_MEMORY_HOST : KILN_MEMORY_DEVICE;
            has_shape_inputs_ |= port.values_are_sizes();
        }
        if (state_->batch_axes) set_batch(state_->max_batch);
    }
    void destroy() noexcept { delete this; }
    const ICudaEngine &getEngine() const noexcept { return engine_; }
    void setName(const char *name) noexcept { name_ = kiln::text(name); }
    const char *getName() const noexcept { return name_.c_str(); }

    /* Shapes */
    int32_t getOptimizationProfile() const noexcept { return profile_; }
    bool setOptimizationProfile(int32_t profileIndex) noexcept {
        if (profileIndex < 0 || profileIndex >= state_->profiles)
            return fail("the engine has no profile " + std::to_string(profileIndex));
        return profile_ = profileIndex, true;
    }
    bool setOptimizationProfileAsync(int32_t profileIndex, cudaStream_t) noexcept {
        return setOptimizationProfile(profileIndex);
    }
    bool setInputShape(const char *name, const Dims &dims) noexcept {
        return set_shape(named(name), dims);
    }
    bool setBindingDimensions(int32_t index, Dims dims) noexcept {
        return set_shape(bound(index), dims);
    }
    Dims getTensorShape(const char *name) const noexcept { return shape_of(named(name)); }
    Dims getBindingDimensions(int32_t index) const noexcept { return shape_of(bound(index)); }
    Dims getTensorStrides(const char *name) const noexcept { return strides_of(named(name)); }
    Dims getStrides(int32_t index) const noexcept { return strides_of(bound(index)); }
    bool allInputDimensionsSpecified() const noexcept { return lacking(false).empty(); }
    bool allInputShapesSpecified() const noexcept { return lacking(true).empty(); }
    int32_t inferShapes(int32_t nbMaxNames, const char **tensorNames) noexcept {
        std::vector<const char *> names = lacking(false);
        for (const char *name : lacking(true)) names.push_back(name);
        for (int32_t i = 0; i < nbMaxNames && i < kiln::count(names); i++)
            tensorNames[i] = names[size_t(i)];
        return !names.empty() ? kiln::count(names) : updateDeviceMemorySize() ? 0 : -1;
    }
    bool setInputShapeBinding(int32_t index, const int32_t *data) noexcept {
        int32_t place = bound(index);
        if (place < 0 || !port(place).is_shape || !data)
            return fail("that binding is no shape input");
        Slot &slot = slots_[size_t(place)];
        size_t length = size_t(kiln::volume(port(place).logical(port(place).stored)));
        slot.values.assign(data, data + length);
        if (slot.tensor.dtype != KILN_INT32)
            return fail("give an int64 shape input by setTensorAddress");
        return set_address(place, slot.values.data());
    }
    bool getShapeBinding(int32_t index, int32_t *data) const noexcept {
        int32_t place = bound(index);
        if (place < 0 || slots_[size_t(place)].values.empty())
            return refuse("reading a shape binding other than an input that was set");
        return std::copy(slots_[size_t(place)].values.begin(), slots_[size_t(place)].values.end(),
                         data),
               true;
    }
    int64_t getMaxOutputSize(const char *name) const noexcept {
        size_t size = 0;
        bool known = named(name) >= 0 && send_shapes() &&
                     call(kiln_context_output_bound, handle_.get(), name, &size);
        return known ? int64_t(size) : -1;
    }

    /* Addresses and memory */
    bool setTensorAddress(const char *name, void *data) noexcept {
        return set_address(named(name), data);
    }
    bool setInputTensorAddress(const char *name, const void *data) noexcept {
        return setTensorAddress(name, const_cast<void *>(data));
    }
    bool setOutputTensorAddress(const char *name, void *data) noexcept {
        return setTensorAddress(name, data);
    }
    const void *getTensorAddress(const char *name) const noexcept {
        return getOutputTensorAddress(name);
    }
    void *getOutputTensorAddress(const char *name) const noexcept {
        int32_t place = named(name);
        return place < 0 ? nullptr : slots_[size_t(place)].address;
    }
    bool setOutputAllocator(const char *name, IOutputAllocator *allocator) noexcept {
        int32_t place = named(name);
        if (place < 0 || port(place).is_input) return fail("only an output takes an allocator");
        return slots_[size_t(place)].allocator = allocator, is_bound_ = false, true;
    }
    IOutputAllocator *getOutputAllocator(const char *name) const noexcept {
        int32_t place = named(name);
        return place < 0 ? nullptr : slots_[size_t(place)].allocator;
    }
    void setDeviceMemory(void *memory) noexcept {
        setDeviceMemoryV2(memory, engine_.getDeviceMemorySizeV2());
    }
    void setDeviceMemoryV2(void *memory, int64_t size) noexcept {
        arena_ = memory, arena_size_ = size_t(size), is_bound_ = false;
    }
    size_t updateDeviceMemorySizeForShapes() noexcept {
        return updateDeviceMemorySize() ? needed_ : 0;
    }

    /* Running */
    bool enqueueV3(cudaStream_t stream) noexcept { return start(stream, getInputConsumedEvent()); }
    bool enqueueV2(void *const *bindings, cudaStream_t stream,
                   cudaEvent_t *inputConsumed) noexcept {
        if (state_->batch_axes)
            return fail("an engine with an implicit batch runs by enqueue or execute");
        return enqueue(-1, bindings, stream, inputConsumed);
    }
    bool enqueue(int32_t batchSize, void *const *bindings, cudaStream_t stream,
                 cudaEvent_t *inputConsumed) noexcept {
        if (!bindings) return fail("the bindings are NULL");
        if (state_->batch_axes && !set_batch(batchSize)) return false;
        if (!state_->batch_axes && batchSize > 1 && !has_warned_) {
            warn(
                "The batch of this engine is explicit, so the size given to enqueue has no effect");
            has_warned_ = true;
        }
        /* Until version 10, each profile has bindings of its own. */
        if (NV_TENSORRT_MAJOR < 10) bindings += profile_ * kiln::count(slots_);
        for (int32_t i = 0; i < kiln::count(slots_); i++)
            if (slots_[size_t(i)].values.empty()) set_address(i, bindings[i]);
        return start(stream, inputConsumed ? *inputConsumed : nullptr);
    }
    bool executeV2(void *const *bindings) noexcept {
        return enqueueV2(bindings, nullptr, nullptr) && wait(nullptr);
    }
    bool execute(int32_t batchSize, void *const *bindings) noexcept {
        return enqueue(batchSize, bindings, nullptr, nullptr) && wait(nullptr);
    }

    /* Times each kernel again by itself, on the last run's inputs. */
    bool reportToProfiler() const noexcept {
        if (!getProfiler()) return fail("the context has no profiler");
        std::vector<kiln_kernel_cost> costs(size_t(engine_.getNbLayers()));
        if (!wait(last_stream_) ||
            !call(kiln_context_profile, handle_.get(), costs.data(), costs.size()))
            return false;
        for (size_t i = 0; i < costs.size(); i++)
            getProfiler()->reportLayerTime(kiln_engine_kernel(state_->handle.get(), i)->name,
                                           float(costs[i].microseconds / 1000));
        return true;
    }

    KILN_KEPT(IProfiler *, Profiler, nullptr);
    KILN_KEPT(bool, EnqueueEmitsProfile, true);
    KILN_KEPT(bool, DebugSync, false);
    KILN_KEPT_CHECKED(cudaEvent_t, InputConsumedEvent, nullptr);

    /* These cannot change a result. */
    KILN_KEPT(size_t, PersistentCacheLimit, 0);
    KILN_KEPT_CHECKED(ProfilingVerbosity, NvtxVerbosity, ProfilingVerbosity::kNONE);
    void setAuxStreams(cudaStream_t *, int32_t) noexcept {}

    bool setTemporaryStorageAllocator(IGpuAllocator *) noexcept {
        return refuse("an allocator for one context; give it to the runtime");
    }
    IGpuAllocator *getTemporaryStorageAllocator() const noexcept { return state_->allocator; }
    bool setDebugListener(IDebugListener *) noexcept {
        return refuse("debug listeners; see `kiln check`");
    }
    IDebugListener *getDebugListener() noexcept { return nullptr; }
    bool setTensorDebugState(const char *, bool flag) noexcept {
        return !flag || setDebugListener(nullptr);
    }
    bool setAllTensorsDebugState(bool flag) noexcept { return !flag || setDebugListener(nullptr); }
    bool getDebugState(const char *) const noexcept { return false; }

  private:
    friend class ICudaEngine;

    struct Slot {
        kiln_tensor tensor; /* as stored */
        void *address;
        IOutputAllocator *allocator;
        std::vector<int32_t> values; /* from setInputShapeBinding */
    };

    const kiln::Port &port(int32_t place) const { return state_->ports[size_t(place)]; }
    int32_t named(const char *name) const {
        int32_t place = state_->find(name);
        if (place < 0) fail("the engine has no tensor " + kiln::in_quotes(kiln::text(name)));
        return place;
    }
    int32_t bound(int32_t binding) const {
        if (binding >= 0 && binding < kiln::count(slots_) * state_->profiles)
            return binding % kiln::count(slots_);
        return fail("the engine has no binding " + std::to_string(binding)), -1;
    }

    bool set_address(int32_t place, void *address) {
        if (place < 0) return false;
        void *&own = slots_[size_t(place)].address;
        if (own != address) own = address, is_bound_ = false;
        return true;
    }

    bool set_batch(int32_t batch) {
        if (batch < 1 || batch > state_->max_batch)
            return fail("the batch must be from 1 to " + std::to_string(state_->max_batch) +
                        ", not " + std::to_string(batch));
        for (int32_t i = 0; port(i).is_input; i++) {
            int64_t &size = slots_[size_t(i)].tensor.shape[0];
            if (size != batch) size = batch, is_bound_ = has_shapes_ = false;
        }
        return true;
    }

    bool set_shape(int32_t place, const Dims &dims) {
        if (place < 0) return false;
        const kiln::Port &known = port(place);
        kiln_tensor &own = slots_[size_t(place)].tensor, given = own, bounds[3];
        if (!known.is_input) return fail(kiln::in_quotes(known.name) + " is not an input");
        state_->range(size_t(place), size_t(profile_), bounds);
        Dims low = kiln::dims_of(known.logical(bounds[0]), state_->batch_axes);
        Dims high = kiln::dims_of(known.logical(bounds[2]), state_->batch_axes);
        bool fits = dims.nbDims == low.nbDims;
        for (int32_t i = 0; fits && i < dims.nbDims; i++)
            fits = dims.d[i] >= 0 && dims.d[i] >= low.d[i] &&
                   (dims.d[i] <= high.d[i] || high.d[i] < 0);
        if (!fits)
            return fail("input " + kiln::in_quotes(known.name) + " has shape " +
                        kiln::shape_text(dims) + ", but profile " + std::to_string(profile_) +
                        " takes " + kiln::shape_text(low) + " to " + kiln::shape_text(high));
        if (state_->batch_axes || known.values_are_sizes()) return true;
        given.rank = dims.nbDims;
        std::copy(dims.d, dims.d + dims.nbDims, given.shape);
        kiln_trt_to_stored(&known.layout, &given);
        if (!std::equal(given.shape, given.shape + given.rank, own.shape))
            own = given, is_bound_ = has_shapes_ = false;
        return true;
    }

    /* The inputs that lack a shape or, with `values`, the shape inputs that lack an address. */
    std::vector<const char *> lacking(bool values) const {
        std::vector<const char *> names;
        for (int32_t i = 0; port(i).is_input; i++) {
            const Slot &slot = slots_[size_t(i)];
            if (values ? port(i).is_shape && !slot.address
                       : !port(i).is_shape && kiln::volume(slot.tensor) < 0)
                names.push_back(port(i).name.c_str());
        }
        return names;
    }

    /* A shape input's values reach the engine as the sizes of an empty tensor. */
    void read_shape_inputs() const {
        for (int32_t i = 0; port(i).is_input; i++) {
            Slot &slot = slots_[size_t(i)];
            for (int32_t axis = 1;
                 port(i).values_are_sizes() && slot.address && axis < slot.tensor.rank; axis++) {
                int64_t value = slot.tensor.dtype == KILN_INT64
                                    ? static_cast<int64_t *>(slot.address)[axis - 1]
                                    : static_cast<int32_t *>(slot.address)[axis - 1];
                if (slot.tensor.shape[axis] != value)
                    slot.tensor.shape[axis] = value, is_bound_ = has_shapes_ = false;
            }
        }
    }

    /* Takes up new weights too, after a refit. */
    bool open() const {
        if (handle_ && refits_ == state_->refits) return true;
        refits_ = state_->refits, is_bound_ = has_shapes_ = false;
        return call(kiln_context_create, state_->handle.get(), kiln::into(handle_));
    }

    bool send_inputs() const {
        for (bool values : {false, true})
            for (const char *name : lacking(values))
                return fail("input " + kiln::in_quotes(name) +
                            (values ? " has no values" : " has no shape; call setInputShape"));
        for (int32_t i = 0; port(i).is_input; i++) {
            kiln_tensor tensor = slots_[size_t(i)].tensor;
            if (slots_[size_t(i)].address) tensor.data = slots_[size_t(i)].address;
            if (!call(kiln_context_set_input, handle_.get(), port(i).name.c_str(), &tensor))
                return false;
        }
        return has_shapes_ = true;
    }

    bool send_shapes() const {
        if (has_shape_inputs_) read_shape_inputs();
        return open() && (has_shapes_ || send_inputs());
    }

    bool updateDeviceMemorySize() {
        return send_shapes() && call(kiln_context_arena_size, handle_.get(), &needed_);
    }

    /* As stored. An output keeps the engine's shape until the inputs have theirs. */
    kiln_tensor tensor_of(int32_t place) const {
        kiln_tensor tensor = slots_[size_t(place)].tensor;
        if (!port(place).is_input && lacking(false).empty() && lacking(true).empty() &&
            !(send_shapes() &&
              call(kiln_context_get_output, handle_.get(), port(place).name.c_str(), &tensor)))
            tensor.rank = -1;
        return tensor;
    }
    Dims shape_of(int32_t place) const {
        if (place < 0) return kiln::no_dims();
        return kiln::dims_of(port(place).logical(tensor_of(place)), state_->batch_axes);
    }

    /* In vectors, along the logical axes. */
    Dims strides_of(int32_t place) const {
        if (!kiln::is_known(shape_of(place))) return kiln::no_dims();
        int64_t steps[KILN_MAX_RANK];
        kiln_tensor logical = port(place).logical(tensor_of(place));
        kiln_trt_strides(&port(place).layout, &logical, steps);
        return kiln::dims_of(steps + state_->batch_axes, logical.rank - state_->batch_axes);
    }

    void *allocate(int32_t place, const kiln_tensor &tensor, cudaStream_t stream) {
        enum { ALIGNMENT = 256 };
        Slot &slot = slots_[size_t(place)];
        const char *name = port(place).name.c_str();
        void *memory = slot.allocator->reallocateOutputAsync(
            name, slot.address, (std::max)(kiln::byte_size(tensor), size_t(1)), ALIGNMENT, stream);
        if (!memory)
            return fail("the allocator gave no memory for " + kiln::in_quotes(name),
                        ErrorCode::kFAILED_ALLOCATION),
                   nullptr;
        slot.allocator->notifyShape(name,
                                    kiln::dims_of(port(place).logical(tensor), state_->batch_axes));
        return memory;
    }

    /* An output with an allocator stays with the context if only the run can tell its size. */
    bool send_output(int32_t place, cudaStream_t stream) {
        const Slot &slot = slots_[size_t(place)];
        const char *name = port(place).name.c_str();
        kiln_tensor tensor;
        if (!call(kiln_context_get_output, handle_.get(), name, &tensor)) return false;
        bool is_late = kiln::volume(tensor) < 0;
        size_t capacity = is_late ? 0 : kiln::byte_size(tensor);
        void *address = slot.address;
        if (slot.allocator && is_late) {
            address = nullptr, late_.push_back(place);
        } else if (slot.allocator) {
            if (!(address = allocate(place, tensor, stream))) return false;
        } else if (is_late && !call(kiln_context_output_bound, handle_.get(), name, &capacity)) {
            return false;
        } else if (!address && capacity) {
            return fail("output " + kiln::in_quotes(name) +
                        " has no address; call setTensorAddress");
        }
        return call(kiln_context_set_output, handle_.get(), name, address, capacity,
                    slot.tensor.memory);
    }

    bool bind(cudaStream_t stream) {
        late_.clear();
        if (!send_inputs()) return false;
        bool allocates = false;
        for (int32_t i = 0; i < kiln::count(slots_); i++) {
            if (!port(i).is_input && !send_output(i, stream)) return false;
            allocates |= slots_[size_t(i)].allocator != nullptr;
        }
        /* Smaller shapes can lie less snugly than the largest. The context then uses its own. */
        if (arena_ && !updateDeviceMemorySize()) return false;
        if (!call(kiln_context_set_arena, handle_.get(), needed_ <= arena_size_ ? arena_ : nullptr,
                  arena_size_))
            return false;
        return is_bound_ = !allocates, true;
    }

    bool start(cudaStream_t stream, cudaEvent_t consumed) {
        if (has_shape_inputs_) read_shape_inputs();
        if (!open() || (!is_bound_ && !bind(stream))) return false;
        if (!call(kiln_context_enqueue, handle_.get(), last_stream_ = stream)) return false;
        const kiln_engine *engine = state_->handle.get();
        for (int32_t place : late_) {
            kiln_tensor tensor = tensor_of(place);
            void *to = tensor.rank < 0 ? nullptr : allocate(place, tensor, stream);
            if (!to ||
                !call(kiln_engine_copy, engine, to, tensor.data, kiln::byte_size(tensor), stream))
                return false;
        }
        if (consumed && !call(kiln_engine_record_event, engine, consumed, stream)) return false;
        if (getProfiler() && getEnqueueEmitsProfile()) return reportToProfiler();
        return !getDebugSync() || wait(stream);
    }

    bool wait(cudaStream_t stream) const { return call(kiln_context_wait, handle_.get(), stream); }

    const ICudaEngine &engine_;
    std::shared_ptr<kiln::EngineState> state_;
    mutable kiln::ContextHandle handle_;
    mutable std::vector<Slot> slots_;
    mutable int64_t refits_ = 0;
    mutable bool has_shapes_ = false, is_bound_ = false; /* the C library knows them as they are */
    bool has_shape_inputs_ = false, has_warned_ = false;
    std::vector<int32_t> late_;
    int32_t profile_ = 0;
    void *arena_ = nullptr;
    size_t arena_size_ = 0, needed_ = 0;
    cudaStream_t last_stream_ = nullptr;
    std::string name_;
};

inline IExecutionContext *
ICudaEngine::createExecutionContext(ExecutionContextAllocationStrategy) noexcept {
    std::unique_ptr<IExecutionContext> context(new IExecutionContext(*this));
    return context->open() ? context.release() : nullptr;
}

} // namespace nvinfer1
