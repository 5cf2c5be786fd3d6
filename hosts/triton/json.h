/* Reads the server's own JSON in place. A value is a pointer to its first character, and NULL is a
 * value that is absent, which every function here accepts. */
#ifndef KILN_TRITON_JSON_H
#define KILN_TRITON_JSON_H

#include <stdio.h>

#include "../shared/support.h"

typedef const char *json;

/* The items of an array, or the keys of an object. */
json json_first(json container);
json json_next(json item);
#define JSON_EACH(item, container)                                                                 \
    for (json item = json_first(container); item; item = json_next(item)) /* NOLINT */

json json_value_of(json key);
json json_member(json object, const char *key);

/* The first object of an array whose member `key` is `text`. */
json json_find(json array, const char *key, const char *text);

bool json_is(json string, const char *text);
bool json_is_true(json value);
int64_t json_integer(json number); /* which may be in quotes; 0 if absent */
char *json_text(host_pool *pool, json string, kiln_error *error); /* "" if absent */

void json_write_value(FILE *out, json value);
void json_write_text(FILE *out, const char *text);

#endif
