/* Checkpoints, text and HTTP are the Python package's work. Its `kiln` takes these commands before
 * this program would start, so here they only say where they are. */
#include "cli.h"

#include <string.h>

static _Noreturn void refuse(const char *command) {
    cli_fail("language models need the Python package: pip install \"tensorkiln[llm]\", and then "
             "python -m tensorkiln %s",
             command);
}

static int run(int argc, char **argv) {
    (void)argc;
    refuse(argv[0]);
}

void cli_refuse_checkpoint(const char *path) {
    const char *suffix = strrchr(path, '.');
    if ((suffix && (strcmp(suffix, ".gguf") == 0 || strcmp(suffix, ".safetensors") == 0)) ||
        cli_stat(cli_format("%s/config.json", path)).kind == CLI_REGULAR_FILE)
        refuse("build");
}

const cli_command cli_chat = {"chat", "MODEL [OPTIONS]", "Talks with a language model.",
                              .run_unparsed = run};
const cli_command cli_serve = {"serve", "MODEL [OPTIONS]",
                               "Serves a language model with OpenAI's API.", .run_unparsed = run};
