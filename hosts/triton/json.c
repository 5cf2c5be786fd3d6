#include "json.h"

#include <stdlib.h>
#include <string.h>

static const char *after_blanks(const char *at) { return at + strspn(at, " \t\r\n"); }

static const char *after(json at) {
    if (!strchr("\"[{", *at)) return at + strcspn(at, ",]} \t\r\n");
    int depth = 0;
    do {
        if (*at == '"')
            for (at++; *at != '"'; at++) at += *at == '\\';
        depth += (*at == '[' || *at == '{') - (*at == ']' || *at == '}');
        at++;
    } while (depth);
    return at;
}

json json_first(json container) {
    if (!container || (*container != '[' && *container != '{')) return NULL;
    json item = after_blanks(container + 1);
    return *item == ']' || *item == '}' ? NULL : item;
}

json json_value_of(json key) { return key ? after_blanks(after_blanks(after(key)) + 1) : NULL; }

json json_next(json item) {
    if (!item) return NULL;
    const char *at = after_blanks(after(item));
    if (*at == ':') at = after_blanks(after(json_value_of(item)));
    return *at == ',' ? after_blanks(at + 1) : NULL;
}

json json_member(json object, const char *key) {
    JSON_EACH (name, object)
        if (json_is(name, key)) return json_value_of(name);
    return NULL;
}

json json_find(json array, const char *key, const char *text) {
    JSON_EACH (item, array)
        if (json_is(json_member(item, key), text)) return item;
    return NULL;
}

/* The server writes UTF-8 as it is, so \u stands only for a control character. */
static char take_character(const char **at) {
    static const char letters[] = "bfnrt", meanings[] = "\b\f\n\r\t";
    char c = *(*at)++;
    if (c != '\\') return c;
    c = *(*at)++;
    if (strchr(letters, c)) return meanings[strchr(letters, c) - letters];
    if (c != 'u') return c;
    char digits[5] = "";
    memcpy(digits, *at, 4);
    *at += 4;
    return (char)strtol(digits, NULL, 16);
}

bool json_is(json string, const char *text) {
    if (!string || *string++ != '"') return false;
    while (*string != '"')
        if (!*text || take_character(&string) != *text++) return false;
    return !*text;
}

bool json_is_true(json value) { return value && *value == 't'; }

int64_t json_integer(json number) {
    return number ? strtoll(number + (*number == '"'), NULL, 10) : 0;
}

char *json_text(host_pool *pool, json string, kiln_error *error) {
    if (!string || *string != '"') return host_copy_text(pool, "", error);
    char *text = host_allocate(pool, (size_t)(after(string) - string), 1, error), *to = text;
    for (string++; text && *string != '"';) *to++ = take_character(&string);
    return text;
}

void json_write_value(FILE *out, json value) {
    fwrite(value, 1, (size_t)(after(value) - value), out);
}

void json_write_text(FILE *out, const char *text) {
    fputc('"', out);
    for (; *text; text++) {
        if ((unsigned char)*text < ' ' || *text == '"' || *text == '\\')
            fprintf(out, "\\u%04x", *text);
        else
            fputc(*text, out);
    }
    fputc('"', out);
}
