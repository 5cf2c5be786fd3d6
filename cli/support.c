/* Memory, text and time. */
#include "cli.h"

#include <stdarg.h>
#include <stdlib.h>
#include <time.h>

void *cli_allocated(void *memory) {
    if (!memory) cli_fail("out of memory");
    return memory;
}

void *cli_alloc(size_t count, size_t size) {
    return cli_allocated(calloc(count ? count : 1, size));
}

void *cli_grow(void *items, size_t count, size_t size) {
    bool is_full = (count & (count - 1)) == 0;
    return is_full ? cli_allocated(reallocarray(items, count ? 2 * count : 1, size)) : items;
}

char *cli_format(const char *format, ...) {
    char *text;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    return cli_allocated(length < 0 ? NULL : text);
}

double cli_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void cli_json_string(FILE *file, const char *text) {
    fputc('"', file);
    for (const unsigned char *at = (const unsigned char *)text; *at; at++)
        if (*at < ' ' || *at == '"' || *at == '\\')
            fprintf(file, "\\u%04x", *at);
        else
            fputc(*at, file);
    fputc('"', file);
}
