#include "graph/sparsity.h"

#include "base/dtype.h"

#include <stdlib.h>
#include <string.h>

int kiln_sparse_axis(const kiln_node *node) {
    bool is_conv = node->op == KILN_OP_CONV && node->attrs.conv.groups == 1;
    if (!is_conv && node->op != KILN_OP_MATMUL) return -1;
    const kiln_shape *shape = &node->in[1]->shape;
    int axis = is_conv ? 1 : shape->rank - 2;
    return kiln_shape_is_constant(shape) && kiln_dim_is_multiple_of(shape->dim[axis], 4) ? axis
                                                                                         : -1;
}

/* Strides are in bytes. */
typedef struct {
    int64_t size, stride;
} axis;

typedef struct {
    size_t element_bytes;
    uint32_t magnitude; /* the bits that a zero lacks */
    int64_t depth_stride;
    const axis *innermost;
} scan;

static inline bool holds_in_line(const scan *s, const char *at, size_t element_bytes) {
    for (int64_t i = 0; i < s->innermost->size; i++, at += s->innermost->stride) {
        int count = 0;
        for (int k = 0; k < 4; k++) {
            uint32_t bits = 0;
            memcpy(&bits, at + k * s->depth_stride, element_bytes);
            count += (bits & s->magnitude) != 0;
        }
        if (count > 2) return false;
    }
    return true;
}

static bool holds(const scan *s, const char *at, const axis *outer) {
    if (outer == s->innermost)
        return s->element_bytes == 1   ? holds_in_line(s, at, 1)
               : s->element_bytes == 2 ? holds_in_line(s, at, 2)
                                       : holds_in_line(s, at, 4);
    for (int64_t i = 0; i < outer->size; i++)
        if (!holds(s, at + i * outer->stride, outer + 1)) return false;
    return true;
}

static int outermost_first(const void *first, const void *second) {
    const axis *a = first, *b = second;
    int64_t left = a->size > 1 ? llabs(a->stride) : INT64_MAX;
    int64_t right = b->size > 1 ? llabs(b->stride) : INT64_MAX;
    return (left < right) - (left > right);
}

bool kiln_is_sparse_view(const kiln_node *node, const kiln_blob *blob, int64_t offset,
                         const int64_t *strides) {
    int depth = kiln_sparse_axis(node);
    if (depth < 0 || !blob->size) return false;
    const kiln_value *weights = node->in[1];
    int64_t bytes = (int64_t)kiln_dtype_size(weights->dtype);
    if (bytes > 4) return false;
    axis axes[KILN_MAX_RANK];
    for (int i = 0; i < weights->shape.rank; i++) {
        int64_t step = i == depth ? 4 : 1;
        axes[i] = (axis){kiln_dim_usual(weights->shape.dim[i]) / step, strides[i] * step * bytes};
    }
    qsort(axes, (size_t)weights->shape.rank, sizeof *axes, outermost_first);
    scan s = {(size_t)bytes, UINT32_MAX >> (32 - 8 * bytes + kiln_dtype_is_float(weights->dtype)),
              strides[depth] * bytes, axes + weights->shape.rank - 1};
    bool is_sparse = holds(&s, (const char *)blob->data + offset * bytes, axes);
    kiln_blob_release_pages(blob);
    return is_sparse;
}

bool kiln_has_sparse_weights(const kiln_node *node) {
    if (kiln_sparse_axis(node) < 0 || !node->in[1]->constant) return false;
    const kiln_shape *shape = &node->in[1]->shape;
    int64_t strides[KILN_MAX_RANK], stride = 1;
    for (int i = shape->rank - 1; i >= 0; i--)
        strides[i] = stride, stride *= kiln_dim_usual(shape->dim[i]);
    return kiln_is_sparse_view(node, node->in[1]->constant, 0, strides);
}
