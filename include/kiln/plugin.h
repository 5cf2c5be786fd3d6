/* Operators of your own. A plugin library needs only these headers, and does not link with Kiln.
 * Its functions return NULL for success, or a message that outlives the call. */
#ifndef KILN_PLUGIN_H
#define KILN_PLUGIN_H

#include "kiln/config.h"
#include "kiln/network.h"

/* A size that may depend on the shapes of the model's inputs. */
typedef const struct kiln_dim_node *kiln_extent;

typedef int32_t kiln_extent_op;
enum {
    KILN_EXTENT_SUM = 0,
    KILN_EXTENT_DIFFERENCE = 1,
    KILN_EXTENT_PRODUCT = 2,
    KILN_EXTENT_FLOOR_QUOTIENT = 3,
    KILN_EXTENT_MIN = 4,
    KILN_EXTENT_MAX = 5,
    KILN_EXTENT_CEIL_QUOTIENT = 6,
    KILN_EXTENT_EQUAL = 7, /* 1 or 0, like the next */
    KILN_EXTENT_LESS = 8
};

typedef struct {
    kiln_dtype dtype;
    int32_t rank;
    kiln_extent shape[KILN_MAX_RANK];
} kiln_plugin_tensor;

/* One use of a plugin, while building. An input that the model omits has the shape [0]. */
typedef struct kiln_plugin_node kiln_plugin_node;
struct kiln_plugin_node {
    const kiln_network_layer *layer; /* with its attributes, and its counts of inputs and outputs */
    const kiln_plugin_tensor *inputs;
    kiln_plugin_tensor *outputs; /* for the plugin to fill */
    kiln_extent workspace_bytes; /* for the plugin to set, if it needs any */

    kiln_extent (*constant)(kiln_plugin_node *node, int64_t value);
    kiln_extent (*combine)(kiln_plugin_node *node, kiln_extent_op op, kiln_extent a, kiln_extent b);
    /* The size if it is the same on every run, else -1. */
    int64_t (*fixed_size)(kiln_extent extent);
    /* Copies what the plugin needs at run time into the plan. */
    void (*save_fields)(kiln_plugin_node *node, const void *fields, size_t size);

    void *user;       /* the plugin's */
    int32_t is_query; /* only the outputs' types and shapes are wanted */
    /* A copy of `inputs` for the plugin to change. Each input is cast and broadcast to match. */
    kiln_plugin_tensor *wanted_inputs;
    /* Its bounds over every profile, and its usual value. */
    void (*range)(kiln_extent extent, int64_t *min, int64_t *opt, int64_t *max);
    /* An element of a short list of integers, as a size. */
    kiln_extent (*element)(kiln_plugin_node *node, size_t input, size_t index);
    /* Says that the run decides this size of `output`, and writes it to `size_output`, an integer
     * scalar. The size in `outputs` is then its bound, and the elements are written with no gaps.
     */
    void (*declare_size)(kiln_plugin_node *node, size_t output, int32_t axis, size_t size_output);
};

/* One run of a node. Tensors are dense and on the engine's device. */
typedef struct {
    const void *fields; /* as saved, and aligned to 16 bytes */
    size_t field_bytes;
    void *state; /* from `create` */
    size_t input_count, output_count;
    const kiln_tensor *inputs, *outputs;
    void *workspace;
    void *stream; /* a CUstream, whose context is current */
} kiln_plugin_call;

typedef struct {
    size_t struct_size; /* sizeof(kiln_plugin) */

    /* Matched to a node's type and its attributes plugin_version and plugin_namespace. NULL means
     * version "1", and no namespace. */
    const char *name, *version, *name_space;

    const char *(*describe)(kiln_plugin_node *node);

    /* Either may be NULL. Different contexts call them at once. `run_cuda` only queues its work. */
    const char *(*run_cpu)(const kiln_plugin_call *call);
    const char *(*run_cuda)(const kiln_plugin_call *call);

    /* Optional: state for one node in one context. */
    const char *(*create)(const void *fields, size_t field_bytes, void **state);
    void (*destroy)(void *state);

    /* Optional, for a table that stands for some object: `describe` finds `user` in its node, and
     * `attach` is called in place of `create`. `user_type` tells a reader of the registry what it
     * is. */
    void *user;
    const char *user_type;
    const char *(*attach)(void *user, const void *fields, size_t field_bytes, void **state);
} kiln_plugin;

/* What a plugin library defines: its plugin `index`, or NULL past the last. */
KILN_EXPORT const kiln_plugin *kiln_plugin_at(size_t index);

/* Offers a plugin of the program's own to builds and loads. Its functions and names must outlive
 * the engines that use it. Libraries and CUDA source files go through the option "plugin". */
KILN_API kiln_status kiln_config_add_plugin(kiln_config *config, const kiln_plugin *plugin,
                                            kiln_error *error);

/* The same for one network: for its shapes, its builds and the engines that they give. */
KILN_API kiln_status kiln_network_add_plugin(kiln_network *network, const kiln_plugin *plugin,
                                             kiln_error *error);

/* The registry of the process, which is searched last. Any thread may use it at any time. It copies
 * the table and its names, and refuses a second of one name, version and namespace. */
KILN_API kiln_status kiln_plugin_register(const kiln_plugin *plugin, kiln_error *error);
KILN_API void kiln_plugin_deregister(const kiln_plugin *plugin);
/* Entry `index`, or NULL past the last. What it gives lasts as long as the process. */
KILN_API const kiln_plugin *kiln_plugin_registered(size_t index);

/* Loads a library for good, so that it can register plugins, and finds `symbol` in it or NULL. */
KILN_API kiln_status kiln_plugin_open_library(const char *path, const char *symbol, void **address,
                                              kiln_error *error);

#endif
