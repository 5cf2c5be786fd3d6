#include "cli.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

const cli_system_names cli_system = {.separator = '/',
                                     .list_separator = ":",
                                     .program_suffix = "",
                                     .python = "python3",
                                     .home_variable = "HOME",
                                     .data_variable = "XDG_DATA_HOME",
                                     .null_device = "/dev/null",
                                     .has_escape_codes = true};

cli_file_status cli_stat(const char *path) {
    struct stat file;
    if (stat(path, &file) != 0) return (cli_file_status){CLI_NO_FILE};
    return (cli_file_status){S_ISREG(file.st_mode)   ? CLI_REGULAR_FILE
                             : S_ISDIR(file.st_mode) ? CLI_FOLDER
                                                     : CLI_SPECIAL_FILE,
                             file.st_dev, file.st_ino, file.st_size};
}

FILE *cli_open(const char *path, const char *mode) { return fopen(path, mode); }
bool cli_remove_file(const char *path) { return remove(path) == 0; }

const char *cli_real_path(const char *path) { return realpath(path, NULL); }

const char *cli_file_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

bool cli_is_same_name(const char *name, const char *other) { return !strcmp(name, other); }
bool cli_is_absolute(const char *path) { return *path == '/'; }

char *cli_as_file_name(const char *text) {
    char *name = cli_format("%s", text);
    for (char *at = name; *at; at++)
        if (*at == '/' || (unsigned char)*at < ' ') *at = '_';
    return name;
}

char **cli_list_folder(const char *path) {
    DIR *listing = opendir(path);
    if (!listing) return NULL;
    char **names = NULL;
    for (size_t count = 0; !count || names[count - 1]; count++) {
        const struct dirent *entry = readdir(listing);
        names = cli_grow((void *)names, count, sizeof *names);
        names[count] = entry ? cli_format("%s", entry->d_name) : NULL;
    }
    closedir(listing);
    return names;
}

bool cli_make_folders(const char *path) {
    char *prefix = cli_format("%s/", path);
    for (char *slash = prefix; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        if (mkdir(prefix, 0777) != 0 && errno != EEXIST) return false;
    }
    return true;
}

bool cli_replace_file(const char *from, const char *to) { return rename(from, to) == 0; }
bool cli_link_file(const char *target, const char *path) { return symlink(target, path) == 0; }
bool cli_stands_for(const char *path, const char *target) { return cli_is_same_file(path, target); }

const char *cli_library_file(void) {
    Dl_info found;
    return dladdr(kiln_version(), &found) ? cli_real_path(found.dli_fname) : NULL;
}

const char *cli_command_file(void) { return cli_real_path("/proc/self/exe"); }

const char *cli_data_folder(void) {
    const char *chosen = getenv("XDG_DATA_HOME"), *home = getenv("HOME");
    if (chosen && *chosen == '/') return chosen;
    return home && *home ? cli_format("%s/.local/share", home) : NULL;
}

void cli_set_variable(const char *name, const char *value) {
    if (value ? setenv(name, value, 1) : unsetenv(name)) cli_fail("out of memory");
}

const char *cli_find_program(const char *name) {
    cli_paths folders = cli_split_list(getenv("PATH"));
    CLI_EACH (folder, &folders) {
        const char *path = cli_format("%s/%s", *folder, name);
        if (**folder == '/' && !access(path, X_OK)) return path;
    }
    return NULL;
}

char *cli_output_of(const char *const *words, size_t *size, bool *succeeded) {
    int ends[2], status = 1;
    pid_t child;
    posix_spawn_file_actions_t actions;
    if (pipe(ends) != 0 || posix_spawn_file_actions_init(&actions) != 0) return NULL;
    posix_spawn_file_actions_addclose(&actions, ends[0]);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    signal(SIGCHLD, SIG_DFL);
    int failure = posix_spawnp(&child, words[0], &actions, NULL, (char *const *)words, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    FILE *stream = cli_allocated(fdopen(ends[0], "rb"));
    char *output = failure ? NULL : cli_read_stream(stream, size);
    fclose(stream);
    *succeeded = !failure && waitpid(child, &status, 0) == child && status == 0;
    return output;
}

void cli_prepare_console(void) {}
bool cli_is_terminal(FILE *file) { return isatty(fileno(file)); }
int cli_process_id(void) { return getpid(); }

double cli_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
