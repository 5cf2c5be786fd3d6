/* TensorRT's basic types, and the interfaces that programs implement. */
#ifndef NV_INFER_RUNTIME_BASE_H
#define NV_INFER_RUNTIME_BASE_H

#include "nvinfer/callbacks.h"

#endif
