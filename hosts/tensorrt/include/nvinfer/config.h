/* The settings of a build. */
#pragma once

#include "graph.h"

#include <array>
#include <set>
#include <sstream>

namespace nvinfer1 {

KILN_ENUM(BuilderFlag, kENABLE_TACTIC_HEURISTIC, kFP16, kINT8, kDEBUG, kGPU_FALLBACK, kREFIT,
          kDISABLE_TIMING_CACHE, kTF32, kSPARSE_WEIGHTS, kSAFETY_SCOPE, kOBEY_PRECISION_CONSTRAINTS,
          kPREFER_PRECISION_CONSTRAINTS, kDIRECT_IO, kREJECT_EMPTY_ALGORITHMS, kVERSION_COMPATIBLE,
          kEXCLUDE_LEAN_RUNTIME, kFP8, kERROR_ON_TIMING_CACHE_MISS, kBF16,
          kDISABLE_COMPILATION_CACHE, kSTRIP_PLAN, kREFIT_IDENTICAL, kWEIGHT_STREAMING, kINT4,
          kREFIT_INDIVIDUAL, kSTRICT_NANS, kMONITOR_MEMORY, kFP4, kEDITABLE_TIMING_CACHE,
          kDISTRIBUTIVE_INDEPENDENCE, kSTRICT_TYPES, kENABLE_TACTIC_HEURISTIC,
          kWEIGHTLESS = kSTRIP_PLAN);
KILN_ENUM(MemoryPoolType, kTACTIC_SHARED_MEMORY, kWORKSPACE, kDLA_MANAGED_SRAM, kDLA_LOCAL_DRAM,
          kDLA_GLOBAL_DRAM, kTACTIC_DRAM, kTACTIC_SHARED_MEMORY);
KILN_ENUM(PreviewFeature, kDISABLE_EXTERNAL_TACTIC_SOURCES_FOR_CORE_0805, kPROFILE_SHARING_0806,
          kALIASED_PLUGIN_IO_10_03, kRUNTIME_ACTIVATION_RESIZE_10_10, kMULTIDEVICE_RUNTIME_10_16,
          kFASTER_DYNAMIC_SHAPES_0805, kDISABLE_EXTERNAL_TACTIC_SOURCES_FOR_CORE_0805);
KILN_ENUM(QuantizationFlag, kCALIBRATE_BEFORE_FUSION, kCALIBRATE_BEFORE_FUSION);
KILN_ENUM(RuntimePlatform, kWINDOWS_AMD64, kSAME_AS_BUILD, kWINDOWS_AMD64);
KILN_ENUM(TilingOptimizationLevel, kFULL, kNONE, kFAST, kMODERATE, kFULL);
using BuilderFlags = uint32_t;
using QuantizationFlags = uint32_t;

class IAlgorithmSelector;

class IOptimizationProfile : public INoCopy {
  public:
    bool setDimensions(const char *inputName, OptProfileSelector select,
                       const Dims &dims) noexcept {
        if (!inputName || !kiln::is_known(dims) || size_t(select) > 2) return false;
        return shapes_[inputName].set(select, kiln::sizes_of(dims)), true;
    }
    Dims getDimensions(const char *inputName, OptProfileSelector select) const noexcept {
        const std::vector<int64_t> *sizes = find(shapes_, inputName, select);
        return sizes ? kiln::dims_of(sizes->data(), kiln::count(*sizes)) : kiln::no_dims();
    }
    bool setShapeValuesV2(const char *inputName, OptProfileSelector select, const int64_t *values,
                          int32_t nbValues) noexcept {
        if (!inputName || !values || nbValues < 1 || size_t(select) > 2) return false;
        return values_[inputName].set(select, std::vector<int64_t>(values, values + nbValues)),
               true;
    }
    bool setShapeValues(const char *inputName, OptProfileSelector select, const int32_t *values,
                        int32_t nbValues) noexcept {
        std::vector<int64_t> wide(values, values + (values && nbValues > 0 ? nbValues : 0));
        return setShapeValuesV2(inputName, select, wide.data(), kiln::count(wide));
    }
    int32_t getNbShapeValues(const char *inputName) const noexcept {
        const std::vector<int64_t> *values = find(values_, inputName, OptProfileSelector::kOPT);
        return values ? kiln::count(*values) : -1;
    }
    const int64_t *getShapeValuesV2(const char *inputName,
                                    OptProfileSelector select) const noexcept {
        const std::vector<int64_t> *values = find(values_, inputName, select);
        return values ? values->data() : nullptr;
    }
    const int32_t *getShapeValues(const char *inputName, OptProfileSelector select) const noexcept {
        return find(values_, inputName, select)
                   ? values_.at(inputName).narrow[size_t(select)].data()
                   : nullptr;
    }
    bool isValid() const noexcept {
        for (const Ranges *ranges : {&shapes_, &values_})
            for (auto &entry : *ranges)
                if (!entry.second.is_valid()) return false;
        return true;
    }
    KILN_KEPT_CHECKED(float, ExtraMemoryTarget, 1);

  private:
    friend class kiln::Build;

    struct Range {
        std::array<std::vector<int64_t>, 3> bounds;
        std::array<std::vector<int32_t>, 3> narrow;
        unsigned given;

        void set(OptProfileSelector select, const std::vector<int64_t> &values) {
            bounds[size_t(select)] = values, given |= kiln::bit(select);
            narrow[size_t(select)].clear();
            for (int64_t value : values) narrow[size_t(select)].push_back(int32_t(value));
        }
        bool is_valid() const {
            bool valid = given == 7 && bounds[0].size() == bounds[1].size() &&
                         bounds[1].size() == bounds[2].size();
            for (size_t i = 0; valid && i < bounds[0].size(); i++)
                valid = bounds[0][i] <= bounds[1][i] && bounds[1][i] <= bounds[2][i];
            return valid;
        }
    };
    using Ranges = std::map<std::string, Range>;

    static const std::vector<int64_t> *find(const Ranges &ranges, const char *name,
                                            OptProfileSelector select) {
        auto found = ranges.find(kiln::text(name));
        bool is_given = found != ranges.end() && size_t(select) < 3 &&
                        (found->second.given & kiln::bit(select));
        return is_given ? &found->second.bounds[size_t(select)] : nullptr;
    }

    Ranges shapes_, values_;
};

/* A heading, and then a line for each timing. TensorRT's own caches count as empty. */
class ITimingCache : public INoCopy {
  public:
    explicit ITimingCache(const std::string &bytes)
        : text_(bytes.compare(0, 17, "kiln timing cache") ? "" : bytes) {}
    IHostMemory *serialize() const noexcept { return new IHostMemory(text_); }
    bool reset() noexcept { return text_.clear(), true; }
    bool combine(const ITimingCache &other, bool) noexcept {
        std::istringstream lines(text_ + other.text_);
        std::set<std::string> seen;
        text_.clear();
        for (std::string line; std::getline(lines, line);)
            if (seen.insert(line).second) text_ += line + "\n";
        return true;
    }

  private:
    friend class kiln::Build;
    mutable std::string text_;
};

class IBuilderConfig : public INoCopy {
  public:
    void destroy() noexcept { delete this; }
    void reset() noexcept { this->~IBuilderConfig(), new (this) IBuilderConfig; }

    KILN_KEPT(BuilderFlags, Flags, kiln::bit(BuilderFlag::kTF32));
    void setFlag(BuilderFlag flag) noexcept { setFlags(getFlags() | kiln::bit(flag)); }
    void clearFlag(BuilderFlag flag) noexcept { setFlags(getFlags() & ~kiln::bit(flag)); }
    bool getFlag(BuilderFlag flag) const noexcept { return (getFlags() & kiln::bit(flag)) != 0; }

    KILN_KEPT(int32_t, BuilderOptimizationLevel, 3);
    KILN_KEPT(IInt8Calibrator *, Int8Calibrator, nullptr);
    KILN_KEPT_CHECKED(const IOptimizationProfile *, CalibrationProfile, nullptr);
    KILN_KEPT(IProgressMonitor *, ProgressMonitor, nullptr);

    int32_t addOptimizationProfile(const IOptimizationProfile *profile) noexcept {
        /* An invalid one stays, so that the build fails and says why. */
        if (profile) profiles_.push_back(profile);
        return profile && profile->isValid() ? kiln::count(profiles_) - 1 : -1;
    }
    int32_t getNbOptimizationProfiles() const noexcept { return kiln::count(profiles_); }

    ITimingCache *createTimingCache(const void *blob, std::size_t size) const noexcept {
        return new ITimingCache(blob ? std::string(static_cast<const char *>(blob), size) : "");
    }
    bool setTimingCache(const ITimingCache &cache, bool) noexcept {
        return timing_cache_ = &cache, true;
    }
    const ITimingCache *getTimingCache() const noexcept { return timing_cache_; }

    /* The build refuses anything but their defaults. */
    KILN_KEPT(DeviceType, DefaultDeviceType, DeviceType::kGPU);
    KILN_KEPT(EngineCapability, EngineCapability, EngineCapability::kSTANDARD);
    KILN_KEPT(IAlgorithmSelector *, AlgorithmSelector, nullptr);
    void setDeviceType(const ILayer *layer, DeviceType type) noexcept { devices_[layer] = type; }
    DeviceType getDeviceType(const ILayer *layer) const noexcept {
        return isDeviceTypeSet(layer) ? devices_.at(layer) : getDefaultDeviceType();
    }
    bool isDeviceTypeSet(const ILayer *layer) const noexcept { return devices_.count(layer) != 0; }
    void resetDeviceType(const ILayer *layer) noexcept { devices_.erase(layer); }
    bool canRunOnDLA(const ILayer *) const noexcept { return false; }
    void setPluginsToSerialize(const char *const *, int32_t nbPaths) noexcept {
        plugins_to_serialize_ = nbPaths;
    }
    int32_t getNbPluginsToSerialize() const noexcept { return plugins_to_serialize_; }

    /* These steer only TensorRT's own search, or ask for what every plan has. */
    KILN_KEPT(int32_t, AvgTimingIterations, 1);
    KILN_KEPT(int32_t, MinTimingIterations, 1);
    KILN_KEPT(int32_t, DLACore, -1);
    KILN_KEPT(int32_t, MaxAuxStreams, -1);
    KILN_KEPT(int32_t, MaxNbTactics, -1);
    KILN_KEPT(cudaStream_t, ProfileStream, nullptr);
    KILN_KEPT(HardwareCompatibilityLevel, HardwareCompatibilityLevel,
              HardwareCompatibilityLevel::kNONE);
    KILN_KEPT(ProfilingVerbosity, ProfilingVerbosity, ProfilingVerbosity::kLAYER_NAMES_ONLY);
    KILN_KEPT(QuantizationFlags, QuantizationFlags, 0);
    KILN_KEPT(RuntimePlatform, RuntimePlatform, RuntimePlatform::kSAME_AS_BUILD);
    KILN_KEPT_CHECKED(int64_t, L2LimitForTiling, -1);
    KILN_KEPT_CHECKED(TacticSources, TacticSources, 0);
    KILN_KEPT_CHECKED(TilingOptimizationLevel, TilingOptimizationLevel,
                      TilingOptimizationLevel::kNONE);
    void setQuantizationFlag(QuantizationFlag flag) noexcept {
        setQuantizationFlags(getQuantizationFlags() | kiln::bit(flag));
    }
    void clearQuantizationFlag(QuantizationFlag flag) noexcept {
        setQuantizationFlags(getQuantizationFlags() & ~kiln::bit(flag));
    }
    bool getQuantizationFlag(QuantizationFlag flag) const noexcept {
        return (getQuantizationFlags() & kiln::bit(flag)) != 0;
    }
    void setMemoryPoolLimit(MemoryPoolType pool, std::size_t size) noexcept { pools_[pool] = size; }
    std::size_t getMemoryPoolLimit(MemoryPoolType pool) const noexcept {
        return pools_.count(pool) ? pools_.at(pool) : 0;
    }
    void setMaxWorkspaceSize(std::size_t size) noexcept {
        setMemoryPoolLimit(MemoryPoolType::kWORKSPACE, size);
    }
    std::size_t getMaxWorkspaceSize() const noexcept {
        return getMemoryPoolLimit(MemoryPoolType::kWORKSPACE);
    }
    void setPreviewFeature(PreviewFeature feature, bool enable) noexcept {
        previews_[feature] = enable;
    }
    bool getPreviewFeature(PreviewFeature feature) const noexcept {
        return previews_.count(feature) && previews_.at(feature);
    }

  private:
    friend class kiln::Build;
    std::vector<const IOptimizationProfile *> profiles_;
    const ITimingCache *timing_cache_ = nullptr;
    std::map<const ILayer *, DeviceType> devices_;
    std::map<MemoryPoolType, std::size_t> pools_;
    std::map<PreviewFeature, bool> previews_;
    int32_t plugins_to_serialize_ = 0;
};

} // namespace nvinfer1
