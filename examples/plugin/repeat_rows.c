/* RepeatRows: a plugin that stacks `times` copies of a tensor along its first axis.
 *
 * On the GPU it only queues copies, so it builds without the CUDA toolkit. A plugin that is
 * compiled by nvcc would launch its kernels on call->stream in the same place. */
#include <kiln/plugin.h>
#include <string.h>

#ifdef _WIN32
#include <windows.h>
#define open_driver() LoadLibraryExW(L"nvcuda.dll", NULL, LOAD_LIBRARY_SEARCH_SYSTEM32)
#define dlsym (void *)GetProcAddress
#define dlclose FreeLibrary
#else
#include <dlfcn.h>
#define open_driver() dlopen("libcuda.so.1", RTLD_NOW)
#endif

typedef struct {
    int64_t times;
    size_t element_bytes;
} fields;

static const char *describe(kiln_plugin_node *node) {
    const kiln_network_layer *layer = node->layer;
    if (layer->input_count != 1 || layer->output_count != 1 || node->inputs[0].rank < 1)
        return "it takes one tensor of rank 1 or more, and gives one";
    kiln_dtype dtype = node->inputs[0].dtype;
    if (dtype != KILN_FLOAT32 && dtype != KILN_FLOAT16)
        return "the input must be float32 or float16";

    fields saved = {.times = 2, .element_bytes = dtype == KILN_FLOAT32 ? 4 : 2};
    for (size_t i = 0; i < layer->attribute_count; i++) {
        const kiln_attribute *attribute = &layer->attributes[i];
        if (!strcmp(attribute->name, "times") && attribute->kind == KILN_ATTRIBUTE_INTS &&
            attribute->count == 1)
            saved.times = *(const int64_t *)attribute->values;
    }
    if (saved.times < 1) return "times must be 1 or more";
    node->save_fields(node, &saved, sizeof saved);

    node->outputs[0] = node->inputs[0];
    node->outputs[0].shape[0] = node->combine(node, KILN_EXTENT_PRODUCT, node->inputs[0].shape[0],
                                              node->constant(node, saved.times));
    return NULL;
}

typedef int copy_fn(void *to, const void *from, size_t size, void *stream);

static const char *repeat(const kiln_plugin_call *call, copy_fn *copy) {
    const fields *saved = call->fields;
    size_t bytes = saved->element_bytes;
    for (int axis = 0; axis < call->inputs[0].rank; axis++)
        bytes *= (size_t)call->inputs[0].shape[axis];
    char *to = call->outputs[0].data;
    for (int64_t i = 0; i < saved->times && bytes; i++, to += bytes)
        if (copy(to, call->inputs[0].data, bytes, call->stream)) return "a copy failed";
    return NULL;
}

static int copy_on_host(void *to, const void *from, size_t size, void *stream) {
    (void)stream;
    memcpy(to, from, size);
    return 0;
}

static const char *run_cpu(const kiln_plugin_call *call) { return repeat(call, copy_on_host); }

static const char *run_cuda(const kiln_plugin_call *call) {
    return repeat(call, (copy_fn *)dlsym(call->state, "cuMemcpyAsync"));
}

/* The state is the driver, which a machine without a GPU lacks and does not need. */
static const char *create(const void *saved, size_t size, void **state) {
    (void)saved;
    if (size != sizeof(fields)) return "the plan was built with another version of this plugin";
    *state = open_driver();
    return NULL;
}

static void destroy(void *state) {
    if (state) dlclose(state);
}

const kiln_plugin *kiln_plugin_at(size_t index) {
    static const kiln_plugin plugin = {.struct_size = sizeof plugin,
                                       .name = "RepeatRows",
                                       .describe = describe,
                                       .run_cpu = run_cpu,
                                       .run_cuda = run_cuda,
                                       .create = create,
                                       .destroy = destroy};
    return index == 0 ? &plugin : NULL;
}
