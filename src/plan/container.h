/* A plan's outer form: a header, a table, and sections whose checksums cover every byte. */
#pragma once

#include "plan/plan.h"

enum { KILN_PLAN_ALIGNMENT = 64 };

typedef struct {
    char kind[4];
    uint32_t version;
    kiln_pieces pieces; /* just one, in a section that was read */
    uint64_t checksum;
} kiln_section;

typedef KILN_LIST(kiln_section) kiln_sections;

/* Appends bytes, then zeros up to the alignment; returns how many in all. */
size_t kiln_pieces_add(kiln_arena *arena, kiln_pieces *pieces, kiln_bytes bytes);

kiln_pieces kiln_container_write(kiln_arena *arena, const kiln_sections *sections);
kiln_sections kiln_container_read(kiln_arena *arena, kiln_bytes file, const char *name);
