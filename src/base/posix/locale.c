/* Numbers in the plain "C" locale. */
#include "base/ascii.h"
#include "base/posix/posix.h"

#include <locale.h>
#include <stdio.h>
#include <stdlib.h>

locale_t kiln_plain_locale(void) { return newlocale(LC_ALL_MASK, "C", (locale_t)0); }

int kiln_print_va(char *to, size_t size, const char *format, va_list arguments) {
    locale_t plain = kiln_plain_locale(), before = uselocale(plain);
    int length = vsnprintf(to, size, format, arguments);
    uselocale(before);
    freelocale(plain);
    return length;
}

double kiln_parse_real(const char *text, char **end) {
    locale_t plain = kiln_plain_locale();
    double number = strtod_l(text, end, plain);
    freelocale(plain);
    return number;
}
