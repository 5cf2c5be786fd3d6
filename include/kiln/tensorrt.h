/* What the front ends that present TensorRT's API share. Its layers are the operators of the domain
 * "trt". Formats and roles have TensorRT's numbers. */
#ifndef KILN_TENSORRT_H
#define KILN_TENSORRT_H

#include "kiln/engine.h"

/* The operator of that domain that one of ONNX's is most like, such as "Convolution" for "Conv";
 * else "Plugin". */
KILN_API const char *kiln_trt_layer_kind(const char *type);

/* The WeightsRole of a layer's input, or -1 if weights have no role there. */
KILN_API int32_t kiln_trt_weights_role(const kiln_network_layer *layer, size_t input);

/* Whether a tensor's values reach a place where a layer takes sizes. */
KILN_API int32_t kiln_trt_is_shape_tensor(const kiln_network *network, const char *name);

/* The name of built-in stock plugin `index`, or NULL past the last. Each version counts as one.
 * `version` and `outputs` may be NULL. */
KILN_API const char *kiln_trt_stock_plugin(size_t index, int32_t *version, int32_t *outputs);

/* An input or output in a TensorFormat other than linear has a *stored* shape, which is all that an
 * engine and its options know: CHW4 stores [N,C,H,W] as [N,ceil(C/4),H,W,4], and HWC8 as
 * [N,H,W,8*ceil(C/8)]. Padding is ignored in an input, and zero in an output.
 *
 * One more format stores the values [a,b,...] of an integer input as the shape [0,a,b,...], so that
 * the sizes that follow from them are known before a run. */
enum { KILN_TRT_SHAPE_VALUES = 100 };
KILN_API kiln_status kiln_trt_set_format(kiln_network *network, const char *name, int32_t format,
                                         kiln_error *error);
KILN_API const char *kiln_trt_format_name(int32_t format);

typedef struct {
    int32_t format, components; /* in a vector */
    int32_t channel_axis;       /* -1 if it is linear, or holds a single shape value as a scalar */
    int64_t channels;
} kiln_trt_layout;

/* For a logical shape, or for an engine's input or output. */
KILN_API kiln_trt_layout kiln_trt_layout_for(int32_t format, const kiln_tensor *logical);
KILN_API kiln_trt_layout kiln_trt_layout_of(const kiln_engine *engine, const char *name);

/* These change a shape in place. */
KILN_API void kiln_trt_to_stored(const kiln_trt_layout *layout, kiln_tensor *tensor);
KILN_API void kiln_trt_from_stored(const kiln_trt_layout *layout, kiln_tensor *tensor);

/* Fills a stride, in vectors, for each logical axis. */
KILN_API void kiln_trt_strides(const kiln_trt_layout *layout, const kiln_tensor *logical,
                               int64_t *strides);

/* Reads a prototxt and its caffemodel from memory, which it copies. With NULL weights they are
 * invented. */
KILN_API kiln_status kiln_trt_read_caffe(const void *prototxt, size_t prototxt_size,
                                         const void *weights, size_t weights_size,
                                         kiln_network **network, kiln_error *error);

/* Reads a binaryproto, such as a mean image, as a network's one constant. */
KILN_API kiln_status kiln_trt_read_caffe_blob(const char *path, kiln_network **network,
                                              kiln_error *error);

#endif
