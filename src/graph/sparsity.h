/* The 2:4 pattern: of each four weights along a product's depth, at most two are not zero. */
#pragma once

#include "graph/graph.h"

/* The axis of the weights that a matmul or an ungrouped convolution sums over, if they have a
 * constant shape and it is a multiple of four. For any other node, -1. */
int kiln_sparse_axis(const kiln_node *node);

/* Whether such a node's weights have the pattern, where they are a view of that blob. */
bool kiln_is_sparse_view(const kiln_node *node, const kiln_blob *blob, int64_t offset,
                         const int64_t *strides);
/* The same where they are a constant of the graph. */
bool kiln_has_sparse_weights(const kiln_node *node);
