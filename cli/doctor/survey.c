/* Finds the driver, the libraries and the Python packages. */
#include "doctor/doctor.h"

#include "doctor/platform.h"
#include "doctor/probe.h"

#include <stdlib.h>
#include <string.h>

const char *const cli_family_names[] = {"CUDA runtime", "NVRTC", "cuDNN", "TensorRT"};
const char *const cli_package_names[] = {"torch", "onnxruntime", "tensorrt"};

/* Calls a function of the library, or gives -1 if it has none of that name. */
#define CALL(library, name, type, ...)                                                             \
    (cli_find_function(library, name)                                                              \
         ? (int64_t)((__typeof__(type) *)cli_find_function(library, name))(__VA_ARGS__)            \
         : -1)

static void *load(const char *name) {
    const char *path = NULL, *error = NULL;
    void *library = cli_load_library(name, &path, &error);
    if (error) cli_answer("error", "%s", error);
    if (path) cli_answer("path", "%s", path);
    return library;
}

void cli_probe_driver(const char *file) {
    enum { CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };
    void *driver = load(file);
    int version = 0, count = 0;
    if (!driver) return;
    CALL(driver, "cuDriverGetVersion", int(int *), &version);
    cli_answer("ceiling", "%d", version);
    int status = (int)CALL(driver, "cuInit", int(unsigned), 0);
    const char *meaning = "unknown";
    cli_answer("status", "%d", status);
    if (status) {
        CALL(driver, "cuGetErrorString", int(int, const char **), status, &meaning);
        cli_answer("error", "%s (error %d)", meaning ? meaning : "unknown", status);
        return;
    }
    CALL(driver, "cuDeviceGetCount", int(int *), &count);
    for (int i = 0; i < count; i++) {
        char name[256] = "";
        int device = i, major = 0, minor = 0;
        CALL(driver, "cuDeviceGet", int(int *, int), &device, i);
        CALL(driver, "cuDeviceGetName", int(char *, int, int), name, sizeof name - 1, device);
        CALL(driver, "cuDeviceGetAttribute", int(int *, int, int), &major, CAPABILITY_MAJOR,
             device);
        CALL(driver, "cuDeviceGetAttribute", int(int *, int, int), &minor, CAPABILITY_MINOR,
             device);
        cli_answer("gpu", "%d %s", major * 10 + minor, name);
    }
}

static cli_driver survey_driver(const char *root) {
    cli_answers answers = cli_ask_child(cli_probe_driver, cli_platform.driver);
    cli_driver driver = {cli_has_nvidia_card(root), cli_answer_at(&answers, "path", 0),
                         cli_answered_error(&answers), (int)cli_answered_number(&answers, "status"),
                         cli_cuda_version(cli_answered_number(&answers, "ceiling"))};
    char *line;
    while ((line = (char *)cli_answer_at(&answers, "gpu", driver.gpus.count))) {
        int sm = (int)strtol(line, &line, 10);
        CLI_PUSH(&driver.gpus, (cli_gpu){line + 1, sm});
    }
    driver.has_card |= driver.gpus.count > 0;
    return driver;
}

/* cuDNN and TensorRT each gave their major version one more digit at some release. */
static cli_version from_digits(int64_t number, int64_t first_long_one) {
    int64_t scale = number >= first_long_one ? 10000 : 1000;
    return number < 0 ? 0 : CLI_VERSION(number / scale, number % scale / 100, number % 100);
}

/* The subject is the family's digit, and then the path. */
void cli_probe_library(const char *subject) {
    cli_family family = (cli_family)(*subject - '0');
    void *library = load(*subject ? subject + 1 : subject);
    int major = 0, minor = 0;
    if (!library) return;
    if (family == CLI_NVRTC) CALL(library, "nvrtcVersion", int(int *, int *), &major, &minor);
    cli_version version = CLI_VERSION(major, minor, 0);
    if (family == CLI_CUDART && !CALL(library, "cudaRuntimeGetVersion", int(int *), &major))
        version = cli_cuda_version(major);
    if (family == CLI_NVINFER)
        version = from_digits(CALL(library, "getInferLibVersion", int(void)), 100000);
    if (family == CLI_CUDNN) {
        version = from_digits(CALL(library, "cudnnGetVersion", size_t(void)), 90000);
        cli_answer("built_for", "%lld",
                   (long long)CALL(library, "cudnnGetCudartVersion", size_t(void)));
    }
    cli_answer("version", "%lld", (long long)version);
}

static cli_library *add_library(cli_machine *machine, cli_library library) {
    CLI_EACH (known, &machine->libraries)
        if (cli_is_same_file(known->path, library.path)) return known;
    const char *file = cli_real_path(library.path);
    bool is_under_root = !strncmp(library.path, machine->root, strlen(machine->root));
    if (!file || (library.place == CLI_IN_SYSTEM && !is_under_root)) return NULL;
    cli_answers answers =
        cli_ask_child(cli_probe_library, cli_format("%d%s", library.family, library.path));
    int64_t built_for = cli_answered_number(&answers, "built_for");
    library.version = cli_answered_number(&answers, "version");
    if (!library.version) library.version = cli_parse_version(cli_file_name(file));
    library.built_for = built_for > 0 ? cli_cuda_version(built_for) : 0;
    library.error = cli_answered_error(&answers);
    library.soname = cli_file_name(library.path);
    size_t place = CLI_PUSH(&machine->libraries, library);
    return &machine->libraries.items[place];
}

/* A library's shortest name, which sorts first, is the one that programs ask for. */
static void search_folders(cli_machine *machine, const cli_paths *folders, int place) {
    CLI_EACH (folder, folders) {
        for (cli_family family = 0; family < CLI_FAMILY_COUNT; family++) {
            cli_paths files = {0};
            cli_add_matches(&files, cli_is_searched(*folder) ? *folder : NULL,
                            cli_platform.family_files[family]);
            CLI_EACH (file, &files)
                add_library(machine, (cli_library){family, *file, NULL, place, *folder});
        }
    }
}

void cli_probe_loader(const char *soname) { load(soname); }

/* Asks the loader itself, which also knows folders that are listed nowhere else. */
static void find_taken(cli_machine *machine) {
    for (size_t i = 0; i < machine->libraries.count; i++) {
        cli_library library = machine->libraries.items[i];
        bool was_asked = false;
        for (size_t j = 0; j < i; j++)
            was_asked |= !strcmp(machine->libraries.items[j].soname, library.soname);
        if (was_asked) continue;
        cli_answers answers = cli_ask_child(cli_probe_loader, library.soname);
        const char *path = cli_answer_at(&answers, "path", 0);
        if (!path && library.place == CLI_ON_LIBRARY_PATH)
            path = library.path; /* taken, and broken */
        cli_library *taken =
            path ? add_library(machine, (cli_library){library.family, path, NULL, CLI_IN_SYSTEM,
                                                      cli_folder_of(path)})
                 : NULL;
        if (taken) taken->is_taken = true;
    }
}

static void survey_libraries(cli_machine *machine) {
    cli_paths listed = cli_split_list(getenv(cli_platform.loader_variable)), system = {0},
              wheels = {0}, others = {0};
    cli_installations tensorrts = cli_find_installations(CLI_TENSORRT, machine->root);
    cli_add_loader_folders(&system, machine->root);
    for (const char *folder;
         (folder = cli_answer_at(&machine->interpreter, "libraries", wheels.count));)
        CLI_PUSH(&wheels, folder);
    CLI_EACH (each, &machine->toolkits) CLI_PUSH(&others, cli_library_folder(each->folder));
    CLI_EACH (each, &tensorrts) CLI_PUSH(&others, cli_library_folder(each->folder));
    cli_add_other_folders(&others, machine->root);
    search_folders(machine, &listed, CLI_ON_LIBRARY_PATH);
    search_folders(machine, &system, CLI_IN_SYSTEM);
    search_folders(machine, &wheels, CLI_IN_WHEEL);
    search_folders(machine, &others, CLI_ELSEWHERE);
    find_taken(machine);
}

static cli_answers ask_python(const cli_machine *machine, const char *subject) {
    const char *words[] = {machine->python,
                           "-B",
                           "-c",
                           cli_probe_files->text,
                           subject,
                           machine->driver.gpus.count ? "gpu" : "none",
                           NULL};
    return cli_ask_program(words);
}

void cli_survey(cli_machine *machine) {
    machine->driver = survey_driver(machine->root);
    machine->toolkits = cli_find_installations(CLI_CUDA, machine->root);
    machine->python = cli_environment("KILN_PYTHON");
    if (!machine->python) machine->python = cli_find_program(cli_system.python);
    if (!machine->python) machine->python = cli_find_program("python");
    if (machine->python) {
        machine->interpreter = ask_python(machine, "python");
        for (cli_package package = 0; package < CLI_PACKAGE_COUNT; package++)
            machine->packages[package] = ask_python(machine, cli_package_names[package]);
    }
    survey_libraries(machine);
}
