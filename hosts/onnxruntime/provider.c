/* What ONNX Runtime loads: a factory, which makes one provider for each session. Both begin with a
 * table in the host's order, in which NULL asks for its default. */
#include <stdio.h>
#include <stdlib.h>

#include "provider.h"

static const char NAME[] = "KilnExecutionProvider";

static ort_memory *host_memory;

typedef struct provider provider;
struct provider {
    uint32_t version;
    const char *(*name)(const void *);
    ort_status *(*claim)(provider *, const ort_graph *, ort_claims *);
    ort_status *(*compile)(provider *, const ort_graph **, const ort_node **, size_t,
                           ep_partition **, ort_node **);
    void (*release_partitions)(provider *, ep_partition **, size_t);
    void *defaults[18];
    ort_status *(*place)(const provider *, const ort_place **);
    void *release_captured_graph;

    ep_settings settings;
    kiln_error mistake; /* the host only logs an error in claiming, so this fails the compiling */
};

typedef struct factory factory;
struct factory {
    uint32_t version;
    const char *(*name)(const void *);
    const char *(*vendor)(const factory *);
    ort_status *(*devices)(factory *, const ort_hardware *const *, size_t, ort_device **, size_t,
                           size_t *);
    ort_status *(*create)(factory *, const ort_hardware *const *, const ort_pairs *const *, size_t,
                          const ort_options *, const ort_logger *, provider **);
    void (*release)(factory *, provider *);
    uint32_t (*vendor_id)(const factory *);
    const char *(*release_name)(const factory *);
    void *validate_compiled_model;
    ort_status *(*create_allocator)(factory *, const ort_memory *, const ort_pairs *,
                                    ep_allocator **);
    void (*release_allocator)(factory *, ep_allocator *);
    ort_status *(*create_transfer)(factory *, ep_transfer **);
    bool (*has_streams)(const factory *);
    void *defaults[5];
};

KILN_API ort_status *CreateEpFactories(const char *registered_as, const ort_base *base,
                                       const ort_logger *logger, factory **factories,
                                       size_t capacity, size_t *count);
KILN_API ort_status *ReleaseEpFactory(factory *self);

static const char *name(const void *self) { return (void)self, NAME; }
static const char *vendor(const factory *self) { return (void)self, "TensorKiln"; }
static uint32_t vendor_id(const factory *self) { return (void)self, 0; }
static const char *release_name(const factory *self) { return (void)self, kiln_version(); }
static bool has_streams(const factory *self) { return (void)self, false; }

static ort_status *create_allocator(factory *self, const ort_memory *memory,
                                    const ort_pairs *options, ep_allocator **allocator) {
    (void)self, (void)options;
    *allocator = ep_allocator_of(memory);
    return NULL;
}

static void release_allocator(factory *self, ep_allocator *allocator) {
    (void)self;
    ep_trim(allocator);
}

static ort_status *create_transfer(factory *self, ep_transfer **transfer) {
    (void)self;
    *transfer = host_gpu_count() ? ep_copier() : NULL;
    return NULL;
}

/* Where the host is to put a partition's inputs and outputs. */
static ort_status *place(const provider *self, const ort_place **result) {
    const ort_memory *memory = host_memory;
    ort_status *status = self->settings.gpu < 0 ? NULL : ep_gpu_memory(self->settings.gpu, &memory);
    if (!status) *result = ort.memory_place(memory);
    return status;
}

static ort_status *claim(provider *self, const ort_graph *graph, ort_claims *claims) {
    kiln_error error;
    if (!ep_check_shapes(&self->settings, graph, &error)) self->mistake = error;
    return ep_claim(&self->settings, graph, claims, &error) ? NULL : ort_status_of(&error);
}

static void release_partitions(provider *self, ep_partition **partitions, size_t count) {
    (void)self;
    for (size_t i = 0; i < count; i++) {
        ep_release(partitions[i]);
        partitions[i] = NULL;
    }
}

static ort_status *compile(provider *self, const ort_graph **graphs, const ort_node **fused,
                           size_t count, ep_partition **partitions, ort_node **context_nodes) {
    (void)context_nodes;
    if (self->mistake.code) return ort_status_of(&self->mistake);
    for (size_t i = 0; i < count; i++) {
        kiln_error error;
        partitions[i] = ep_compile(&self->settings, graphs[i], fused[i], &error);
        if (partitions[i]) continue;
        release_partitions(self, partitions, i);
        return ort_status_of(&error);
    }
    return NULL;
}

/* The host's own list of cards can be empty in a container, and is not in CUDA's order. */
static ort_status *offer_gpu(factory *self, int gpu, ort_device **offered) {
    static ort_hardware *cards[HOST_MOST_GPUS];
    char number[16];
    snprintf(number, sizeof number, "%d", gpu);
    ort_pairs *pairs;
    ort.new_pairs(&pairs);
    ort.add_pair(pairs, "device_id", number);
    const ort_memory *memory = NULL;
    ort_status *status = ep_gpu_memory(gpu, &memory);
    if (!status && !cards[gpu])
        status = ort.new_hardware(ORT_DEVICE_GPU, ORT_NVIDIA, (uint32_t)gpu, "NVIDIA", NULL,
                                  &cards[gpu]);
    if (!status) status = ort.new_device(self, cards[gpu], pairs, NULL, offered);
    ort.release_pairs(pairs);
    return status ? status : ort.add_memory(*offered, memory);
}

/* The GPUs come first, since a session that only names the provider gets the first device. */
static ort_status *devices(factory *self, const ort_hardware *const *hardware,
                           size_t hardware_count, ort_device **offered, size_t capacity,
                           size_t *count) {
    for (*count = 0; *count < capacity && *count < (size_t)host_gpu_count(); ++*count) {
        ort_status *status = offer_gpu(self, (int)*count, &offered[*count]);
        if (status) return status;
    }
    for (size_t i = 0; *count < capacity && i < hardware_count; i++) {
        if (ort.hardware_kind(hardware[i]) != ORT_DEVICE_CPU) continue;
        ort_status *status = ort.new_device(self, hardware[i], NULL, NULL, &offered[*count]);
        *count += !status;
        return status;
    }
    return NULL;
}

static void release(factory *self, provider *made) {
    (void)self;
    host_pool pool = made ? made->settings.pool : NULL;
    host_free(&pool);
}

static ort_status *create(factory *self, const ort_hardware *const *hardware,
                          const ort_pairs *const *metadata, size_t count,
                          const ort_options *options, const ort_logger *logger, provider **result) {
    (void)hardware;
    const char *card = count && metadata[0] ? ort.value_of(metadata[0], "device_id") : NULL;
    int gpu = card ? (int)strtol(card, NULL, 10) : -1;
    kiln_error error;
    host_pool pool = NULL;
    provider *made = host_allocate(&pool, 1, sizeof *made, &error);
    if (!made) return ort_status_of(&error);
    *made = (provider){ORT_VERSION,
                       name,
                       claim,
                       compile,
                       release_partitions,
                       .place = place,
                       .settings = {pool, logger, .gpu = gpu}};
    if (!ep_read_settings(&made->settings, options, &error)) {
        release(self, made);
        return ort_status_of(&error);
    }
    *result = made;
    return NULL;
}

ort_status *CreateEpFactories(const char *registered_as, const ort_base *base,
                              const ort_logger *logger, factory **factories, size_t capacity,
                              size_t *count) {
    (void)registered_as, (void)logger;
    static factory only = {ORT_TABLES,
                           name,
                           vendor,
                           devices,
                           create,
                           release,
                           vendor_id,
                           release_name,
                           .create_allocator = create_allocator,
                           .release_allocator = release_allocator,
                           .create_transfer = create_transfer,
                           .has_streams = has_streams};
    ort_status *status = ort_bind(base);
    if (!status && !host_memory)
        status = ort.new_memory("Cpu", ORT_DEVICE_CPU, 0, 0, 0, 0, 0, &host_memory);
    *count = !status && capacity;
    if (*count) factories[0] = &only;
    return status;
}

ort_status *ReleaseEpFactory(factory *self) { return (void)self, NULL; }
