/* TensorRT's stock plugins. */
#ifndef NV_INFER_PLUGIN_H
#define NV_INFER_PLUGIN_H

#include "NvInfer.h"
#include "NvInferPluginUtils.h"

/* Those that Kiln has are built in, and the registry lists them in any namespace. */
extern "C" inline bool initLibNvInferPlugins(void *, const char *) { return true; }

#endif
