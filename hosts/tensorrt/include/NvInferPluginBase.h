/* TensorRT's plugin interfaces. */
#ifndef NV_INFER_PLUGIN_BASE_H
#define NV_INFER_PLUGIN_BASE_H

#include "nvinfer/plugins.h"

#endif
