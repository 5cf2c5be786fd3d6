#include "doctor/shells.h"

#include "doctor/platform.h"

#include <string.h>

/* Puts `escape` before each of the special characters. */
static const char *escaped(const char *text, const char *special, const char *escape) {
    char *result = cli_alloc(strlen(text) + 1, strlen(escape) + 1), *end = result;
    for (; *text; *end++ = *text++)
        for (const char *at = escape; *at && strchr(special, *text);) *end++ = *at++;
    return result;
}

static bool is_plain(const char *text, const char *marks) {
    const char *known =
        cli_format("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789%s", marks);
    return *text && !text[strspn(text, known)];
}

static const char *for_sh(const char *text) {
    return is_plain(text, "/._-:") ? text : cli_format("'%s'", escaped(text, "'", "'\\'"));
}

/* Takes one character of UTF-8. */
static unsigned take_character(const char **text) {
    unsigned code = (unsigned char)*(*text)++;
    int more = code >= 0xF0 ? 3 : code >= 0xE0 ? 2 : code >= 0xC0;
    if (more) code &= 0x3FU >> more;
    for (; more && (**text & 0xC0) == 0x80; more--) code = code << 6 | (*(*text)++ & 0x3F);
    return code;
}

/* All in ASCII and on one line: PowerShell reads a program's output by lines, in a code page of its
 * own, and takes curly quotes for straight ones. */
static const char *for_powershell(const char *text) {
    char *result = cli_alloc(strlen(text) + 1, 40), *end = result;
    *end++ = '"';
    while (*text) {
        unsigned code = take_character(&text);
        if (code < ' ' || code > '~')
            end += snprintf(end, 40, "$([char]::ConvertFromUtf32(0x%X))", code);
        else
            end += snprintf(end, 40, "%s%c", strchr("\"$`", (int)code) ? "`" : "", code);
    }
    *end = '"';
    return result;
}

/* What a loop gives to `set`. cmd has parsed its line by then, so the value needs no escapes. */
static const char *for_cmd(const char *name, const char *value) {
    const char *line =
        strpbrk(value, "\r\n") ? NULL : cli_for_cmd(cli_format("%s=%s", name, value));
    if (!line)
        cli_fail("cmd cannot read the new value of %s; run chcp 65001 first, or use PowerShell",
                 name);
    return line;
}

const char *cli_assignment(cli_shell shell, const char *name, const char *value) {
    switch (shell) {
    case CLI_CMD: return for_cmd(name, value ? value : "");
    case CLI_POWERSHELL:
        return cli_format("$env:%s = %s", name, value ? for_powershell(value) : "$null");
    case CLI_FISH:
        return value ? cli_format("set -gx %s '%s'", name, escaped(value, "'\\", "\\"))
                     : cli_format("set -e %s", name);
    default:
        return value ? cli_format("export %s=%s", name, for_sh(value))
                     : cli_format("unset %s", name);
    }
}

const char *cli_env_command(cli_shell shell, const char *words) {
    switch (shell) {
    case CLI_CMD:
        return cli_format("for /f \"delims=\" %%i in ('kiln env %s --shell cmd') do @set \"%%i\"",
                          words);
    case CLI_POWERSHELL: return cli_format("kiln env %s | Invoke-Expression", words);
    case CLI_FISH: return cli_format("kiln env %s | source", words);
    default: return cli_format("eval \"$(kiln env %s)\"", words);
    }
}

static bool is_for_powershell(void) { return cli_platform.shell == CLI_POWERSHELL; }

const char *cli_quoted(const char *text) {
    if (!is_for_powershell()) return for_sh(text);
    return is_plain(text, "\\/._-:") ? text : for_powershell(text);
}

const char *cli_quoted_program(const char *path) {
    const char *word = cli_quoted(path);
    return is_for_powershell() && word != path ? cli_format("& %s", word) : word;
}

const char *cli_unset(const char *name) { return cli_assignment(cli_platform.shell, name, NULL); }

const char *cli_prepending(const char *list, const char *folder) {
    if (!is_for_powershell())
        return cli_format("export %s=%s${%s:+:$%s}", list, for_sh(folder), list, list);
    return cli_format("$env:%s = %s + $env:%s", list, for_powershell(cli_format("%s;", folder)),
                      list);
}

const char *cli_and_then(const char *first, const char *second) {
    return cli_format(is_for_powershell() ? "%s; if ($?) { %s }" : "%s && %s", first, second);
}
