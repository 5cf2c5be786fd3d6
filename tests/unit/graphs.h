/* What the tests of the graph and the plan share. */
#pragma once

#include "base/dtype.h"
#include "expect.h"
#include "graph/build.h"

#include <math.h>
#include <string.h>

static inline kiln_builder start(void) {
    kiln_graph *graph = kiln_graph_create(kiln_scratch());
    return (kiln_builder){graph, &graph->body};
}

static inline kiln_dim open_size(kiln_builder *b, const char *name) {
    return kiln_dim_new_symbol(b->graph->dims, (kiln_symbol){name, 0, INT32_MAX, 4});
}

#define LIST(type, ...)                                                                            \
    (int)KILN_COUNT(((type[]){__VA_ARGS__})), (type[]) { __VA_ARGS__ }
#define SHAPE(b, ...) ((kiln_shape[]){kiln_shape_of_ints(b, LIST(int64_t, __VA_ARGS__))})
#define FLOATS(b, shape, ...) numbers(b, KILN_FLOAT32, shape, LIST(double, __VA_ARGS__))
#define INTS(b, shape, ...) numbers(b, KILN_INT64, shape, LIST(double, __VA_ARGS__))
#define HOLDS(value, ...) holds(tensor_in(value), LIST(double, __VA_ARGS__))

/* The numbers repeat if the shape has more elements. */
static inline kiln_value *numbers(kiln_builder *b, kiln_dtype dtype, const kiln_shape *shape,
                                  int count, const double *values) {
    kiln_tensor tensor = {dtype, shape->rank};
    for (int i = 0; i < shape->rank; i++) tensor.shape[i] = kiln_dim_usual(shape->dim[i]);
    tensor.data = kiln_alloc(kiln_scratch(), kiln_tensor_bytes(&tensor), 1);
    for (int64_t i = 0; i < kiln_tensor_count(&tensor); i++)
        kiln_store_float(dtype, tensor.data, i, values[i % count]);
    return kiln_constant(b, &tensor);
}

static inline kiln_tensor tensor_in(const kiln_value *value) {
    EXPECT(value->constant);
    kiln_tensor tensor = {value->dtype, value->shape.rank, .data = (void *)value->constant->data};
    for (int i = 0; i < tensor.rank; i++) tensor.shape[i] = kiln_dim_usual(value->shape.dim[i]);
    return tensor;
}

static inline bool holds(kiln_tensor tensor, int count, const double *expected) {
    bool equal = kiln_tensor_count(&tensor) == count;
    for (int i = 0; equal && i < count; i++) {
        double value = kiln_load_float(tensor.dtype, tensor.data, i);
        equal = isnan(expected[i]) ? isnan(value)
                                   : fabs(value - expected[i]) <= 1e-6 * (1 + fabs(expected[i]));
    }
    return equal;
}

static inline kiln_value *input(kiln_builder *b, const char *name, kiln_dtype dtype,
                                const kiln_shape *shape) {
    KILN_PUSH(b->graph->arena, &b->graph->inputs, (kiln_port){name});
    return kiln_parameter(b, dtype, shape);
}

static inline void give(kiln_builder *b, kiln_value *value) {
    KILN_PUSH(b->graph->arena, &b->region->results, value);
    if (b->region == &b->graph->body)
        KILN_PUSH(b->graph->arena, &b->graph->outputs, (kiln_port){"y"});
}

static inline kiln_builder nested(kiln_builder *b) {
    return (kiln_builder){b->graph, kiln_region_create(b), b->origin};
}

static inline const char *text_of(const kiln_graph *graph) {
    kiln_text text = {.arena = kiln_scratch()};
    kiln_graph_print(&text, graph);
    return kiln_text_string(&text);
}

/* x[n] -> (x repeated 2^3 times if its sum is positive, else x; the length on each of 3 turns). */
static inline kiln_graph *control_flow_graph(void) {
    kiln_builder b = start();
    kiln_value *x = input(&b, "x", KILN_FLOAT32, &(kiln_shape){1, {open_size(&b, "n")}});
    kiln_value *yes = kiln_scalar(&b, KILN_BOOL, 1), *out[2], *chosen;
    kiln_dim turn =
        kiln_dim_new_symbol(b.graph->dims, (kiln_symbol){"turn", 0, INT32_MAX, 0, true});
    kiln_dim length =
        kiln_dim_new_symbol(b.graph->dims, (kiln_symbol){"length", 0, INT32_MAX, 4, true});
    kiln_builder body = nested(&b);
    kiln_value *carried = kiln_parameter(&body, KILN_FLOAT32, &(kiln_shape){1, {length}});
    give(&body, yes);
    give(&body, kiln_concat(&body, (kiln_value *[]){carried, carried}, 2, 0));
    give(&body,
         kiln_sizes(&body, KILN_INT64, &(kiln_shape){0}, (kiln_dim[]){kiln_dim_add(length, turn)}));
    kiln_loop(&b, &(kiln_control_attrs){kiln_size(&b, 3), turn}, yes, &x, body.region, out);

    kiln_value *sum = kiln_reduce(&b, KILN_COMBINE_SUM, x, 1);
    kiln_value *negative = kiln_binary_scalar(&b, KILN_LESS, sum, 0);
    kiln_builder first = nested(&b), second = nested(&b);
    give(&first, kiln_unary(&first, KILN_NEG, x));
    give(&second, out[0]);
    kiln_if(&b, negative, first.region, second.region, &chosen);
    give(&b, chosen);
    give(&b, out[1]);
    kiln_graph_prune(b.graph);
    return b.graph;
}

static inline void expect_control_flow_results(const kiln_graph *graph) {
    kiln_tensor out[2];
    kiln_graph_verify(graph);
    kiln_graph_evaluate(kiln_scratch(), graph, &(kiln_tensor){KILN_FLOAT32, 1, {1}, (float[]){5}},
                        out, NULL, NULL);
    EXPECT(holds(out[0], LIST(double, 5, 5, 5, 5, 5, 5, 5, 5)) &&
           holds(out[1], LIST(double, 1, 3, 6)));
    kiln_graph_evaluate(kiln_scratch(), graph,
                        &(kiln_tensor){KILN_FLOAT32, 1, {2}, (float[]){1, -2}}, out, NULL, NULL);
    EXPECT(holds(out[0], LIST(double, -1, 2)) && holds(out[1], LIST(double, 2, 5, 10)));
}
