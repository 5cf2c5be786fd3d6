/* Protobuf's text format, read without a schema. */
#pragma once

#include "base/os.h"

typedef struct kiln_text_field kiln_text_field;
typedef KILN_LIST(kiln_text_field) kiln_text_fields;

/* A list in brackets is read as a repeated field. */
struct kiln_text_field {
    const char *name;
    const char *value; /* without quotes; NULL for a message */
    kiln_text_fields fields;
    int line;
    bool consulted;
};

kiln_text_field kiln_read_prototxt(kiln_arena *arena, kiln_bytes text);

/* Whether the text begins with a field that has one of these names, which end with NULL. */
bool kiln_prototxt_begins_with(kiln_bytes text, const char *const *names);

/* The first field of that name after `after`, which may be NULL; NULL if there is none. */
kiln_text_field *kiln_text_next(const kiln_text_field *message, const char *name,
                                kiln_text_field *after);

#define KILN_EACH_NAMED(field, message, name)                                                      \
    for (kiln_text_field *field = NULL; (field = kiln_text_next(message, name, field));)

/* A field's value. These raise, naming the line, if it is of another kind. */
const char *kiln_text_word(const kiln_text_field *field);
int64_t kiln_text_int(const kiln_text_field *field);
double kiln_text_real(const kiln_text_field *field);
bool kiln_text_bool(const kiln_text_field *field);
/* Whether the value is a number, and that number. */
bool kiln_text_is_number(const kiln_text_field *field, double *number);
