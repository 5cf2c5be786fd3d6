/* Building engines and plans. */
#pragma once

#include "build.h"

namespace nvinfer1 {

class IBuilder : public kiln::Reporter {
  public:
    explicit IBuilder(ILogger &logger) : Reporter(kiln::last_logger() = &logger) {}
    void destroy() noexcept { delete this; }
    void reset() noexcept { limits_ = kiln::Build::Limits(), own_.reset(); }

    INetworkDefinition *createNetworkV2(NetworkDefinitionCreationFlags flags) noexcept {
        return new INetworkDefinition(*this, this, flags);
    }
    IBuilderConfig *createBuilderConfig() noexcept { return new IBuilderConfig; }
    IOptimizationProfile *createOptimizationProfile() noexcept {
        return profiles_.emplace_back(), &profiles_.back();
    }
    IPluginRegistry &getPluginRegistry() noexcept { return *::getPluginRegistry(); }

    ICudaEngine *buildEngineWithConfig(INetworkDefinition &network,
                                       IBuilderConfig &config) noexcept {
        auto state = kiln::Build(*this, network, config, limits_).make_engine();
        return state ? new ICudaEngine(this, state) : nullptr;
    }
    IHostMemory *buildSerializedNetwork(INetworkDefinition &network,
                                        IBuilderConfig &config) noexcept {
        return kiln::Build(*this, network, config, limits_).make_plan();
    }
    bool buildSerializedNetworkToStream(INetworkDefinition &network, IBuilderConfig &config,
                                        IStreamWriter &writer) noexcept {
        return kiln::Build(*this, network, config, limits_).write_plan(writer);
    }
    bool isNetworkSupported(const INetworkDefinition &network,
                            const IBuilderConfig &config) const noexcept {
        return kiln::Build(*this, const_cast<INetworkDefinition &>(network), config, limits_)
            .check();
    }

    void setMaxBatchSize(int32_t batchSize) noexcept { limits_.max_batch = batchSize; }
    int32_t getMaxBatchSize() const noexcept { return (std::max)(limits_.max_batch, 1); }
    bool setMaxThreads(int32_t maxThreads) noexcept {
        return maxThreads > 0 && (limits_.threads = maxThreads);
    }
    int32_t getMaxThreads() const noexcept { return (std::max)(limits_.threads, 1); }
    void setGpuAllocator(IGpuAllocator *allocator) noexcept { limits_.allocator = allocator; }

    bool platformHasFastFp16() const noexcept { return true; }
    bool platformHasFastInt8() const noexcept { return true; }
    bool platformHasTf32() const noexcept { return true; }
    int32_t getNbDLACores() const noexcept { return 0; }
    int32_t getMaxDLABatchSize() const noexcept { return 0; }

#if NV_TENSORRT_MAJOR < 10
    /* From before builds had a config. */
    INetworkDefinition *createNetwork() noexcept { return createNetworkV2(0); }
    ICudaEngine *buildCudaEngine(INetworkDefinition &network) noexcept {
        return buildEngineWithConfig(network, own_);
    }
#define KILN_MODE(Name, flag)                                                                      \
    void set##Name(bool on) noexcept {                                                             \
        on ? own_.setFlag(BuilderFlag::flag) : own_.clearFlag(BuilderFlag::flag);                  \
    }                                                                                              \
    bool get##Name() const noexcept { return own_.getFlag(BuilderFlag::flag); }                    \
    static_assert(true, "")
    KILN_MODE(Fp16Mode, kFP16);
    KILN_MODE(Half2Mode, kFP16);
    KILN_MODE(Int8Mode, kINT8);
    KILN_MODE(DebugSync, kDEBUG);
    KILN_MODE(Refittable, kREFIT);
    KILN_MODE(StrictTypeConstraints, kSTRICT_TYPES);
#undef KILN_MODE
    void setInt8Calibrator(IInt8Calibrator *calibrator) noexcept {
        own_.setInt8Calibrator(calibrator);
    }
    void setDefaultDeviceType(DeviceType type) noexcept { own_.setDefaultDeviceType(type); }
    void allowGPUFallback(bool on) noexcept {
        on ? own_.setFlag(BuilderFlag::kGPU_FALLBACK) : own_.clearFlag(BuilderFlag::kGPU_FALLBACK);
    }
    KILN_KEPT(std::size_t, MaxWorkspaceSize, 0);
    KILN_KEPT(int32_t, MinFindIterations, 1);
    KILN_KEPT(int32_t, AverageFindIterations, 1);
    KILN_KEPT(int32_t, DLACore, -1);
#endif

  private:
    kiln::Build::Limits limits_ = kiln::Build::Limits();
    std::list<IOptimizationProfile> profiles_;
    IBuilderConfig own_;
};

inline IBuilder *createInferBuilder(ILogger &logger) noexcept { return new IBuilder(logger); }

} // namespace nvinfer1
