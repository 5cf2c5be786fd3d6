/* kiln env: prints the commands that switch a shell between installations. It works on its own
 * environment, first undoing the earlier choice, and prints what changed. */
#include "doctor/platform.h"

#include <stdlib.h>
#include <string.h>

#define EARLIER_HOME "KILN_ENV_EARLIER_CUDA_HOME"
#define WERE_EMPTY "KILN_ENV_WERE_EMPTY" /* the lists that were set, but to nothing */

static const char *const product_names[] = {"CUDA", "TensorRT"};

enum { PROGRAMS, LIBRARIES, PACKAGES, LIST_COUNT };

/* On Windows the first two are one. */
static const char *list_name(size_t list) {
    return list == PROGRAMS    ? "PATH"
           : list == LIBRARIES ? cli_platform.loader_variable
                               : "CMAKE_PREFIX_PATH";
}

static const char *copy_of(const char *name) {
    return getenv(name) ? cli_format("%s", getenv(name)) : NULL;
}

/* NULL if the entry for its programs serves already. */
static const char *entry_for(size_t list, const char *folder) {
    const char *programs = cli_joined(folder, "bin"), *libraries = cli_library_folder(folder);
    if (list != LIBRARIES) return list == PROGRAMS ? programs : folder;
    return strcmp(libraries, programs) != 0 ? libraries : NULL;
}

/* Removes only the first, as a later one is the user's own. */
static bool remove_entry(const char *list, const char *unwanted) {
    cli_paths entries = cli_split_list(getenv(list));
    const char *kept = NULL;
    bool removed = false;
    CLI_EACH (entry, &entries) {
        if (!removed && !strcmp(*entry, unwanted))
            removed = true;
        else
            kept = kept ? cli_format("%s%s%s", kept, cli_system.list_separator, *entry) : *entry;
    }
    if (removed) cli_set_variable(list, kept);
    return removed;
}

static void undo(void) {
    for (cli_product product = 0; product < CLI_PRODUCT_COUNT; product++) {
        const char *folder = cli_chosen_folder(product);
        if (!folder) continue;
        for (size_t i = 0; i < LIST_COUNT; i++)
            if (entry_for(i, folder) && !remove_entry(list_name(i), entry_for(i, folder)) &&
                i == LIBRARIES)
                remove_entry(list_name(i),
                             cli_format("%s/lib64", folder)); /* it may be uninstalled */
        const char *home = getenv(cli_platform.home_variable);
        if (product == CLI_CUDA && home && !strcmp(home, folder))
            cli_set_variable(cli_platform.home_variable, getenv(EARLIER_HOME));
        cli_set_variable(cli_choice_variables[product], NULL);
    }
    cli_paths emptied = cli_split_list(getenv(WERE_EMPTY));
    for (size_t i = 0; i < LIST_COUNT; i++)
        CLI_EACH (name, &emptied)
            if (!strcmp(*name, list_name(i)) && !getenv(*name)) cli_set_variable(*name, "");
    cli_set_variable(WERE_EMPTY, NULL);
    cli_set_variable(EARLIER_HOME, NULL);
}

static void prepend(const char *list, const char *entry) {
    cli_set_variable(list,
                     cli_environment(list)
                         ? cli_format("%s%s%s", entry, cli_system.list_separator, getenv(list))
                         : entry);
}

/* Whether the shell's own settings choose this toolkit already. */
static bool is_own_choice(const char *folder) {
    cli_paths entries = cli_split_list(getenv(list_name(LIBRARIES)));
    bool has_libraries = false;
    CLI_EACH (entry, &entries)
        has_libraries |= cli_is_same_file(*entry, cli_library_folder(folder));
    return has_libraries && cli_is_same_file(getenv(cli_platform.home_variable), folder) &&
           cli_is_same_file(cli_toolkit_on_path().folder, folder);
}

static void apply(cli_product product, const char *folder) {
    if (product == CLI_CUDA && is_own_choice(folder)) return;
    if (strstr(folder, cli_system.list_separator))
        cli_fail("%s cannot go on a search path, as its name has a \"%s\"", folder,
                 cli_system.list_separator);
    for (size_t i = 0; i < LIST_COUNT; i++) {
        if (getenv(list_name(i)) && !cli_environment(list_name(i)))
            prepend(WERE_EMPTY, list_name(i));
        if (entry_for(i, folder)) prepend(list_name(i), entry_for(i, folder));
    }
    cli_set_variable(cli_choice_variables[product], folder);
    if (product != CLI_CUDA) return;
    cli_set_variable(EARLIER_HOME, getenv(cli_platform.home_variable));
    cli_set_variable(cli_platform.home_variable, folder);
}

static bool starts_with(const char *text, const char *prefix) {
    return !strncmp(text, prefix, strlen(prefix));
}

/* "12" means any 12.x, and "12.2.1" or "8.6.1.6" says more than tells installations apart. */
static bool matches(cli_product product, cli_version version, const char *wanted) {
    const char *known = cli_format(product == CLI_CUDA ? "%d.%d." : "%d.%d.%d.", cli_major(version),
                                   cli_minor(version), (int)(version % 1000));
    wanted = cli_format("%s.", wanted);
    return starts_with(known, wanted) || starts_with(wanted, known);
}

static const char *choose(cli_product product, const char *wanted, const char *root) {
    const char *name = product_names[product], *installed = "";
    if (cli_file_name(wanted) != wanted) {
        const char *folder = cli_installation_at(product, wanted).folder;
        if (!folder) cli_fail("%s holds no installation of %s", wanted, name);
        return folder;
    }
    cli_installations found = cli_find_installations(product, root);
    CLI_EACH (each, &found) {
        if (matches(product, each->version, wanted)) return each->folder;
        installed = cli_format("%s%s%s", installed, *installed ? ", " : "",
                               cli_version_text(each->version));
    }
    cli_fail("%s %s was not found (found: %s); give its folder if it is somewhere unusual", name,
             wanted, *installed ? installed : "none");
}

static cli_shell wanted_shell(const cli_arguments *arguments) {
    static const struct {
        const char *name;
        cli_shell shell;
    } shells[] = {{"bash", CLI_SH},
                  {"zsh", CLI_SH},
                  {"fish", CLI_FISH},
                  {"powershell", CLI_POWERSHELL},
                  {"cmd", CLI_CMD}};
    const char *name = cli_value(arguments, "shell");
    if (!name) return cli_calling_shell();
    for (size_t i = 0; i < CLI_COUNT(shells); i++)
        if (!strcmp(name, shells[i].name)) return shells[i].shell;
    cli_wrong_usage(arguments->command,
                    "--shell must be bash, zsh, fish, powershell or cmd, not \"%s\"", name);
}

static void switch_to(const char *const *folders, cli_shell shell) {
    const char *names[] = {list_name(PROGRAMS),
                           list_name(LIBRARIES),
                           list_name(PACKAGES),
                           cli_platform.home_variable,
                           cli_choice_variables[CLI_CUDA],
                           cli_choice_variables[CLI_TENSORRT],
                           EARLIER_HOME,
                           WERE_EMPTY};
    const char *before[CLI_COUNT(names)];
    for (size_t i = 0; i < CLI_COUNT(names); i++) before[i] = copy_of(names[i]);
    undo();
    for (cli_product product = 0; product < CLI_PRODUCT_COUNT; product++)
        if (folders[product]) apply(product, folders[product]);
    const char *script = ""; /* printed whole or not at all */
    for (size_t i = 0; i < CLI_COUNT(names); i++) {
        const char *after = getenv(names[i]);
        if (i == LIBRARIES && !strcmp(names[i], names[PROGRAMS])) continue;
        if (before[i] && after ? strcmp(before[i], after) != 0 : before[i] != after)
            script = cli_format("%s%s%s\n", script, cli_assignment(shell, names[i], after),
                                shell == CLI_CMD ? "" : ";");
    }
    fputs(script, stdout);
    if (cli_is_terminal(stdout))
        cli_warn("nothing has changed yet; run it as %s", cli_env_command(shell, "..."));
}

static void list(const char *root) {
    for (cli_product product = 0; product < CLI_PRODUCT_COUNT; product++) {
        cli_installations found = cli_find_installations(product, root);
        const char *active = cli_chosen_folder(product);
        if (!active && product == CLI_CUDA) active = cli_toolkit_on_path().folder;
        CLI_EACH (each, &found)
            printf("%c %-9s %-8s %s\n", cli_is_same_file(each->folder, active) ? '*' : ' ',
                   product_names[product], cli_version_text(each->version), each->folder);
        if (!found.count) printf("  %-9s none found\n", product_names[product]);
    }
}

static int run(const cli_arguments *arguments) {
    const char *verb = arguments->operands[0], *root = cli_value(arguments, "root");
    const char *wanted[] = {arguments->operand_count > 1 ? arguments->operands[1] : NULL,
                            cli_value(arguments, "tensorrt")};
    const char *folders[CLI_PRODUCT_COUNT] = {0};
    bool uses = !strcmp(verb, "use"), lists_them = !strcmp(verb, "list");
    if (!root) root = "";
    if (!uses && !lists_them && strcmp(verb, "reset") != 0)
        cli_wrong_usage(arguments->command, "expected list, use or reset, not \"%s\"", verb);
    if (uses != (wanted[CLI_CUDA] || wanted[CLI_TENSORRT]))
        cli_wrong_usage(arguments->command,
                        uses ? "use needs a version, such as 12.2" : "only use takes a version");
    for (cli_product product = 0; uses && product < CLI_PRODUCT_COUNT; product++)
        folders[product] = wanted[product] ? choose(product, wanted[product], root)
                                           : copy_of(cli_choice_variables[product]);
    if (lists_them)
        list(root);
    else
        switch_to(folders, wanted_shell(arguments));
    return 0;
}

static const kiln_option flags[] = {
    {"tensorrt", "VERSION", "The TensorRT to use, by version or folder."},
    {"shell", "NAME",
     "bash, zsh, fish, powershell or cmd. The default is the one that runs the command, and on Windows PowerShell."},
    CLI_ROOT_FLAG,
    {0},
};

const cli_command cli_env = {
    "env",
    "list | use [CUDA_VERSION_OR_FOLDER] | reset",
    "Switches a shell between installed CUDA and TensorRT versions.",
    "It prints commands that set PATH, LD_LIBRARY_PATH, CUDA_HOME and CMAKE_PREFIX_PATH, and edits no\n"
    "file. Run it as eval \"$(kiln env use 11.8)\", or in fish as kiln env use 11.8 | source.\n"
    "On Windows it sets PATH, CUDA_PATH and CMAKE_PREFIX_PATH. Run it as\n"
    "    kiln env use 11.8 | Invoke-Expression\n"
    "    for /f \"delims=\" %i in ('kiln env use 11.8 --shell cmd') do @set \"%i\"",
    flags,
    .min_operands = 1,
    .max_operands = 2,
    .run = run,
};
