/* A network: named layers in ONNX's vocabulary, read from a file or added one by one. */
#ifndef KILN_NETWORK_H
#define KILN_NETWORK_H

#include "kiln/types.h"

typedef struct kiln_network kiln_network;

/* Reads an ONNX, Caffe or UFF model, told apart by content. `weights_path` names a prototxt's
 * caffemodel, and is NULL otherwise. */
KILN_API kiln_status kiln_network_read(const char *path, const char *weights_path,
                                       kiln_network **network, kiln_error *error);

/* Reads a model from memory, which it copies. External data is sought in `folder`, or refused if
 * that is NULL. */
KILN_API kiln_status kiln_network_read_bytes(const void *data, size_t size, const char *folder,
                                             kiln_network **network, kiln_error *error);

KILN_API void kiln_network_release(kiln_network *network);

/* What an attribute's `values` points to. A single number is a list of one. */
typedef int32_t kiln_attribute_kind;
enum {
    KILN_ATTRIBUTE_INTS = 1,    /* `count` int64_t */
    KILN_ATTRIBUTE_FLOATS = 2,  /* `count` float */
    KILN_ATTRIBUTE_STRING = 3,  /* `count` bytes */
    KILN_ATTRIBUTE_STRINGS = 4, /* `count` pointers to C strings */
    KILN_ATTRIBUTE_TENSOR = 5,  /* one kiln_tensor in host memory */
    KILN_ATTRIBUTE_GRAPH = 6    /* a subgraph that was read from a file; opaque */
};

typedef struct {
    const char *name;
    kiln_attribute_kind kind;
    size_t count;
    const void *values;
} kiln_attribute;

/* One ONNX node. Tensors are known by their names, and "" stands for an absent optional one. */
typedef struct {
    const char *name;
    const char *type;   /* such as "Conv" */
    const char *domain; /* NULL or "" for ONNX's own */
    int32_t opset;      /* the version of its domain that it follows; 0 for the newest */
    size_t input_count, output_count, attribute_count;
    const char *const *inputs;
    const char *const *outputs;
    const kiln_attribute *attributes;
} kiln_network_layer;

/* The name of supported operator `index`, such as "Conv" or "com.microsoft.Gelu"; NULL past the last. */
KILN_API const char *kiln_operator_at(size_t index);

#endif
