/* The plan file. */
#pragma once

#include "program/program.h"

typedef struct {
    kiln_graph *graph;
    const char *precision; /* as the user asked for it */
    /* Over the graph's dimensions and constants. A CPU program keeps only its layers. */
    KILN_LIST(kiln_program *) programs;
    kiln_mapped_files files; /* where its constants lie */
    kiln_bytes network;      /* as engine/kept_network.c writes it; empty unless it is refittable */
    size_t unreadable_targets; /* sections in a launch format that this release does not know */
    uint64_t identity;    /* a checksum of the graph and its weights, in a plan that was read */
    kiln_seal weights[2]; /* of its two pools, in a plan that was read */
    bool has_invented_ranges, has_invented_weights; /* then it is good only for timing */
} kiln_plan;

/* The file, as pieces to be joined. Weights are not copied, so verify the plan's files afterwards.
 */
kiln_pieces kiln_plan_write(kiln_arena *arena, const kiln_plan *plan);
size_t kiln_pieces_size(const kiln_pieces *pieces);

/* Verifies and decodes a file, whose bytes must outlive the plan. `name` is for messages. */
kiln_plan *kiln_plan_read(kiln_arena *arena, kiln_bytes file, bool mapped, const char *name);

/* Whether the bytes begin as a plan does, whole or not. */
bool kiln_plan_recognize(kiln_bytes file);
