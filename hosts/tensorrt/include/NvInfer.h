/* TensorRT's C++ API, over Kiln. The classes are inline over the C API: see docs/tensorrt.md. */
#ifndef NV_INFER_H
#define NV_INFER_H

#include "NvInferRuntime.h"
#include "nvinfer/builder.h"

#endif
