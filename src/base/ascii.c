#include "base/ascii.h"

#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

bool kiln_begins_with_word(const char *text, const char *word) {
    while (*word && kiln_small_letter(*text) == kiln_small_letter(*word)) text++, word++;
    return !*word;
}

bool kiln_is_same_word(const char *a, const char *b) {
    return kiln_begins_with_word(a, b) && !a[strlen(b)];
}
