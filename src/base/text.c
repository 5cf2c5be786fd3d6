#include "base/text.h"

#include "base/ascii.h"

#include <string.h>

static char *reserve(kiln_text *text, size_t extra) {
    if (text->length + extra >= text->capacity) {
        size_t capacity = 2 * text->length + extra + 1;
        char *data = kiln_alloc(text->arena, capacity, 1);
        if (text->length) memcpy(data, text->data, text->length);
        text->data = data;
        text->capacity = capacity;
    }
    return text->data + text->length;
}

void kiln_append_va(kiln_text *text, const char *format, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    size_t length = (size_t)kiln_print_va(NULL, 0, format, again);
    va_end(again);
    kiln_print_va(reserve(text, length), length + 1, format, arguments);
    text->length += length;
}

void kiln_append(kiln_text *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    kiln_append_va(text, format, arguments);
    va_end(arguments);
}

void kiln_append_bytes(kiln_text *text, const void *data, size_t size) {
    char *end = reserve(text, size);
    if (size) memcpy(end, data, size);
    end[size] = '\0';
    text->length += size;
}

char *kiln_format(kiln_arena *arena, const char *format, ...) {
    kiln_text text = {.arena = arena};
    va_list arguments;
    va_start(arguments, format);
    kiln_append_va(&text, format, arguments);
    va_end(arguments);
    return text.data;
}

char *kiln_string(kiln_arena *arena, const void *data, size_t length) {
    char *string = kiln_alloc(arena, length + 1, 1);
    return length ? memcpy(string, data, length) : string;
}
