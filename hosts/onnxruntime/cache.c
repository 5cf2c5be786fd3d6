/* The plan cache. A plan is named by a digest of all that it was built from, weights included. */
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "provider.h"

typedef unsigned __int128 digest; /* FNV-1a */

static void mix(digest *d, const void *data, size_t size) {
    digest value = *d;
    for (size_t i = 0; i < size; i++)
        value = (value ^ ((const uint8_t *)data)[i]) * (((digest)1 << 88) + 0x13b);
    *d = value;
}

static void mix_number(digest *d, int64_t number) { mix(d, &number, sizeof number); }

static void mix_text(digest *d, const char *text) {
    mix(d, text ? text : "", text ? strlen(text) + 1 : 1);
}

static void mix_texts(digest *d, const char *const *texts, size_t count) {
    mix_number(d, (int64_t)count);
    for (size_t i = 0; i < count; i++) mix_text(d, texts[i]);
}

static void mix_tensor(digest *d, const kiln_tensor *tensor) {
    mix_number(d, tensor->dtype);
    mix_number(d, tensor->rank);
    for (int axis = 0; axis < tensor->rank; axis++) mix_number(d, tensor->shape[axis]);
    if (tensor->data) mix(d, tensor->data, host_bytes(tensor));
}

static void mix_layer(digest *d, const kiln_network_layer *layer) {
    mix_text(d, layer->name);
    mix_text(d, layer->type);
    mix_text(d, layer->domain);
    mix_number(d, layer->opset);
    mix_texts(d, layer->inputs, layer->input_count);
    mix_texts(d, layer->outputs, layer->output_count);
    for (size_t i = 0; i < layer->attribute_count; i++) {
        const kiln_attribute *a = &layer->attributes[i];
        mix_text(d, a->name);
        mix_number(d, a->kind);
        mix_number(d, (int64_t)a->count);
        switch (a->kind) {
        case KILN_ATTRIBUTE_INTS: mix(d, a->values, a->count * sizeof(int64_t)); break;
        case KILN_ATTRIBUTE_FLOATS: mix(d, a->values, a->count * sizeof(float)); break;
        case KILN_ATTRIBUTE_STRINGS: mix_texts(d, a->values, a->count); break;
        case KILN_ATTRIBUTE_TENSOR: mix_tensor(d, a->values); break;
        default: mix(d, a->values, a->count);
        }
    }
}

static digest digest_of(const ep_settings *settings, const kiln_network *network) {
    digest d = (digest)0x6c62272e07bb0142 << 64 | 0x62b821756295c58d;
    mix_text(&d, kiln_version());
    mix_number(&d, settings->gpu);
    for (const ep_option *option = settings->options; option; option = option->next) {
        if (!ep_option_applies(option, network)) continue;
        mix_text(&d, option->key);
        mix_text(&d, option->value);
    }
    const char *name;
    kiln_tensor tensor;
    for (size_t i = 0; (name = kiln_network_input(network, i, &tensor)); i++) {
        mix_text(&d, name);
        mix_tensor(&d, &tensor);
    }
    for (size_t i = 0; (name = kiln_network_constant(network, i, &tensor)); i++) {
        mix_text(&d, name);
        mix_tensor(&d, &tensor);
    }
    const kiln_network_layer *layer;
    for (size_t i = 0; (layer = kiln_network_layer_at(network, i)); i++) mix_layer(&d, layer);
    for (size_t i = 0; (name = kiln_network_output(network, i)); i++) mix_text(&d, name);
    return d;
}

/* The engine works without its plan, so failing to keep one is only a warning. */
static void keep(const ep_settings *settings, const kiln_engine *engine, char *path) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        mkdir(path, 0777);
        *slash = '/';
    }
    kiln_error error;
    if (kiln_engine_save(engine, path, &error))
        ort_log(settings->logger, ORT_LOG_WARNING, error.message);
}

kiln_engine *ep_engine(const ep_settings *settings, const kiln_network *network,
                       kiln_error *error) {
    char path[PATH_MAX] = "";
    if (settings->plan_cache) {
        digest d = digest_of(settings, network);
        if (snprintf(path, sizeof path, "%s/%016" PRIx64 "%016" PRIx64 ".plan",
                     settings->plan_cache, (uint64_t)(d >> 64), (uint64_t)d) >= PATH_MAX) {
            host_fail(error, "plan_cache: the path is too long");
            return NULL;
        }
    }
    kiln_config *config = ep_config(settings, network, error);
    if (!config) return NULL;
    kiln_engine *engine = NULL;
    bool is_cached = *path && !kiln_engine_load(path, config, &engine, error);
    if (!is_cached && !kiln_build(network, config, &engine, error) && *path)
        keep(settings, engine, path);
    kiln_config_release(config);
    return engine;
}
