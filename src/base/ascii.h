/* Numbers and words that read and print the same whatever locale the host program has set. The C
 * library's own follow it: a comma for the decimal mark, or in Turkish an I that is no capital i.
 */
#pragma once

#include "base/error.h"

#include <stdarg.h>

/* As vsnprintf and strtod. */
int kiln_print_va(char *to, size_t size, const char *format, va_list arguments) KILN_PRINTF(3, 0);
double kiln_parse_real(const char *text, char **end);

static inline int kiln_small_letter(char c) { return c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c; }
static inline bool kiln_is_letter(char c) {
    return kiln_small_letter(c) >= 'a' && kiln_small_letter(c) <= 'z';
}

/* These ignore case. */
bool kiln_begins_with_word(const char *text, const char *word);
bool kiln_is_same_word(const char *a, const char *b);
bool kiln_holds_word(const char *text, const char *word);

/* In the pattern, * stands for any text. Nothing else is special, as names hold brackets. */
bool kiln_matches_wildcards(const char *pattern, const char *name);

/* Ends the text at `*rest` at its first separator, and returns it. `*rest` becomes what follows, or
 * NULL after the last part. */
char *kiln_split(char **rest, const char *separators);
