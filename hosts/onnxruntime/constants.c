/* A session may hold other values than the model's for its constants, as after AddInitializer. The
 * host shows a build only the model's, and a run the session's. */
#include <string.h>

#include "provider.h"

const void *ep_on_host(host_pool *pool, int gpu, const void *data, size_t size, kiln_error *error) {
    if (gpu < 0) return data;
    void *copy = host_allocate(pool, size, 1, error);
    bool ok =
        copy && host_gpu_copy(gpu, copy, data, size, error) && host_gpu_wait(gpu, NULL, error);
    return ok ? copy : NULL;
}

bool ep_find_constant(const kiln_network *network, const char *name, kiln_tensor *tensor) {
    const char *each;
    for (size_t i = 0; (each = kiln_network_constant(network, i, tensor)); i++)
        if (!strcmp(each, name)) return true;
    return false;
}

static bool are_equal(const kiln_tensor *a, const kiln_tensor *b) {
    return a->dtype == b->dtype && a->rank == b->rank &&
           !memcmp(a->shape, b->shape, (size_t)a->rank * sizeof *a->shape) &&
           !memcmp(a->data, b->data, host_bytes(a));
}

bool ep_take_constants(int gpu, const ort_edges *inputs, ort_call *call, kiln_network *usual,
                       kiln_network *open, bool *differ, kiln_error *error) {
    bool ok = true;
    for (size_t i = 0; ok && i < inputs->count; i++) {
        const char *name = inputs->names[i];
        const ort_value *value;
        kiln_tensor built, given;
        if (!ep_find_constant(open ? open : usual, name, &built)) continue;
        if (!ort_ok(ort.call_input(call, i, &value), error) || !ort_tensor(value, &given, error))
            return false;
        if (!host_bytes(&given)) continue;
        host_pool pool = NULL;
        given.data = (void *)ep_on_host(&pool, gpu, given.data, host_bytes(&given), error);
        given.memory = KILN_MEMORY_HOST;
        ok = given.data != NULL;
        if (ok && !are_equal(&given, &built)) {
            *differ = true;
            ok = !kiln_network_set_constant(usual, name, &given, error) &&
                 !(open && kiln_network_set_constant(open, name, &given, error));
        }
        host_free(&pool);
    }
    return ok;
}
