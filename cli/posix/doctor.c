/* Where Linux keeps CUDA, and how its libraries are tried. */
#include "doctor/compatibility.h"
#include "doctor/platform.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <link.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

const cli_platform_names cli_platform = {
    .loader_variable = "LD_LIBRARY_PATH",
    .home_variable = "CUDA_HOME",
    .toolkit_link = "/usr/local/cuda",
    .driver = "libcuda.so.1",
    .family_files = {"libcudart.so.[0-9]*", "libnvrtc.so.[0-9]*", "libcudnn.so.[0-9]*",
                     "libnvinfer.so.[0-9]*"},
    .signs = {"{bin/nvcc,version.json,version.txt,lib*/libcudart.so*,lib*/libnvrtc.so*}",
              "lib*/libnvinfer.so*"},
    .shell = CLI_SH,
    .install_driver = "sudo ubuntu-drivers install || xdg-open https://www.nvidia.com/drivers",
    .restart = "sudo reboot",
    .revive_driver = "sudo modprobe -a nvidia nvidia_uvm || sudo dmesg | grep -i nvrm",
    .why_no_driver =
        "Its kernel module may be missing for this kernel, or unsigned under Secure Boot.",
    .list_needs = "ldd",
};

void cli_add_matches(cli_paths *paths, const char *folder, const char *pattern) {
    if (!folder) return;
    char *literal = cli_alloc(strlen(folder) + 1, 2);
    for (char *end = literal; *folder; *end++ = *folder++)
        if (strchr("*?[{,}\\", *folder)) *end++ = '\\';
    glob_t listing;
    if (glob(cli_format("%s/%s", literal, pattern), GLOB_BRACE, NULL, &listing)) return;
    for (size_t i = 0; i < listing.gl_pathc; i++)
        CLI_PUSH(paths, cli_format("%s", listing.gl_pathv[i]));
    globfree(&listing);
}

void cli_add_usual_folders(cli_paths *folders, cli_product product, const char *root) {
    const char *name = product == CLI_CUDA ? "cuda*" : "[Tt]ensor[Rr][Tt]*";
    cli_add_matches(folders, root, cli_format("{usr/local,opt,opt/nvidia}/%s", name));
    cli_add_matches(folders, cli_environment("HOME"), cli_format("{.,.local,opt}/%s", name));
    if (product == CLI_CUDA) cli_add_matches(folders, root, "opt/nvidia/hpc_sdk/*/*/cuda/[0-9]*");
}

void cli_add_loader_folders(cli_paths *folders, const char *root) {
    cli_paths files = {0};
    cli_add_matches(&files, root, "etc/ld.so.conf.d/*.conf");
    CLI_EACH (file, &files) {
        size_t size;
        for (char *rest = access(*file, R_OK) ? NULL : cli_read_file(*file, &size); rest;) {
            const char *line = strsep(&rest, "\n");
            if (*line == '/') CLI_PUSH(folders, cli_format("%s%s", root, line));
        }
    }
    cli_add_matches(folders, root, "usr/{lib/*-linux-gnu,lib64,lib}");
}

void cli_add_other_folders(cli_paths *folders, const char *root) {
    (void)root;
    cli_add_matches(folders, cli_environment("CONDA_PREFIX"), "lib");
}

bool cli_is_searched(const char *entry) { return *entry; }

const char *cli_library_folder(const char *installation) {
    const char *wide = cli_format("%s/lib64", installation);
    return access(wide, F_OK) ? cli_format("%s/lib", installation) : wide;
}

static long number_in(const char *folder, const char *file) {
    char text[32] = "";
    FILE *stream = fopen(cli_format("%s/%s", folder, file), "r");
    if (!stream) return 0;
    bool has_text = fgets(text, sizeof text, stream);
    fclose(stream);
    return has_text ? strtol(text, NULL, 16) : 0;
}

bool cli_has_nvidia_card(const char *root) {
    enum { NVIDIA = 0x10DE, DISPLAY_CLASS = 3 };
    cli_paths devices = {0};
    cli_add_matches(&devices, root, "sys/bus/pci/devices/*");
    CLI_EACH (device, &devices)
        if (number_in(*device, "vendor") == NVIDIA &&
            number_in(*device, "class") >> 16 == DISPLAY_CLASS)
            return true;
    return !access(cli_format("%s/dev/nvidiactl", root), F_OK);
}

const char *cli_driver_release(const char *path) {
    const char *file = cli_real_path(path), *release = file ? strstr(basename(file), ".so.") : NULL;
    return release && strlen(release) > strlen(".so.1.1") ? release + strlen(".so.") : NULL;
}

const char *cli_install_cudnn(cli_version cuda) {
    return cli_format("sudo apt-get install %s", cli_release_of(cuda)->cudnn);
}

cli_shell cli_calling_shell(void) {
    const char *parent = cli_real_path(cli_format("/proc/%d/exe", getppid()));
    if (parent && !strcmp(basename(parent), "pwsh")) return CLI_POWERSHELL;
    return parent && !strcmp(basename(parent), "fish") ? CLI_FISH : CLI_SH;
}

const char *cli_for_cmd(const char *text) { return text; }

void *cli_load_library(const char *name, const char **path, const char **error) {
    void *library = dlopen(name, RTLD_LAZY | RTLD_LOCAL);
    struct link_map *map;
    if (!library)
        *error = dlerror();
    else if (!dlinfo(library, RTLD_DI_LINKMAP, &map))
        *path = map->l_name;
    return library;
}

cli_function *cli_find_function(void *library, const char *name) {
    return __extension__(cli_function *) dlsym(library, name);
}

static _Noreturn void be_child(int output, const char *const *words, int seconds) {
    int kept = fcntl(output, F_DUPFD_CLOEXEC, STDERR_FILENO + 1),
        nothing = open("/dev/null", O_RDWR);
    dup2(nothing, STDIN_FILENO);
    dup2(nothing, STDERR_FILENO);
    dup2(kept, STDOUT_FILENO);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    alarm((unsigned)seconds);
    execv(words[0], (char *const *)words);
    dprintf(STDOUT_FILENO, "error=%s\n", strerror(errno));
    _exit(0);
}

FILE *cli_run_apart(const char *const *words, int seconds, const char **failure) {
    int output = memfd_create("answers", 0), status;
    signal(SIGCHLD, SIG_DFL);
    pid_t child = output < 0 ? -1 : fork();
    if (child == 0) be_child(output, words, seconds);
    if (child < 0 || waitpid(child, &status, 0) < 0)
        cli_fail("cannot start a process: %s", strerror(errno));
    if (WIFSIGNALED(status))
        *failure = WTERMSIG(status) == SIGALRM
                       ? cli_format("it hung for %d s", seconds)
                       : cli_format("it crashed (%s)", strsignal(WTERMSIG(status)));
    else if (WEXITSTATUS(status))
        *failure = cli_format("it exited with %d", WEXITSTATUS(status));
    return cli_allocated(fdopen(output, "r"));
}

FILE *cli_take_output(void) {
    FILE *output = cli_allocated(fdopen(dup(STDOUT_FILENO), "w"));
    dup2(STDERR_FILENO, STDOUT_FILENO);
    return output;
}
