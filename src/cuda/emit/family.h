/* What the general families share: how a group's operands lie in memory, and pieces of stub. */
#pragma once

#include "cuda/kernel.h"

#include <string.h>

static inline kiln_dims *kiln_group_dims(const kiln_group *group) {
    return kiln_dims_of(group->outputs.items[0].view.offset);
}

static inline bool kiln_group_is(const kiln_group *group, kiln_op op) {
    return group->anchor && group->anchor->op == op;
}

/* survey.c */

/* With NULL for `symbols`, at their usual values. */
int64_t kiln_size_at(kiln_dim size, const int64_t *symbols);
double kiln_elements_at(const kiln_value *value, const int64_t *symbols);
/* What the group must read and write. */
double kiln_group_traffic(const kiln_group *group, const int64_t *symbols);

/* Axes from outermost to innermost: of the largest output, and of the largest input that a value
 * is computed from. */
void kiln_output_order(const kiln_group *group, int *order);
void kiln_source_order(const kiln_target *target, const kiln_group *group, const kiln_value *value,
                       int *order);
/* The axis of a nest's outputs, other than `except`, along which most input is contiguous, or -1.
 */
int kiln_crossing_axis(const kiln_target *target, const kiln_group *group, int except);

/* Sets a coordinate's lanes to the fewest that need the fewest accesses for each element, in a
 * reader of `value` or with NULL in the nest. They are a power of two, at most `most`. */
void kiln_choose_lanes(const kiln_target *target, const kiln_group *group, const kiln_value *value,
                       kiln_walk *walk, int coordinate, int most);

/* family.c */

/* Offers "plain", estimated as so many launches, the group's traffic, and `work_us`. */
void kiln_offer_plain(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                      int launches, double work_us, kiln_arena *arena, kiln_offers *offers);

/* Names the type that holds an element of `value`. */
void kiln_define_type(kiln_kernel *kernel, const char *name, const kiln_value *value);
/* Defines Value, which holds an element of that type, and Sum, in which such elements add up. */
void kiln_define_types(kiln_kernel *kernel, kiln_dtype dtype);
/* Defines COMBINE, for combine.cuh. */
void kiln_define_combine(kiln_kernel *kernel, kiln_combine combine);
/* A floating-point literal of that type's value type. */
void kiln_define_number(kiln_kernel *kernel, const char *name, kiln_dtype dtype, double number);
/* The largest block that still gives every SM a few of them. */
int kiln_block_for(const kiln_target *target, double threads);
/* Launches one thread for each of ITEMS, in blocks of BLOCK. */
void kiln_define_items(kiln_kernel *kernel, kiln_dim items, int block);
/* A view of `bytes` of workspace. */
kiln_view kiln_workspace_view(kiln_program_builder *out, kiln_dim bytes);

/* An image as batch, channel, depth, height and width, of which a 2-D one has a depth of 1. */
kiln_walk kiln_image_walk(const kiln_value *image, int channel_lanes);
/* For window.cuh: the window of a pool or convolution, and a thread for `lanes` channels of
 * `strip` neighbouring pixels. */
void kiln_define_window(kiln_kernel *kernel, const kiln_window *window, int lanes, int strip);

/* sort.c */

typedef struct {
    const kiln_value *keys;
    kiln_walk walk; /* rows, then the elements to sort */
    kiln_dim keep;  /* how many of each row's first must be right */
    bool descending;
    kiln_dim wrap;           /* if not NULL, it is added to negative keys */
    const kiln_value *floor; /* if not NULL, a scalar: only keys above it are sorted */
} kiln_sort;
/* Adds the launches of a stable sort, and begins the kernel that follows. That has SORTED, the
 * `Entry`s row by row, and what sorting.cuh needs to read them. */
kiln_kernel *kiln_begin_after_sort(const kiln_target *target, const kiln_group *group,
                                   const kiln_sort *sort, kiln_program_builder *out);
