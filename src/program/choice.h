/* Which tactic a layer runs at which sizes. */
#pragma once

#include "base/arena.h"

/* Work is operations, or elements for a pointwise group. Rows count apart from it only where they
 * vary apart from the rest, as a decoder's queries do from its keys; elsewhere they are 1. */
enum { KILN_SIZE_WORK, KILN_SIZE_ROWS, KILN_SIZE_COUNT };
enum { KILN_MOST_VARIANTS = 32 };

typedef struct {
    const char *tactic;            /* its text, since a plan outlives the library's families */
    int64_t most[KILN_SIZE_COUNT]; /* INT64_MAX for no bound */
} kiln_variant;

/* The first variant whose bounds all hold runs. The last has none. */
typedef KILN_LIST(kiln_variant) kiln_choice;

static inline kiln_variant kiln_unbounded_variant(const char *tactic) {
    return (kiln_variant){tactic, {INT64_MAX, INT64_MAX}};
}

/* For people: "a", or "a up to 4096 and 8 rows; b up to 8 rows; c". */
const char *kiln_choice_describe(kiln_arena *arena, const kiln_choice *choice);
