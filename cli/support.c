/* Memory and text. */
#include "cli.h"

#include <stdarg.h>
#include <stdlib.h>

void *cli_allocated(void *memory) {
    if (!memory) cli_fail("out of memory");
    return memory;
}

void *cli_alloc(size_t count, size_t size) {
    return cli_allocated(calloc(count ? count : 1, size));
}

void *cli_grow(void *items, size_t count, size_t size) {
    bool is_full = (count & (count - 1)) == 0;
    return is_full ? cli_allocated(realloc(items, (count ? 2 * count : 1) * size)) : items;
}

char *cli_format(const char *format, ...) {
    va_list arguments, again;
    va_start(arguments, format);
    va_copy(again, arguments);
    size_t size = (size_t)vsnprintf(NULL, 0, format, again) + 1;
    va_end(again);
    char *text = cli_alloc(size, 1);
    vsnprintf(text, size, format, arguments);
    va_end(arguments);
    return text;
}

void cli_json_string(FILE *file, const char *text) {
    fputc('"', file);
    for (const unsigned char *at = (const unsigned char *)text; *at; at++)
        if (*at < ' ' || *at == '"' || *at == '<' || *at == '\\')
            fprintf(file, "\\u%04x", *at);
        else
            fputc(*at, file);
    fputc('"', file);
}
