/* Options for building and loading. One table of them feeds C, the command and Python. */
#ifndef KILN_CONFIG_H
#define KILN_CONFIG_H

#include "kiln/types.h"

typedef struct kiln_config kiln_config;

KILN_API kiln_status kiln_config_create(kiln_config **config, kiln_error *error);
KILN_API void kiln_config_release(kiln_config *config);

/* Sets an option as the command's flag of that name would: ("precision", "fp16"),
 * ("shape", "x=1x3x224x224"). A repeatable option adds a value with each call. */
KILN_API kiln_status kiln_config_set(kiln_config *config, const char *key, const char *value,
                                     kiln_error *error);

/* Names a file that the build's data come from, such as a sample, so that the engine is never saved
 * over it. Models, plugins and caches are known already. */
KILN_API kiln_status kiln_config_add_input_file(kiln_config *config, const char *path,
                                                kiln_error *error);

typedef struct {
    const char *key;
    const char *value_hint; /* such as "NAME=SHAPE"; NULL for a switch, set by "true" or "false" */
    const char *help;
    int32_t repeatable;
} kiln_option;

/* Row `index` of the table of options, or NULL past its end. */
KILN_API const kiln_option *kiln_option_at(size_t index);

typedef int32_t kiln_log_level;
enum { KILN_LOG_WARNING = 1, KILN_LOG_INFO = 2, KILN_LOG_VERBOSE = 3 };
typedef void kiln_log_fn(void *user, kiln_log_level level, const char *message);

/* Receives the messages of a build or load. With no logger, warnings go to standard error. */
KILN_API void kiln_config_set_logger(kiln_config *config, kiln_log_fn *log, void *user);

/* Called on the building thread as a stage advances. Returning non-zero cancels the build. */
typedef int32_t kiln_progress_fn(void *user, const char *stage, int64_t done, int64_t total);
KILN_API void kiln_config_set_progress(kiln_config *config, kiln_progress_fn *progress, void *user);

/* Caches in memory, in place of the options timing-cache and calibration-cache. The content is
 * copied, and may be empty. `keep`, which may be NULL, receives the whole cache whenever a build
 * has added to it; that data lasts until it returns. */
typedef void kiln_keep_fn(void *user, const void *data, size_t size);
KILN_API kiln_status kiln_config_set_timing_cache(kiln_config *config, const void *data,
                                                  size_t size, kiln_keep_fn *keep, void *user,
                                                  kiln_error *error);
KILN_API kiln_status kiln_config_set_calibration_cache(kiln_config *config, const void *data,
                                                       size_t size, kiln_keep_fn *keep, void *user,
                                                       kiln_error *error);

/* Where a build, its engine and that engine's contexts get memory on the device. `allocate` gives
 * NULL if it has none. Both may be called on any thread, until the last of those is released. */
typedef void *kiln_allocate_fn(void *user, size_t size, size_t alignment);
typedef void kiln_deallocate_fn(void *user, void *data);
KILN_API void kiln_config_set_allocator(kiln_config *config, kiln_allocate_fn *allocate,
                                        kiln_deallocate_fn *deallocate, void *user);

#endif
