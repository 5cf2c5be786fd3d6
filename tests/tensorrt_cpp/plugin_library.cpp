/* A library of plugins, which registers them as it is loaded. */
#include "scale_plugin.h"

REGISTER_TENSORRT_PLUGIN(ScaleCreator);
