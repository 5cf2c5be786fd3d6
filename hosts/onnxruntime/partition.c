/* A partition's engine, run on ONNX Runtime's tensors. Runs may overlap, so each takes a context.
 */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "provider.h"

typedef struct runner {
    kiln_context *context;
    struct runner *next;
    bool is_late[]; /* for each output: only the run tells its shape, so it is copied afterwards */
} runner;

struct ep_partition {
    uint32_t version;
    ort_status *(*create_state)(ep_partition *, void *context, void **state);
    ort_status *(*compute)(ep_partition *, void *state, ort_call *);
    void (*release_state)(ep_partition *, void *state);

    host_pool pool;
    ort_edges inputs, outputs; /* after compiling, only their names last */
    bool *is_read;             /* for each input */
    kiln_engine *engine;
    int gpu;
    pthread_mutex_t lock;
    runner *idle;
};

static runner *take_runner(ep_partition *p, kiln_error *error) {
    pthread_mutex_lock(&p->lock);
    runner *r = p->idle;
    if (r)
        p->idle = r->next;
    else
        r = host_allocate(&p->pool, 1, sizeof *r + p->outputs.count * sizeof(bool), error);
    pthread_mutex_unlock(&p->lock);
    return r;
}

static void return_runner(ep_partition *p, runner *r) {
    pthread_mutex_lock(&p->lock);
    r->next = p->idle;
    p->idle = r;
    pthread_mutex_unlock(&p->lock);
}

static bool bind_inputs(const ep_partition *p, runner *r, ort_call *call, kiln_error *error) {
    for (size_t i = 0; i < p->inputs.count; i++) {
        const ort_value *value;
        kiln_tensor tensor;
        if (!p->is_read[i]) continue;
        if (!ort_ok(ort.call_input(call, i, &value), error) || !ort_tensor(value, &tensor, error) ||
            kiln_context_set_input(r->context, p->inputs.names[i], &tensor, error))
            return false;
    }
    return true;
}

static bool make_output(ort_call *call, size_t index, const kiln_tensor *like, void **data,
                        kiln_error *error) {
    ort_value *value;
    return ort_ok(ort.call_output(call, index, like->shape, (size_t)like->rank, &value), error) &&
           ort_ok(ort.writable_data(value, data), error);
}

static bool bind_outputs(const ep_partition *p, runner *r, ort_call *call, kiln_error *error) {
    for (size_t i = 0; i < p->outputs.count; i++) {
        const char *name = p->outputs.names[i];
        kiln_tensor tensor;
        void *data = NULL;
        if (kiln_context_get_output(r->context, name, &tensor, error)) return false;
        r->is_late[i] = kiln_engine_output_flags(p->engine, i) & KILN_PORT_RANK_VARIES;
        for (int axis = 0; axis < tensor.rank; axis++) r->is_late[i] |= tensor.shape[axis] < 0;
        if (!r->is_late[i] && !make_output(call, i, &tensor, &data, error)) return false;
        if (kiln_context_set_output(r->context, name, data, data ? host_bytes(&tensor) : 0,
                                    p->gpu < 0 ? KILN_MEMORY_HOST : KILN_MEMORY_DEVICE, error))
            return false;
    }
    return true;
}

static bool copy_late_outputs(const ep_partition *p, runner *r, ort_call *call, kiln_error *error) {
    for (size_t i = 0; i < p->outputs.count; i++) {
        kiln_tensor tensor;
        void *data;
        if (!r->is_late[i]) continue;
        if (kiln_context_get_output(r->context, p->outputs.names[i], &tensor, error) ||
            !make_output(call, i, &tensor, &data, error))
            return false;
        size_t size = host_bytes(&tensor);
        if (p->gpu < 0 && size) memcpy(data, tensor.data, size);
        if (p->gpu >= 0 && !(host_gpu_copy(p->gpu, data, tensor.data, size, error) &&
                             host_gpu_wait(p->gpu, NULL, error)))
            return false;
    }
    return true;
}

/* They may be in the making on the stream of CUDA's provider, or else on the caller's default one.
 */
static bool wait_for_inputs(const ep_partition *p, const ort_call *call, kiln_error *error) {
    void *stream;
    return p->gpu < 0 ||
           (ort_ok(ort.call_stream(call, &stream), error) && host_gpu_wait(p->gpu, stream, error));
}

static ort_status *compute(ep_partition *p, void *state, ort_call *call) {
    (void)state;
    kiln_error error;
    runner *r = take_runner(p, &error);
    if (!r) return ort_status_of(&error);
    bool ok = wait_for_inputs(p, call, &error) &&
              (r->context || !kiln_context_create(p->engine, &r->context, &error)) &&
              bind_inputs(p, r, call, &error) && bind_outputs(p, r, call, &error) &&
              !kiln_context_run(r->context, &error) && copy_late_outputs(p, r, call, &error);
    return_runner(p, r);
    return ok ? NULL : ort_status_of(&error);
}

static ort_status *create_state(ep_partition *p, void *context, void **state) {
    (void)context;
    *state = p;
    return NULL;
}

static void release_state(ep_partition *p, void *state) { (void)p, (void)state; }

static bool describe(const ep_settings *settings, ep_partition *p, const ort_graph *graph,
                     kiln_network *network, kiln_error *error) {
    size_t count;
    const ort_node **nodes = ort_nodes_of(&p->pool, graph, &count, error);
    if (!nodes) return false;
    for (size_t i = 0; i < count; i++)
        if (!ep_add_node(settings, network, graph, nodes[i], error)) return false;
    for (size_t i = 0; i < p->outputs.count; i++) {
        kiln_tensor signature;
        if (!ort_signature(p->outputs.items[i], &signature, error) ||
            kiln_network_mark_output(network, p->outputs.names[i], signature.dtype, error))
            return false;
    }
    return true;
}

static bool find_read_inputs(ep_partition *p, kiln_error *error) {
    p->is_read = host_allocate(&p->pool, p->inputs.count, sizeof *p->is_read, error);
    if (!p->is_read) return false;
    const char *name;
    for (size_t port = 0; (name = kiln_engine_input(p->engine, port, NULL)); port++)
        for (size_t i = 0; i < p->inputs.count; i++)
            p->is_read[i] |= !strcmp(name, p->inputs.names[i]);
    return true;
}

ep_partition *ep_compile(const ep_settings *settings, const ort_graph *graph, const ort_node *fused,
                         kiln_error *error) {
    host_pool pool = NULL;
    ep_partition *p = host_allocate(&pool, 1, sizeof *p, error);
    if (!p) return NULL;
    *p = (ep_partition){ORT_TABLES,    create_state, compute,
                        release_state, pool,         .gpu = settings->gpu};
    pthread_mutex_init(&p->lock, NULL);
    kiln_network *network = NULL;
    if (ort_edges_of(&p->pool, fused, ORT_INPUTS, &p->inputs, error) &&
        ort_edges_of(&p->pool, fused, ORT_OUTPUTS, &p->outputs, error) &&
        !kiln_network_create(&network, error) && describe(settings, p, graph, network, error))
        p->engine = ep_engine(settings, network, error);
    kiln_network_release(network);
    if (p->engine && find_read_inputs(p, error)) return p;
    ep_release(p);
    return NULL;
}

void ep_release(ep_partition *partition) {
    if (!partition) return;
    for (runner *r = partition->idle; r; r = r->next) kiln_context_release(r->context);
    kiln_engine_release(partition->engine);
    pthread_mutex_destroy(&partition->lock);
    host_pool pool = partition->pool;
    host_free(&pool);
}
