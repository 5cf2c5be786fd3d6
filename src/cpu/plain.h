/* The plain tactic: each node by itself, over dense tensors. It shares no code with the fast
 * kernels, which are checked against it, and it also runs the primitives that are too rare for one.
 */
#pragma once

#include "cpu/launch.h"

void kiln_cpu_make_plain(const kiln_group *group, kiln_program_builder *out);

/* A launch that evaluates one node. The addresses are of its dense operands, then its results. */
void kiln_cpu_add_evaluation(kiln_program_builder *out, const kiln_node *node,
                             const kiln_address *addresses);

/* A copy that outlives the graph, with its values' types and shapes but no links to other nodes. */
const kiln_node *kiln_cpu_keep_node(kiln_arena *arena, const kiln_node *node);

/* Simple loops that are quicker than the reference evaluation. `row` has room for one sum's terms,
 * at four bytes each, twice over. */
bool kiln_cpu_has_plain_product(const kiln_node *node);
kiln_dim kiln_cpu_product_depth(const kiln_node *node);
void kiln_cpu_plain_product(const kiln_node *node, const int64_t *symbols, const kiln_tensor *in,
                            kiln_tensor *out, void *row);
