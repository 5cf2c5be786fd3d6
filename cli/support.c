/* Memory, text and the environment. */
#include "cli.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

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

const char *cli_environment(const char *name) {
    const char *value = getenv(name);
    return value && *value ? cli_format("%s", value) : NULL;
}

cli_paths cli_split_list(const char *list) {
    cli_paths entries = {0};
    for (const char *at = list && *list ? list : NULL; at;) {
        size_t length = strcspn(at, cli_system.list_separator);
        CLI_PUSH(&entries, cli_format("%.*s", (int)length, at));
        at = at[length] ? at + length + 1 : NULL;
    }
    return entries;
}

const char *cli_joined(const char *folder, const char *name) {
    bool has_separator = *folder && folder[strlen(folder) - 1] == cli_system.separator;
    return cli_format("%s%.*s%s", folder, !has_separator, &cli_system.separator, name);
}

const char *cli_folder_of(const char *path) {
    int length = (int)(cli_file_name(path) - path);
    return length ? cli_format("%.*s", length - 1, path) : ".";
}

/* Bytes in the UTF-8 character at `at`, or 0 if there is none. */
static size_t character_length(const unsigned char *at) {
    if (*at < 0xC2 || *at > 0xF4) return *at < 0x80;
    size_t length = *at < 0xE0 ? 2 : *at < 0xF0 ? 3 : 4;
    unsigned lowest = *at == 0xE0 ? 0xA0 : *at == 0xF0 ? 0x90 : 0x80;
    unsigned highest = *at == 0xED ? 0x9F : *at == 0xF4 ? 0x8F : 0xBF;
    for (size_t i = 1; i < length; i++)
        if (at[i] >> 6 != 2) return 0;
    return at[1] >= lowest && at[1] <= highest ? length : 0;
}

void cli_json_string(FILE *file, const char *text) {
    fputc('"', file);
    for (const unsigned char *at = (const unsigned char *)text; *at;) {
        size_t length = character_length(at);
        if (!length || *at < ' ' || *at == '"' || *at == '<' || *at == '\\')
            fprintf(file, "\\u%04x", length ? *at : 0xFFFD);
        else
            fwrite(at, 1, length, file);
        at += length ? length : 1;
    }
    fputc('"', file);
}
