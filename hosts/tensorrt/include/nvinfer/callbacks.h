/* The interfaces that programs implement, plugins aside. None of their methods is noexcept, so that
 * a program may override them with it or without. */
#pragma once

#include "types.h"

namespace nvinfer1 {

using InterfaceKind = const char *;

class InterfaceInfo {
  public:
    InterfaceKind kind;
    int32_t major, minor;
};

class IVersionedInterface {
  public:
    virtual APILanguage getAPILanguage() const { return APILanguage::kCPP; }
    virtual InterfaceInfo getInterfaceInfo() const = 0;
    virtual ~IVersionedInterface() = default;
};

#define KILN_INTERFACE(kind)                                                                       \
    InterfaceInfo getInterfaceInfo() const override { return InterfaceInfo{kind, 1, 0}; }          \
    static_assert(true, "")

class ILogger {
  public:
    enum class Severity : int32_t { kINTERNAL_ERROR, kERROR, kWARNING, kINFO, kVERBOSE };
    virtual void log(Severity severity, const char *msg) = 0;
    virtual ~ILogger() = default;
};

namespace impl {
template <> struct EnumMaxImpl<ILogger::Severity> { static constexpr int32_t kVALUE = 5; };
} // namespace impl

class ILoggerFinder {
  public:
    virtual ILogger *findLogger() = 0;
    virtual ~ILoggerFinder() = default;
};

class IErrorRecorder : public IVersionedInterface {
  public:
    KILN_INTERFACE("IErrorRecorder");
    using ErrorDesc = const char *;
    using RefCount = int32_t;
    static constexpr size_t kMAX_DESC_LENGTH = 127;

    virtual int32_t getNbErrors() const = 0;
    virtual ErrorCode getErrorCode(int32_t errorIdx) const = 0;
    virtual ErrorDesc getErrorDesc(int32_t errorIdx) const = 0;
    virtual bool hasOverflowed() const = 0;
    virtual void clear() = 0;
    virtual bool reportError(ErrorCode val, ErrorDesc desc) = 0;
    virtual RefCount incRefCount() = 0;
    virtual RefCount decRefCount() = 0;
};

class IProfiler {
  public:
    virtual void reportLayerTime(const char *layerName, float ms) = 0;
    virtual ~IProfiler() = default;
};

/* A program overrides `free`, `deallocate` or `deallocateAsync`, by its age. */
class IGpuAllocator : public IVersionedInterface {
  public:
    KILN_INTERFACE("IGpuAllocator");
    virtual void *allocate(uint64_t size, uint64_t alignment, AllocatorFlags flags) = 0;
    virtual void *reallocate(void *, uint64_t, uint64_t) { return nullptr; }
#if NV_TENSORRT_MAJOR >= 10
    virtual bool deallocate(void *memory) = 0;
#else
    virtual void free(void *) {}
    virtual bool deallocate(void *memory) { return this->free(memory), true; }
#endif
    virtual void *allocateAsync(uint64_t size, uint64_t alignment, AllocatorFlags flags,
                                cudaStream_t) {
        return allocate(size, alignment, flags);
    }
    virtual bool deallocateAsync(void *memory, cudaStream_t) { return deallocate(memory); }
};

class IGpuAsyncAllocator : public IGpuAllocator {
  public:
    void *allocateAsync(uint64_t size, uint64_t alignment, AllocatorFlags flags,
                        cudaStream_t stream) override = 0;
    bool deallocateAsync(void *memory, cudaStream_t stream) override = 0;
    void *allocate(uint64_t size, uint64_t alignment, AllocatorFlags flags) override {
        return allocateAsync(size, alignment, flags, nullptr);
    }
    bool deallocate(void *memory) override { return deallocateAsync(memory, nullptr); }
};

class IOutputAllocator : public IVersionedInterface {
  public:
    KILN_INTERFACE("IOutputAllocator");
    virtual int32_t getInterfaceVersion() const { return 1; }
    virtual void *reallocateOutput(const char *, void *, uint64_t, uint64_t) { return nullptr; }
    virtual void *reallocateOutputAsync(const char *tensorName, void *currentMemory, uint64_t size,
                                        uint64_t alignment, cudaStream_t) {
        return reallocateOutput(tensorName, currentMemory, size, alignment);
    }
    virtual void notifyShape(const char *tensorName, const Dims &dims) = 0;
};

class IDebugListener : public IVersionedInterface {
  public:
    KILN_INTERFACE("IDebugListener");
    virtual bool processDebugTensor(const void *addr, TensorLocation location, DataType type,
                                    const Dims &shape, const char *name, cudaStream_t stream) = 0;
};

class IStreamReader : public IVersionedInterface {
  public:
    KILN_INTERFACE("IStreamReader");
    virtual int64_t read(void *destination, int64_t nbBytes) = 0;
};

class IStreamReaderV2 : public IVersionedInterface {
  public:
    KILN_INTERFACE("IStreamReaderV2");
    virtual int64_t read(void *destination, int64_t nbBytes, cudaStream_t stream) = 0;
    virtual bool seek(int64_t offset, SeekPosition where) = 0;
};

class IStreamWriter : public IVersionedInterface {
  public:
    KILN_INTERFACE("IStreamWriter");
    virtual int64_t write(const void *data, int64_t nbBytes) = 0;
};

class IProgressMonitor : public IVersionedInterface {
  public:
    KILN_INTERFACE("IProgressMonitor");
    virtual void phaseStart(const char *phaseName, const char *parentPhase, int32_t nbSteps) = 0;
    virtual bool stepComplete(const char *phaseName, int32_t step) = 0;
    virtual void phaseFinish(const char *phaseName) = 0;
};

KILN_ENUM(CalibrationAlgoType, kMINMAX_CALIBRATION, kLEGACY_CALIBRATION, kENTROPY_CALIBRATION,
          kENTROPY_CALIBRATION_2, kMINMAX_CALIBRATION);

class IInt8Calibrator : public IVersionedInterface {
  public:
    KILN_INTERFACE("IInt8Calibrator");
    virtual int32_t getBatchSize() const = 0;
    virtual bool getBatch(void *bindings[], const char *names[], int32_t nbBindings) = 0;
    virtual const void *readCalibrationCache(std::size_t &length) = 0;
    virtual void writeCalibrationCache(const void *ptr, std::size_t length) = 0;
    virtual CalibrationAlgoType getAlgorithm() = 0;
};

#define KILN_CALIBRATOR(Name, algorithm)                                                           \
    class Name : public IInt8Calibrator {                                                          \
      public:                                                                                      \
        KILN_INTERFACE(#Name);                                                                     \
        CalibrationAlgoType getAlgorithm() override { return CalibrationAlgoType::algorithm; }     \
    }
KILN_CALIBRATOR(IInt8EntropyCalibrator, kENTROPY_CALIBRATION);
KILN_CALIBRATOR(IInt8EntropyCalibrator2, kENTROPY_CALIBRATION_2);
KILN_CALIBRATOR(IInt8MinMaxCalibrator, kMINMAX_CALIBRATION);

class IInt8LegacyCalibrator : public IInt8Calibrator {
  public:
    CalibrationAlgoType getAlgorithm() override { return CalibrationAlgoType::kLEGACY_CALIBRATION; }
    virtual double getQuantile() const = 0;
    virtual double getRegressionCutoff() const = 0;
    virtual const void *readHistogramCache(std::size_t &length) = 0;
    virtual void writeHistogramCache(const void *ptr, std::size_t length) = 0;
};

} // namespace nvinfer1
