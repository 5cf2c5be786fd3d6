#include "base/json.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

/* Bytes in the UTF-8 character at `at`, or 0 if there is none. */
static size_t character_length(const unsigned char *at) {
    static const uint32_t lowest[] = {0, 0, 0x80, 0x800, 0x10000};
    if (*at < 0x80) return 1;
    if (*at < 0xC0 || *at >= 0xF8) return 0;
    size_t length = *at < 0xE0 ? 2 : *at < 0xF0 ? 3 : 4;
    uint32_t code = *at & (0x7Fu >> length);
    for (size_t i = 1; i < length; i++) {
        if (at[i] >> 6 != 2) return 0;
        code = code << 6 | (at[i] & 0x3Fu);
    }
    bool surrogate = code >= 0xD800 && code < 0xE000;
    return code < lowest[length] || code > 0x10FFFF || surrogate ? 0 : length;
}

static void append_quoted(kiln_text *text, const char *string) {
    kiln_append_bytes(text, "\"", 1);
    for (const unsigned char *at = (const unsigned char *)string; *at;) {
        size_t length = character_length(at);
        if (*at == '"' || *at == '\\')
            kiln_append(text, "\\%c", *at);
        else if (!length || *at < ' ')
            kiln_append(text, "\\u%04x", length ? *at : 0xFFFD);
        else
            kiln_append_bytes(text, at, length);
        at += length ? length : 1;
    }
    kiln_append_bytes(text, "\"", 1);
}

static kiln_text *begin_value(kiln_json *json, const char *key) {
    if (json->needs_comma) kiln_append_bytes(&json->text, ", ", 2);
    json->needs_comma = true;
    if (key) {
        append_quoted(&json->text, key);
        kiln_append_bytes(&json->text, ": ", 2);
    }
    return &json->text;
}

void kiln_json_open(kiln_json *json, const char *key, char bracket) {
    kiln_append_bytes(begin_value(json, key), &bracket, 1);
    json->needs_comma = false;
}

void kiln_json_close(kiln_json *json, char bracket) {
    kiln_append_bytes(&json->text, &bracket, 1);
    json->needs_comma = true;
}

void kiln_json_string(kiln_json *json, const char *key, const char *value) {
    if (value)
        append_quoted(begin_value(json, key), value);
    else
        kiln_append(begin_value(json, key), "null");
}

void kiln_json_int(kiln_json *json, const char *key, int64_t value) {
    kiln_append(begin_value(json, key), "%" PRId64, value);
}

void kiln_json_float(kiln_json *json, const char *key, double value) {
    kiln_append(begin_value(json, key), isfinite(value) ? "%.9g" : "null", value);
}

void kiln_json_bool(kiln_json *json, const char *key, bool value) {
    kiln_append(begin_value(json, key), "%s", value ? "true" : "false");
}
