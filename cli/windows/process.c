/* The console, the environment, and other programs. */
#include "windows/wide.h"

#include <fcntl.h>
#include <io.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>

const cli_system_names cli_system = {.separator = '\\',
                                     .list_separator = ";",
                                     .program_suffix = ".exe",
                                     .python = "python",
                                     .home_variable = "USERPROFILE",
                                     .data_variable = "LOCALAPPDATA",
                                     .null_device = "NUL",
                                     .import_library = "kiln.lib"};

static UINT earlier_code_page; /* 0 with no console */

/* GetOEMCP would give this program's own, which the manifest sets. */
UINT cli_console_code_page(void) {
    UINT page = earlier_code_page;
    if (!page)
        GetLocaleInfoW(LOCALE_SYSTEM_DEFAULT, LOCALE_IDEFAULTCODEPAGE | LOCALE_RETURN_NUMBER,
                       (wchar_t *)&page, sizeof page / sizeof(wchar_t));
    return page;
}

/* The console outlasts the command, and the shell expects it as it was. */
static void restore_console(void) { SetConsoleOutputCP(earlier_code_page); }

static void flush_and_restore_console(void) {
    fflush(NULL);
    restore_console();
}

static BOOL WINAPI on_interrupt(DWORD event) {
    (void)event;
    restore_console();
    return FALSE; /* so that the process ends */
}

void cli_prepare_console(void) {
    earlier_code_page = GetConsoleOutputCP();
    if (!cli_is_terminal(stdout) && !cli_is_terminal(stderr)) return;
    SetConsoleOutputCP(CP_UTF8);
    setlocale(LC_CTYPE, ".UTF8");
    SetConsoleCtrlHandler(on_interrupt, TRUE);
    atexit(flush_and_restore_console);
}

/* _isatty would say the same of NUL. */
bool cli_is_terminal(FILE *file) {
    DWORD mode;
    return GetConsoleMode((HANDLE)_get_osfhandle(_fileno(file)), &mode);
}

void cli_set_variable(const char *name, const char *value) {
    if (_putenv_s(name, value ? value : "")) cli_fail("cannot set %s", name);
}

/* CreateProcess would look in the working folder first. */
const char *cli_find_program(const char *name) {
    const char *suffix = strchr(cli_file_name(name), '.') ? "" : ".exe";
    cli_paths folders = cli_split_list(getenv("PATH"));
    CLI_EACH (folder, &folders) {
        const char *path = cli_format("%s%s", cli_joined(*folder, name), suffix);
        if (cli_is_absolute(*folder) && cli_stat(path).kind == CLI_REGULAR_FILE) return path;
    }
    return NULL;
}

/* As the C library will take it apart: backslashes are doubled only before a quote. */
static const char *quoted(const char *word) {
    char *text = cli_alloc(2 * strlen(word) + 3, 1), *end = text;
    *end++ = '"';
    for (; *word; *end++ = *word++) {
        char next = word[strspn(word, "\\")];
        if (next == '"' || !next) *end++ = '\\';
    }
    *end = '"';
    return text;
}

HANDLE cli_start_program(const char *const *words, HANDLE input, HANDLE output, HANDLE errors) {
    const char *line = quoted(*words);
    for (size_t i = 1; words[i]; i++) line = cli_format("%s %s", line, quoted(words[i]));
    const char *program = cli_file_name(*words) == *words ? cli_find_program(*words) : *words;
    STARTUPINFOW start = {.cb = sizeof start,
                          .dwFlags = STARTF_USESTDHANDLES,
                          .hStdInput = input,
                          .hStdOutput = output,
                          .hStdError = errors};
    PROCESS_INFORMATION child;
    SetHandleInformation(output, HANDLE_FLAG_INHERIT, HANDLE_FLAG_INHERIT);
    if (!program || !CreateProcessW(cli_system_path(program), cli_widen(line), NULL, NULL, TRUE, 0,
                                    NULL, NULL, &start, &child))
        return NULL;
    CloseHandle(child.hThread);
    return child.hProcess;
}

char *cli_output_of(const char *const *words, size_t *size, bool *succeeded) {
    HANDLE from, to;
    if (!CreatePipe(&from, &to, NULL, 0)) return NULL;
    HANDLE child = cli_start_program(words, GetStdHandle(STD_INPUT_HANDLE), to,
                                     GetStdHandle(STD_ERROR_HANDLE));
    CloseHandle(to);
    FILE *stream = cli_allocated(_fdopen(_open_osfhandle((intptr_t)from, _O_RDONLY), "rb"));
    char *output = child ? cli_read_stream(stream, size) : NULL;
    fclose(stream);
    DWORD status = 1;
    if (child) {
        WaitForSingleObject(child, INFINITE);
        GetExitCodeProcess(child, &status);
        CloseHandle(child);
    }
    *succeeded = status == 0;
    return output;
}

int cli_process_id(void) { return (int)GetCurrentProcessId(); }

double cli_seconds(void) {
    LARGE_INTEGER now, frequency;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&frequency);
    return (double)now.QuadPart / (double)frequency.QuadPart;
}
