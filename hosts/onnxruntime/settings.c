/* The provider's options, which ONNX Runtime keeps among the session's. */
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "provider.h"

static const char PREFIX[] = "ep.kilnexecutionprovider.";

/* Those of Kiln's options that mean the same for any part of a model, with their keys. */
static const char *const KEYS[][2] = {{"precision", "precision"},
                                      {"threads", "threads"},
                                      {"optimization_level", "optimization-level"},
                                      {"timing_cache", "timing-cache"}};

/* Sorted by key, so that the plan cache does not depend on the order that they came in. */
static bool add(ep_settings *settings, ep_option option, kiln_error *error) {
    ep_option *added = host_allocate(&settings->pool, 1, sizeof *added, error);
    if (!added) return false;
    ep_option **place = &settings->options;
    while (*place && strcmp((*place)->key, option.key) <= 0) place = &(*place)->next;
    *added = option;
    added->next = *place;
    *place = added;
    return true;
}

static bool add_shapes(ep_settings *settings, char *list, kiln_error *error) {
    for (char *shape; (shape = strsep(&list, ";"));) {
        shape += strspn(shape, " ");
        if (!*shape) continue;
        char *input = host_copy_text(&settings->pool, shape, error);
        if (!input) return false;
        char *equals = strrchr(input, '=');
        if (!equals) return host_fail(error, "shapes: \"%s\" should be INPUT=SHAPE", shape);
        *equals = 0;
        if (!add(settings, (ep_option){"shape", shape, input}, error)) return false;
    }
    return true;
}

static bool set(ep_settings *settings, const char *name, const char *text, kiln_error *error) {
    char *value = host_copy_text(&settings->pool, text, error);
    if (!value) return false;
    if (!strcmp(name, "shapes")) return add_shapes(settings, value, error);
    if (!strcmp(name, "device_id")) return true; /* the host has chosen a device by it */
    if (!strcmp(name, "device")) {
        settings->device = value;
        return true;
    }
    if (!strcmp(name, "freeze_defaults")) {
        settings->freezes_defaults = !strcasecmp(value, "true") || !strcmp(value, "1");
        return settings->freezes_defaults || !strcasecmp(value, "false") || !strcmp(value, "0") ||
               host_fail(error, "freeze_defaults: \"%s\" should be true or false", value);
    }
    if (!strcmp(name, "plan_cache")) {
        settings->plan_cache = *value ? value : NULL;
        return true;
    }
    for (size_t i = 0; i < sizeof KEYS / sizeof *KEYS; i++)
        if (!strcmp(name, KEYS[i][0])) return add(settings, (ep_option){KEYS[i][1], value}, error);
    return host_fail(
        error,
        "Kiln has no option \"%s\"; it has device, device_id, precision, shapes, freeze_defaults, plan_cache, timing_cache, optimization_level and threads",
        name);
}

/* Builds a network with nothing to compute, which needs all that any other does. */
static bool can_build(const ep_settings *settings, kiln_error *error) {
    kiln_config *config = ep_config(settings, NULL, error);
    kiln_network *network = NULL;
    kiln_engine *engine = NULL;
    bool ok = config && !kiln_network_create(&network, error) &&
              !kiln_network_set_input(network, "x", &(kiln_tensor){KILN_FLOAT32, 1}, error) &&
              !kiln_network_mark_output(network, "x", 0, error) &&
              !kiln_build(network, config, &engine, error);
    kiln_engine_release(engine);
    kiln_network_release(network);
    kiln_config_release(config);
    return ok;
}

/* The host asks where tensors should lie before it shows a node, so `auto` is settled now. */
static bool choose_device(ep_settings *settings, kiln_error *error) {
    const char *wanted = settings->device ? settings->device : "auto";
    if (!strcmp(wanted, "cpu")) {
        settings->gpu = -1;
    } else if (!strcmp(wanted, "cuda")) {
        if (settings->gpu < 0)
            return host_fail(error, "device: there is no GPU; `kiln doctor` says why");
    } else if (strcmp(wanted, "auto") != 0) {
        return host_fail(error,
                         "device: \"%s\" should be auto, cpu or cuda; device_id picks among GPUs",
                         wanted);
    } else if (settings->gpu >= 0 &&
               !can_build(&(ep_settings){.logger = settings->logger, .gpu = settings->gpu},
                          error)) {
        char message[sizeof error->message + 32];
        snprintf(message, sizeof message, "Kiln uses the CPU: %s", error->message);
        ort_log(settings->logger, ORT_LOG_WARNING, message);
        settings->gpu = -1;
    }
    return true;
}

bool ep_read_settings(ep_settings *settings, const ort_options *options, kiln_error *error) {
    ort_pairs *pairs;
    const char *const *keys, *const *values;
    size_t count, skip = sizeof PREFIX - 1;
    if (!ort_ok(ort.entries(options, &pairs), error)) return false;
    ort.pairs(pairs, &keys, &values, &count);
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        if (!strncmp(keys[i], PREFIX, skip)) ok = set(settings, keys[i] + skip, values[i], error);
    ort.release_pairs(pairs);
    kiln_config *trial =
        ok && choose_device(settings, error) ? ep_config(settings, NULL, error) : NULL;
    ok = trial != NULL;
    kiln_config_release(trial);
    return ok;
}

/* A partition passes over the shapes of inputs that it lacks, so a wrong name is caught here. */
bool ep_check_shapes(const ep_settings *settings, const ort_graph *graph, kiln_error *error) {
    const ort_node *parent;
    size_t count;
    if (!ort_ok(ort.parent(graph, &parent), error) ||
        !ort_ok(ort.graph_input_count(graph, &count), error))
        return false;
    if (parent) return true;
    host_pool pool = NULL;
    const ort_edge **inputs = host_allocate(&pool, count, sizeof *inputs, error);
    bool ok = inputs && ort_ok(ort.graph_inputs(graph, inputs, count), error);
    for (const ep_option *option = settings->options; ok && option; option = option->next) {
        bool is_known = !option->input;
        for (size_t i = 0; !is_known && i < count; i++) {
            const char *name;
            is_known =
                ort_ok(ort.edge_name(inputs[i], &name), error) && !strcmp(name, option->input);
        }
        ok = is_known || host_fail(error, "shapes: the model has no input \"%s\"", option->input);
    }
    host_free(&pool);
    return ok;
}

bool ep_option_applies(const ep_option *option, const kiln_network *network) {
    if (!option->input || !network) return true;
    const char *name;
    for (size_t i = 0; (name = kiln_network_input(network, i, NULL)); i++)
        if (!strcmp(name, option->input)) return true;
    return false;
}

static void forward(void *logger, kiln_log_level level, const char *message) {
    ort_log(logger,
            level == KILN_LOG_WARNING ? ORT_LOG_WARNING
            : level == KILN_LOG_INFO  ? ORT_LOG_INFO
                                      : ORT_LOG_VERBOSE,
            message);
}

kiln_config *ep_config(const ep_settings *settings, const kiln_network *network,
                       kiln_error *error) {
    kiln_config *config;
    if (kiln_config_create(&config, error)) return NULL;
    kiln_config_set_logger(config, forward, (void *)settings->logger);
    char device[24] = "cpu";
    if (settings->gpu >= 0) snprintf(device, sizeof device, "cuda:%d", settings->gpu);
    bool ok = !kiln_config_set(config, "device", device, error);
    for (const ep_option *option = settings->options; ok && option; option = option->next)
        ok = !ep_option_applies(option, network) ||
             !kiln_config_set(config, option->key, option->value, error);
    if (ok) return config;
    kiln_config_release(config);
    return NULL;
}
