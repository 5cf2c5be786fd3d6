/* kiln env: prints the commands that switch a shell between installations. It works on its own
 * environment, first undoing the earlier choice, and prints what changed. */
#include "doctor/installations.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EARLIER_HOME "KILN_ENV_EARLIER_CUDA_HOME"
#define WERE_EMPTY "KILN_ENV_WERE_EMPTY" /* the lists that were set, but to nothing */

static const char *const product_names[] = {"CUDA", "TensorRT"};
static const char *const lists[] = {"PATH", "LD_LIBRARY_PATH", "CMAKE_PREFIX_PATH"};

static void assign(const char *name, const char *value) {
    if (value ? setenv(name, value, 1) : unsetenv(name)) cli_fail("out of memory");
}

static const char *copy_of(const char *name) {
    return getenv(name) ? cli_format("%s", getenv(name)) : NULL;
}

static const char *entry_for(const char *list, const char *folder) {
    if (!strcmp(list, "PATH")) return cli_format("%s/bin", folder);
    return strcmp(list, "LD_LIBRARY_PATH") != 0 ? folder : cli_library_folder(folder);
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
            kept = kept ? cli_format("%s:%s", kept, *entry) : *entry;
    }
    if (removed) assign(list, kept);
    return removed;
}

static void undo(void) {
    for (cli_product product = 0; product < CLI_PRODUCT_COUNT; product++) {
        const char *folder = cli_chosen_folder(product);
        if (!folder) continue;
        for (size_t i = 0; i < CLI_COUNT(lists); i++)
            if (!remove_entry(lists[i], entry_for(lists[i], folder)) &&
                !strcmp(lists[i], "LD_LIBRARY_PATH"))
                remove_entry(lists[i], cli_format("%s/lib64", folder)); /* it may be uninstalled */
        const char *home = getenv("CUDA_HOME");
        if (product == CLI_CUDA && home && !strcmp(home, folder))
            assign("CUDA_HOME", getenv(EARLIER_HOME));
        assign(cli_choice_variables[product], NULL);
    }
    cli_paths emptied = cli_split_list(getenv(WERE_EMPTY));
    for (size_t i = 0; i < CLI_COUNT(lists); i++)
        CLI_EACH (name, &emptied)
            if (!strcmp(*name, lists[i]) && !getenv(*name)) assign(*name, "");
    assign(WERE_EMPTY, NULL);
    assign(EARLIER_HOME, NULL);
}

static void prepend(const char *list, const char *entry) {
    assign(list, cli_environment(list) ? cli_format("%s:%s", entry, getenv(list)) : entry);
}

/* Whether the shell's own settings choose this toolkit already. */
static bool is_own_choice(const char *folder) {
    cli_paths entries = cli_split_list(getenv("LD_LIBRARY_PATH"));
    bool has_libraries = false;
    CLI_EACH (entry, &entries)
        has_libraries |= cli_is_same_file(*entry, cli_library_folder(folder));
    return has_libraries && cli_is_same_file(getenv("CUDA_HOME"), folder) &&
           cli_is_same_file(cli_toolkit_on_path().folder, folder);
}

static void apply(cli_product product, const char *folder) {
    if (product == CLI_CUDA && is_own_choice(folder)) return;
    if (strchr(folder, ':'))
        cli_fail("%s cannot go on a search path, as its name has a colon", folder);
    for (size_t i = 0; i < CLI_COUNT(lists); i++) {
        if (getenv(lists[i]) && !cli_environment(lists[i])) prepend(WERE_EMPTY, lists[i]);
        prepend(lists[i], entry_for(lists[i], folder));
    }
    assign(cli_choice_variables[product], folder);
    if (product != CLI_CUDA) return;
    assign(EARLIER_HOME, getenv("CUDA_HOME"));
    assign("CUDA_HOME", folder);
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
    if (strchr(wanted, '/')) {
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

static bool wants_fish(const cli_arguments *arguments) {
    const char *shell = cli_value(arguments, "shell");
    if (shell && strcmp(shell, "bash") != 0 && strcmp(shell, "zsh") != 0 &&
        strcmp(shell, "fish") != 0)
        cli_wrong_usage(arguments->command, "--shell must be bash, zsh or fish, not \"%s\"", shell);
    if (!shell) shell = realpath(cli_format("/proc/%d/exe", getppid()), NULL);
    return shell && !strcmp(basename(shell), "fish");
}

static void print_assignment(const char *name, const char *value, bool fish) {
    if (!value) {
        printf(fish ? "set -e %s;\n" : "unset %s;\n", name);
    } else if (!fish) {
        printf("export %s=%s;\n", name, cli_quoted(value));
    } else {
        printf("set -gx %s '", name);
        for (; *value; value++) printf("%s%c", strchr("'\\", *value) ? "\\" : "", *value);
        puts("';");
    }
}

static void switch_to(const char *const *folders, bool fish) {
    const char *names[] = {lists[0],
                           lists[1],
                           lists[2],
                           "CUDA_HOME",
                           cli_choice_variables[CLI_CUDA],
                           cli_choice_variables[CLI_TENSORRT],
                           EARLIER_HOME,
                           WERE_EMPTY};
    const char *before[CLI_COUNT(names)];
    for (size_t i = 0; i < CLI_COUNT(names); i++) before[i] = copy_of(names[i]);
    undo();
    for (cli_product product = 0; product < CLI_PRODUCT_COUNT; product++)
        if (folders[product]) apply(product, folders[product]);
    for (size_t i = 0; i < CLI_COUNT(names); i++) {
        const char *after = getenv(names[i]);
        if (before[i] && after ? strcmp(before[i], after) != 0 : before[i] != after)
            print_assignment(names[i], after, fish);
    }
    if (isatty(STDOUT_FILENO))
        cli_warn("nothing has changed yet; run it as %s",
                 fish ? "kiln env ... | source" : "eval \"$(kiln env ...)\"");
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
        switch_to(folders, wants_fish(arguments));
    return 0;
}

static const kiln_option flags[] = {
    {"tensorrt", "VERSION", "The TensorRT to use, by version or folder."},
    {"shell", "bash|zsh|fish",
     "The shell to write for. The default is the one that runs the command."},
    CLI_ROOT_FLAG,
    {0},
};

const cli_command cli_env = {
    "env",
    "list | use [CUDA_VERSION_OR_FOLDER] | reset",
    "Switches a shell between installed CUDA and TensorRT versions.",
    "It prints commands that set PATH, LD_LIBRARY_PATH, CUDA_HOME and CMAKE_PREFIX_PATH, and edits no\n"
    "file. Run it as eval \"$(kiln env use 11.8)\", or in fish as kiln env use 11.8 | source.",
    flags,
    .min_operands = 1,
    .max_operands = 2,
    .run = run,
};
