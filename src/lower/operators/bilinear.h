/* Reads between the pixels of images whose size may differ from one sample to the next, as those
 * of a feature pyramid do. */
#pragma once

#include "lower/call.h"

/* All but `rows` broadcast against the samples. Axis 0 is y. */
typedef struct {
    kiln_value *rows;    /* [pixels, channels] */
    kiln_value *first;   /* int32: the row of the image's first pixel */
    kiln_value *size[2]; /* int32 */
} kiln_planes;

/* x[N,C,...] as rows of channels. */
kiln_value *kiln_pixel_rows(kiln_builder *b, kiln_value *x);
/* Numbers that the data gives for the first axis of `images`, validated, as int32. */
kiln_value *kiln_image_numbers(kiln_builder *b, kiln_value *given, const kiln_value *images);

/* Of `count` maps [N,C,H,W], those that int32 `level` and `image` choose. */
kiln_planes kiln_planes_of(kiln_call *c, kiln_value *const *maps, size_t count, kiln_value *level,
                           kiln_value *image);

typedef enum {
    KILN_BORDER_ZEROS,
    KILN_BORDER_REPEATS,
    KILN_BORDER_REPEATS_ONCE /* for one pixel's width, and then zeros, as in RoIAlign */
} kiln_border;

/* The samples, times `weight` unless that is NULL. The channels become a last axis. */
kiln_value *kiln_sample_bilinear(kiln_builder *b, const kiln_planes *planes, kiln_value *const *at,
                                 kiln_border border, kiln_value *weight);

/* TensorFlow's crop_and_resize of x[N,C,H,W], for boxes[R,4] and int32 image[R]: [R,C,h,w]. */
kiln_value *kiln_crop_and_resize(kiln_call *c, kiln_value *x, kiln_value *boxes, kiln_value *image,
                                 const kiln_dim *size, bool nearest, double outside);
