#include "lower/operators/bilinear.h"

#include "lower/formula.h"

kiln_value *kiln_pixel_rows(kiln_builder *b, kiln_value *x) {
    x = kiln_move_axis(b, x, 1, x->shape.rank - 1);
    return kiln_reshape(b, x, SHAPE(size_between(b, x, 0, x->shape.rank - 1), size_of(x, -1)));
}

kiln_value *kiln_image_numbers(kiln_builder *b, kiln_value *given, const kiln_value *images) {
    given = kiln_cast(b, given, KILN_INT64);
    return kiln_cast(b, kiln_validated(b, KILN_VALID_POSITION, given, size_of(images, 0)),
                     KILN_INT32);
}

static kiln_value *of_level(kiln_builder *b, const kiln_dim *sizes, size_t count,
                            kiln_value *level) {
    if (count == 1) return kiln_size_value(b, KILN_INT32, *sizes);
    return kiln_gather(b, kiln_sizes(b, KILN_INT32, SHAPE(kiln_size(b, (int64_t)count)), sizes),
                       level, 0);
}

kiln_planes kiln_planes_of(kiln_call *c, kiln_value *const *maps, size_t count, kiln_value *level,
                           kiln_value *image) {
    kiln_builder *b = c->b;
    kiln_value **rows = KILN_NEW(c->arena, kiln_value *, count);
    kiln_dim *starts = KILN_NEW(c->arena, kiln_dim, 3 * count), total = kiln_size(b, 0);
    kiln_dim *sizes[2] = {starts + count, starts + 2 * count};
    for (size_t i = 0; i < count; i++) {
        kiln_require_equal(b, size_of(maps[i], 0), size_of(maps[0], 0),
                           "the feature maps must have one batch size");
        rows[i] = kiln_pixel_rows(b, maps[i]);
        starts[i] = total;
        total = kiln_dim_add(total, size_of(rows[i], 0));
        for (int axis = 0; axis < 2; axis++) sizes[axis][i] = size_of(maps[i], 2 + axis);
    }
    kiln_planes planes = {kiln_concat(b, rows, count, 0)};
    for (int axis = 0; axis < 2; axis++) planes.size[axis] = of_level(b, sizes[axis], count, level);
    planes.first = mul(b, image, mul(b, planes.size[0], planes.size[1]));
    planes.first = add(b, planes.first, of_level(b, starts, count, level));
    return planes;
}

typedef struct {
    kiln_value *place[2], *weight[2];
} neighbours;

static kiln_value *lies_between(kiln_builder *b, kiln_value *x, double low, kiln_value *high) {
    kiln_value *above = at_most(b, kiln_scalar(b, x->dtype, low), x);
    return both(b, above, at_most(b, x, high));
}

static neighbours neighbours_of(kiln_builder *b, kiln_value *at, kiln_value *size,
                                kiln_border border) {
    kiln_value *last_place = sub_k(b, size, 1), *last = kiln_cast(b, last_place, at->dtype);
    kiln_value *is_near = lies_between(b, at, -1, add_k(b, last, 1));
    if (border != KILN_BORDER_ZEROS) at = minimum(b, maximum_k(b, at, 0), last);
    kiln_value *below = kiln_unary(b, KILN_FLOOR, at), *fraction = sub(b, at, below);
    neighbours n;
    for (int i = 0; i < 2; i++) {
        kiln_value *place = i ? add_k(b, below, 1) : below;
        n.weight[i] = i ? fraction : one_minus(b, fraction);
        if (border == KILN_BORDER_ZEROS)
            n.weight[i] = select_k(b, lies_between(b, place, 0, last), n.weight[i], 0);
        if (border == KILN_BORDER_REPEATS_ONCE) n.weight[i] = select_k(b, is_near, n.weight[i], 0);
        n.place[i] = maximum_k(b, minimum(b, kiln_cast(b, place, KILN_INT32), last_place), 0);
    }
    return n;
}

kiln_value *kiln_sample_bilinear(kiln_builder *b, const kiln_planes *planes, kiln_value *const *at,
                                 kiln_border border, kiln_value *weight) {
    neighbours y = neighbours_of(b, at[0], planes->size[0], border);
    neighbours x = neighbours_of(b, at[1], planes->size[1], border);
    kiln_value *sum = NULL;
    for (int i = 0; i < 2; i++) {
        kiln_value *line = add(b, planes->first, mul(b, y.place[i], planes->size[1]));
        kiln_value *share = weight ? mul(b, y.weight[i], weight) : y.weight[i];
        for (int j = 0; j < 2; j++) {
            kiln_value *factor = kiln_cast(b, mul(b, share, x.weight[j]), planes->rows->dtype);
            factor = kiln_unsqueeze(b, factor, factor->shape.rank);
            kiln_value *term =
                mul(b, kiln_gather(b, planes->rows, add(b, line, x.place[j]), 0), factor);
            sum = sum ? add(b, sum, term) : term;
        }
    }
    return sum;
}

kiln_value *kiln_crop_and_resize(kiln_call *c, kiln_value *x, kiln_value *boxes, kiln_value *image,
                                 const kiln_dim *size, bool nearest, double outside) {
    kiln_builder *b = c->b;
    kiln_value *at[2], *inside = kiln_scalar(b, KILN_BOOL, 1);
    boxes = widened(b, boxes);
    for (int i = 0; i < 2; i++) {
        kiln_value *low = kiln_along(b, pick(b, boxes, 1, i), 0, 3);
        kiln_value *high = kiln_along(b, pick(b, boxes, 1, 2 + i), 0, 3);
        kiln_value *last = kiln_size_value(b, boxes->dtype, kiln_dim_plus(size_of(x, 2 + i), -1));
        kiln_value *gaps = kiln_size_value(b, boxes->dtype, kiln_dim_plus(size[i], -1));
        kiln_value *index = kiln_iota_along(b, boxes->dtype, size[i], 1 + i, 3);
        kiln_value *step = mul(b, sub(b, high, low), last), *start = mul(b, low, last);
        step = divide(b, step, maximum_k(b, gaps, 1));
        at[i] = add(b, start, mul(b, index, step));
        /* Rounding must not carry the last sample of a whole image past its edge. */
        kiln_value *end = mul(b, high, last);
        at[i] = kiln_select(b, equal(b, index, gaps), end, at[i]);
        kiln_value *middle = mul_k(b, add(b, start, end), 0.5);
        at[i] = kiln_select(b, at_most_k(b, gaps, 0), middle, at[i]);
        inside = both(b, inside, lies_between(b, at[i], 0, last));
        if (nearest) at[i] = kiln_unary(b, KILN_FLOOR, add_k(b, at[i], 0.5));
    }
    kiln_planes planes = kiln_planes_of(c, &x, 1, NULL, kiln_along(b, image, 0, 3));
    kiln_value *y = kiln_sample_bilinear(b, &planes, at, KILN_BORDER_REPEATS, NULL);
    return kiln_move_axis(b, select_k(b, kiln_unsqueeze(b, inside, 3), y, outside), 3, 1);
}
