/* TensorRT's basic types, plugin interfaces and plugin registry. */
#ifndef NV_INFER_RUNTIME_COMMON_H
#define NV_INFER_RUNTIME_COMMON_H

#include "nvinfer/registry.h"

#endif
