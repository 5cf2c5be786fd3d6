/* A partition's engine, run on ONNX Runtime's tensors. Runs may overlap, so each takes a context.
 */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "provider.h"

/* The second is for runs that replace a default, and is built by the first of them. */
enum { USUAL, OPEN, FORMS };

typedef struct {
    kiln_engine *engine;
    size_t count, *reads; /* the partition's inputs that it has */
} form;

typedef struct runner {
    kiln_context *contexts[FORMS];
    kiln_context *context; /* this run's */
    ep_watch watch;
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
    const ep_settings *settings;
    form forms[FORMS];
    ep_defaults defaults;
    kiln_network *usual_network; /* until a run has shown the session's constants */
    kiln_network *open_network;
    int gpu;
    pthread_mutex_t lock;
    runner *idle;
};

static runner *new_runner(ep_partition *p, kiln_error *error) {
    runner *r = host_allocate(&p->pool, 1, sizeof *r + p->outputs.count * sizeof(bool), error);
    if (!r) return NULL;
    r->watch.addresses = host_allocate(&p->pool, p->defaults.count, sizeof(void *), error);
    r->watch.sizes = host_allocate(&p->pool, p->defaults.count, sizeof(size_t), error);
    return r->watch.addresses && r->watch.sizes ? r : NULL;
}

static runner *take_runner(ep_partition *p, kiln_error *error) {
    pthread_mutex_lock(&p->lock);
    runner *r = p->idle;
    if (r)
        p->idle = r->next;
    else
        r = new_runner(p, error);
    pthread_mutex_unlock(&p->lock);
    return r;
}

static void return_runner(ep_partition *p, runner *r) {
    pthread_mutex_lock(&p->lock);
    r->next = p->idle;
    p->idle = r;
    pthread_mutex_unlock(&p->lock);
}

static bool build(ep_partition *p, form *f, const kiln_network *network, kiln_error *error) {
    f->reads = host_allocate(&p->pool, p->inputs.count, sizeof *f->reads, error);
    f->engine = f->reads ? ep_engine(p->settings, network, error) : NULL;
    const char *name;
    for (size_t port = 0; f->engine && (name = kiln_engine_input(f->engine, port, NULL)); port++)
        for (size_t i = 0; i < p->inputs.count; i++)
            if (!strcmp(name, p->inputs.names[i])) f->reads[f->count++] = i;
    return f->engine != NULL;
}

/* Under the lock, and before there is any context. */
static bool settle_constants(ep_partition *p, ort_call *call, kiln_error *error) {
    if (!p->usual_network) return true;
    form *f = &p->forms[USUAL];
    bool differ = false;
    bool ok = ep_take_constants(p->gpu, &p->inputs, call, p->usual_network, p->open_network,
                                &differ, error);
    if (differ) {
        kiln_engine_release(f->engine);
        *f = (form){0};
    }
    if (!ok || !(f->engine || build(p, f, p->usual_network, error))) return false;
    kiln_network_release(p->usual_network);
    p->usual_network = NULL;
    return true;
}

/* Gives the runner the context for this run's inputs. */
static const form *choose_form(ep_partition *p, runner *r, ort_call *call, kiln_error *error) {
    bool is_usual = true, ok = true;
    if (p->defaults.count &&
        !ep_has_defaults(p->settings, &p->defaults, &r->watch, call, &is_usual, error))
        return NULL;
    int which = is_usual ? USUAL : OPEN;
    form *f = &p->forms[which];
    if (!r->contexts[which]) {
        pthread_mutex_lock(&p->lock);
        ok = settle_constants(p, call, error) && (f->engine || build(p, f, p->open_network, error));
        pthread_mutex_unlock(&p->lock);
        ok = ok && !kiln_context_create(f->engine, &r->contexts[which], error);
    }
    r->context = r->contexts[which];
    return ok ? f : NULL;
}

static bool bind_inputs(const ep_partition *p, const form *f, runner *r, ort_call *call,
                        kiln_error *error) {
    for (size_t read = 0; read < f->count; read++) {
        const ort_value *value;
        kiln_tensor tensor;
        size_t i = f->reads[read];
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

static bool bind_outputs(const ep_partition *p, const form *f, runner *r, ort_call *call,
                         kiln_error *error) {
    for (size_t i = 0; i < p->outputs.count; i++) {
        const char *name = p->outputs.names[i];
        kiln_tensor tensor;
        void *data = NULL;
        if (kiln_context_get_output(r->context, name, &tensor, error)) return false;
        r->is_late[i] = kiln_engine_output_flags(f->engine, i) & KILN_PORT_RANK_VARIES;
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
    const form *f = wait_for_inputs(p, call, &error) ? choose_form(p, r, call, &error) : NULL;
    bool ok = f && bind_inputs(p, f, r, call, &error) && bind_outputs(p, f, r, call, &error) &&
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
                     kiln_network **made, kiln_error *error) {
    if (kiln_network_create(made, error)) return false;
    kiln_network *network = *made;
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

/* The network for a run that replaces no default. */
static bool describe_usual(ep_partition *p, const ort_graph *graph, kiln_network **network,
                           kiln_error *error) {
    ep_settings frozen = *p->settings;
    frozen.freezes_defaults = true;
    if (!describe(p->settings, p, graph, network, error)) return false;
    if (p->settings->freezes_defaults) return true;
    if (!ep_find_defaults(&p->pool, graph, &p->inputs, *network, &p->defaults, error)) return false;
    if (!p->defaults.count) return true;
    p->open_network = *network;
    return describe(&frozen, p, graph, network, error);
}

ep_partition *ep_compile(const ep_settings *settings, const ort_graph *graph, const ort_node *fused,
                         kiln_error *error) {
    host_pool pool = NULL;
    ep_partition *p = host_allocate(&pool, 1, sizeof *p, error);
    if (!p) return NULL;
    *p = (ep_partition){ORT_TABLES,           create_state,        compute, release_state, pool,
                        .settings = settings, .gpu = settings->gpu};
    pthread_mutex_init(&p->lock, NULL);
    kiln_network *network = NULL;
    bool ok = ort_edges_of(&p->pool, fused, ORT_INPUTS, &p->inputs, error) &&
              ort_edges_of(&p->pool, fused, ORT_OUTPUTS, &p->outputs, error) &&
              describe_usual(p, graph, &network, error) &&
              build(p, &p->forms[USUAL], network, error);
    if (settings->freezes_defaults)
        kiln_network_release(network);
    else
        p->usual_network = network;
    if (ok) return p;
    ep_release(p);
    return NULL;
}

void ep_release(ep_partition *partition) {
    if (!partition) return;
    for (runner *r = partition->idle; r; r = r->next) {
        for (int i = 0; i < FORMS; i++) kiln_context_release(r->contexts[i]);
        kiln_fingerprint_release(r->watch.fingerprint);
    }
    for (int i = 0; i < FORMS; i++) kiln_engine_release(partition->forms[i].engine);
    kiln_network_release(partition->usual_network);
    kiln_network_release(partition->open_network);
    if (partition->defaults.owner) ort.release_graph(partition->defaults.owner);
    pthread_mutex_destroy(&partition->lock);
    host_pool pool = partition->pool;
    host_free(&pool);
}
