/* A matmul or a convolution seen as one product:
 *     result[batches, rows, filters] = input[batches, rows, taps * channels] * weights' */
#pragma once

#include "cuda/product/macros.h"

typedef struct {
    const kiln_group *group;
    const kiln_node *anchor;
    bool is_conv, tf32;
    kiln_dtype type, input_type; /* they differ only for UINT8 inputs and INT8 weights */
    int element_bytes;
    const kiln_operand *input, *weights; /* NULL behind a prologue */
    bool packs_weights;                  /* they are constant, and the same for every batch */

    int batch_rank, row_rank, row_axes[KILN_MAX_RANK], column_axis; /* of the result */
    kiln_dim batches, rows, filters, channels;                      /* channels of one group */
    int64_t groups, taps;
    int64_t merged_groups; /* how many there are after merging */
    int64_t merged;        /* narrow groups run this many at a time, with block-diagonal weights */

    /* A matmul's rows are images of one pixel, and a volume's are its output planes. */
    kiln_window window, across_planes;
    kiln_dim images, in_z, in_y, in_x;
    bool is_volume;
    bool is_pointwise; /* row r of the result reads only row r of the input */
} kiln_product;

/* False if the group is not such a product, or has a type that only the plain kernel takes. */
bool kiln_product_of(const kiln_group *group, kiln_product *product);

/* Whether each pixel of the result reads only the same pixel of the input. */
bool kiln_is_pointwise_conv(const kiln_node *conv);
bool kiln_is_depthwise(const kiln_node *conv);
/* A 16-bit convolution over at most 4 channels: the first layer of an image network. */
bool kiln_is_stem(const kiln_node *conv);

/* Of one merged group. Only for packed weights. */
int64_t kiln_product_width(const kiln_product *product);
int64_t kiln_product_group_filters(const kiln_product *product);

/* The distance in elements between rows of an operand that is shaped like the input or the result.
 * NULL unless its rows are evenly spaced, contiguous and aligned to 16 bytes. */
kiln_dim kiln_product_pitch(const kiln_product *product, const kiln_operand *operand);

/* Whether an operand of the epilogue varies only by column. */
bool kiln_is_same_for_all_rows(const kiln_product *product, const kiln_operand *operand);
/* Whether that holds for all of its constants. */
bool kiln_has_column_constants(const kiln_product *product);

/* Channel c of tap t of filter f goes to
 *     f * filter_stride + t * tap_stride + c / block * block_stride + c % block.
 * With `run` 1 or 4, filters are reordered so that a thread's sums come in runs of that many
 * neighbours; 2 is the natural order. */
typedef struct {
    int64_t elements, filter_stride, tap_stride, block, block_stride;
    int run;
} kiln_weight_layout;
kiln_view kiln_product_pack(kiln_kernel *kernel, const kiln_product *product,
                            const kiln_weight_layout *layout);

/* The packings that families offer. */
enum {
    KILN_PACKED_IN_ROWS = 1,
    KILN_PACKED_IN_STEPS,
    KILN_PACKED_BY_TAP,
    KILN_PACKED_FOR_STEM,
    KILN_PACKED_SPARSE
};

/* Each filter as one row, with taps and rows padded to multiples of the given bytes. */
kiln_weight_layout kiln_product_rows(const kiln_product *product, int tap_alignment,
                                     int row_alignment);
/* KILN_PACKED_IN_ROWS, which gemv, mma and wgmma all read, so one copy serves any count of rows. */
kiln_weight_layout kiln_product_shared_rows(const kiln_target *target, const kiln_product *product);
/* KILN_PACKED_BY_TAP: a depthwise layer's, with each tap's channels together. */
kiln_weight_layout kiln_product_by_tap(const kiln_product *product);
/* Packs rows, and defines WEIGHTS, WEIGHT_PITCH and WEIGHT_RUN. */
void kiln_product_define_rows(kiln_kernel *kernel, const kiln_product *product,
                              const kiln_weight_layout *rows);

/* Defines OPERAND, INPUT_TYPE, SUM, BATCHES, ROWS, FILTERS, CHANNELS, GROUP_CHANNELS,
 * GROUP_FILTERS, TAPS, IMAGES, and for X, Y and Z: IN_, OUT_, WINDOW_, STRIDE_, DILATION_ and PAD_.
 */
void kiln_product_define(kiln_kernel *kernel, const kiln_product *product);

/* What kernels/merged_groups.cuh needs, for a kernel that reads `width` channels for each filter.
 */
void kiln_product_define_own_group(kiln_kernel *kernel, const kiln_product *product, int64_t width);

/* For a writer of `lanes` neighbouring columns, whose coordinates are batch, row and column. */
kiln_walk kiln_product_result_walk(const kiln_product *product, int lanes);
/* read_input(p, batch, image, y, x, channel, v) and read_weights(p, batch, filter, channel, v):
 * 16 bytes' worth of channels, from any layout and through any prologue. `image` counts a volume's
 * planes, and the weights' `channel` runs on from tap to tap, each padded to 16 bytes. */
void kiln_product_emit_input_reader(kiln_kernel *kernel, const kiln_product *product);
void kiln_product_emit_weight_reader(kiln_kernel *kernel, const kiln_product *product);
/* NAME(batch): the offset of a batch in a matmul's operand. */
void kiln_product_define_batch_offset(kiln_kernel *kernel, const kiln_product *product,
                                      const char *name, const kiln_operand *operand);

/* For cost models, at given values of the symbols. */
typedef struct {
    double batches, rows, filters, depth; /* depth counts merged groups' zeros */
    double memory_us;                     /* to move the group's activations once */
    double epilogue_cycles;               /* of one multiprocessor, for each result */
} kiln_product_load;
kiln_product_load kiln_product_load_at(const kiln_target *target, const kiln_product *product,
                                       const int64_t *symbols);
