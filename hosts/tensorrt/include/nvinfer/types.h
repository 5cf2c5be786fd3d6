/* Element types, shapes and the enumerations that building and running share. The numbers are
 * those of TensorRT 10; names that only earlier versions have come after them. */
#pragma once

#include "NvInferVersion.h"
#include "kiln/kiln.h"

#include <cstddef>
#include <cstdint>

#if defined(__has_include)
#if __has_include(<cuda_runtime_api.h>)
#include <cuda_runtime_api.h>
#define KILN_HAS_CUDA_RUNTIME 1
#endif
#endif
#ifndef KILN_HAS_CUDA_RUNTIME
typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;
#endif
struct cublasContext;
struct cudnnContext;

#if NV_TENSORRT_MAJOR >= 10
#define NV_TENSORRT_VERSION_INT(major, minor, patch) ((major)*10000L + (minor)*100L + (patch))
#else
#define NV_TENSORRT_VERSION_INT(major, minor, patch) ((major)*1000 + (minor)*100 + (patch))
#endif
#define NV_TENSORRT_VERSION                                                                        \
    NV_TENSORRT_VERSION_INT(NV_TENSORRT_MAJOR, NV_TENSORRT_MINOR, NV_TENSORRT_PATCH)

/* Programs borrow these from TensorRT's headers. */
#define TENSORRTAPI
#define TRTNOEXCEPT
#define TRT_DEPRECATED
#define TRT_DEPRECATED_API
#define TRT_DEPRECATED_ENUM
#define TRT_NODISCARD
#if NV_TENSORRT_MAJOR < 8
#define _TENSORRT_FINAL final
#define _TENSORRT_OVERRIDE override
#endif

namespace nvinfer1 {

using char_t = char;
using AsciiChar = char;

namespace kiln {
#if NV_TENSORRT_MAJOR >= 10
using Size = int64_t;
#else
using Size = int32_t;
#endif
} // namespace kiln

namespace impl {
template <typename T> struct EnumMaxImpl;
}
template <typename T> constexpr int32_t EnumMax() noexcept { return impl::EnumMaxImpl<T>::kVALUE; }

/* An enumeration, with the EnumMax that counts up to its member `last`. */
#define KILN_ENUM(Name, last, ...)                                                                 \
    enum class Name : int32_t { __VA_ARGS__ };                                                     \
    namespace impl {                                                                               \
    template <> struct EnumMaxImpl<Name> {                                                         \
        static constexpr int32_t kVALUE = static_cast<int32_t>(Name::last) + 1;                    \
    };                                                                                             \
    }                                                                                              \
    static_assert(true, "")

KILN_ENUM(DataType, kE8M0, kFLOAT, kHALF, kINT8, kINT32, kBOOL, kUINT8, kFP8, kBF16, kINT64, kINT4,
          kFP4, kE8M0);
KILN_ENUM(TensorFormat, kDHWC, kLINEAR, kCHW2, kHWC8, kCHW4, kCHW16, kCHW32, kDHWC8, kCDHW32, kHWC,
          kDLA_LINEAR, kDLA_HWC4, kHWC16, kDHWC, kNCHW = kLINEAR, kNC2HW2 = kCHW2, kNHWC8 = kHWC8);
KILN_ENUM(TensorIOMode, kOUTPUT, kNONE, kINPUT, kOUTPUT);
KILN_ENUM(TensorLocation, kHOST, kDEVICE, kHOST);
KILN_ENUM(ErrorCode, kUNSUPPORTED_STATE, kSUCCESS, kUNSPECIFIED_ERROR, kINTERNAL_ERROR,
          kINVALID_ARGUMENT, kINVALID_CONFIG, kFAILED_ALLOCATION, kFAILED_INITIALIZATION,
          kFAILED_EXECUTION, kFAILED_COMPUTATION, kINVALID_STATE, kUNSUPPORTED_STATE);
KILN_ENUM(APILanguage, kPYTHON, kCPP, kPYTHON);
KILN_ENUM(AllocatorFlag, kRESIZABLE, kRESIZABLE);
KILN_ENUM(DeviceType, kDLA, kGPU, kDLA);
KILN_ENUM(EngineCapability, kDLA_STANDALONE, kSTANDARD, kSAFETY, kDLA_STANDALONE,
          kDEFAULT = kSTANDARD, kSAFE_GPU = kSAFETY, kSAFE_DLA = kDLA_STANDALONE);
KILN_ENUM(ExecutionContextAllocationStrategy, kUSER_MANAGED, kSTATIC, kON_PROFILE_CHANGE,
          kUSER_MANAGED);
KILN_ENUM(HardwareCompatibilityLevel, kSAME_COMPUTE_CAPABILITY, kNONE, kAMPERE_PLUS,
          kSAME_COMPUTE_CAPABILITY);
KILN_ENUM(LayerInformationFormat, kJSON, kONELINE, kJSON);
KILN_ENUM(OptProfileSelector, kMAX, kMIN, kOPT, kMAX);
KILN_ENUM(ProfilingVerbosity, kDETAILED, kLAYER_NAMES_ONLY, kNONE, kDETAILED,
          kDEFAULT = kLAYER_NAMES_ONLY, kVERBOSE = kDETAILED);
KILN_ENUM(SeekPosition, kEND, kSET, kCUR, kEND);
KILN_ENUM(SerializationFlag, kINCLUDE_REFIT, kEXCLUDE_WEIGHTS, kEXCLUDE_LEAN_RUNTIME,
          kINCLUDE_REFIT);
KILN_ENUM(TacticSource, kJIT_CONVOLUTIONS, kCUBLAS, kCUBLAS_LT, kCUDNN, kEDGE_MASK_CONVOLUTIONS,
          kJIT_CONVOLUTIONS);
KILN_ENUM(TempfileControlFlag, kALLOW_TEMPORARY_FILES, kALLOW_IN_MEMORY_FILES,
          kALLOW_TEMPORARY_FILES);
KILN_ENUM(WeightsRole, kANY, kKERNEL, kBIAS, kSHIFT, kSCALE, kCONSTANT, kANY);

using AllocatorFlags = uint32_t;
using PluginFormat = TensorFormat;
using SerializationFlags = uint32_t;
using TacticSources = uint32_t;
using TempfileControlFlags = uint32_t;
using TensorFormats = uint32_t;

#if NV_TENSORRT_MAJOR < 8
KILN_ENUM(DimensionType, kSEQUENCE, kSPATIAL, kCHANNEL, kINDEX, kSEQUENCE);
#endif

class Dims {
  public:
    enum : int32_t { MAX_DIMS = KILN_MAX_RANK };
    int32_t nbDims;
    kiln::Size d[MAX_DIMS];
#if NV_TENSORRT_MAJOR < 8
    DimensionType type[MAX_DIMS];
#endif
};
#if NV_TENSORRT_MAJOR >= 10
using Dims64 = Dims;
#else
using Dims32 = Dims;
#endif

class Dims2 : public Dims {
  public:
    Dims2() : Dims2(0, 0) {}
    Dims2(kiln::Size d0, kiln::Size d1) : Dims() { nbDims = 2, d[0] = d0, d[1] = d1; }
};

class Dims3 : public Dims2 {
  public:
    Dims3() : Dims3(0, 0, 0) {}
    Dims3(kiln::Size d0, kiln::Size d1, kiln::Size d2) : Dims2(d0, d1) { d[nbDims++] = d2; }
};

class Dims4 : public Dims3 {
  public:
    Dims4() : Dims4(0, 0, 0, 0) {}
    Dims4(kiln::Size d0, kiln::Size d1, kiln::Size d2, kiln::Size d3) : Dims3(d0, d1, d2) {
        d[nbDims++] = d3;
    }
};

#define KILN_NAMED_SIZE(name, axis)                                                                \
    kiln::Size &name() { return d[axis]; }                                                         \
    kiln::Size name() const { return d[axis]; }                                                    \
    static_assert(true, "")

class DimsHW : public Dims2 {
  public:
    DimsHW() = default;
    DimsHW(kiln::Size height, kiln::Size width) : Dims2(height, width) {}
    KILN_NAMED_SIZE(h, 0);
    KILN_NAMED_SIZE(w, 1);
};

#if NV_TENSORRT_MAJOR < 8
class DimsCHW : public Dims3 {
  public:
    using Dims3::Dims3;
    KILN_NAMED_SIZE(c, 0);
    KILN_NAMED_SIZE(h, 1);
    KILN_NAMED_SIZE(w, 2);
};

class DimsNCHW : public Dims4 {
  public:
    using Dims4::Dims4;
    KILN_NAMED_SIZE(n, 0);
    KILN_NAMED_SIZE(c, 1);
    KILN_NAMED_SIZE(h, 2);
    KILN_NAMED_SIZE(w, 3);
};
#endif

class Weights {
  public:
    DataType type;
    const void *values;
    int64_t count;
};

class INoCopy {
  public:
    INoCopy(const INoCopy &) = delete;
    INoCopy &operator=(const INoCopy &) = delete;

  protected:
    INoCopy() = default;
    virtual ~INoCopy() = default;
};

class IBuilder;
class IBuilderConfig;
class ICudaEngine;
class IEngineInspector;
class IExecutionContext;
class INetworkDefinition;
class IPluginFactory;
class IRefitter;
class IRuntime;

} // namespace nvinfer1

extern "C" inline int32_t getInferLibVersion() noexcept { return NV_TENSORRT_VERSION; }
extern "C" inline int32_t getInferLibMajorVersion() noexcept { return NV_TENSORRT_MAJOR; }
extern "C" inline int32_t getInferLibMinorVersion() noexcept { return NV_TENSORRT_MINOR; }
extern "C" inline int32_t getInferLibPatchVersion() noexcept { return NV_TENSORRT_PATCH; }
extern "C" inline int32_t getInferLibBuildVersion() noexcept { return NV_TENSORRT_BUILD; }
