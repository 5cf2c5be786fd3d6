/* The interfaces of plugins and their creators. */
#pragma once

#include "support.h"

#include <list>

namespace nvinfer1 {

KILN_ENUM(PluginFieldType, kFP4, kFLOAT16, kFLOAT32, kFLOAT64, kINT8, kINT16, kINT32, kCHAR, kDIMS,
          kUNKNOWN, kBF16, kINT64, kFP8, kINT4, kFP4);
KILN_ENUM(DimensionOperation, kCEIL_DIV, kSUM, kPROD, kMAX, kMIN, kSUB, kEQUAL, kLESS, kFLOOR_DIV,
          kCEIL_DIV);
KILN_ENUM(TensorRTPhase, kRUNTIME, kBUILD, kRUNTIME);
KILN_ENUM(PluginCapabilityType, kRUNTIME, kCORE, kBUILD, kRUNTIME);
enum class PluginVersion : uint8_t { kV2, kV2_EXT, kV2_IOEXT, kV2_DYNAMICEXT };

class PluginField {
  public:
    PluginField(const char *name_ = nullptr, const void *data_ = nullptr,
                PluginFieldType type_ = PluginFieldType::kUNKNOWN, int32_t length_ = 0) noexcept
        : name(name_), data(data_), type(type_), length(length_) {}
    const char *name;
    const void *data;
    PluginFieldType type;
    int32_t length;
};

struct PluginFieldCollection {
#if __cplusplus >= 201402L && NV_TENSORRT_MAJOR >= 8
    int32_t nbFields = 0;
    const PluginField *fields = nullptr;
#else
    int32_t nbFields;
    const PluginField *fields;
#endif
};

struct PluginTensorDesc {
    Dims dims;
    DataType type;
    TensorFormat format;
    float scale;
};

struct DynamicPluginTensorDesc {
    PluginTensorDesc desc;
    Dims min, max, opt;
};

class IDimensionExpr {
  public:
    bool isConstant() const noexcept { return !isSizeTensor() && fixed_ >= 0; }
    kiln::Size getConstantValue() const noexcept { return kiln::Size(fixed_); }
    bool isSizeTensor() const noexcept { return size_output_ >= 0; }

  private:
    friend class IExprBuilder;
    kiln_extent extent_; /* of a size tensor, its upper bound */
    int64_t fixed_;
    int32_t size_output_;
};

class DimsExprs {
  public:
    int32_t nbDims;
    const IDimensionExpr *d[Dims::MAX_DIMS];
};

class IExprBuilder : public INoCopy {
  public:
    explicit IExprBuilder(kiln_plugin_node *node) : node_(node) {}

    const IDimensionExpr *constant(int64_t value) noexcept {
        return wrap(node_->constant(node_, value));
    }
    const IDimensionExpr *operation(DimensionOperation op, const IDimensionExpr &first,
                                    const IDimensionExpr &second) noexcept {
        static const kiln_extent_op ops[] = {
            KILN_EXTENT_SUM,  KILN_EXTENT_PRODUCT,        KILN_EXTENT_MAX,
            KILN_EXTENT_MIN,  KILN_EXTENT_DIFFERENCE,     KILN_EXTENT_EQUAL,
            KILN_EXTENT_LESS, KILN_EXTENT_FLOOR_QUOTIENT, KILN_EXTENT_CEIL_QUOTIENT};
        if (first.isSizeTensor() || second.isSizeTensor() || size_t(op) >= sizeof ops / sizeof *ops)
            return wrap(nullptr);
        return wrap(node_->combine(node_, ops[size_t(op)], first.extent_, second.extent_));
    }
    const IDimensionExpr *declareSizeTensor(int32_t outputIndex, const IDimensionExpr &,
                                            const IDimensionExpr &upper) {
        return wrap(upper.extent_, outputIndex);
    }

    /* Kiln's side. */
    const IDimensionExpr *wrap(kiln_extent extent, int32_t size_output = -1) {
        made_.emplace_back();
        IDimensionExpr &made = made_.back();
        made.extent_ = extent, made.fixed_ = node_->fixed_size(extent);
        made.size_output_ = size_output;
        return &made;
    }
    void give_shape(size_t output, const DimsExprs &shape) const {
        kiln_plugin_tensor &tensor = node_->outputs[output];
        tensor.rank = shape.nbDims;
        for (int32_t axis = 0; axis < shape.nbDims && axis < Dims::MAX_DIMS; axis++) {
            const IDimensionExpr *size = shape.d[axis];
            tensor.shape[axis] = size ? size->extent_ : nullptr;
            if (size && size->isSizeTensor())
                node_->declare_size(node_, output, axis, size_t(size->size_output_));
        }
    }

  private:
    kiln_plugin_node *node_;
    std::list<IDimensionExpr> made_;
};

#define KILN_PLUGIN_VERSION(version)                                                               \
    int32_t getTensorRTVersion() const override {                                                  \
        return int32_t(PluginVersion::version) << 24 | int32_t(NV_TENSORRT_VERSION);               \
    }                                                                                              \
    static_assert(true, "")

class IPluginV2 {
  public:
#if NV_TENSORRT_MAJOR >= 8
    using OutputAddresses = void *const *;
#else
    using OutputAddresses = void **;
#endif
    virtual int32_t getTensorRTVersion() const { return NV_TENSORRT_VERSION; }
    virtual const char *getPluginType() const = 0;
    virtual const char *getPluginVersion() const = 0;
    virtual int32_t getNbOutputs() const = 0;
    virtual Dims getOutputDimensions(int32_t index, const Dims *inputs, int32_t nbInputDims) = 0;
    virtual bool supportsFormat(DataType type, PluginFormat format) const = 0;
    virtual void configureWithFormat(const Dims *inputDims, int32_t nbInputs,
                                     const Dims *outputDims, int32_t nbOutputs, DataType type,
                                     PluginFormat format, int32_t maxBatchSize) = 0;
    virtual int32_t initialize() = 0;
    virtual void terminate() = 0;
    virtual size_t getWorkspaceSize(int32_t maxBatchSize) const = 0;
    virtual int32_t enqueue(int32_t batchSize, const void *const *inputs, OutputAddresses outputs,
                            void *workspace, cudaStream_t stream) = 0;
    virtual size_t getSerializationSize() const = 0;
    virtual void serialize(void *buffer) const = 0;
    virtual void destroy() = 0;
    virtual IPluginV2 *clone() const = 0;
    virtual void setPluginNamespace(const char *pluginNamespace) = 0;
    virtual const char *getPluginNamespace() const = 0;
    virtual ~IPluginV2() = default;
};

class IPluginV2Ext : public IPluginV2 {
  public:
    virtual DataType getOutputDataType(int32_t index, const DataType *inputTypes,
                                       int32_t nbInputs) const = 0;
    virtual bool isOutputBroadcastAcrossBatch(int32_t outputIndex, const bool *inputIsBroadcasted,
                                              int32_t nbInputs) const = 0;
    virtual bool canBroadcastInputAcrossBatch(int32_t inputIndex) const = 0;
    virtual void configurePlugin(const Dims *inputDims, int32_t nbInputs, const Dims *outputDims,
                                 int32_t nbOutputs, const DataType *inputTypes,
                                 const DataType *outputTypes, const bool *inputIsBroadcast,
                                 const bool *outputIsBroadcast, PluginFormat floatFormat,
                                 int32_t maxBatchSize) = 0;
    virtual void attachToContext(cudnnContext *, cublasContext *, IGpuAllocator *) {}
    virtual void detachFromContext() {}
    IPluginV2Ext *clone() const override = 0;

  protected:
    KILN_PLUGIN_VERSION(kV2_EXT);
    void configureWithFormat(const Dims *, int32_t, const Dims *, int32_t, DataType, PluginFormat,
                             int32_t) override {}
};

/* What the interfaces after IPluginV2Ext replace. */
#define KILN_REPLACED_FORMAT_METHODS                                                               \
    void configurePlugin(const Dims *, int32_t, const Dims *, int32_t, const DataType *,           \
                         const DataType *, const bool *, const bool *, PluginFormat, int32_t)      \
        override {}                                                                                \
    bool supportsFormat(DataType, PluginFormat) const override { return false; }                   \
    static_assert(true, "")

class IPluginV2IOExt : public IPluginV2Ext {
  public:
    virtual void configurePlugin(const PluginTensorDesc *in, int32_t nbInput,
                                 const PluginTensorDesc *out, int32_t nbOutput) = 0;
    virtual bool supportsFormatCombination(int32_t pos, const PluginTensorDesc *inOut,
                                           int32_t nbInputs, int32_t nbOutputs) const = 0;

  protected:
    KILN_PLUGIN_VERSION(kV2_IOEXT);
    KILN_REPLACED_FORMAT_METHODS;
};

class IPluginV2DynamicExt : public IPluginV2Ext {
  public:
    static constexpr int32_t kFORMAT_COMBINATION_LIMIT = 100;
    IPluginV2DynamicExt *clone() const override = 0;
    virtual DimsExprs getOutputDimensions(int32_t outputIndex, const DimsExprs *inputs,
                                          int32_t nbInputs, IExprBuilder &exprBuilder) = 0;
    virtual bool supportsFormatCombination(int32_t pos, const PluginTensorDesc *inOut,
                                           int32_t nbInputs, int32_t nbOutputs) = 0;
    virtual void configurePlugin(const DynamicPluginTensorDesc *in, int32_t nbInputs,
                                 const DynamicPluginTensorDesc *out, int32_t nbOutputs) = 0;
    virtual size_t getWorkspaceSize(const PluginTensorDesc *inputs, int32_t nbInputs,
                                    const PluginTensorDesc *outputs, int32_t nbOutputs) const = 0;
    virtual int32_t enqueue(const PluginTensorDesc *inputDesc, const PluginTensorDesc *outputDesc,
                            const void *const *inputs, void *const *outputs, void *workspace,
                            cudaStream_t stream) = 0;

  protected:
    KILN_PLUGIN_VERSION(kV2_DYNAMICEXT);
    KILN_REPLACED_FORMAT_METHODS;
    Dims getOutputDimensions(int32_t, const Dims *, int32_t) override { return kiln::no_dims(); }
    bool isOutputBroadcastAcrossBatch(int32_t, const bool *, int32_t) const override {
        return false;
    }
    bool canBroadcastInputAcrossBatch(int32_t) const override { return true; }
    size_t getWorkspaceSize(int32_t) const override { return 0; }
    int32_t enqueue(int32_t, const void *const *, OutputAddresses, void *, cudaStream_t) override {
        return 1;
    }
};

class IPluginCapability : public IVersionedInterface {};

class IPluginV3 : public IVersionedInterface {
  public:
    KILN_INTERFACE("PLUGIN");
    virtual IPluginCapability *getCapabilityInterface(PluginCapabilityType type) = 0;
    virtual IPluginV3 *clone() = 0;
};

class IPluginResourceContext {
  public:
    virtual IGpuAllocator *getGpuAllocator() const = 0;
    virtual IErrorRecorder *getErrorRecorder() const = 0;
    virtual ~IPluginResourceContext() = default;
};

class IPluginV3OneCore : public IPluginCapability {
  public:
    KILN_INTERFACE("PLUGIN_V3ONE_CORE");
    virtual const char *getPluginName() const = 0;
    virtual const char *getPluginVersion() const = 0;
    virtual const char *getPluginNamespace() const = 0;
};

class IPluginV3OneBuild : public IPluginCapability {
  public:
    KILN_INTERFACE("PLUGIN_V3ONE_BUILD");
    static constexpr int32_t kDEFAULT_FORMAT_COMBINATION_LIMIT = 100;
    virtual int32_t configurePlugin(const DynamicPluginTensorDesc *in, int32_t nbInputs,
                                    const DynamicPluginTensorDesc *out, int32_t nbOutputs) = 0;
    virtual int32_t getOutputDataTypes(DataType *outputTypes, int32_t nbOutputs,
                                       const DataType *inputTypes, int32_t nbInputs) const = 0;
    virtual int32_t getOutputShapes(const DimsExprs *inputs, int32_t nbInputs,
                                    const DimsExprs *shapeInputs, int32_t nbShapeInputs,
                                    DimsExprs *outputs, int32_t nbOutputs,
                                    IExprBuilder &exprBuilder) = 0;
    virtual bool supportsFormatCombination(int32_t pos, const DynamicPluginTensorDesc *inOut,
                                           int32_t nbInputs, int32_t nbOutputs) = 0;
    virtual int32_t getNbOutputs() const = 0;
    virtual size_t getWorkspaceSize(const DynamicPluginTensorDesc *, int32_t,
                                    const DynamicPluginTensorDesc *, int32_t) const {
        return 0;
    }
    virtual int32_t getValidTactics(int32_t *, int32_t) { return 0; }
    virtual int32_t getNbTactics() { return 0; }
    virtual const char *getTimingCacheID() { return nullptr; }
    virtual int32_t getFormatCombinationLimit() { return kDEFAULT_FORMAT_COMBINATION_LIMIT; }
    virtual const char *getMetadataString() { return nullptr; }
};

class IPluginV3OneBuildV2 : public IPluginV3OneBuild {
  public:
    InterfaceInfo getInterfaceInfo() const override {
        return InterfaceInfo{"PLUGIN_V3ONE_BUILD", 2, 0};
    }
    virtual int32_t getAliasedInput(int32_t) { return -1; }
};

class IPluginV3OneRuntime : public IPluginCapability {
  public:
    KILN_INTERFACE("PLUGIN_V3ONE_RUNTIME");
    virtual int32_t setTactic(int32_t) { return 0; }
    virtual int32_t onShapeChange(const PluginTensorDesc *in, int32_t nbInputs,
                                  const PluginTensorDesc *out, int32_t nbOutputs) = 0;
    virtual int32_t enqueue(const PluginTensorDesc *inputDesc, const PluginTensorDesc *outputDesc,
                            const void *const *inputs, void *const *outputs, void *workspace,
                            cudaStream_t stream) = 0;
    virtual IPluginV3 *attachToContext(IPluginResourceContext *context) = 0;
    virtual const PluginFieldCollection *getFieldsToSerialize() = 0;
};

class IPluginCreatorInterface : public IVersionedInterface {};

class IPluginCreator : public IPluginCreatorInterface {
  public:
    KILN_INTERFACE("PLUGIN CREATOR_V1");
    virtual int32_t getTensorRTVersion() const { return NV_TENSORRT_VERSION; }
    virtual const char *getPluginName() const = 0;
    virtual const char *getPluginVersion() const = 0;
    virtual const PluginFieldCollection *getFieldNames() = 0;
    virtual IPluginV2 *createPlugin(const char *name, const PluginFieldCollection *fc) = 0;
    virtual IPluginV2 *deserializePlugin(const char *name, const void *serialData,
                                         size_t serialLength) = 0;
    virtual void setPluginNamespace(const char *pluginNamespace) = 0;
    virtual const char *getPluginNamespace() const = 0;
};

class IPluginCreatorV3One : public IPluginCreatorInterface {
  public:
    KILN_INTERFACE("PLUGIN CREATOR_V3ONE");
    virtual IPluginV3 *createPlugin(const char *name, const PluginFieldCollection *fc,
                                    TensorRTPhase phase) = 0;
    virtual const PluginFieldCollection *getFieldNames() = 0;
    virtual const char *getPluginName() const = 0;
    virtual const char *getPluginVersion() const = 0;
    virtual const char *getPluginNamespace() const = 0;
};

} // namespace nvinfer1
