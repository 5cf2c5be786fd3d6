/* A tensor's type and shape, found by lowering the network and keeping only those. */
#include "lower/lowering.h"

static void note_signature(void *user, const char *name, const kiln_value *value) {
    kiln_map *inferred = user;
    kiln_tensor signature = {value->dtype, value->shape.rank};
    for (int axis = 0; axis < signature.rank; axis++) {
        kiln_dim size = value->shape.dim[axis];
        signature.shape[axis] = kiln_dim_is_constant(size) ? kiln_dim_usual(size) : -1;
    }
    kiln_map_put(inferred, name, kiln_copy(inferred->arena, &signature, 1, sizeof signature));
}

/* Lowers what the tensor needs, or with NULL every layer. */
static kiln_status lower_for(kiln_network *network, const char *name, kiln_error *error) {
    KILN_GUARD(error);
    kiln_network *view = kiln_network_new(kiln_scratch());
    view->body = (kiln_block){.inputs = network->body.inputs,
                              .weights = network->body.weights,
                              .layers = network->body.layers};
    view->functions = network->functions;
    if (name) KILN_PUSH(view->arena, &view->body.outputs, (kiln_declaration){name});
    KILN_EACH (layer, &view->body.layers) {
        if (!name && layer->output_count && *layer->outputs[0])
            KILN_PUSH(view->arena, &view->body.outputs, (kiln_declaration){layer->outputs[0]});
    }
    kiln_lowering lowering = {.network = view,
                              .config = kiln_config_or_defaults(NULL),
                              .watch = note_signature,
                              .watch_user = &network->inferred};
    kiln_run_lowering(kiln_arena_create(view->arena), &lowering);
    return kiln_guard_leave();
}

kiln_status kiln_network_infer(kiln_network *network, const char *name, kiln_tensor *signature,
                               kiln_error *error) {
    KILN_GUARD(error);
    if (!network || (name && !signature))
        kiln_raise(KILN_ERROR_ARGUMENT, "kiln_network_infer was given NULL");
    if (!name) {
        kiln_lower(kiln_scratch(), network, kiln_config_or_defaults(NULL));
        return kiln_guard_leave();
    }
    if (!network->inferred.arena) {
        network->inferred.arena = kiln_arena_create(network->arena);
        lower_for(network, NULL,
                  NULL); /* a fault in a layer that this tensor does not need is no matter */
    }
    kiln_error cause;
    if (!kiln_map_get(&network->inferred, name) && lower_for(network, name, &cause))
        kiln_raise(cause.code, "%s", cause.message);
    const kiln_tensor *found = kiln_map_get(&network->inferred, name);
    KILN_ASSERT(found);
    *signature = *found;
    return kiln_guard_leave();
}
