/* The config object, and its callbacks. */
#include "config/config.h"
#include "base/ascii.h"

#include <stdio.h>

static const kiln_config defaults = {
    .float_type = KILN_FLOAT32, .optimization_level = 3, .device_ordinal = -1};

const kiln_config *kiln_config_or_defaults(const kiln_config *config) {
    return config ? config : &defaults;
}

kiln_status kiln_config_create(kiln_config **config, kiln_error *error) {
    KILN_GUARD(error);
    if (!config) kiln_raise(KILN_ERROR_ARGUMENT, "kiln_config_create needs a place for the config");
    *config = NULL;
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    *config = kiln_copy(arena, &defaults, 1, sizeof defaults);
    (*config)->arena = arena;
    kiln_arena_adopt(NULL, arena);
    return kiln_guard_leave();
}

void kiln_config_release(kiln_config *config) {
    if (config) kiln_arena_destroy(config->arena);
}

kiln_status kiln_config_add_input_file(kiln_config *config, const char *path, kiln_error *error) {
    KILN_GUARD(error);
    if (!config || !path)
        kiln_raise(KILN_ERROR_ARGUMENT, "kiln_config_add_input_file needs a config and a path");
    KILN_PUSH(config->arena, &config->input_files, kiln_absolute_path(config->arena, path));
    return kiln_guard_leave();
}

void kiln_config_set_logger(kiln_config *config, kiln_log_fn *log, void *user) {
    if (!config) return;
    config->log = log;
    config->log_user = user;
}

void kiln_config_set_progress(kiln_config *config, kiln_progress_fn *progress, void *user) {
    if (!config) return;
    config->progress = progress;
    config->progress_user = user;
}

static kiln_memory_cache memory_cache(kiln_config *config, const void *data, size_t size,
                                      kiln_keep_fn *keep, void *user) {
    if (!config || (size && !data))
        kiln_raise(KILN_ERROR_ARGUMENT, "the config or its cache is NULL");
    return (kiln_memory_cache){true, {kiln_copy(config->arena, data, size, 1), size}, keep, user};
}

kiln_status kiln_config_set_timing_cache(kiln_config *config, const void *data, size_t size,
                                         kiln_keep_fn *keep, void *user, kiln_error *error) {
    KILN_GUARD(error);
    kiln_memory_cache cache = memory_cache(config, data, size, keep, user);
    config->timing_memory = cache;
    config->timing_cache = "";
    return kiln_guard_leave();
}

kiln_status kiln_config_set_calibration_cache(kiln_config *config, const void *data, size_t size,
                                              kiln_keep_fn *keep, void *user, kiln_error *error) {
    KILN_GUARD(error);
    kiln_memory_cache cache = memory_cache(config, data, size, keep, user);
    config->calibration_memory = cache;
    config->calibration_cache = NULL;
    return kiln_guard_leave();
}

void kiln_config_set_allocator(kiln_config *config, kiln_allocate_fn *allocate,
                               kiln_deallocate_fn *deallocate, void *user) {
    if (config)
        config->allocator = (kiln_allocator){deallocate ? allocate : NULL, deallocate, user};
}

void kiln_log(const kiln_config *config, kiln_log_level level, const char *format, ...) {
    if (!config->log && level != KILN_LOG_WARNING) return;
    char message[sizeof(kiln_error)];
    va_list arguments;
    va_start(arguments, format);
    kiln_print_va(message, sizeof message, format, arguments);
    va_end(arguments);
    if (config->log)
        config->log(config->log_user, level, message);
    else
        fprintf(stderr, "kiln: warning: %s\n", message);
}

void kiln_report_progress(const kiln_config *config, const char *stage, int64_t done,
                          int64_t total) {
    if (config->progress && config->progress(config->progress_user, stage, done, total))
        kiln_raise(KILN_ERROR_CANCELLED, "the build was cancelled");
}
