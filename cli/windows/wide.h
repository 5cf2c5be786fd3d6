/* Between this folder's own files. The manifest makes UTF-8 the code page, so arguments and the
 * environment need no converting; paths do, as only the wide functions take long ones. */
#pragma once

#include "cli.h"

#include <windows.h>

wchar_t *cli_widen(const char *text);
char *cli_narrow(const wchar_t *text);
/* Absolute, and in the form that the system takes at any length. */
wchar_t *cli_system_path(const char *path);
/* Without the prefix for long paths. */
const char *cli_plain_path(const wchar_t *path);
const char *cli_module_file(HMODULE module);

/* Starts a program, by its path or from the PATH. NULL if it cannot. */
HANDLE cli_start_program(const char *const *words, HANDLE input, HANDLE output, HANDLE errors);
/* The console's code page before the command changed it. */
UINT cli_console_code_page(void);
