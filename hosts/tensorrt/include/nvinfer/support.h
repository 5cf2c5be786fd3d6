/* What the classes share: TensorRT's way of failing, and conversions to and from Kiln's types. */
#pragma once

#include "callbacks.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace nvinfer1 {
namespace kiln {

/* Calls the program's code on behalf of the C library, which no exception may cross. */
template <typename Result, typename Function>
Result contained(Result if_thrown, Function function) noexcept {
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
    try {
        return function();
    } catch (...) {
        return if_thrown;
    }
#else
    return (void)if_thrown, function();
#endif
}

inline std::string text(const char *maybe_null) { return maybe_null ? maybe_null : ""; }
inline std::string in_quotes(const std::string &name) { return '"' + name + '"'; }

template <typename Flag> uint32_t bit(Flag flag) { return 1U << static_cast<uint32_t>(flag); }

template <typename T> T *at(const std::vector<T *> &list, int64_t index) {
    return index >= 0 && index < static_cast<int64_t>(list.size()) ? list[size_t(index)] : nullptr;
}

template <typename List> int32_t count(const List &list) { return int32_t(list.size()); }

template <typename T, void (*release)(T *)> struct Releaser {
    void operator()(T *object) const { release(object); }
};
using ConfigHandle = std::unique_ptr<kiln_config, Releaser<kiln_config, kiln_config_release>>;
using ContextHandle = std::unique_ptr<kiln_context, Releaser<kiln_context, kiln_context_release>>;
using EngineHandle = std::unique_ptr<kiln_engine, Releaser<kiln_engine, kiln_engine_release>>;
using NetworkHandle = std::unique_ptr<kiln_network, Releaser<kiln_network, kiln_network_release>>;

/* Where a C function leaves a new object for `handle`, which takes it after the call. */
template <typename Handle> class Into {
  public:
    explicit Into(Handle &handle) : handle_(handle) {}
    Into(Into &&) = default;
    ~Into() {
        if (object_) handle_.reset(object_);
    }
    operator typename Handle::pointer *() { return &object_; }

  private:
    Handle &handle_;
    typename Handle::pointer object_ = nullptr;
};
template <typename Handle> Into<Handle> into(Handle &handle) { return Into<Handle>(handle); }

/* 0 for a type that Kiln lacks. */
inline kiln_dtype dtype_of(DataType type) {
    static const kiln_dtype dtypes[] = {KILN_FLOAT32, KILN_FLOAT16, KILN_INT8,        KILN_INT32,
                                        KILN_BOOL,    KILN_UINT8,   KILN_FLOAT8_E4M3, KILN_BFLOAT16,
                                        KILN_INT64,   KILN_INT4};
    return size_t(type) < sizeof dtypes / sizeof *dtypes ? dtypes[size_t(type)] : 0;
}

/* False if TensorRT has no such type. */
inline bool find_type(kiln_dtype dtype, DataType &type) {
    for (int32_t i = 0; i < EnumMax<DataType>(); i++)
        if (dtype && dtype_of(DataType(i)) == dtype) return type = DataType(i), true;
    return false;
}

inline DataType type_of(kiln_dtype dtype) {
    DataType type = DataType::kFLOAT;
    return find_type(dtype, type), type;
}

inline bool is_float(kiln_dtype dtype) {
    return dtype == KILN_FLOAT32 || dtype == KILN_FLOAT16 || dtype == KILN_BFLOAT16 ||
           dtype == KILN_FLOAT64;
}

inline Dims no_dims() {
    Dims dims = Dims();
    return dims.nbDims = -1, dims;
}

inline Dims dims_of(const int64_t *sizes, int64_t rank) {
    if (rank < 0 || rank > Dims::MAX_DIMS) return no_dims();
    Dims dims = Dims();
    for (; dims.nbDims < rank; dims.nbDims++) dims.d[dims.nbDims] = Size(sizes[dims.nbDims]);
    return dims;
}

/* Without its first `skipped` axes. */
inline Dims dims_of(const kiln_tensor &tensor, int skipped = 0) {
    return dims_of(tensor.shape + skipped, tensor.rank - skipped);
}

inline bool is_valid(const Dims &dims) { return dims.nbDims >= 0 && dims.nbDims <= Dims::MAX_DIMS; }

inline std::vector<int64_t> sizes_of(const Dims &dims) {
    return std::vector<int64_t>(dims.d, dims.d + (is_valid(dims) ? dims.nbDims : 0));
}

inline bool is_known(const Dims &dims) {
    return is_valid(dims) && std::count(dims.d, dims.d + dims.nbDims, -1) == 0;
}

inline std::string shape_text(const Dims &dims) {
    std::string shape;
    for (int64_t size : sizes_of(dims)) shape += (shape.empty() ? "" : "x") + std::to_string(size);
    return shape.empty() ? "scalar" : shape;
}

/* -1 if a size is open. */
inline int64_t volume(const kiln_tensor &tensor) {
    int64_t elements = 1;
    for (int32_t axis = 0; axis < tensor.rank; axis++) {
        if (tensor.shape[axis] < 0) return -1;
        elements *= tensor.shape[axis];
    }
    return elements;
}

inline size_t byte_size(const kiln_tensor &tensor) {
    return size_t(volume(tensor)) * kiln_dtype_size(tensor.dtype);
}

/* The logger that the last builder or runtime was given. */
inline ILogger *&last_logger() {
    static ILogger *logger;
    return logger;
}

/* An object whose methods fail by telling the logger and the error recorder. */
class Reporter : public INoCopy {
  public:
    ILogger *getLogger() const noexcept { return logger_; }
    IErrorRecorder *getErrorRecorder() const noexcept { return recorder_; }
    void setErrorRecorder(IErrorRecorder *recorder) noexcept {
        if (recorder) recorder->incRefCount();
        if (recorder_) recorder_->decRefCount();
        recorder_ = recorder;
    }

    void say(ILogger::Severity severity, const std::string &message) const noexcept {
        contained(0, [&] { return logger_ ? logger_->log(severity, message.c_str()) : void(), 0; });
    }
    void warn(const std::string &message) const { say(ILogger::Severity::kWARNING, message); }

    /* Returns false. */
    bool fail(const std::string &message, ErrorCode code = ErrorCode::kINVALID_ARGUMENT) const {
        say(ILogger::Severity::kERROR, message);
        std::string brief = message.substr(0, size_t(IErrorRecorder::kMAX_DESC_LENGTH));
        if (recorder_)
            contained(false, [&] { return recorder_->reportError(code, brief.c_str()); });
        return false;
    }
    bool refuse(const std::string &what) const {
        return fail("Kiln does not support " + what, ErrorCode::kUNSUPPORTED_STATE);
    }

    /* Calls a function of the C library, adding its last argument. */
    template <typename Function, typename... Arguments>
    bool call(Function function, Arguments &&...arguments) const {
        kiln_error error;
        return function(arguments..., &error) == KILN_OK ||
               fail(error.message, code_of(error.code));
    }

    /* A config that logs here. Device addresses are useless to the CPU, so it serves only where
     * there is no GPU. */
    ConfigHandle new_config(IGpuAllocator *allocator = nullptr) const {
        ConfigHandle config;
        if (!call(kiln_config_create, into(config))) return nullptr;
        kiln_config_set_logger(config.get(), relay, const_cast<Reporter *>(this));
        if (allocator) kiln_config_set_allocator(config.get(), allocate, deallocate, allocator);
        return call(kiln_config_set, config.get(), "no-fallback", "true") ? std::move(config)
                                                                          : nullptr;
    }

  protected:
    explicit Reporter(ILogger *logger) : logger_(logger) {}
    explicit Reporter(const Reporter *parent) : logger_(parent->logger_) {
        setErrorRecorder(parent->recorder_);
    }
    ~Reporter() override { setErrorRecorder(nullptr); }

  private:
    static ErrorCode code_of(kiln_status status) {
        switch (status) {
        case KILN_ERROR_MODEL: return ErrorCode::kINVALID_CONFIG;
        case KILN_ERROR_UNSUPPORTED: return ErrorCode::kUNSUPPORTED_STATE;
        case KILN_ERROR_DEVICE: return ErrorCode::kFAILED_EXECUTION;
        case KILN_ERROR_DATA: return ErrorCode::kFAILED_COMPUTATION;
        case KILN_ERROR_MEMORY: return ErrorCode::kFAILED_ALLOCATION;
        case KILN_ERROR_CANCELLED: return ErrorCode::kUNSPECIFIED_ERROR;
        case KILN_ERROR_INTERNAL: return ErrorCode::kINTERNAL_ERROR;
        default: return ErrorCode::kINVALID_ARGUMENT;
        }
    }
    static void relay(void *self, kiln_log_level level, const char *message) {
        static_cast<Reporter *>(self)->say(ILogger::Severity(level + 1), message);
    }
    static void *allocate(void *allocator, size_t size, size_t alignment) {
        return contained<void *>(nullptr, [&] {
            return static_cast<IGpuAllocator *>(allocator)->allocate(size, alignment, 0);
        });
    }
    static void deallocate(void *allocator, void *data) {
        contained(false, [&] { return static_cast<IGpuAllocator *>(allocator)->deallocate(data); });
    }

    ILogger *logger_;
    IErrorRecorder *recorder_ = nullptr;
};

/* A setting with a getter and a setter, which is only kept. */
#define KILN_KEPT(Type, Name, initial)                                                             \
    void set##Name(Type value) noexcept { kept##Name##_ = value; }                                 \
    KILN_KEPT_VALUE(Type, Name, initial)
/* The same, for a setter that says that it succeeded. */
#define KILN_KEPT_CHECKED(Type, Name, initial)                                                     \
    bool set##Name(Type value) noexcept { return kept##Name##_ = value, true; }                    \
    KILN_KEPT_VALUE(Type, Name, initial)
#define KILN_KEPT_VALUE(Type, Name, initial)                                                       \
    Type get##Name() const noexcept { return kept##Name##_; }                                      \
                                                                                                   \
  private:                                                                                         \
    Type kept##Name##_ = initial;                                                                  \
                                                                                                   \
  public:                                                                                          \
    static_assert(true, "")

} // namespace kiln

class IHostMemory : public INoCopy {
  public:
    explicit IHostMemory(std::string bytes = "") : bytes_(std::move(bytes)) {}
    void destroy() noexcept { delete this; }
    void *data() const noexcept { return const_cast<char *>(bytes_.data()); }
    std::size_t size() const noexcept { return bytes_.size(); }
    DataType type() const noexcept { return DataType::kINT8; }

  private:
    std::string bytes_;
};

} // namespace nvinfer1

extern "C" inline nvinfer1::ILogger *getLogger() noexcept { return nvinfer1::kiln::last_logger(); }
