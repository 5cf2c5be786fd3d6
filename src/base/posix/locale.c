/* Numbers in the plain "C" locale. */
#include "base/ascii.h"

#include <locale.h>
#include <stdio.h>
#include <stdlib.h>

/* The C library has this one ready, so asking for it neither allocates nor fails. */
static locale_t plain_locale(void) { return newlocale(LC_ALL_MASK, "C", (locale_t)0); }

int kiln_print_va(char *to, size_t size, const char *format, va_list arguments) {
    locale_t plain = plain_locale(), before = uselocale(plain);
    int length = vsnprintf(to, size, format, arguments);
    uselocale(before);
    freelocale(plain);
    return length;
}

double kiln_parse_real(const char *text, char **end) {
    locale_t plain = plain_locale();
    double number = strtod_l(text, end, plain);
    freelocale(plain);
    return number;
}
