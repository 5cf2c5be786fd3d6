/* Running requests. Those of one call are joined into a batch, and if that fails each runs alone,
 * so that only the one at fault is refused. One that runs alone is read and written where it lies.
 */
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "backend.h"

typedef struct {
    kiln_tensor tensor; /* with no data; a dtype of 0 if the request lacks it */
    uint32_t piece_count;
    tb_buffer *pieces;
} given_input;

typedef struct {
    triton_request *request;
    triton_response *response;
    given_input *inputs;
    tb_buffer *outputs;    /* the response's, once they are made */
    triton_state **states; /* for each output */
    bool *is_wanted;       /* likewise */
    int64_t rows;
} job;

typedef struct {
    tb_instance *instance;
    job *jobs;
    size_t count;
    int64_t rows;
    bool is_on_gpu;  /* an input came in GPU memory, so the outputs are likely to go there */
    int copying_gpu; /* the card on which copies are queued, or -1 */
    uint64_t start, run_start, run_end;
} batch;

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

static int gpu_of(int memory, int64_t device) {
    return memory == TRITON_MEMORY_GPU ? (int)device : -1;
}

static kiln_memory memory_of(int gpu) { return gpu < 0 ? KILN_MEMORY_HOST : KILN_MEMORY_DEVICE; }

static bool is_in_reach(const batch *b, const tb_buffer *buffer) {
    return buffer->gpu < 0 || buffer->gpu == b->instance->gpu;
}

static bool finish_copies(batch *b, kiln_error *error) {
    int gpu = b->copying_gpu;
    b->copying_gpu = -1;
    return gpu < 0 || host_gpu_wait(gpu, NULL, error);
}

static bool copy(batch *b, tb_buffer to, tb_buffer from, kiln_error *error) {
    int gpu = to.gpu >= 0 ? to.gpu : from.gpu;
    if (gpu < 0) return !from.size || memcpy(to.data, from.data, from.size);
    if (gpu != b->copying_gpu && !finish_copies(b, error)) return false;
    b->copying_gpu = gpu;
    return host_gpu_copy(gpu, to.data, from.data, from.size, error);
}

static bool read_input(host_pool *pool, const tb_instance *instance, triton_request *request,
                       const tb_port *port, given_input *given, kiln_error *error) {
    triton_input *input;
    const int64_t *shape;
    uint32_t rank;
    int type;
    if (!triton_ok(TRITONBACKEND_RequestInput(request, port->name, &input), error))
        return port->is_optional || host_fail(error, "the request has no input \"%s\"", port->name);
    if (!triton_ok(TRITONBACKEND_InputProperties(input, NULL, &type, &shape, &rank, NULL,
                                                 &given->piece_count),
                   error))
        return false;
    if (triton_dtype_of(type) != port->signature.dtype || rank != (uint32_t)port->signature.rank)
        return host_fail(error, "input \"%s\" must be %s, of rank %d", port->name,
                         triton_type_name(port->signature.dtype), port->signature.rank);
    given->tensor = (kiln_tensor){port->signature.dtype, port->signature.rank};
    for (uint32_t axis = 0; axis < rank; axis++) given->tensor.shape[axis] = shape[axis];
    given->pieces = host_allocate(pool, given->piece_count, sizeof *given->pieces, error);
    if (!given->pieces) return false;
    size_t total = 0;
    for (uint32_t i = 0; i < given->piece_count; i++) {
        const void *data;
        uint64_t size;
        int memory = instance->gpu < 0 ? TRITON_MEMORY_CPU : TRITON_MEMORY_GPU;
        int64_t device = instance->gpu < 0 ? 0 : instance->gpu;
        if (!triton_ok(TRITONBACKEND_InputBuffer(input, i, &data, &size, &memory, &device), error))
            return false;
        given->pieces[i] = (tb_buffer){(void *)data, size, gpu_of(memory, device)};
        total += size;
    }
    return total == host_bytes(&given->tensor) ||
           host_fail(error, "input \"%s\" has %zu bytes, which do not make its shape", port->name,
                     total);
}

static bool read_request(host_pool *pool, const tb_instance *instance, job *j, kiln_error *error) {
    const tb_ports *in = &instance->model->inputs, *out = &instance->model->outputs;
    j->inputs = host_allocate(pool, in->count, sizeof *j->inputs, error);
    j->outputs = host_allocate(pool, out->count, sizeof *j->outputs, error);
    j->states = host_allocate(pool, out->count, sizeof(triton_state *), error);
    j->is_wanted = host_allocate(pool, out->count, sizeof *j->is_wanted, error);
    uint32_t wanted;
    if (!j->inputs || !j->outputs || !j->states || !j->is_wanted ||
        !triton_ok(TRITONBACKEND_RequestOutputCount(j->request, &wanted), error))
        return false;
    for (size_t i = 0; i < in->count; i++) {
        if (!read_input(pool, instance, j->request, &in->items[i], &j->inputs[i], error))
            return false;
        if (instance->model->max_batch && j->inputs[i].tensor.rank)
            j->rows = j->inputs[i].tensor.shape[0];
    }
    for (uint32_t w = 0; w < wanted; w++) {
        const char *name;
        if (!triton_ok(TRITONBACKEND_RequestOutputName(j->request, w, &name), error)) return false;
        for (size_t i = 0; i < out->count; i++)
            j->is_wanted[i] |= !strcmp(name, out->items[i].name);
    }
    return true;
}

static bool reserve(tb_buffer *staging, size_t size, int gpu, kiln_error *error) {
    if (staging->data && staging->size >= size) return true;
    size += size / 4 + 1;
    if (gpu < 0)
        free(staging->data);
    else
        host_gpu_free(gpu, staging->data);
    *staging = (tb_buffer){gpu < 0 ? malloc(size) : host_gpu_allocate(gpu, size, error), size, gpu};
    return staging->data || (gpu < 0 && host_out_of_memory(error));
}

static bool joins(const job *j, size_t index, const kiln_tensor *first) {
    const kiln_tensor *tensor = &j->inputs[index].tensor;
    return tensor->dtype == first->dtype &&
           (!tensor->dtype || (tensor->rank && tensor->shape[0] == j->rows)) &&
           !memcmp(tensor->shape + 1, first->shape + 1, sizeof first->shape - sizeof(int64_t));
}

static bool gather(batch *b, size_t index, size_t size, tb_buffer *whole, kiln_error *error) {
    int gpu = b->is_on_gpu ? b->instance->gpu : -1;
    tb_buffer *staging = &b->instance->staging[2 * index + (gpu >= 0)];
    if (!reserve(staging, size, gpu, error)) return false;
    tb_buffer at = *whole = *staging;
    for (const job *j = b->jobs; j < b->jobs + b->count; j++)
        for (uint32_t i = 0; i < j->inputs[index].piece_count; i++) {
            if (!copy(b, at, j->inputs[index].pieces[i], error)) return false;
            at.data = (char *)at.data + j->inputs[index].pieces[i].size;
        }
    return true;
}

static bool bind_input(batch *b, size_t index, kiln_error *error) {
    const char *name = b->instance->model->inputs.items[index].name;
    const given_input *first = &b->jobs->inputs[index];
    kiln_tensor tensor = first->tensor;
    for (const job *j = b->jobs; j < b->jobs + b->count; j++) {
        if (b->count > 1 && !joins(j, index, &first->tensor))
            return host_fail(error, "the requests differ in input \"%s\"", name);
        for (uint32_t i = 0; i < j->inputs[index].piece_count; i++)
            b->is_on_gpu |= j->inputs[index].pieces[i].gpu >= 0;
    }
    if (b->count > 1) tensor.shape[0] = b->rows;
    tb_buffer whole = {.gpu = -1};
    if (b->count == 1 && first->piece_count == 1 && is_in_reach(b, first->pieces))
        whole = *first->pieces;
    else if (tensor.dtype && !gather(b, index, host_bytes(&tensor), &whole, error))
        return false;
    tensor.data = whole.data;
    tensor.memory = memory_of(whole.gpu);
    return !kiln_context_set_input(b->instance->context, name, &tensor, error);
}

/* The server gives memory where it is asked to if it can, and otherwise says where. */
static bool make_output(const batch *b, job *j, size_t index, const kiln_tensor *like,
                        bool is_state, tb_buffer *made, kiln_error *error) {
    const char *name = b->instance->model->outputs.items[index].name;
    int gpu = b->instance->gpu, type = triton_type_of(like->dtype);
    int memory = gpu < 0 ? TRITON_MEMORY_CPU : TRITON_MEMORY_GPU;
    int64_t device = gpu < 0 ? 0 : gpu;
    triton_output *output;
    made->size = host_bytes(like);
    bool ok = is_state ? triton_ok(TRITONBACKEND_StateNew(&j->states[index], j->request, name, type,
                                                          like->shape, (uint32_t)like->rank),
                                   error) &&
                             triton_ok(TRITONBACKEND_StateBuffer(j->states[index], &made->data,
                                                                 made->size, &memory, &device),
                                       error)
                       : triton_ok(TRITONBACKEND_ResponseOutput(j->response, &output, name, type,
                                                                like->shape, (uint32_t)like->rank),
                                   error) &&
                             triton_ok(TRITONBACKEND_OutputBuffer(output, &made->data, made->size,
                                                                  &memory, &device),
                                       error);
    made->gpu = gpu_of(memory, device);
    return ok && (made->data || !made->size || host_out_of_memory(error));
}

static bool bind_output(batch *b, size_t index, kiln_error *error) {
    const char *name = b->instance->model->outputs.items[index].name;
    tb_buffer place = {.gpu = b->is_on_gpu ? b->instance->gpu : -1},
              *own = &b->jobs->outputs[index];
    kiln_tensor tensor;
    if (kiln_context_get_output(b->instance->context, name, &tensor, error)) return false;
    size_t size = host_bytes(&tensor);
    bool is_settled =
        size && size != SIZE_MAX &&
        !(kiln_engine_output_flags(b->instance->model->engines[1 + b->instance->gpu], index) &
          KILN_PORT_RANK_VARIES);
    if (b->count == 1 && b->jobs->is_wanted[index] && is_settled) {
        if (!make_output(b, b->jobs, index, &tensor, false, own, error)) return false;
        if (is_in_reach(b, own)) place = *own;
    }
    return !kiln_context_set_output(b->instance->context, name, place.data, place.size,
                                    memory_of(place.gpu), error);
}

static bool run(batch *b, kiln_error *error) {
    const tb_model *model = b->instance->model;
    b->start = now();
    for (size_t i = 0; i < b->count; i++) b->rows += b->jobs[i].rows;
    bool ok = true;
    for (size_t i = 0; ok && i < model->inputs.count; i++) ok = bind_input(b, i, error);
    for (size_t i = 0; ok && i < model->outputs.count; i++) ok = bind_output(b, i, error);
    ok = finish_copies(b, error) && ok;
    b->run_start = now();
    ok = ok && !kiln_context_run(b->instance->context, error);
    b->run_end = now();
    for (size_t i = 0; ok && b->count > 1 && i < model->outputs.count; i++) {
        kiln_tensor tensor;
        ok = !kiln_context_get_output(b->instance->context, model->outputs.items[i].name, &tensor,
                                      error) &&
             ((tensor.rank && tensor.shape[0] == b->rows) ||
              host_fail(error, "an output does not have the batch's rows"));
    }
    return ok;
}

/* Gives a request its rows of an output. */
static bool deliver(batch *b, job *j, int64_t first_row, size_t index, kiln_error *error) {
    const tb_port *port = &b->instance->model->outputs.items[index];
    kiln_tensor part;
    if (kiln_context_get_output(b->instance->context, port->name, &part, error)) return false;
    if (!part.dtype) return true;
    tb_buffer from = {part.data, host_bytes(&part),
                      part.memory == KILN_MEMORY_HOST ? -1 : b->instance->gpu};
    if (b->count > 1 && from.size) {
        from.data = (char *)from.data + from.size / (size_t)b->rows * (size_t)first_row;
        from.size = from.size / (size_t)b->rows * (size_t)j->rows;
    }
    if (b->count > 1) part.shape[0] = j->rows;
    tb_buffer *own = &j->outputs[index], state;
    if (j->is_wanted[index] && !own->data && !make_output(b, j, index, &part, false, own, error))
        return false;
    if (j->is_wanted[index] && own->data != from.data && !copy(b, *own, from, error)) return false;
    return !port->is_state ||
           (make_output(b, j, index, &part, true, &state, error) && copy(b, state, from, error));
}

static void answer(const batch *b, const job *j, const kiln_error *error) {
    triton_log_failure(TRITONBACKEND_ModelInstanceReportStatistics(
        b->instance->handle, j->request, !error, b->start, b->run_start, b->run_end, now()));
    triton_error *failure = error ? triton_error_of(error) : NULL;
    if (j->response)
        triton_log_failure(TRITONBACKEND_ResponseSend(j->response, TRITON_LAST_RESPONSE, failure));
    if (failure) TRITONSERVER_ErrorDelete(failure);
}

static void run_and_answer(tb_instance *instance, job *jobs, size_t count) {
    batch b = {instance, jobs, count, .copying_gpu = -1};
    kiln_error error;
    if (!run(&b, &error)) {
        if (count == 1) answer(&b, jobs, &error);
        for (size_t i = 0; count > 1 && i < count; i++) run_and_answer(instance, &jobs[i], 1);
        return;
    }
    size_t output_count = instance->model->outputs.count;
    int64_t row = 0;
    for (job *j = jobs; j < jobs + count; row += j++->rows) {
        bool ok = true;
        for (size_t i = 0; ok && i < output_count; i++) ok = deliver(&b, j, row, i, &error);
        ok = finish_copies(&b, &error) && ok;
        for (size_t i = 0; ok && i < output_count; i++)
            ok = !j->states[i] || triton_ok(TRITONBACKEND_StateUpdate(j->states[i]), &error);
        /* Before the last answer, so that a client with all of them finds the batch counted. */
        if (j == jobs + count - 1)
            triton_log_failure(TRITONBACKEND_ModelInstanceReportBatchStatistics(
                instance->handle, (uint64_t)b.rows, b.start, b.run_start, b.run_end, now()));
        answer(&b, j, ok ? NULL : &error);
    }
}

void tb_execute(tb_instance *instance, triton_request **requests, size_t count) {
    kiln_error error;
    host_pool pool = NULL;
    job *jobs = host_allocate(&pool, count, sizeof *jobs, &error);
    size_t sound = 0;
    uint64_t start = now();
    for (size_t i = 0; i < count; i++) {
        job j = {requests[i], .rows = 1};
        if (triton_ok(TRITONBACKEND_ResponseNew(&j.response, j.request), &error) && jobs &&
            read_request(&pool, instance, &j, &error))
            jobs[sound++] = j;
        else
            answer(&(batch){instance, .start = start, .run_start = start, .run_end = start}, &j,
                   &error);
    }
    size_t together = instance->model->max_batch ? sound : 1;
    for (size_t i = 0; i < sound; i += together) run_and_answer(instance, &jobs[i], together);
    for (size_t i = 0; i < count; i++)
        triton_log_failure(TRITONBACKEND_RequestRelease(requests[i], TRITON_RELEASE_ALL));
    host_free(&pool);
}
