/* A network: named layers in ONNX's vocabulary, read from a file or added one by one. */
#ifndef KILN_NETWORK_H
#define KILN_NETWORK_H

#include "kiln/types.h"

typedef struct kiln_network kiln_network;

/* Reads an ONNX, Caffe or UFF model, told apart by content. `weights_path` names a prototxt's
 * caffemodel, or is "" for invented weights, and is NULL for other formats. */
KILN_API kiln_status kiln_network_read(const char *path, const char *weights_path,
                                       kiln_network **network, kiln_error *error);

/* Reads a model from memory, which it copies. External data is sought in `folder`, or refused if
 * that is NULL. */
KILN_API kiln_status kiln_network_read_bytes(const void *data, size_t size, const char *folder,
                                             kiln_network **network, kiln_error *error);

KILN_API void kiln_network_release(kiln_network *network);

/* The path of file `index` of those that the network was read from, or NULL past the last. */
KILN_API const char *kiln_network_file(const kiln_network *network, size_t index);

/* What an attribute's `values` points to. A single number is a list of one. */
typedef int32_t kiln_attribute_kind;
enum {
    KILN_ATTRIBUTE_INTS = 1,    /* `count` int64_t */
    KILN_ATTRIBUTE_FLOATS = 2,  /* `count` float */
    KILN_ATTRIBUTE_STRING = 3,  /* `count` bytes */
    KILN_ATTRIBUTE_STRINGS = 4, /* `count` pointers to C strings */
    KILN_ATTRIBUTE_TENSOR = 5,  /* one kiln_tensor in host memory */
    KILN_ATTRIBUTE_GRAPH = 6    /* a subgraph that this network was read with; opaque */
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

/* Defining and editing. These calls copy what they are given. Layers may be added in any order, and
 * are checked when the network is built or a shape is asked for. One thread at a time may edit a
 * network, and none while it is being built; engines already built do not change. */
KILN_API kiln_status kiln_network_create(kiln_network **network, kiln_error *error);

/* Adds an input, or changes the one of that name. A size of -1 is open. */
KILN_API kiln_status kiln_network_set_input(kiln_network *network, const char *name,
                                            const kiln_tensor *signature, kiln_error *error);

/* Names an open size of an input; NULL takes its name away. Sizes of one name are one size, so what
 * follows from their being equal is settled in the build, and a run in which they differ is
 * refused. */
KILN_API kiln_status kiln_network_name_size(kiln_network *network, const char *input, int32_t axis,
                                            const char *name, kiln_error *error);

/* Makes the engine take an input as `dtype` (0 undoes that), while the layers see its own type. */
KILN_API kiln_status kiln_network_convert_input(kiln_network *network, const char *name,
                                                kiln_dtype dtype, kiln_error *error);

/* Adds a constant from host memory, or replaces the one of that name. */
KILN_API kiln_status kiln_network_set_constant(kiln_network *network, const char *name,
                                               const kiln_tensor *tensor, kiln_error *error);

/* The same with no copy. The memory must stay as it is until `release(user)` is called: once, even
 * if this call fails, when neither the network nor any engine built from it needs the memory. That
 * may be on any thread that releases one of them. `release` may be NULL, and must not throw. */
typedef void kiln_release_fn(void *user);
KILN_API kiln_status kiln_network_lend_constant(kiln_network *network, const char *name,
                                                const kiln_tensor *tensor, kiln_release_fn *release,
                                                void *user, kiln_error *error);

KILN_API kiln_status kiln_network_add_layer(kiln_network *network, const kiln_network_layer *layer,
                                            kiln_error *error);
KILN_API kiln_status kiln_network_replace_layer(kiln_network *network, size_t index,
                                                const kiln_network_layer *layer, kiln_error *error);

/* Makes a tensor an output, converted to `dtype` unless that is 0. Layers that no output needs are
 * left out of the engine. */
KILN_API kiln_status kiln_network_mark_output(kiln_network *network, const char *name,
                                              kiln_dtype dtype, kiln_error *error);
KILN_API kiln_status kiln_network_unmark_output(kiln_network *network, const char *name,
                                                kiln_error *error);

/* Says that the integers of an input or output that is converted to INT8 are quantised: each stands
 * for itself times `scale`. 0 undoes that. */
KILN_API kiln_status kiln_network_set_scale(kiln_network *network, const char *name, float scale,
                                            kiln_error *error);

/* Renames a tensor wherever it is made or read. */
KILN_API kiln_status kiln_network_rename_tensor(kiln_network *network, const char *name,
                                                const char *new_name, kiln_error *error);

/* Gives a network the weights and attributes of a model with the same layers, by copy. */
KILN_API kiln_status kiln_network_take_weights(kiln_network *network, const kiln_network *model,
                                               kiln_error *error);

/* Text for the plan to carry; a NULL value removes the key. */
KILN_API kiln_status kiln_network_set_metadata(kiln_network *network, const char *key,
                                               const char *value, kiln_error *error);

/* Inspecting. Each list gives NULL past its end, and what it gives lasts until the next edit.
 * `signature` and `tensor` may be NULL; a rank of -1 means that the model does not state it. */
KILN_API const char *kiln_network_input(const kiln_network *network, size_t index,
                                        kiln_tensor *signature);
/* The constants that a model lists among its inputs, which kiln_network_input leaves out. */
KILN_API const char *kiln_network_default(const kiln_network *network, size_t index);
KILN_API const char *kiln_network_size_name(const kiln_network *network, size_t input,
                                            int32_t axis);
KILN_API const char *kiln_network_output(const kiln_network *network, size_t index);
KILN_API const char *kiln_network_constant(const kiln_network *network, size_t index,
                                           kiln_tensor *tensor);
KILN_API const kiln_network_layer *kiln_network_layer_at(const kiln_network *network, size_t index);

/* Works out any tensor's type and shape, with -1 for a size that the inputs or the data decide.
 * It remembers its work, and redoes only what an edit has touched. With a NULL name it only checks
 * the layers that the outputs need. It counts as an edit where threads are concerned. */
KILN_API kiln_status kiln_network_infer(kiln_network *network, const char *name,
                                        kiln_tensor *signature, kiln_error *error);

/* The name of supported operator `index`, such as "Conv" or "com.microsoft.Gelu"; NULL past the
 * last. */
KILN_API const char *kiln_operator_at(size_t index);

#endif
