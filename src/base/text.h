/* Strings in arenas. */
#pragma once

#include "base/arena.h"

#include <stdarg.h>

/* A growing string; start it as {.arena = arena}. */
typedef struct {
    kiln_arena *arena;
    char *data;
    size_t length, capacity;
} kiln_text;

void kiln_append(kiln_text *text, const char *format, ...) KILN_PRINTF(2, 3);
void kiln_append_va(kiln_text *text, const char *format, va_list arguments) KILN_PRINTF(2, 0);
void kiln_append_bytes(kiln_text *text, const void *data, size_t size);
static inline const char *kiln_text_string(const kiln_text *text) {
    return text->data ? text->data : "";
}

char *kiln_format(kiln_arena *arena, const char *format, ...) KILN_PRINTF(2, 3);
char *kiln_string(kiln_arena *arena, const void *data, size_t length);
