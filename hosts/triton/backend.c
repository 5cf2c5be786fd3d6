/* What Triton calls as it loads, runs and unloads models and their instances. */
#include "backend.h"

#include <stdlib.h>

triton_error *TRITONBACKEND_Initialize(triton_backend *backend) {
    (void)backend;
    uint32_t major, minor;
    triton_error *failure = TRITONBACKEND_ApiVersion(&major, &minor);
    if (failure || (major == TRITON_MAJOR && minor >= TRITON_MINOR)) return failure;
    kiln_error error;
    host_fail(
        &error,
        "this Triton has version %u.%u of the back-end API, and Kiln needs %d.%d: docker pull nvcr.io/nvidia/tritonserver:24.10-py3, or a later one",
        major, minor, TRITON_MAJOR, TRITON_MINOR);
    return triton_error_of(&error);
}

triton_error *TRITONBACKEND_ModelInitialize(triton_model *handle) {
    kiln_error error;
    host_pool pool = NULL;
    tb_model *model = host_allocate(&pool, 1, sizeof *model, &error);
    if (!model) return triton_error_of(&error);
    *model = (tb_model){pool, handle};
    if (tb_open_model(model, &error) &&
        triton_ok(TRITONBACKEND_ModelSetState(handle, model), &error))
        return NULL;
    tb_close_model(model);
    return triton_error_of(&error);
}

/* The server also finalises what failed to initialise, and that has no state. */
triton_error *TRITONBACKEND_ModelFinalize(triton_model *handle) {
    void *model = NULL;
    triton_error *failure = TRITONBACKEND_ModelState(handle, &model);
    if (model) tb_close_model(model);
    return failure;
}

static void close_instance(tb_instance *instance) {
    kiln_context_release(instance->context);
    for (size_t i = 0; instance->staging && i < instance->model->inputs.count; i++) {
        free(instance->staging[2 * i].data);
        host_gpu_free(instance->gpu, instance->staging[2 * i + 1].data);
    }
    free(instance->staging);
    free(instance);
}

static bool open_instance(tb_instance *instance, kiln_error *error) {
    triton_model *owner;
    void *model;
    int kind;
    int32_t device;
    if (!triton_ok(TRITONBACKEND_ModelInstanceModel(instance->handle, &owner), error) ||
        !triton_ok(TRITONBACKEND_ModelState(owner, &model), error) ||
        !triton_ok(TRITONBACKEND_ModelInstanceKind(instance->handle, &kind), error) ||
        !triton_ok(TRITONBACKEND_ModelInstanceDeviceId(instance->handle, &device), error))
        return false;
    if (kind != TRITON_KIND_CPU && kind != TRITON_KIND_GPU)
        return host_fail(error, "an instance_group's kind must be KIND_GPU or KIND_CPU");
    instance->model = model;
    instance->gpu = kind == TRITON_KIND_GPU ? device : -1;
    instance->staging = calloc(2 * instance->model->inputs.count + 1, sizeof *instance->staging);
    if (!instance->staging) return host_out_of_memory(error);
    kiln_engine *engine = tb_engine(model, instance->gpu, error);
    return engine && !kiln_context_create(engine, &instance->context, error) &&
           triton_ok(TRITONBACKEND_ModelInstanceSetState(instance->handle, instance), error);
}

triton_error *TRITONBACKEND_ModelInstanceInitialize(triton_instance *handle) {
    kiln_error error;
    tb_instance *instance = calloc(1, sizeof *instance);
    if (!instance) return host_out_of_memory(&error), triton_error_of(&error);
    instance->handle = handle;
    if (open_instance(instance, &error)) return NULL;
    close_instance(instance);
    return triton_error_of(&error);
}

triton_error *TRITONBACKEND_ModelInstanceFinalize(triton_instance *handle) {
    void *instance = NULL;
    triton_error *failure = TRITONBACKEND_ModelInstanceState(handle, &instance);
    if (instance) close_instance(instance);
    return failure;
}

triton_error *TRITONBACKEND_ModelInstanceExecute(triton_instance *handle, triton_request **requests,
                                                 uint32_t count) {
    void *instance;
    triton_error *failure = TRITONBACKEND_ModelInstanceState(handle, &instance);
    if (!failure) tb_execute(instance, requests, count);
    return failure;
}
