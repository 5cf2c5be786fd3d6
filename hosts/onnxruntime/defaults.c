/* Old exporters list every weight as an input with a default. They are built in all the same, but
 * the host does not say when a run replaces one, so each run looks at their addresses, and
 * at the bytes of those that are not in the host's own memory for them. */
#include <string.h>

#include "provider.h"

static size_t constant_bytes(const kiln_network *network) {
    size_t total = 0;
    kiln_tensor tensor;
    for (size_t i = 0; kiln_network_constant(network, i, &tensor); i++)
        total += host_bytes(&tensor);
    return total;
}

/* A fused node's own edges have no values, but those of the same names in its graph do. */
static const ort_edge **edges_inside(host_pool *pool, const ort_graph *graph,
                                     const ort_edges *inputs, kiln_error *error) {
    size_t count;
    if (!ort_ok(ort.graph_input_count(graph, &count), error)) return NULL;
    const ort_edge **all = host_allocate(pool, count, sizeof *all, error);
    const ort_edge **edges = host_allocate(pool, inputs->count, sizeof *edges, error);
    if (!all || !edges || !ort_ok(ort.graph_inputs(graph, all, count), error)) return NULL;
    for (size_t i = 0; i < count; i++) {
        const char *name;
        if (!ort_ok(ort.edge_name(all[i], &name), error)) return NULL;
        for (size_t place = 0; place < inputs->count; place++)
            if (!strcmp(name, inputs->names[place])) edges[place] = all[i];
    }
    return edges;
}

static bool list_defaults(host_pool *pool, const ort_graph *graph, const ort_edges *inputs,
                          const kiln_network *network, ep_defaults *defaults, kiln_error *error) {
    const ort_edge **edges = edges_inside(pool, graph, inputs, error);
    ep_defaults found = {.places = host_allocate(pool, inputs->count, sizeof(size_t), error),
                         .sizes = host_allocate(pool, inputs->count, sizeof(size_t), error),
                         .values = host_allocate(pool, inputs->count, sizeof(void *), error)};
    if (!edges || !found.places || !found.sizes || !found.values) return false;
    for (size_t i = 0; i < inputs->count; i++) {
        const ort_value *value = NULL;
        kiln_tensor signature, tensor;
        if (ep_find_constant(network, inputs->names[i], &tensor)) continue;
        if (!edges[i]) return true;
        if (!ort_ok(ort.constant(edges[i], &value), error)) return false;
        if (!value) continue;
        if (!ort_signature(edges[i], &signature, error) || !ort_tensor(value, &tensor, error))
            return false;
        /* The host holds a run's value to a fixed shape, but the bytes cannot show another. */
        if (signature.rank < 0 || host_bytes(&signature) == SIZE_MAX) return true;
        found.places[found.count] = i;
        found.values[found.count] = tensor.data;
        found.sizes[found.count++] = host_bytes(&tensor);
    }
    *defaults = found;
    return true;
}

bool ep_find_defaults(host_pool *pool, const ort_graph *graph, const ort_edges *inputs,
                      const kiln_network *network, ep_defaults *defaults, kiln_error *error) {
    ep_defaults found = {0};
    if (!list_defaults(pool, graph, inputs, network, &found, error)) return false;
    size_t total = 0, count;
    for (size_t i = 0; i < found.count; i++) total += found.sizes[i];
    /* The network is kept for a run that replaces one, and must not cost more than they do. */
    if (total <= constant_bytes(network)) return true;
    const ort_node **nodes = ort_nodes_of(pool, graph, &count, error);
    ort_graph *view;
    if (!nodes || !ort_ok(ort.view(graph, nodes, count, &view), error)) return false;
    bool ok = list_defaults(pool, view, inputs, network, defaults, error);
    defaults->owner = view;
    return ok;
}

static bool compare(int gpu, const void *given, const void *usual, size_t size, bool *is_same,
                    kiln_error *error) {
    if (!size) return true;
    host_pool pool = NULL;
    const void *bytes = ep_on_host(&pool, gpu, given, size, error);
    *is_same = bytes && !memcmp(bytes, usual, size);
    host_free(&pool);
    return bytes != NULL;
}

static bool hash(const ep_watch *watch, uint64_t *value, kiln_error *error) {
    return !kiln_fingerprint_start(watch->fingerprint, NULL, error) &&
           !kiln_fingerprint_finish(watch->fingerprint, value, error);
}

static bool begin_watch(const ep_settings *settings, const ep_defaults *defaults, ep_watch *watch,
                        kiln_error *error) {
    kiln_config *config = ep_config(settings, NULL, error);
    bool ok = config &&
              !kiln_fingerprint_create(config, watch->addresses, watch->sizes, defaults->count,
                                       &watch->fingerprint, error) &&
              hash(watch, &watch->value, error);
    kiln_config_release(config);
    return ok;
}

bool ep_has_defaults(const ep_settings *settings, const ep_defaults *defaults, ep_watch *watch,
                     ort_call *call, bool *has_them, kiln_error *error) {
    bool is_known = watch->is_sound;
    watch->is_sound = false;
    for (size_t i = 0; i < defaults->count; i++) {
        const ort_value *value;
        const void *data;
        if (!ort_ok(ort.call_input(call, defaults->places[i], &value), error) ||
            !ort_ok(ort.data(value, &data), error))
            return false;
        is_known &= data == watch->addresses[i];
        watch->addresses[i] = data;
        watch->sizes[i] = data == defaults->values[i] ? 0 : defaults->sizes[i];
    }
    uint64_t now = 0;
    if (is_known && !hash(watch, &now, error)) return false;
    *has_them = true;
    if (!is_known || now != watch->value) {
        kiln_fingerprint_release(watch->fingerprint);
        watch->fingerprint = NULL;
        for (size_t i = 0; *has_them && i < defaults->count; i++)
            if (!compare(settings->gpu, watch->addresses[i], defaults->values[i], watch->sizes[i],
                         has_them, error))
                return false;
        if (*has_them && !begin_watch(settings, defaults, watch, error)) return false;
    }
    watch->is_sound = *has_them;
    return true;
}
