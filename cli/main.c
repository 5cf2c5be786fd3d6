/* The kiln command: finds the command that is named, and runs it. */
#include "cli.h"

#include <errno.h>
#include <string.h>

#define COMMANDS(X)                                                                                \
    X(build) X(run) X(bench) X(inspect) X(chat) X(serve) X(exec) X(sdk) X(check) X(doctor) X(env)

#define DECLARE(name) extern const cli_command cli_##name;
#define ADDRESS(name) &cli_##name,
COMMANDS(DECLARE)
static const cli_command *const commands[] = {COMMANDS(ADDRESS)};

static void print_help(FILE *file) {
    fputs("TensorKiln compiles a trained network into a tuned engine, and runs it.\n\n"
          "Usage: kiln COMMAND [ARGUMENTS]\n\n",
          file);
    for (size_t i = 0; i < CLI_COUNT(commands); i++)
        fprintf(file, "  %-9s %s\n", commands[i]->name, commands[i]->summary);
    fputs("\nkiln COMMAND --help describes a command, and kiln --version prints the version.\n",
          file);
}

static int run_command(const char *name, int argc, char **argv) {
    for (size_t i = 0; i < CLI_COUNT(commands); i++) {
        const cli_command *command = commands[i];
        if (strcmp(name, command->name) != 0) continue;
        if (command->run_unparsed) return command->run_unparsed(argc, argv);
        cli_arguments arguments = cli_parse(command, argc, argv);
        return command->run(&arguments);
    }
    fprintf(stderr, "kiln: error: there is no command \"%s\" (see kiln --help)\n", name);
    return CLI_WRONG_USAGE;
}

static bool is_trtexec(const char *name) {
    return cli_is_same_name(name, "trtexec") ||
           cli_is_same_name(name, cli_format("trtexec%s", cli_system.program_suffix));
}

static int dispatch(int argc, char **argv) {
    if (argc > 0 && is_trtexec(cli_file_name(argv[0]))) return run_command("exec", argc, argv);
    if (argc < 2) {
        print_help(stderr);
        return CLI_WRONG_USAGE;
    }
    if (strcmp(argv[1], cli_probe.name) == 0) return cli_probe.run_unparsed(argc - 1, argv + 1);
    bool is_help = strcmp(argv[1], "help") == 0;
    if (is_help && argc > 2) return run_command(argv[2], 2, (char *[]){argv[2], "--help", NULL});
    if (is_help || strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0)
        print_help(stdout);
    else if (strcmp(argv[1], "--version") == 0 || strcmp(argv[1], "version") == 0)
        printf("kiln %s\n", kiln_version());
    else
        return run_command(argv[1], argc - 1, argv + 1);
    return 0;
}

int main(int argc, char **argv) {
    cli_prepare_console();
    int status = dispatch(argc, argv);
    if (fflush(stdout) != 0) cli_fail("cannot write to standard output: %s", strerror(errno));
    return status;
}
