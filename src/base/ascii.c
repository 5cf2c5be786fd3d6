#include "base/ascii.h"

#include <string.h>

bool kiln_begins_with_word(const char *text, const char *word) {
    while (*word && kiln_small_letter(*text) == kiln_small_letter(*word)) text++, word++;
    return !*word;
}

bool kiln_is_same_word(const char *a, const char *b) {
    return kiln_begins_with_word(a, b) && !a[strlen(b)];
}

bool kiln_holds_word(const char *text, const char *word) {
    while (*text && !kiln_begins_with_word(text, word)) text++;
    return kiln_begins_with_word(text, word);
}

bool kiln_matches_wildcards(const char *pattern, const char *name) {
    const char *after_star = NULL, *retry = NULL;
    while (*name) {
        if (*pattern == '*') {
            after_star = ++pattern;
            retry = name;
        } else if (*pattern == *name) {
            pattern++;
            name++;
        } else if (after_star) {
            pattern = after_star;
            name = ++retry;
        } else {
            return false;
        }
    }
    while (*pattern == '*') pattern++;
    return !*pattern;
}

char *kiln_split(char **rest, const char *separators) {
    char *first = *rest, *end = strpbrk(first, separators);
    if (end) *end++ = '\0';
    *rest = end;
    return first;
}
