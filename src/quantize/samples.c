#include "quantize/samples.h"

#include "base/dtype.h"
#include "base/numbers.h"
#include "runtime/engine.h"

#include <math.h>

typedef struct {
    const kiln_graph *graph;
    kiln_device *device;
    kiln_arena *arena; /* for one batch */
    const char *what;
} batch;

void kiln_config_set_calibration(kiln_config *config, kiln_batch_fn *next, void *user,
                                 int64_t expected) {
    if (!config) return;
    config->next_batch = next;
    config->batch_user = user;
    config->expected_batches = expected;
}

_Noreturn static void refuse(const batch *b, size_t input, const char *fault) {
    kiln_raise(KILN_ERROR_ARGUMENT, "%s: input \"%s\" %s", b->what,
               b->graph->inputs.items[input].name, fault);
}

static kiln_tensor usual_tensor(const kiln_value *param) {
    kiln_tensor tensor = {param->dtype, param->shape.rank};
    for (int axis = 0; axis < tensor.rank; axis++)
        tensor.shape[axis] = kiln_dim_usual(param->shape.dim[axis]);
    return tensor;
}

static void bring_to_host(const batch *b, kiln_tensor *tensor) {
    if (tensor->memory == KILN_MEMORY_DEVICE && kiln_device_has(b->device, KILN_HAS_OWN_MEMORY)) {
        size_t size = kiln_tensor_bytes(tensor);
        void *copy = kiln_alloc(b->arena, size, 1);
        b->device->ops->enter(b->device, b->arena);
        b->device->ops->copy(b->device, KILN_COPY_TO_HOST, copy, tensor->data, size, NULL);
        b->device->ops->wait(b->device, NULL);
        tensor->data = copy;
    }
    tensor->memory = KILN_MEMORY_HOST;
}

static void check_and_convert(const batch *b, size_t input, kiln_tensor *tensor) {
    const kiln_value *param = b->graph->body.params.items[input];
    if (tensor->rank < 0 || tensor->rank > KILN_MAX_RANK || !kiln_dtype_size(tensor->dtype))
        refuse(b, input, "has no valid rank or type");
    int64_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++)
        count = kiln_checked_mul(count, kiln_max(tensor->shape[axis], 0));
    /* An empty past is normal for a decoder; an empty batch is not. */
    if (tensor->rank && tensor->shape[0] <= 0) refuse(b, input, "is empty");
    if (count && !tensor->data) refuse(b, input, "has no data");
    bring_to_host(b, tensor);

    bool is_float = kiln_dtype_is_float(param->dtype);
    if (tensor->dtype != param->dtype) {
        bool widens = kiln_dtype_size(tensor->dtype) <= kiln_dtype_size(param->dtype);
        if (kiln_dtype_is_float(tensor->dtype) != is_float || !(is_float || widens))
            refuse(b, input,
                   kiln_format(b->arena, "is %s, but the model takes %s",
                               kiln_dtype_name(tensor->dtype), kiln_dtype_name(param->dtype)));
        void *converted = kiln_alloc(b->arena, (size_t)count, kiln_dtype_size(param->dtype));
        kiln_convert(param->dtype, converted, tensor->dtype, tensor->data, count);
        tensor->data = converted;
        tensor->dtype = param->dtype;
    }
    for (int64_t i = 0; is_float && i < count; i++)
        if (!isfinite(kiln_load_float(tensor->dtype, tensor->data, i)))
            refuse(b, input,
                   kiln_format(b->arena, "is not finite at element %lld; remove that sample",
                               (long long)i));
    if (tensor->rank == param->shape.rank - 1) {
        memmove(tensor->shape + 1, tensor->shape, (size_t)tensor->rank++ * sizeof(int64_t));
        tensor->shape[0] = 1;
    }
}

static bool is_asked_for(const kiln_graph *graph, size_t input) {
    return !graph->inputs.items[input].fixed && !graph->inputs.items[input].fallback;
}

/* The size that all the given inputs share as their first axis, in the model; NULL if none. */
static kiln_dim shared_first_axis(const batch *b, const kiln_tensor *inputs, int64_t *rows) {
    kiln_dim size = NULL;
    for (size_t i = 0; i < b->graph->inputs.count; i++) {
        const kiln_shape *shape = &b->graph->body.params.items[i]->shape;
        if (!is_asked_for(b->graph, i)) continue;
        if (shape->rank < 2 || inputs[i].rank != shape->rank) return NULL;
        if (size && (inputs[i].shape[0] != *rows ||
                     kiln_dim_highest(shape->dim[0]) != kiln_dim_highest(size)))
            return NULL;
        size = shape->dim[0];
        *rows = inputs[i].shape[0];
    }
    return size;
}

/* Takes `count` rows from `first` on, going round again if there are too few. */
static kiln_tensor take_rows(kiln_arena *arena, kiln_tensor whole, int64_t first, int64_t count) {
    size_t row = kiln_tensor_bytes(&whole) / (size_t)whole.shape[0];
    char *data = kiln_alloc(arena, (size_t)count, row);
    for (int64_t i = 0; i < count && row; i++)
        memcpy(data + (size_t)i * row,
               (char *)whole.data + (size_t)((first + i) % whole.shape[0]) * row, row);
    whole.shape[0] = count;
    whole.data = data;
    return whole;
}

static void visit_in_pieces(const batch *b, const kiln_tensor *inputs, kiln_sample_fn *visit,
                            void *user) {
    int64_t rows = 0;
    kiln_dim size = shared_first_axis(b, inputs, &rows);
    int64_t least = size ? kiln_dim_lowest(size) : 0, most = size ? kiln_dim_highest(size) : 0;
    if (!most || (rows >= least && rows <= most)) {
        visit(user, inputs, b->what);
        return;
    }
    size_t count = b->graph->inputs.count;
    for (int64_t first = 0; first < rows; first += most) {
        kiln_arena *arena = kiln_arena_create(b->arena);
        kiln_tensor *piece = kiln_copy(arena, inputs, count, sizeof *inputs);
        int64_t taken = kiln_max(least, kiln_min(most, rows - first));
        for (size_t i = 0; i < count; i++)
            if (is_asked_for(b->graph, i)) piece[i] = take_rows(arena, inputs[i], first, taken);
        visit(user, piece, b->what);
        kiln_arena_destroy(arena);
    }
}

/* NULL when there are no more. */
static kiln_tensor *next_batch(const batch *b, const kiln_config *config) {
    const kiln_graph *graph = b->graph;
    size_t count = graph->inputs.count, asked = 0;
    const char **names = KILN_NEW(b->arena, const char *, count);
    kiln_tensor *given = KILN_NEW(b->arena, kiln_tensor, count);
    kiln_tensor *inputs = KILN_NEW(b->arena, kiln_tensor, count);
    for (size_t i = 0; i < count; i++) {
        inputs[i] = usual_tensor(graph->body.params.items[i]);
        if (!is_asked_for(graph, i)) continue;
        names[asked] = graph->inputs.items[i].name;
        given[asked++] = inputs[i];
    }
    int32_t answer = config->next_batch(config->batch_user, asked, names, given);
    if (answer < 0) kiln_raise(KILN_ERROR_CANCELLED, "%s could not be read", b->what);
    if (!answer) return NULL;
    for (size_t i = 0; i < count; i++) {
        const kiln_blob *fixed = graph->inputs.items[i].fixed;
        if (graph->inputs.items[i].fallback) {
            inputs[i] = *graph->inputs.items[i].fallback;
        } else if (fixed) {
            inputs[i].data = kiln_copy(b->arena, fixed->data, fixed->size, 1);
        } else {
            inputs[i] = *given++;
            check_and_convert(b, i, &inputs[i]);
        }
    }
    return inputs;
}

void kiln_read_samples(const kiln_graph *graph, const kiln_config *config, kiln_device *device,
                       const char *stage, kiln_sample_fn *visit, void *user) {
    int64_t done = 0;
    for (;; done++) {
        batch b = {graph, device, kiln_arena_create(kiln_scratch())};
        b.what = kiln_format(b.arena, "calibration batch %lld", (long long)done + 1);
        const kiln_tensor *inputs = next_batch(&b, config);
        if (inputs) {
            kiln_report_progress(config, stage, done, kiln_max(config->expected_batches, done + 1));
            visit_in_pieces(&b, inputs, visit, user);
        }
        kiln_arena_destroy(b.arena);
        if (!inputs) break;
    }
    if (!done)
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "the calibration data is empty; give at least one batch of \"%s\"",
                   graph->inputs.count ? graph->inputs.items[0].name : "");
    kiln_report_progress(config, stage, done, done);
}
