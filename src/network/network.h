/* What a network holds. Readers fill it directly: everything lives in its arena, in a file that
 * the arena keeps mapped, or in a loan. */
#pragma once

#include "base/map.h"
#include "base/os.h"
#include "graph/graph.h"
#include "kiln/plugin.h"
#include "network/loan.h"

#include <stdatomic.h>

enum { KILN_NEWEST_OPSET = 29, KILN_MAX_NESTING = 64, KILN_MAX_LAYERS = 1 << 21 };

/* Inside a function: `values` is the name of the caller's attribute to use. */
enum { KILN_ATTRIBUTE_REFERENCE = 100 };

/* An input or output as declared. */
typedef struct {
    const char *name;
    kiln_dtype dtype;             /* 0 if unknown */
    int rank;                     /* -1 if unknown */
    int64_t shape[KILN_MAX_RANK]; /* -1 where open */
    const char *size_names[KILN_MAX_RANK];
    uint32_t bound_sizes; /* axes whose name is the caller's promise, not an exporter's label */
    bool is_optional, is_sequence; /* a sequence's type and shape are its items' */
    const kiln_tensor *fallback;   /* an input's default */
    bool may_freeze;        /* nobody asked to replace that, so it may stay a constant if need be */
    const char *container;  /* "a map" or the like if Kiln lacks its kind, else NULL */
    kiln_dtype outer_dtype; /* what the engine takes or gives instead, or 0 */
    float scale;            /* of an outer INT8 that is quantised, or 0 */
    bool resizable;         /* an input whose sizes are only a default, which a build may change */
} kiln_declaration;

typedef struct {
    const char *name;
    kiln_tensor tensor; /* of a type that Kiln lacks, it has no data */
    bool mapped;
    kiln_loan *loan; /* NULL if a reader made it */
} kiln_weight;

typedef KILN_LIST(const char *) kiln_names;
typedef KILN_LIST(kiln_declaration) kiln_declarations;

/* The model's body, a subgraph (which reads outer tensors by name), or a function's body.
 * Layers may come in any order. A KILN_ATTRIBUTE_GRAPH points to one of these. */
typedef struct {
    kiln_declarations inputs, outputs;
    kiln_declarations defaults; /* weights that the model lists as inputs too */
    KILN_LIST(kiln_weight) weights;
    KILN_LIST(kiln_network_layer) layers;
} kiln_block;

typedef struct {
    kiln_block body;
    KILN_LIST(kiln_attribute) defaults;
} kiln_function;

typedef struct kiln_network_index kiln_network_index;

struct kiln_network {
    kiln_arena *arena;
    atomic_int references;
    kiln_mapped_files files; /* where its weights lie */
    bool has_invented_weights;
    kiln_block body;
    kiln_map functions; /* by kiln_qualified_type */
    KILN_LIST(kiln_metadata) metadata;
    KILN_LIST(const struct kiln_plugin_entry *) plugins;
    kiln_network_index *index; /* NULL until it is needed */
};

/* Its arena is a child of `parent`, until kiln_arena_adopt(NULL, network->arena). */
kiln_network *kiln_network_new(kiln_arena *parent);

/* A shallow copy to lower in its place. Other threads may be building the original. */
static inline kiln_network kiln_network_view(const kiln_network *network) {
    return (kiln_network){
        .body = network->body, .functions = network->functions, .metadata = network->metadata};
}

/* For a reader that changes the body after asking for a shape. */
void kiln_network_drop_index(kiln_network *network);

/* Keeps the network's names and files, but not its loans, for as long as the arena. */
void kiln_network_retain(kiln_arena *arena, const kiln_network *network);

/* The config, or a copy in which the network's own plugins come first. */
const kiln_config *kiln_with_plugins_of(kiln_arena *arena, const kiln_config *config,
                                        const kiln_network *network);

/* Appends a copy of the layer, with its names and attributes. */
void kiln_block_add_layer(kiln_arena *arena, kiln_block *block, const kiln_network_layer *layer);
kiln_network_layer kiln_layer_copy(kiln_arena *arena, const kiln_network_layer *layer);

/* "Conv" in ONNX's own domain, else such as "com.microsoft.Gelu". */
const char *kiln_qualified_type(kiln_arena *arena, const char *domain, const char *type);

/* Its name or, if it has none, that of its first output. */
const char *kiln_layer_label(const kiln_network_layer *layer);

/* Appends its inputs, and the tensors that its subgraphs take from outside. */
void kiln_list_reads(kiln_arena *arena, const kiln_network_layer *layer, kiln_names *reads);

typedef KILN_LIST(const kiln_network_layer *) kiln_layer_order;

/* The layers that the block's outputs need, in an order that can run: the model's, if it is one. */
kiln_layer_order kiln_block_order(kiln_arena *arena, const kiln_block *block);

/* Refuses, without expanding them, a network whose functions nest too deep or make too many layers.
 */
void kiln_network_demand_limits(const kiln_network *network);

/* Such as "string elements are not supported", for one of ONNX's types that Kiln lacks. */
const char *kiln_describe_missing_dtype(kiln_arena *arena, int64_t dtype);
