/* A model's file and options, and its engine on each device. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "backend.h"

static json copy_message(host_pool *pool, triton_message *message, kiln_error *error) {
    const char *text;
    size_t size;
    if (!triton_ok(TRITONSERVER_MessageSerializeToJson(message, &text, &size), error)) return NULL;
    char *copy = host_allocate(pool, size + 1, 1, error);
    return copy ? memcpy(copy, text, size) : NULL;
}

static bool read_configs(tb_model *model, kiln_error *error) {
    triton_backend *backend;
    triton_message *config, *settings;
    if (!triton_ok(TRITONBACKEND_ModelBackend(model->handle, &backend), error) ||
        !triton_ok(TRITONBACKEND_BackendConfig(backend, &settings), error) ||
        !triton_ok(TRITONBACKEND_ModelConfig(model->handle, TRITON_CONFIG_VERSION, &config), error))
        return false;
    model->config = copy_message(&model->pool, config, error);
    triton_log_failure(TRITONSERVER_MessageDelete(config));
    json all = model->config ? copy_message(&model->pool, settings, error) : NULL;
    model->settings = json_member(all, "cmdline");
    return all != NULL;
}

static bool find_file(tb_model *model, kiln_error *error) {
    const char *folder,
        *given =
            json_text(&model->pool, json_member(model->config, "default_model_filename"), error);
    uint64_t version;
    int kind;
    if (!given || !triton_ok(TRITONBACKEND_ModelRepository(model->handle, &kind, &folder), error) ||
        !triton_ok(TRITONBACKEND_ModelVersion(model->handle, &version), error))
        return false;
    size_t size = strlen(folder) + strlen(given) + 64;
    char *path = host_allocate(&model->pool, size, 1, error);
    if (!path) return false;
    model->path = path;
    const char *names[] = {*given ? given : "model.plan", *given ? NULL : "model.onnx", NULL};
    for (const char **name = names; *name; name++) {
        struct stat facts;
        snprintf(path, size, "%s/%" PRIu64 "/%s", folder, version, *name);
        if (!stat(path, &facts)) return true;
    }
    return host_fail(error, "%s/%" PRIu64 " has no %s", folder, version,
                     *given ? given : "model.plan or model.onnx");
}

static void forward(void *user, kiln_log_level level, const char *message) {
    (void)user;
    triton_log(level == KILN_LOG_WARNING ? TRITON_LOG_WARNING : TRITON_LOG_VERBOSE, message);
}

/* A parameter has one value, so those of a repeatable option are parted by semicolons. */
static bool set_each(kiln_config *config, const char *key, char *list, kiln_error *error) {
    for (char *value; (value = strsep(&list, ";"));) {
        value += strspn(value, " ");
        if (*value && kiln_config_set(config, key, value, error)) return false;
    }
    return true;
}

static bool set_parameter(kiln_config *config, host_pool *pool, json name, kiln_error *error) {
    char *key = json_text(pool, name, error);
    char *value = json_text(pool, json_member(json_value_of(name), "string_value"), error);
    if (!key || !value) return false;
    if (!strcmp(key, "device"))
        return host_fail(error, "the parameter \"device\" is not taken: use an instance_group");
    const kiln_option *option;
    for (size_t i = 0; (option = kiln_option_at(i)); i++)
        if (!strcmp(option->key, key))
            return option->repeatable ? set_each(config, key, value, error)
                                      : !kiln_config_set(config, key, value, error);
    /* Not an error, since configurations also hold parameters for clients and for TensorRT. */
    char message[320];
    snprintf(message, sizeof message,
             "Kiln ignores the parameter \"%.200s\": it is no flag of `kiln build`", key);
    triton_log(TRITON_LOG_WARNING, message);
    return true;
}

static bool set_options(tb_model *model, kiln_config *config, int gpu, kiln_error *error) {
    char device[24] = "cpu";
    if (gpu >= 0) snprintf(device, sizeof device, "cuda:%d", gpu);
    kiln_config_set_logger(config, forward, NULL);
    char *plugins = json_text(&model->pool, json_member(model->settings, "plugins"), error);
    if (!plugins || !set_each(config, "plugin", plugins, error)) return false;
    JSON_EACH (name, json_member(model->config, "parameters"))
        if (!set_parameter(config, &model->pool, name, error)) return false;
    return !kiln_config_set(config, "device", device, error);
}

kiln_engine *tb_engine(tb_model *model, int gpu, kiln_error *error) {
    if (gpu >= HOST_MOST_GPUS) return host_fail(error, "there is no cuda:%d", gpu), NULL;
    kiln_engine **engine = &model->engines[1 + gpu];
    if (*engine) return *engine;
    kiln_config *config = NULL;
    kiln_network *network = NULL;
    if (!kiln_config_create(&config, error) && set_options(model, config, gpu, error)) {
        if (kiln_is_plan(model->path))
            kiln_engine_load(model->path, config, engine, error);
        else if (!kiln_network_read(model->path, NULL, &network, error))
            kiln_build(network, config, engine, error);
    }
    kiln_network_release(network);
    kiln_config_release(config);
    return *engine;
}

bool tb_open_model(tb_model *model, kiln_error *error) {
    if (!read_configs(model, error) || !find_file(model, error)) return false;
    /* The server has settled the instances' devices, so this engine is the first one's. */
    json group = json_first(json_member(model->config, "instance_group"));
    json gpu = json_first(json_member(group, "gpus"));
    kiln_engine *engine = tb_engine(model, gpu ? (int)json_integer(gpu) : -1, error);
    return engine && tb_configure(model, engine, error);
}

void tb_close_model(tb_model *model) {
    for (int i = 0; i <= HOST_MOST_GPUS; i++) kiln_engine_release(model->engines[i]);
    host_pool pool = model->pool;
    host_free(&pool);
}
