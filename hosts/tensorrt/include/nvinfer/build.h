/* One build: a network and its config, as Kiln's network and options. */
#pragma once

#include "config.h"
#include "engine.h"
#include "network.h"

#include <cstdlib>

namespace nvinfer1 {
namespace kiln {

class Build {
    using Flag = BuilderFlag;

  public:
    struct Limits {
        int32_t max_batch, threads; /* 0 if the program has not set them */
        IGpuAllocator *allocator;
    };

    Build(const Reporter &log, INetworkDefinition &network, const IBuilderConfig &config,
          Limits limits)
        : log_(log), network_(network), config_(config), limits_(limits),
          handle_(network.handle_.get()) {}

    /* Brings every edit into the kiln_network. */
    bool finish() {
        if (!network_.fault_.empty()) return log_.fail(network_.fault_);
        if (network_.outputs_.empty())
            return log_.fail("the network has no output; call markOutput");
        return refuse_what_is_missing() && settle_names() && network_.save() && mark_ports() &&
               note_ports();
    }

    bool check() { return finish() && log_.call(kiln_network_infer, handle_, nullptr, nullptr); }

    /* NULL if it fails. An engine takes its own copy of the weights, as the program may free its.
     */
    std::shared_ptr<EngineState> make_engine() {
        auto state = std::make_shared<EngineState>();
        state->plugins = network_.plugins_, state->allocator = limits_.allocator;
        network_.touch_all(), network_.copies_weights_ = true;
        ConfigHandle options = start();
        network_.copies_weights_ = false;
        bool is_built =
            options && log_.call(kiln_build, handle_, options.get(), into(state->handle));
        return end_phase(), is_built ? state : nullptr;
    }
    IHostMemory *make_plan() {
        ConfigHandle options = start();
        IHostMemory *plan =
            options ? plan_of(log_, kiln_build_plan, handle_, options.get()) : nullptr;
        return end_phase(), plan;
    }
    bool write_plan(IStreamWriter &writer) {
        kiln_write_fn *write = [](void *to, const void *data, size_t size, size_t) {
            return contained<int32_t>(1, [&] {
                return static_cast<IStreamWriter *>(to)->write(data, int64_t(size)) !=
                       int64_t(size);
            });
        };
        ConfigHandle options = start();
        bool is_written =
            options && log_.call(kiln_build_plan, handle_, options.get(), write, &writer);
        return end_phase(), is_written;
    }

  private:
    ConfigHandle start() {
        log_.say(ILogger::Severity::kINFO,
                 std::string("Building with TensorKiln ") + kiln_version());
        ConfigHandle options;
        if (!finish() || !find_scales() || !(options = make_options())) return nullptr;
        if (!log_.call(kiln_config_set_calibration_cache, options.get(), scales_.data(),
                       scales_.size(), nullptr, nullptr))
            return nullptr;
        return options;
    }

    bool has(Flag flag) const { return config_.getFlag(flag); }
    bool set(kiln_config *options, const char *key, const std::string &value) const {
        return log_.call(kiln_config_set, options, key, value.c_str());
    }
    bool note(const std::string &key, const std::string &value) const {
        return log_.call(kiln_network_set_metadata, handle_, ("tensorrt." + key).c_str(),
                         value.empty() ? nullptr : value.c_str());
    }
    std::vector<ITensor *> ports() const {
        std::vector<ITensor *> all = network_.inputs_;
        return all.insert(all.end(), network_.outputs_.begin(), network_.outputs_.end()), all;
    }
    int32_t max_batch() const { return (std::max)(limits_.max_batch, 1); }
    bool is_strongly_typed() const {
        return NV_TENSORRT_MAJOR >= 10 &&
               network_.getFlag(NetworkDefinitionCreationFlag::kSTRONGLY_TYPED);
    }
    bool has_own_scales() const {
        for (const ILayer *layer : network_.layers_)
            if (layer->type_ == LayerType::kQUANTIZE || layer->type_ == LayerType::kDEQUANTIZE)
                return true;
        return false;
    }

    bool refuse_what_is_missing() const {
        bool wants_dla = config_.getDefaultDeviceType() == DeviceType::kDLA;
        for (auto &entry : config_.devices_) wants_dla |= entry.second == DeviceType::kDLA;
        if (wants_dla && !has(Flag::kGPU_FALLBACK))
            return log_.refuse("the DLA; set kGPU_FALLBACK to run every layer on the GPU");
        if (config_.getEngineCapability() != EngineCapability::kSTANDARD)
            return log_.refuse("safety or DLA engines");
        if (config_.getAlgorithmSelector())
            return log_.refuse("algorithm selectors; a timing cache repeats a build's choices");
        if (config_.getNbPluginsToSerialize()) return log_.refuse("plugin libraries inside a plan");
        if (has(Flag::kSTRIP_PLAN)) log_.warn("The plan keeps its weights");
        if (NV_TENSORRT_MAJOR >= 10 && limits_.max_batch &&
            !network_.getFlag(NetworkDefinitionCreationFlag::kEXPLICIT_BATCH))
            return log_.fail(
                "a program that calls setMaxBatchSize expects an implicit batch; compile it with `kiln sdk 8` or `kiln sdk 7`");
        for (const IOptimizationProfile *profile : config_.profiles_)
            if (!profile->isValid())
                return log_.fail(
                    "a profile needs kMIN <= kOPT <= kMAX, all of one rank, for each of its inputs");
        return true;
    }

    /* Tensors that wait for a name may be passing names round, so all first give theirs up. */
    bool settle_names() {
        std::vector<ITensor *> waiting = ports();
        waiting.insert(waiting.end(), network_.tensors_.begin(), network_.tensors_.end());
        for (ITensor *tensor : network_.tensors_) {
            if (tensor->name_ == tensor->key_) continue;
            std::string wanted = tensor->name_;
            tensor->setName((tensor->key_ + " (renamed)").c_str());
            tensor->name_ = wanted;
        }
        for (ITensor *tensor : waiting)
            if (!network_.rename(*tensor) &&
                (tensor->isNetworkInput() || tensor->isNetworkOutput()))
                return log_.fail("two tensors are named " + in_quotes(tensor->name_));
        return true;
    }

    /* The layers see floats where the engine is to dequantise an INT8 input. */
    bool type_input(ITensor &input) {
        if (input.holds_codes_) {
            bool is_real =
                (input.has_range_ || has(Flag::kINT8)) && !is_strongly_typed() && !has_own_scales();
            if (!input.outer_) input.outer_ = KILN_INT8;
            if (!input.declare(is_real ? KILN_FLOAT32 : KILN_INT8, input.getDimensions()))
                return false;
        }
        if (input.getBroadcastAcrossBatch())
            return log_.refuse("an input that is broadcast across the batch");
        return log_.call(kiln_network_convert_input, handle_, input.key_.c_str(),
                         outer_type(input, input.declared_.dtype));
    }

    /* TensorRT has no FP64, and had no INT64 before version 10. */
    static kiln_dtype outer_type(const ITensor &tensor, kiln_dtype inner) {
        if (tensor.outer_) return tensor.outer_;
        return inner == KILN_FLOAT64                           ? KILN_FLOAT32
               : inner == KILN_INT64 && NV_TENSORRT_MAJOR < 10 ? KILN_INT32
                                                               : 0;
    }

    bool mark_ports() {
        for (ITensor *input : network_.inputs_)
            if (!type_input(*input)) return false;
        while (const char *name = kiln_network_output(handle_, 0))
            if (!log_.call(kiln_network_unmark_output, handle_, std::string(name).c_str()))
                return false;
        for (ITensor *output : network_.outputs_) {
            /* Some shapes have no meaning until the build has its profiles. */
            kiln_tensor &signature = output->inferred_ = kiln_tensor();
            if (!kiln_network_infer(handle_, output->key_.c_str(), &signature, nullptr))
                output->inferred_at_ = network_.edits_;
            if (!log_.call(kiln_network_mark_output, handle_, output->key_.c_str(),
                           outer_type(*output, signature.dtype)))
                return false;
        }
        return true;
    }

    /* The bounds of a shape input, by profile and selector; none for any other tensor. */
    std::vector<int64_t> value_ranges(const ITensor &tensor) const {
        std::vector<int64_t> all;
        for (const IOptimizationProfile *profile : config_.profiles_) {
            auto found = profile->values_.find(tensor.name_);
            if (found == profile->values_.end() || !tensor.isNetworkInput()) return {};
            for (auto &bound : found->second.bounds) {
                if (count(bound) != volume(tensor.declared_)) return {};
                all.insert(all.end(), bound.begin(), bound.end());
            }
        }
        return all;
    }

    /* Linear where that is allowed. Values that could be sizes are passed as sizes. */
    int32_t format_of(const ITensor &tensor) const {
        std::vector<int64_t> values = value_ranges(tensor);
        if (!values.empty() && volume(tensor.declared_) < KILN_MAX_RANK &&
            tensor.declared_.rank < 2 && *std::min_element(values.begin(), values.end()) >= 0)
            return KILN_TRT_SHAPE_VALUES;
        int32_t format = 0;
        while (format < 31 && !(tensor.getAllowedFormats() >> format & 1)) format++;
        return format;
    }

    bool note_ports() const {
        for (const ITensor *tensor : ports()) {
            std::string values;
            for (int64_t value : value_ranges(*tensor)) values += std::to_string(value) + " ";
            if (!note("values:" + tensor->name_, values) ||
                !note("host:" + tensor->name_,
                      tensor->getLocation() == TensorLocation::kHOST ? "1" : "") ||
                !log_.call(kiln_trt_set_format, handle_, tensor->key_.c_str(), format_of(*tensor)))
                return false;
        }
        return note("name", network_.name_) &&
               note("max_batch_size", network_.batch_axes_ ? std::to_string(max_batch()) : "");
    }

    /* As the engine stores it. False if the input has open sizes, and no profile closes them. */
    bool bound_of(const ITensor &input, const IOptimizationProfile *profile, size_t which,
                  kiln_tensor &bound) const {
        auto select = OptProfileSelector(which);
        int32_t format = format_of(input);
        bound = input.declared_;
        if (network_.batch_axes_) bound.shape[0] = which ? max_batch() : 1;
        const std::vector<int64_t> *given =
            profile ? profile->find(format == KILN_TRT_SHAPE_VALUES ? profile->values_
                                                                    : profile->shapes_,
                                    input.getName(), select)
                    : nullptr;
        if (given && !network_.batch_axes_) {
            int32_t first = format == KILN_TRT_SHAPE_VALUES;
            bound.rank = first + count(*given), bound.shape[0] = 0;
            std::copy(given->begin(), given->end(), bound.shape + first);
        }
        if (bound.rank < 0 || volume(bound) < 0)
            return log_.fail("input " + in_quotes(input.name_) +
                             " has open sizes, so each optimization profile must give its range");
        kiln_trt_layout layout = kiln_trt_layout_for(format, &bound);
        if (format != KILN_TRT_SHAPE_VALUES) kiln_trt_to_stored(&layout, &bound);
        return true;
    }

    bool set_shapes(kiln_config *options) const {
        std::vector<const IOptimizationProfile *> profiles = config_.profiles_;
        if (profiles.empty() || network_.batch_axes_) profiles.assign(1, nullptr);
        for (const IOptimizationProfile *profile : profiles)
            for (const ITensor *input : network_.inputs_) {
                std::string range = input->name_;
                kiln_tensor bound;
                for (size_t which = 0; which < 3; which++) {
                    if (!bound_of(*input, profile, which, bound)) return false;
                    range += (which ? "," : "=") + shape_text(dims_of(bound));
                }
                if (!set(options, "shape", range)) return false;
            }
        return true;
    }

    const char *narrow_type() const {
        if (is_strongly_typed()) return "";
        bool has_ranges = config_.getInt8Calibrator() || has_own_scales();
        for (const ITensor *tensor : network_.tensors_) has_ranges |= tensor->has_range_;
        return has(Flag::kINT8) ? "+int8" : has(Flag::kFP8) && has_ranges ? "+fp8" : "";
    }

    bool set_precisions(kiln_config *options) const {
        std::string floats = has(Flag::kTF32) ? "tf32" : "fp32";
        if (!is_strongly_typed())
            floats = has(Flag::kFP16) ? "fp16" : has(Flag::kBF16) ? "bf16" : floats;
        if (!set(options, "precision", floats + narrow_type())) return false;
        if (!has(Flag::kOBEY_PRECISION_CONSTRAINTS) && !has(Flag::kPREFER_PRECISION_CONSTRAINTS) &&
            !has(Flag::kSTRICT_TYPES))
            return true;
        static const std::map<kiln_dtype, std::string> names = {{KILN_FLOAT32, "fp32"},
                                                                {KILN_FLOAT16, "fp16"},
                                                                {KILN_BFLOAT16, "bf16"},
                                                                {KILN_INT8, "int8"},
                                                                {KILN_FLOAT8_E4M3, "fp8"}};
        for (const ILayer *layer : network_.layers_) {
            kiln_dtype asked = layer->precision_           ? layer->precision_
                               : layer->outputTypeIsSet(0) ? dtype_of(layer->getOutputType(0))
                                                           : 0;
            bool is_allowed = names.count(asked) && (is_float(asked) || *narrow_type());
            if (is_allowed &&
                !set(options, "layer-precision", layer->name_ + "=" + names.at(asked)))
                return false;
        }
        return true;
    }

    static void keep(void *string, const void *data, size_t size) {
        contained(0, [&] {
            return static_cast<std::string *>(string)->assign(static_cast<const char *>(data),
                                                              size),
                   0;
        });
    }

    ConfigHandle make_options() {
        ConfigHandle made = log_.new_config(limits_.allocator);
        kiln_config *options = made.get();
        bool refits = has(Flag::kREFIT) || has(Flag::kREFIT_IDENTICAL) ||
                      has(Flag::kREFIT_INDIVIDUAL) || has(Flag::kSTRIP_PLAN);
        int32_t level = (std::min)((std::max)(config_.getBuilderOptimizationLevel(), 0), 5);
        if (!options || !set_shapes(options) || !set_precisions(options) ||
            !set(options, "optimization-level", std::to_string(level)) ||
            (refits && !set(options, "refittable", "true")) ||
            (has(Flag::kSPARSE_WEIGHTS) && !set(options, "sparsity", "enable")) ||
            (limits_.threads && !set(options, "threads", std::to_string(limits_.threads))) ||
            (has(Flag::kDISABLE_TIMING_CACHE) && !set(options, "timing-cache", "none")))
            return nullptr;
        const ITimingCache *cache =
            has(Flag::kDISABLE_TIMING_CACHE) ? nullptr : config_.getTimingCache();
        if (cache && !log_.call(kiln_config_set_timing_cache, options, cache->text_.data(),
                                cache->text_.size(), keep, &cache->text_))
            return nullptr;
        kiln_config_set_progress(
            options,
            [](void *self, const char *stage, int64_t done, int64_t total) {
                return contained<int32_t>(
                    1, [&] { return !static_cast<Build *>(self)->advance(stage, done, total); });
            },
            this);
        return made;
    }

    /* Whether to go on. */
    bool advance(const char *stage, int64_t done, int64_t total) {
        IProgressMonitor *monitor = config_.getProgressMonitor();
        if (is_calibrating_ && !scales_.empty()) return false;
        if (!monitor) return true;
        if (phase_ != stage) {
            end_phase();
            monitor->phaseStart((phase_ = stage).c_str(), nullptr,
                                int32_t((std::max)(total, int64_t(1))));
        }
        if (done <= steps_) return true;
        return steps_ = done, monitor->stepComplete(stage, int32_t(done - 1));
    }
    void end_phase() {
        if (!phase_.empty()) config_.getProgressMonitor()->phaseFinish(phase_.c_str());
        phase_.clear(), steps_ = 0;
    }

    int32_t next_batch(size_t inputs, const char *const *names, kiln_tensor *tensors) const {
        IInt8Calibrator &calibrator = *config_.getInt8Calibrator();
        std::vector<void *> addresses(inputs);
        std::vector<const char *> own_names(names, names + inputs);
        if (!calibrator.getBatch(addresses.data(), own_names.data(), int32_t(inputs))) return 0;
        const IOptimizationProfile *profile = config_.getCalibrationProfile();
        if (!profile) profile = at(config_.profiles_, 0);
        for (size_t i = 0; i < inputs; i++) {
            kiln_tensor usual;
            if (!bound_of(*network_.by_key_.at(names[i]), profile, 1, usual)) return -1;
            if (network_.batch_axes_) usual.shape[0] = calibrator.getBatchSize();
            std::copy(usual.shape, usual.shape + usual.rank, tensors[i].shape);
            tensors[i].data = addresses[i], tensors[i].memory = KILN_MEMORY_DEVICE;
        }
        return 1;
    }

    /* A build that stops once it has the scales. Its batches hold real values. */
    bool calibrate(IInt8Calibrator &calibrator) {
        ConfigHandle options = make_options();
        bool takes_extremes = calibrator.getAlgorithm() == CalibrationAlgoType::kMINMAX_CALIBRATION;
        if (!options ||
            !set(options.get(), "calibration-method", takes_extremes ? "minmax" : "entropy") ||
            !log_.call(kiln_config_set_calibration_cache, options.get(), nullptr, size_t(0), keep,
                       &scales_))
            return false;
        kiln_config_set_calibration(
            options.get(),
            [](void *self, size_t inputs, const char *const *names, kiln_tensor *tensors) {
                return contained<int32_t>(-1, [&] {
                    return static_cast<Build *>(self)->next_batch(inputs, names, tensors);
                });
            },
            this, 0);
        for (const ITensor *input : network_.inputs_)
            if (is_quantized(*input))
                kiln_network_convert_input(handle_, input->key_.c_str(), 0, nullptr);
        EngineHandle unwanted;
        kiln_error error;
        is_calibrating_ = true;
        kiln_status status = kiln_build(handle_, options.get(), into(unwanted), &error);
        is_calibrating_ = false, end_phase();
        if (scales_.empty()) return status == KILN_OK || log_.fail(error.message);
        return calibrator.writeCalibrationCache(scales_.data(), scales_.size()), mark_ports();
    }

    static bool is_quantized(const ITensor &port) {
        return port.outer_ == KILN_INT8 &&
               is_float(port.declared_.dtype ? port.declared_.dtype : port.inferred_.dtype);
    }

    /* Makes a calibration cache, in which stated ranges come last and so win. */
    bool find_scales() {
        IInt8Calibrator *calibrator =
            *narrow_type() && !has_own_scales() ? config_.getInt8Calibrator() : nullptr;
        size_t size = 0;
        const void *cache = calibrator ? calibrator->readCalibrationCache(size) : nullptr;
        if (cache && size)
            keep(&scales_, cache, size);
        else if (calibrator && !calibrate(*calibrator))
            return false;
        scales_.erase((std::min)(scales_.find('\0'), scales_.size()));
        for (const ITensor *tensor : network_.tensors_) {
            if (!tensor->has_range_) continue;
            float scale = tensor->getDynamicRange() / 127;
            uint32_t bits;
            std::memcpy(&bits, &scale, sizeof bits);
            scales_ +=
                (scales_.empty() ? "TRT-101601-MinMaxCalibration\n" : "\n") + tensor->key_ + ": ";
            for (int shift = 28; shift >= 0; shift -= 4)
                scales_ += "0123456789abcdef"[bits >> shift & 15];
        }
        for (const ITensor *port : ports())
            if (is_quantized(*port) && !set_scale(port->key_)) return false;
        if (!*narrow_type()) scales_.clear();
        return true;
    }

    bool set_scale(const std::string &name) const {
        size_t line = scales_.rfind("\n" + name + ": ");
        if (line == std::string::npos)
            return log_.fail(in_quotes(name) +
                             " is an INT8 input or output, so it needs a dynamic range");
        auto bits = uint32_t(std::strtoul(scales_.c_str() + line + name.size() + 3, nullptr, 16));
        float scale;
        std::memcpy(&scale, &bits, sizeof scale);
        return log_.call(kiln_network_set_scale, handle_, name.c_str(), (std::max)(scale, 1e-14F));
    }

    const Reporter &log_;
    INetworkDefinition &network_;
    const IBuilderConfig &config_;
    Limits limits_;
    kiln_network *handle_;
    std::string scales_, phase_;
    int64_t steps_ = 0;
    bool is_calibrating_ = false;
};

} // namespace kiln
} // namespace nvinfer1
