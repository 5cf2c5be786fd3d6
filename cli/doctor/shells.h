/* Commands, in each shell's words. */
#pragma once

typedef enum { CLI_SH, CLI_FISH, CLI_POWERSHELL, CLI_CMD } cli_shell;

/* Sets a variable, or with NULL removes it. */
const char *cli_assignment(cli_shell shell, const char *name, const char *value);
/* Applies what `kiln env WORDS` prints. */
const char *cli_env_command(cli_shell shell, const char *words);

/* The rest are for the shell that fixes are written for. */

/* As one word, and as the first of a command. */
const char *cli_quoted(const char *text);
const char *cli_quoted_program(const char *path);
const char *cli_unset(const char *name);
/* Puts a folder first in a list such as PATH. */
const char *cli_prepending(const char *list, const char *folder);
/* Runs the second command if the first succeeds. */
const char *cli_and_then(const char *first, const char *second);
