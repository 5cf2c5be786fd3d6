/* What the files of the builder share, and the plan reader, which restores what they made. */
#pragma once

#include "base/map.h"
#include "graph/primitive.h"

struct kiln_graph_tables {
    kiln_arena *arena; /* of the two maps, which a prune empties */
    kiln_map results;  /* a node and its region -> its results */
    kiln_map small_constants;
    kiln_text key;
    KILN_LIST(kiln_blob *) owned;
    size_t source_bytes; /* in constants that were given, not folded */
    size_t owned_bytes;
    int64_t folding_work;
};

void kiln_tables_reset(kiln_graph *graph);

kiln_value *kiln_value_create(kiln_graph *graph, const kiln_type *type);
/* The one value that holds a small constant's elements; others stand for themselves. */
kiln_value *kiln_constant_intern(kiln_graph *graph, kiln_value *value);
kiln_value *kiln_constant_over(kiln_graph *graph, const kiln_type *type, kiln_blob *blob);
/* Zeroed, and freed by the first prune that finds it unused. */
kiln_blob *kiln_blob_create(kiln_graph *graph, size_t size);
/* A type with its sizes evaluated; `symbols` may be NULL if they are constant. */
kiln_tensor kiln_tensor_of(kiln_dtype dtype, const kiln_shape *shape, const int64_t *symbols);
/* Rejects or checks a type that no tensor can have. */
void kiln_demand_type(kiln_builder *b, const kiln_type *type);

bool kiln_has_constant_attrs(const kiln_node *node);
/* Each fills `out` and returns true, or declines. */
bool kiln_fold_constants(kiln_builder *b, const kiln_node *node, const kiln_type *types,
                         kiln_value **out);
bool kiln_fold_sizes(kiln_builder *b, const kiln_node *node, const kiln_type *type,
                     kiln_value **out);

/* Adds a node of the same graph whose operands have not changed, itself if it is still needed. */
void kiln_keep_node(kiln_builder *b, kiln_node *node, kiln_value **out);
/* Appends a copy of `draft` with new results. */
void kiln_append_node(kiln_builder *b, const kiln_node *draft, const kiln_type *types,
                      kiln_value **out);
/* The same for an if or a loop, whose regions and types it validates. */
void kiln_add_control(kiln_builder *b, const kiln_node *draft, const kiln_type *types,
                      kiln_value **out);
