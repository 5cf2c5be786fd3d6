/* Arithmetic on views. An axis of size 1 always has stride 0. */
#pragma once

#include "schedule/group.h"

/* reshape, transpose, broadcast, slice */
bool kiln_op_is_view(kiln_op op);

double kiln_usual_elements(const kiln_value *value);
bool kiln_value_is_empty(const kiln_value *value);
bool kiln_shape_is_late(const kiln_shape *shape);

/* Row-major order and that need. */
kiln_layout kiln_row_major(int need);

/* Strides for the layout's order, with the pitch padded to its alignment, over no buffer yet. */
kiln_view kiln_view_in_layout(kiln_dims *dims, const kiln_value *value, const kiln_layout *layout);
kiln_view kiln_dense_view(kiln_dims *dims, const kiln_value *value);

/* The order of a view's axes, by falling stride. */
kiln_layout kiln_layout_of_view(const kiln_view *view, int rank, int align);

/* One past the last element of a view with no negative stride. */
kiln_dim kiln_view_extent(const kiln_value *value, const kiln_view *view);

/* Turns a view of a view node's operand into one of its result. False if strides cannot say it. */
bool kiln_view_forward(const kiln_node *node, kiln_view *view);
/* The reverse, which only a transpose or a reshape has. */
bool kiln_view_backward(const kiln_node *node, kiln_view *view);

/* Whether the view gives what the layout needs, and whether it also gives what it prefers. */
bool kiln_view_meets(const kiln_value *value, const kiln_view *view, const kiln_layout *layout);
bool kiln_view_suits(const kiln_value *value, const kiln_view *view, const kiln_layout *layout);

bool kiln_view_equal(const kiln_view *a, const kiln_view *b, int rank);
/* Whether the value's shape and the view hold no symbol, and whether they hold a late one. */
bool kiln_view_is_static(const kiln_value *value, const kiln_view *view);
bool kiln_view_is_late(const kiln_value *value, const kiln_view *view);

/* Bytes that divide the address of the buffer. */
int kiln_buffer_alignment(const kiln_buffer *buffer);
