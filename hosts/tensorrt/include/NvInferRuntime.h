/* TensorRT's C++ API for loading and running engines, over Kiln. */
#ifndef NV_INFER_RUNTIME_H
#define NV_INFER_RUNTIME_H

#include "NvInferRuntimeCommon.h"
#include "nvinfer/context.h"
#include "nvinfer/refitter.h"
#include "nvinfer/runtime.h"

#endif
