/* Where the two sides of a fork meet again. */
#pragma once

#include "lower/lowering.h"

/* Where layers are being lowered to. */
typedef struct {
    kiln_scope *scope;
    kiln_builder b;
} kiln_path;

/* A tensor that the fork makes, and that is needed after it. */
typedef struct {
    const char *name;
    bool is_read; /* by a later layer; else it is only an output of the block */
} kiln_live;

typedef struct {
    kiln_arena *arena;
    kiln_scope *scope;
    kiln_builder b;
    kiln_question question;
    kiln_path *sides[2]; /* by the answer */
    KILN_LIST(kiln_live) live;

    size_t symbol_count, value_count; /* those from here on belong to a side */
    kiln_map common_sizes;            /* by a pair of the sides' sizes */
} kiln_fork;

kiln_fork kiln_fork_at(kiln_arena *arena, const kiln_path *way, kiln_question question);

/* Whether the layers that follow can be lowered once for both sides, and as well. */
bool kiln_can_join(kiln_fork *fork);

/* Binds each live name in the fork's scope. */
void kiln_join_sides(kiln_fork *fork);
