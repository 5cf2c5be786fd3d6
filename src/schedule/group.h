/* A group: the nodes that one kernel computes, and where its operands lie in memory. */
#pragma once

#include "program/program.h"

/* Element (i0, i1, ...) is at offset + i0 * stride[0] + i1 * stride[1] + ..., counted in elements.
 * Transposes, slices, broadcasts, most reshapes and most concats are views, and cost nothing. */
typedef struct {
    kiln_buffer
        *buffer; /* NULL for a constant: the view is over its blob, for the kernel to pack */
    const kiln_blob *constant;
    kiln_dim offset, stride[KILN_MAX_RANK];
} kiln_view;

typedef struct {
    const kiln_value *value;
    kiln_view view;
} kiln_operand;

/* An FP16 value that may be too large for its type, on a side where that can change an output. */
typedef struct {
    const kiln_value *value;
    bool above, below;
} kiln_overflow;

/* The compounds that serve any count of rows. */
typedef enum {
    KILN_FUSION_NONE,
    /* A product and its sibling, or a product and the moments of a value of its epilogue, which are
     * then its second output. */
    KILN_FUSION_PAIR,
    /* A convolution whose result only the anchor reads, with any excitation of the anchor's. */
    KILN_FUSION_EXPANSION,
    KILN_FUSION_POOLED,    /* a convolution, the anchor, and the pool that alone reads it */
    KILN_FUSION_SEPARABLE, /* a depthwise convolution, and the anchor that alone reads it */
    KILN_FUSION_CHAIN,     /* a product, the anchor, and one that reads only the same row of it */
    /* Attention, the product that gives its q, k and v, and the views between them. */
    KILN_FUSION_PROJECTED
} kiln_fusion;

/* With no anchor, a group is a loop nest of pointwise and movement nodes whose outputs share one
 * shape. With one, pointwise and movement nodes may feed the anchor (the prologue), and pointwise
 * nodes of its result's shape may follow it (the epilogue). Outputs never overlap inputs,
 * unless the group is in place. On CUDA, a softmax over at most 32 elements may stand where a
 * movement node may, and a statistic wherever a pointwise one may. */
typedef struct kiln_group {
    const kiln_node *anchor;
    KILN_LIST(const kiln_node *) nodes; /* in order, the anchor among them */
    KILN_LIST(kiln_operand) inputs, outputs;
    KILN_LIST(kiln_overflow) overflows; /* a kernel that rounds one of them reports a fault */
    bool shares_weights;     /* with other kernels: its own at other sizes, or another group's */
    bool has_sparse_weights; /* they have the 2:4 pattern, and the build may use that */
    bool is_in_place;        /* each operand that the anchor updates has the view of its result */
    bool overwrites;         /* memory that earlier groups have used for another value */

    /* A compound has the nodes of several groups. The last gives its anchor, a product. Before that
     * may come the group that computes the anchor's rows, perhaps with a norm, and then a
     * `sibling`: a product of the same rows that only the anchor's epilogue reads, as a gate is. */
    KILN_LIST(const struct kiln_group *) parts;
    const kiln_node *sibling;

    kiln_fusion fusion;
    const kiln_node *moments; /* of a pair */
    /* An excitation is two convolutions of one pixel, the first its anchor. Or else its anchor is a
     * convolution before them, whose result it also stores, and they read the mean of that. */
    bool is_excitation;
    kiln_dim when; /* it runs only if this is non-zero; NULL for always */
} kiln_group;

/* The input that holds this value, or NULL if the group computes it. */
const kiln_operand *kiln_group_input(const kiln_group *group, const kiln_value *value);

/* The operand of which a result differs in only a few places, or -1. */
int kiln_updated_operand(const kiln_node *anchor, size_t result);

/* If the operand is one of an input and an output that lie in one place, the other. */
const kiln_operand *kiln_update_of(const kiln_group *group, const kiln_operand *operand);

/* What an anchor's kernels need of an operand that they read from or write to memory. */
typedef struct {
    enum {
        KILN_LAYOUT_ANY,   /* any strides; `order` is a preference, if `prefers` */
        KILN_LAYOUT_INNER, /* the last axis of `order` has stride 1 */
        KILN_LAYOUT_ROWS,  /* and the other axes, in order, form rows with one pitch */
        KILN_LAYOUT_DENSE
    } need;
    bool prefers;
    int order[KILN_MAX_RANK]; /* axes from outermost to innermost */
    bool scatters; /* a result of 4 bytes or more may also be placed with its last axis innermost */
    int align;     /* bytes that divide the offset and outer strides; 0 for none */
} kiln_layout;

/* Whether the listed axes, outermost first, can be walked as one axis, and its stride. Axes of
 * size 1 are ignored; if all are, the stride is 0. */
bool kiln_view_merges(const kiln_operand *operand, const int *axes, int count, kiln_dim *stride);

/* Whether `axis` has stride 1 or size 1, and `elements` divides the offset and the other strides.
 */
bool kiln_view_is_aligned(const kiln_operand *operand, int axis, int64_t elements);
