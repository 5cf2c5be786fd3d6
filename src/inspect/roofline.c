/* A device's limits, as the rates that our own kernels reach on work that suits them. */
#include "builder/compile.h"
#include "builder/stopwatch.h"
#include "graph/build.h"
#include "kiln/inspect.h"
#include "runtime/engine.h"
#include "runtime/layout.h"
#include "runtime/weights.h"

#include <math.h>

static kiln_value *add_input(kiln_builder *b, kiln_dtype dtype, int64_t rows, int64_t columns) {
    kiln_shape shape = kiln_shape_of_ints(b, 2, (const int64_t[]){rows, columns});
    KILN_PUSH(b->graph->arena, &b->graph->inputs, {"x"});
    return kiln_parameter(b, dtype, &shape);
}

static kiln_builder begin_graph(void) {
    kiln_graph *graph = kiln_graph_create(kiln_scratch());
    return (kiln_builder){graph, &graph->body};
}

static double best_seconds(kiln_device *device, kiln_graph *graph, kiln_value *result) {
    kiln_arena *arena = kiln_scratch();
    KILN_PUSH(graph->arena, &graph->body.results, result);
    KILN_PUSH(graph->arena, &graph->outputs, {"y"});
    kiln_graph_prune(graph);
    device->ops->enter(device, arena);
    const kiln_program *program = kiln_compile(arena, graph, device, NULL, NULL);
    char **buffers = kiln_place_weights(arena, device, program);
    KILN_EACH (at, &program->buffers) {
        const kiln_buffer *buffer = *at;
        if (buffer->kind == KILN_BUFFER_WEIGHT) continue;
        int64_t size = kiln_padded_size(kiln_dim_usual(buffer->bytes) + 1);
        buffers[buffer->id] = device->ops->allocate(device, arena, (size_t)size);
        kiln_upload_random(device, graph->body.params.items[0]->dtype, buffers[buffer->id], size);
    }
    kiln_frame frame = {NULL, buffers};
    kiln_queue *queue =
        device->ops->open_queue(device->ops->load(device, arena, program), arena, &frame.stream);
    double microseconds = INFINITY;
    for (int round = 0; round < 20; round++)
        microseconds = fmin(microseconds, device->ops->time(queue, &frame, 0,
                                                            (uint32_t)program->launches.count, 1));
    return microseconds / 1e6;
}

kiln_status kiln_measure_peak_flops(const kiln_engine *engine, kiln_dtype dtype,
                                    double *flops_per_second, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(engine);
    KILN_REQUIRE(flops_per_second);
    bool is_eight_bit = dtype == KILN_INT8 || dtype == KILN_FLOAT8_E4M3;
    if (!is_eight_bit && dtype != KILN_FLOAT32 && dtype != KILN_FLOAT16 && dtype != KILN_BFLOAT16)
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "a peak rate is measured only for a type that --precision offers");
    int64_t size = kiln_device_has(engine->device, KILN_HAS_TENSOR_CORES) ? 4096 : 768;
    kiln_builder b = begin_graph();
    kiln_tensor weights = {
        dtype,
        2,
        {size, size},
        kiln_alloc(kiln_scratch(), (size_t)(size * size), kiln_dtype_size(dtype))};
    kiln_fill_random(dtype, weights.data, size * size, 0);
    kiln_value *operands[2] = {add_input(&b, dtype, size, size)}, *product;
    operands[1] = kiln_borrowed_constant(&b, &weights, false);
    kiln_attrs attrs = {.matmul.tf32 =
                            dtype == KILN_FLOAT32 && strstr(engine->plan.precision, "tf32")};
    kiln_add_node(&b, KILN_OP_MATMUL, &attrs, operands, 2, &product);
    *flops_per_second = 2 * pow((double)size, 3) / best_seconds(engine->device, b.graph, product);
    return kiln_guard_leave();
}

kiln_status kiln_measure_peak_bytes(const kiln_engine *engine, double *bytes_per_second,
                                    kiln_error *error) {
    enum { COLUMNS = 4096 };
    KILN_GUARD(error);
    KILN_REQUIRE(engine);
    KILN_REQUIRE(bytes_per_second);
    int64_t rows = kiln_device_has(engine->device, KILN_HAS_TENSOR_CORES) ? 8192 : 2048;
    kiln_builder b = begin_graph();
    kiln_value *negated = kiln_unary(&b, KILN_NEG, add_input(&b, KILN_FLOAT32, rows, COLUMNS));
    *bytes_per_second = 2.0 * sizeof(float) * COLUMNS * (double)rows /
                        best_seconds(engine->device, b.graph, negated);
    return kiln_guard_leave();
}
