/* A tactic: one way to run a group, as a family of kernels and a few numbers. Its text is what
 * plans, timing caches and reports hold, so a form's spelling never changes once released. */
#pragma once

#include "base/text.h"

#include <stddef.h>

enum { KILN_MOST_SETTINGS = 10, KILN_MOST_WORDS = 4 };

/* An int in a family's own struct. It is spelt as its label, and then its number or its word. */
typedef struct {
    const char *label;
    size_t offset;
    int least, most;
    bool is_optional; /* at its least, it is left out */
    const char *words[KILN_MOST_WORDS];
} kiln_setting;

#define KILN_NUMBER(label, type, field, least, most)                                               \
    { label, offsetof(type, field), least, most }
#define KILN_OPTIONAL_NUMBER(label, type, field, least, most)                                      \
    { label, offsetof(type, field), least, most, true }
/* The words stand for 0, 1 and so on. */
#define KILN_WORD(type, field, ...)                                                                \
    {                                                                                              \
        "", offsetof(type, field), 0, (int)KILN_COUNT(((const char *[]){__VA_ARGS__})) - 1, false, \
        {                                                                                          \
            __VA_ARGS__                                                                            \
        }                                                                                          \
    }

typedef struct {
    const char *family;
    kiln_setting settings[KILN_MOST_SETTINGS]; /* up to the first with no label */
} kiln_tactic_form;

typedef struct {
    const kiln_tactic_form *form;
    int values[KILN_MOST_SETTINGS];
} kiln_tactic;

/* Every group has this tactic: the simplest kernel, against which the tuner checks its winner. */
extern const kiln_tactic_form kiln_plain_form;
#define KILN_PLAIN_TACTIC ((kiln_tactic){&kiln_plain_form})
static inline bool kiln_is_plain(kiln_tactic tactic) { return tactic.form == &kiln_plain_form; }

bool kiln_tactic_equal(kiln_tactic a, kiln_tactic b);

/* From a family's struct, and back. Reading fails for another form, or a value out of range. */
kiln_tactic kiln_tactic_of(const kiln_tactic_form *form, const void *settings);
bool kiln_tactic_read(kiln_tactic tactic, const kiln_tactic_form *form, void *settings);
/* For a family whose tactics are an array of its structs: the one that matches, or NULL. */
const void *kiln_tactic_find(kiln_tactic tactic, const kiln_tactic_form *form, const void *table,
                             size_t count, size_t size);
#define KILN_TACTIC_IN(tactic, form, table)                                                        \
    kiln_tactic_find(tactic, form, table, KILN_COUNT(table), sizeof *(table))

/* Such as "wgmma 128x256 g2 t1 b1 k1 paired" or "pool lanes=8 strip=1". */
const char *kiln_tactic_text(kiln_arena *arena, kiln_tactic tactic);
/* False unless the whole text is a tactic of that form. */
bool kiln_tactic_parse(const char *text, const kiln_tactic_form *form, kiln_tactic *tactic);
