/* Loading plans. */
#pragma once

#include "engine.h"
#include "registry.h"

namespace nvinfer1 {

class IRuntime : public kiln::Reporter {
  public:
    explicit IRuntime(ILogger &logger) : Reporter(kiln::last_logger() = &logger) {}
    void destroy() noexcept { delete this; }

    ICudaEngine *deserializeCudaEngine(const void *blob, std::size_t size,
                                       IPluginFactory * = nullptr) noexcept {
        auto state = std::make_shared<kiln::EngineState>();
        kiln::ConfigHandle config = new_config(state->allocator = allocator_);
        bool loaded = config && call(kiln_engine_load_bytes, blob, size, config.get(),
                                     kiln::into(state->handle));
        return loaded ? new ICudaEngine(this, state) : nullptr;
    }
    ICudaEngine *deserializeCudaEngine(IStreamReader &reader) {
        return read_all([&](void *to, int64_t size) { return reader.read(to, size); });
    }
    ICudaEngine *deserializeCudaEngine(IStreamReaderV2 &reader) {
        return read_all([&](void *to, int64_t size) { return reader.read(to, size, nullptr); });
    }

    void setGpuAllocator(IGpuAllocator *allocator) noexcept { allocator_ = allocator; }
    IPluginRegistry &getPluginRegistry() noexcept { return *::getPluginRegistry(); }
    int32_t getNbDLACores() const noexcept { return 0; }
    int32_t getDLACore() const noexcept { return -1; }
    void setDLACore(int32_t core) noexcept { (void)(core < 0 || refuse("the DLA")); }
    IRuntime *loadRuntime(const char *) noexcept { return refuse("other runtimes"), nullptr; }

    /* These cannot change a result. */
    KILN_KEPT_CHECKED(int32_t, MaxThreads, 1);
    KILN_KEPT(bool, EngineHostCodeAllowed, false);
    KILN_KEPT(TempfileControlFlags, TempfileControlFlags, 3);
    void setTemporaryDirectory(const char *) noexcept {}
    const char *getTemporaryDirectory() const noexcept { return nullptr; }

  private:
    template <typename Read> ICudaEngine *read_all(Read read) {
        enum { PART = 1 << 20 };
        std::vector<char> plan;
        for (int64_t got = 1; got > 0;) {
            size_t size = plan.size();
            plan.resize(size + PART);
            got = read(plan.data() + size, PART);
            plan.resize(size + size_t(got > 0 ? got : 0));
        }
        return deserializeCudaEngine(plan.data(), plan.size());
    }

    IGpuAllocator *allocator_ = nullptr;
};

inline IRuntime *createInferRuntime(ILogger &logger) noexcept { return new IRuntime(logger); }

} // namespace nvinfer1
