/* Forces the 2:4 pattern on weights, to see what speed a pruned model would have. */
#include "base/dtype.h"
#include "graph/sparsity.h"
#include "graph/tables.h"
#include "passes/match.h"
#include "passes/passes.h"
#include "passes/rule.h"

#include <math.h>
#include <string.h>

/* Of equal weights, the earlier stay. */
static void keep_two_largest(kiln_tensor *weights, int64_t first, int64_t stride) {
    double sizes[4];
    for (int k = 0; k < 4; k++)
        sizes[k] = fabs(kiln_load_float(weights->dtype, weights->data, first + k * stride));
    int64_t bytes = (int64_t)kiln_dtype_size(weights->dtype);
    for (int k = 0; k < 4; k++) {
        int ahead = 0;
        for (int other = 0; other < 4; other++)
            ahead += other < k ? sizes[other] >= sizes[k] : sizes[other] > sizes[k];
        if (ahead >= 2)
            memset((char *)weights->data + (first + k * stride) * bytes, 0, (size_t)bytes);
    }
}

static kiln_value *pruned(kiln_builder *b, const kiln_value *constant, int axis) {
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    kiln_tensor weights = kiln_tensor_of(constant->dtype, &constant->shape, NULL);
    weights.data = kiln_copy(arena, constant->constant->data, constant->constant->size, 1);
    kiln_blob_release_pages(constant->constant);
    int64_t stride = 1, count = kiln_tensor_count(&weights);
    for (int i = axis + 1; i < weights.rank; i++) stride *= weights.shape[i];
    for (int64_t first = 0; first < count; first += 4 * stride)
        for (int64_t i = 0; i < stride; i++) keep_two_largest(&weights, first + i, stride);
    kiln_value *result = kiln_constant(b, &weights);
    kiln_arena_destroy(arena);
    return result;
}

/* A model's own 8-bit weights lie behind a dequantisation, and perhaps a quantisation too. */
static kiln_value *prune_source(kiln_builder *b, const kiln_value *weights, int axis) {
    if (weights->constant) return weights->constant->size ? pruned(b, weights, axis) : NULL;
    const kiln_node *node = weights->producer;
    if (!node) return NULL;
    double zero;
    if (node->op == KILN_OP_TRANSPOSE)
        axis = node->attrs.transpose.from[axis];
    else if ((node->op != KILN_OP_DEQUANTIZE && node->op != KILN_OP_QUANTIZE) ||
             !kiln_value_is_uniform(node->in[2], &zero) || zero != 0)
        return NULL;
    kiln_value *source = prune_source(b, node->in[0], axis);
    return source ? kiln_redo_over(b, node, source) : NULL;
}

static bool prune_layer(void *user, kiln_builder *b, const kiln_node *node, kiln_value *const *in,
                        kiln_value **out) {
    (void)user;
    int axis = kiln_sparse_axis(node);
    if (axis < 0 || kiln_has_sparse_weights(node)) return false;
    kiln_value *weights = prune_source(b, in[1], axis);
    if (weights) out[0] = kiln_redo(b, node, (kiln_value *[]){in[0], weights});
    return weights;
}

void kiln_prune_weights(kiln_graph *graph, const kiln_config *config) {
    size_t layers = kiln_graph_rewrite(graph, prune_layer, NULL);
    if (layers)
        kiln_log(config, KILN_LOG_WARNING,
                 "sparsity was forced on the weights of %zu layers, so the outputs are not the "
                 "model's",
                 layers);
}
