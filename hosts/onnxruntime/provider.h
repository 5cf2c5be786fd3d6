/* What the provider's files share. A function that gives false or NULL has filled `error`. */
#ifndef KILN_ONNXRUNTIME_PROVIDER_H
#define KILN_ONNXRUNTIME_PROVIDER_H

#include "host.h"

typedef struct ep_option {
    const char *key, *value; /* as kiln_config_set takes them */
    const char *input;       /* the one that a shape is for */
    struct ep_option *next;
} ep_option;

/* One session's options. */
typedef struct {
    host_pool pool;
    const ort_logger *logger;
    const char *plan_cache, *device;
    bool freezes_defaults;
    int gpu; /* the card that runs the engines and holds their tensors, or -1 for the CPU */
    ep_option *options;
} ep_settings;

/* `gpu` begins as that of the device that the host chose. */
bool ep_read_settings(ep_settings *settings, const ort_options *options, kiln_error *error);
bool ep_check_shapes(const ep_settings *settings, const ort_graph *graph, kiln_error *error);
bool ep_option_applies(const ep_option *option, const kiln_network *network);
kiln_config *ep_config(const ep_settings *settings, const kiln_network *network, kiln_error *error);

/* Adds a node as a layer, with the inputs and constants that the network lacks, and checks it. */
bool ep_add_node(const ep_settings *settings, kiln_network *network, const ort_graph *graph,
                 const ort_node *node, kiln_error *error);

/* Claims the nodes that Kiln can run, in partitions. */
bool ep_claim(const ep_settings *settings, const ort_graph *graph, ort_claims *claims,
              kiln_error *error);

/* Builds an engine, or loads it from the plan cache. */
kiln_engine *ep_engine(const ep_settings *settings, const kiln_network *network, kiln_error *error);

/* `data` itself if `gpu` is -1, and else a copy in `pool`. */
const void *ep_on_host(host_pool *pool, int gpu, const void *data, size_t size, kiln_error *error);

/* False if it has none of that name. */
bool ep_find_constant(const kiln_network *network, const char *name, kiln_tensor *tensor);

/* Gives a partition's networks the constants of a run, and sets `differ` if they had others. `open`
 * is NULL unless `usual` has defaults built in, which are left alone. */
bool ep_take_constants(int gpu, const ort_edges *inputs, ort_call *call, kiln_network *usual,
                       kiln_network *open, bool *differ, kiln_error *error);

/* Inputs of a partition whose defaults are built into its usual engine. */
typedef struct {
    size_t count;
    size_t *places, *sizes; /* among the inputs; in bytes */
    const void **values;
    /* A view of the graph, which is only ever released. It shares the values with the session, so
     * while it lasts no other tensor can have one's address. */
    ort_graph *owner;
} ep_defaults;

/* Where one context's last run had them. It starts as zeros, with room in its lists. */
typedef struct {
    const void **addresses;
    size_t *sizes; /* that have to be read */
    bool is_sound; /* they held the defaults, whose fingerprint there has this value */
    kiln_fingerprint *fingerprint;
    uint64_t value;
} ep_watch;

/* Finds none unless they are most of the weights of `network`, in which they are inputs. */
bool ep_find_defaults(host_pool *pool, const ort_graph *graph, const ort_edges *inputs,
                      const kiln_network *network, ep_defaults *defaults, kiln_error *error);
bool ep_has_defaults(const ep_settings *settings, const ep_defaults *defaults, ep_watch *watch,
                     ort_call *call, bool *has_them, kiln_error *error);

/* A compiled partition, which begins with the table that ONNX Runtime runs it through. */
typedef struct ep_partition ep_partition;
ep_partition *ep_compile(const ep_settings *settings, const ort_graph *graph, const ort_node *fused,
                         kiln_error *error);
void ep_release(ep_partition *partition);

/* A card's memory, which lasts as long as the library, and its allocator. */
typedef struct ep_allocator ep_allocator;
ort_status *ep_gpu_memory(int gpu, const ort_memory **memory);
ep_allocator *ep_allocator_of(const ort_memory *memory);

/* Gives the blocks that are not in use back to the driver. */
void ep_trim(ep_allocator *allocator);

typedef struct ep_transfer ep_transfer;
ep_transfer *ep_copier(void);

#endif
