/* An interface that programs implement to carry their own parsing options. Nothing reads it. */
#ifndef NV_ONNX_CONFIG_H
#define NV_ONNX_CONFIG_H

#include "NvInfer.h"

namespace nvonnxparser {

class IOnnxConfig {
  public:
    using Verbosity = int32_t;
    virtual ~IOnnxConfig() = default;

    virtual nvinfer1::DataType getModelDtype() const = 0;
    virtual const char *getModelFileName() const = 0;
    virtual const char *getTextFileName() const = 0;
    virtual const char *getFullTextFileName() const = 0;
    virtual bool getPrintLayerInfo() const = 0;
    virtual Verbosity getVerbosityLevel() const = 0;

    virtual void setModelDtype(nvinfer1::DataType type) = 0;
    virtual void setModelFileName(const char *name) = 0;
    virtual void setTextFileName(const char *name) = 0;
    virtual void setFullTextFileName(const char *name) = 0;
    virtual void setPrintLayerInfo(bool prints) = 0;
    virtual void setVerbosityLevel(Verbosity level) = 0;
    virtual void addVerbosity() = 0;
    virtual void reduceVerbosity() = 0;
#if NV_TENSORRT_MAJOR < 10
    virtual void destroy() { delete this; }
#endif
};

} // namespace nvonnxparser

#endif
