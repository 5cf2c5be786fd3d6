/* A JSON writer. `key` is NULL inside an array and at the top. Start it as {.text.arena = arena}.
 */
#pragma once

#include "base/text.h"

typedef struct {
    kiln_text text;
    bool needs_comma;
} kiln_json;

/* `bracket` is '{' or '[' to open, and '}' or ']' to close. */
void kiln_json_open(kiln_json *json, const char *key, char bracket);
void kiln_json_close(kiln_json *json, char bracket);
/* NULL and numbers that are not finite are written as null; bytes that are not UTF-8 as U+FFFD. */
void kiln_json_string(kiln_json *json, const char *key, const char *value);
void kiln_json_int(kiln_json *json, const char *key, int64_t value);
void kiln_json_float(kiln_json *json, const char *key, double value);
void kiln_json_bool(kiln_json *json, const char *key, bool value);
