/* TensorRT's shapes of a fixed rank. */
#ifndef NV_INFER_LEGACY_DIMS_H
#define NV_INFER_LEGACY_DIMS_H

#include "nvinfer/types.h"

#endif
