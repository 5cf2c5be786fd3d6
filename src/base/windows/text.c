/* Between UTF-8 and the system's UTF-16, and numbers in the plain "C" locale. */
#include "base/ascii.h"
#include "base/threads.h"
#include "base/windows/system.h"

#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

wchar_t *kiln_to_utf16(const char *text) {
    int count = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, text, -1, NULL, 0);
    wchar_t *wide = count ? malloc((size_t)count * sizeof *wide) : NULL;
    if (wide) MultiByteToWideChar(CP_UTF8, 0, text, -1, wide, count);
    return wide;
}

char *kiln_to_utf8(const wchar_t *text) {
    int size = WideCharToMultiByte(CP_UTF8, 0, text, -1, NULL, 0, NULL, NULL);
    char *narrow = size ? malloc((size_t)size) : NULL;
    if (narrow) WideCharToMultiByte(CP_UTF8, 0, text, -1, narrow, size, NULL, NULL);
    return narrow;
}

const char *kiln_system_reason(void) {
    enum { MOST = 160 };
    static _Thread_local char reason[3 * MOST + 1];
    wchar_t wide[MOST];
    DWORD code = GetLastError();
    DWORD count = FormatMessageW(FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS |
                                     FORMAT_MESSAGE_MAX_WIDTH_MASK,
                                 NULL, code, 0, wide, MOST, NULL);
    while (count && wcschr(L" .\r\n", wide[count - 1])) count--;
    reason[WideCharToMultiByte(CP_UTF8, 0, wide, (int)count, reason, 3 * MOST, NULL, NULL)] = '\0';
    if (!count) snprintf(reason, sizeof reason, "Windows error %lu", code);
    return reason;
}

static _locale_t locale;
static void create_locale(void) { locale = _create_locale(LC_ALL, "C"); }

static _locale_t plain_locale(void) {
    static kiln_once once;
    kiln_call_once(&once, create_locale);
    return locale;
}

/* _vsnprintf_l is older than C99, and neither ends the text nor gives its full length. */
int kiln_print_va(char *to, size_t size, const char *format, va_list arguments) {
    enum { AS_SNPRINTF = 2, ROUNDS_TO_EVEN = 32 };
    return __stdio_common_vsprintf(AS_SNPRINTF | ROUNDS_TO_EVEN, to, size, format, plain_locale(),
                                   arguments);
}

double kiln_parse_real(const char *text, char **end) {
    return _strtod_l(text, end, plain_locale());
}
