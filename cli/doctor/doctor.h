/* kiln doctor: what it learns of a machine, and the steps by which it does. */
#pragma once

#include "doctor/installations.h"

/* child.c. Other people's libraries may crash or hang, so each is tried in a process of its own,
 * which reports lines of "key=value". */
typedef struct {
    cli_paths lines;
    const char *failure; /* how the process died, or NULL */
} cli_answers;

typedef void cli_probe_fn(const char *subject);
cli_probe_fn cli_probe_driver, cli_probe_library, cli_probe_loader, cli_probe_device;
cli_answers cli_ask_child(cli_probe_fn *probe, const char *subject);
cli_answers cli_ask_program(const char *const *words);
void cli_answer(const char *key, const char *format, ...) CLI_PRINTF(2);
/* Value `index` of a key, or NULL. */
const char *cli_answer_at(const cli_answers *answers, const char *key, size_t index);
/* The first value, or "". */
const char *cli_answer_to(const cli_answers *answers, const char *key);
int64_t cli_answered_number(const cli_answers *answers, const char *key);
/* The answer "error", or else how the process died, or NULL. */
const char *cli_answered_error(const cli_answers *answers);

typedef struct {
    const char *name;
    int sm;
} cli_gpu;

typedef struct {
    bool has_card;    /* whether or not a driver serves it */
    const char *path; /* NULL if it cannot be loaded */
    const char *error;
    int status;          /* of cuInit */
    cli_version ceiling; /* the newest CUDA that it runs */
    CLI_LIST(cli_gpu) gpus;
} cli_driver;

typedef enum { CLI_CUDART, CLI_NVRTC, CLI_CUDNN, CLI_NVINFER, CLI_FAMILY_COUNT } cli_family;
extern const char *const cli_family_names[CLI_FAMILY_COUNT];

typedef struct {
    cli_family family;
    const char *path, *soname;
    enum { CLI_ON_LIBRARY_PATH, CLI_IN_SYSTEM, CLI_IN_WHEEL, CLI_ELSEWHERE } place;
    const char *folder; /* as it was named */
    cli_version version;
    cli_version built_for; /* the CUDA of a cuDNN */
    bool is_taken;         /* by the loader, for its soname */
    const char *error;
} cli_library;

typedef enum { CLI_TORCH, CLI_ONNXRUNTIME, CLI_TENSORRT_PACKAGE, CLI_PACKAGE_COUNT } cli_package;
extern const char *const cli_package_names[CLI_PACKAGE_COUNT];

typedef struct {
    const char *device;
    const char *nvrtc; /* the one that Kiln took, or NULL */
    const char *error;
} cli_trial;

typedef struct {
    const char *root;
    cli_driver driver;
    cli_installations toolkits;
    CLI_LIST(cli_library) libraries;
    const char *python; /* NULL if there is none */
    cli_answers interpreter, packages[CLI_PACKAGE_COUNT];
    CLI_LIST(cli_trial) trials;
} cli_machine;

/* survey.c */
void cli_survey(cli_machine *machine);

/* trial.c: builds and runs a small network. */
cli_trial cli_try_device(const char *device);

/* compatibility.c: whether Kiln can run on the card. */
bool cli_is_usable(const cli_driver *driver, const cli_gpu *gpu);
