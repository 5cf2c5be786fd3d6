/* TensorRT's layers, as the operator domain "trt". One layer is one node: its weights are flat
 * inputs, and its settings are attributes, with TensorRT's numbers for enumerations and Kiln's for
 * types. */
#pragma once

#include "kiln/tensorrt.h"
#include "lower/operators/operators.h"

#define KILN_TRT_FAMILIES(X)                                                                       \
    X(trt_control)                                                                                 \
    X(trt_formats) X(trt_indexing) X(trt_math) X(trt_movement) X(trt_recurrent) X(trt_windows)
KILN_TRT_FAMILIES(KILN_DECLARE_FAMILY)

/* The network as a build lowers it, which lasts as long as the arena: each loop and conditional,
 * which its layers only outline, is one node, and inputs and outputs have their stored shapes.
 * A network with none of those is returned as it is. */
const kiln_network *kiln_trt_prepare(kiln_arena *arena, const kiln_network *network);
const kiln_network *kiln_trt_nest_control_flow(kiln_arena *arena, const kiln_network *network);
const kiln_network *kiln_trt_apply_formats(kiln_arena *arena, const kiln_network *network);
/* A network that shares the other's lists, so that each must be replaced rather than edited. */
kiln_network *kiln_trt_view(kiln_arena *arena, const kiln_network *network);

/* The graph's metadata has a port's layout under this key and its name. `text` may be NULL. */
#define KILN_TRT_LAYOUT_KEY "tensorrt.layout:"
kiln_trt_layout kiln_trt_parse_layout(const char *text, const kiln_tensor *stored);

/* 1 if the node has "implicit_batch": each tensor then has a first axis, of size 1 where the batch
 * shares it, that the settings do not count. Otherwise 0. */
int kiln_trt_batch_axes(kiln_call *c);
void kiln_trt_demand_explicit_batch(kiln_call *c);

/* An axis of a tensor of that rank. The fallback KILN_TRT_CHANNELS is the third from the end. */
enum { KILN_TRT_CHANNELS = -KILN_MAX_RANK - 1 };
int kiln_trt_axis(kiln_call *c, const char *name, int fallback, int rank);
/* The attribute "axes", a mask with at least one bit set, or exactly one. */
uint32_t kiln_trt_axes(kiln_call *c, int rank);
int kiln_trt_one_axis(kiln_call *c, int rank);

int kiln_trt_enum(kiln_call *c, const char *name, int fallback, size_t count);
/* A setting that an input replaces, or NULL if there is neither. */
kiln_value *kiln_trt_setting(kiln_call *c, size_t index, const char *name);
/* In the type of `x`; NULL if they are absent or empty. */
kiln_value *kiln_trt_weights(kiln_call *c, size_t index, const kiln_value *x);
/* Converts values of different widths to one type, as a weakly typed network allows. */
void kiln_trt_agree(kiln_builder *b, kiln_value **values, size_t count);

/* Lowers ONNX's operator as part of this call, and returns its outputs. `attributes` ends with a
 * NULL name. */
const kiln_lowered *kiln_trt_lower_as(kiln_call *c, const char *type, kiln_operand_list in,
                                      const kiln_attribute *attributes);

/* ONNX(c, "Conv", (x, w), INT("group", 2)) is that operator's first output. */
#define ONNX_ALL(c, type, in, ...)                                                                 \
    kiln_trt_lower_as(c, type, OPERANDS in, (const kiln_attribute[]){__VA_ARGS__, {0}})
#define ONNX(...) (ONNX_ALL(__VA_ARGS__)->tensor)
#define INTS(name, count, items) ((kiln_attribute){name, KILN_ATTRIBUTE_INTS, count, items})
#define INT(name, value) INTS(name, 1, &(int64_t){value})
#define FLOAT(name, value) ((kiln_attribute){name, KILN_ATTRIBUTE_FLOATS, 1, &(float){value}})
#define STRING(name, value) ((kiln_attribute){name, KILN_ATTRIBUTE_STRING, strlen(value), value})
#define DEFAULTS ((kiln_attribute){0})
