/* TensorRT's plugin interfaces. */
#ifndef NV_INFER_RUNTIME_PLUGIN_H
#define NV_INFER_RUNTIME_PLUGIN_H

#include "nvinfer/plugins.h"

#endif
