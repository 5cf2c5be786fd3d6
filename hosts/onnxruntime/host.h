/* The part of ONNX Runtime's binary interface that the provider uses. Its tables only grow at the
 * end, so a function is known by its place, and the build needs no header of ONNX Runtime's. */
#ifndef KILN_ONNXRUNTIME_HOST_H
#define KILN_ONNXRUNTIME_HOST_H

#include "../shared/gpu.h"

/* A table that we fill says which release it is laid out for. Most are as they were in 1.24. */
enum { ORT_VERSION = 27, ORT_TABLES = 24 };
enum { ORT_OLDEST = 30 }; /* before it, memory that Python binds as "cuda" is not a plugin's */
enum { ORT_LOG_VERBOSE = 0, ORT_LOG_INFO = 1, ORT_LOG_WARNING = 2 };
enum { ORT_INT = 1, ORT_INTS, ORT_FLOAT, ORT_FLOATS, ORT_STRING, ORT_STRINGS, ORT_TENSOR = 8 };
enum { ORT_DEVICE_CPU = 0, ORT_DEVICE_GPU = 1, ORT_NVIDIA = 0x10de, ORT_TYPE_TENSOR = 1 };

typedef struct ort_status ort_status; /* NULL for success */
typedef struct ort_graph ort_graph;
typedef struct ort_node ort_node;
typedef struct ort_edge ort_edge; /* a named value of a graph */
typedef struct ort_attribute ort_attribute;
typedef struct ort_type ort_type;
typedef struct ort_shape ort_shape;
typedef struct ort_value ort_value;
typedef struct ort_call ort_call; /* one run of one node */
typedef struct ort_logger ort_logger;
typedef struct ort_options ort_options;
typedef struct ort_pairs ort_pairs;
typedef struct ort_hardware ort_hardware;
typedef struct ort_device ort_device;
typedef struct ort_memory ort_memory;
typedef struct ort_place ort_place; /* the device that a memory is on */
typedef struct ort_claims ort_claims;

typedef struct {
    const void *(*table)(uint32_t version);
    const char *(*version)(void);
} ort_base;

typedef struct {
    uint32_t version;
    bool drops_constants;
} ort_fusion;

/* Each row is a place in the table, the result, our name and the parameters. */
#define ORT_FUNCTIONS(F)                                                                           \
    F(0, ort_status *, new_status, int, const char *)                                              \
    F(2, const char *, message, const ort_status *)                                                \
    F(51, ort_status *, writable_data, ort_value *, void **)                                       \
    F(55, ort_status *, type_shape, const ort_type *, const ort_shape **)                          \
    F(56, ort_status *, type_kind, const ort_type *, int *)                                        \
    F(60, ort_status *, dtype, const ort_shape *, kiln_dtype *)                                    \
    F(61, ort_status *, rank, const ort_shape *, size_t *)                                         \
    F(62, ort_status *, sizes, const ort_shape *, int64_t *, size_t)                               \
    F(65, ort_status *, value_shape, const ort_value *, ort_shape **)                              \
    F(90, ort_status *, call_input, const ort_call *, size_t, const ort_value **)                  \
    F(91, ort_status *, call_output, ort_call *, size_t, const int64_t *, size_t, ort_value **)    \
    F(93, void, release_status, ort_status *)                                                      \
    F(96, void, release_value, ort_value *)                                                        \
    F(99, void, release_shape, ort_shape *)                                                        \
    F(193, ort_status *, call_stream, const ort_call *, void **)                                   \
    F(247, ort_status *, log, const ort_logger *, int, const char *, const char *, int,            \
      const char *)                                                                                \
    F(272, ort_status *, read_attribute, const ort_attribute *, int, void *, size_t, size_t *)     \
    F(287, void, release_graph, ort_graph *)                                                       \
    F(289, ort_status *, edge_name, const ort_edge *, const char **)                               \
    F(290, ort_status *, edge_type, const ort_edge *, const ort_type **)                           \
    F(295, void, new_pairs, ort_pairs **)                                                          \
    F(296, void, add_pair, ort_pairs *, const char *, const char *)                                \
    F(297, const char *, value_of, const ort_pairs *, const char *)                                \
    F(298, void, pairs, const ort_pairs *, const char *const **, const char *const **, size_t *)   \
    F(300, void, release_pairs, ort_pairs *)                                                       \
    F(307, int, hardware_kind, const ort_hardware *)                                               \
    F(317, const void *, provider_table, void)                                                     \
    F(318, ort_status *, byte_count, const ort_value *, size_t *)                                  \
    F(320, ort_status *, new_memory, const char *, int, uint32_t, int32_t, int, size_t, int,       \
      ort_memory **)                                                                               \
    F(323, ort_status *, producer, const ort_edge *, const ort_node **, size_t *)                  \
    F(324, ort_status *, consumer_count, const ort_edge *, size_t *)                               \
    F(326, ort_status *, constant, const ort_edge *, const ort_value **)                           \
    F(330, ort_status *, is_output, const ort_edge *, bool *)                                      \
    F(331, ort_status *, is_constant, const ort_edge *, bool *)                                    \
    F(336, ort_status *, opset_count, const ort_graph *, size_t *)                                 \
    F(337, ort_status *, opsets, const ort_graph *, const char **, int64_t *, size_t)              \
    F(338, ort_status *, graph_input_count, const ort_graph *, size_t *)                           \
    F(339, ort_status *, graph_inputs, const ort_graph *, const ort_edge **, size_t)               \
    F(344, ort_status *, node_count, const ort_graph *, size_t *)                                  \
    F(345, ort_status *, nodes, const ort_graph *, const ort_node **, size_t)                      \
    F(346, ort_status *, parent, const ort_graph *, const ort_node **)                             \
    F(347, ort_status *, view, const ort_graph *, const ort_node **, size_t, ort_graph **)         \
    F(348, ort_status *, node_id, const ort_node *, size_t *)                                      \
    F(349, ort_status *, node_name, const ort_node *, const char **)                               \
    F(350, ort_status *, node_type, const ort_node *, const char **)                               \
    F(351, ort_status *, node_domain, const ort_node *, const char **)                             \
    F(353, ort_status *, input_count, const ort_node *, size_t *)                                  \
    F(354, ort_status *, inputs, const ort_node *, const ort_edge **, size_t)                      \
    F(355, ort_status *, output_count, const ort_node *, size_t *)                                 \
    F(356, ort_status *, outputs, const ort_node *, const ort_edge **, size_t)                     \
    F(357, ort_status *, capture_count, const ort_node *, size_t *)                                \
    F(358, ort_status *, captures, const ort_node *, const ort_edge **, size_t)                    \
    F(359, ort_status *, attribute_count, const ort_node *, size_t *)                              \
    F(360, ort_status *, attributes, const ort_node *, const ort_attribute **, size_t)             \
    F(362, ort_status *, attribute_tensor, const ort_attribute *, ort_value **)                    \
    F(363, ort_status *, attribute_kind, const ort_attribute *, int *)                             \
    F(364, ort_status *, attribute_name, const ort_attribute *, const char **)                     \
    F(368, ort_status *, node_provider, const ort_node *, const char **)                           \
    F(378, ort_status *, data, const ort_value *, const void **)                                   \
    F(379, ort_status *, entries, const ort_options *, ort_pairs **)                               \
    F(384, void *, stream_handle, void *)                                                          \
    F(390, bool, has_rank, const ort_shape *)

#define ORT_PROVIDER_FUNCTIONS(F)                                                                  \
    F(0, ort_status *, new_device, void *, const ort_hardware *, const ort_pairs *,                \
      const ort_pairs *, ort_device **)                                                            \
    F(2, ort_status *, fuse, ort_claims *, const ort_node *const *, size_t, const ort_fusion *)    \
    F(5, ort_status *, add_memory, ort_device *, const ort_memory *)                               \
    F(6, const ort_place *, memory_place, const ort_memory *)                                      \
    F(7, const ort_place *, value_place, const ort_value *)                                        \
    F(9, int, place_kind, const ort_place *)                                                       \
    F(11, uint32_t, place_vendor, const ort_place *)                                               \
    F(12, uint32_t, place_id, const ort_place *)                                                   \
    F(16, ort_status *, new_hardware, int, uint32_t, uint32_t, const char *, const ort_pairs *,    \
      ort_hardware **)

#define ORT_MEMBER(place, result, name, ...) result (*name)(__VA_ARGS__);
typedef struct {
    ORT_FUNCTIONS(ORT_MEMBER)
    ORT_PROVIDER_FUNCTIONS(ORT_MEMBER)
} ort_functions;

extern ort_functions ort;

/* Fills `ort`, or says that the host is too old. */
ort_status *ort_bind(const ort_base *base);

/* Each of these gives false once it has filled `error`. */
bool ort_ok(ort_status *status, kiln_error *error);
bool ort_signature(const ort_edge *edge, kiln_tensor *signature, kiln_error *error);
bool ort_tensor(const ort_value *value, kiln_tensor *tensor, kiln_error *error);

kiln_memory ort_memory_of(const ort_value *value);
ort_status *ort_status_of(const kiln_error *error);
void ort_log(const ort_logger *logger, int level, const char *message);

/* An absent optional edge is NULL, and its name is "". */
typedef struct {
    size_t count;
    const ort_edge **items;
    const char **names;
} ort_edges;

/* Captures are the values that a node's subgraphs read from outside. */
typedef enum { ORT_INPUTS, ORT_OUTPUTS, ORT_CAPTURES } ort_side;
bool ort_edges_of(host_pool *pool, const ort_node *node, ort_side side, ort_edges *edges,
                  kiln_error *error);

/* In an order that can be run. */
const ort_node **ort_nodes_of(host_pool *pool, const ort_graph *graph, size_t *count,
                              kiln_error *error);

#endif
