#include "graph/ops/elements.h"

#include <math.h>
#include <string.h>

enum { BLOCK = 256, TILE = 32, MAX_VIEWS = 4 };

void kiln_number_store(kiln_tensor *tensor, int64_t index, kiln_number number) {
    if (kiln_dtype_is_float(tensor->dtype))
        kiln_store_float(tensor->dtype, tensor->data, index, number.real);
    else
        kiln_store_int(tensor->dtype, tensor->data, index, number.whole);
}

static bool goes_through_float(kiln_dtype dtype) {
    return dtype != KILN_FLOAT64 && kiln_dtype_is_float(dtype);
}

static char *element(const kiln_tensor *tensor, int64_t index) {
    return (char *)tensor->data + index * kiln_dtype_size(tensor->dtype);
}

static void load_block(const kiln_tensor *tensor, int64_t first, int count, kiln_number *to) {
    if (!goes_through_float(tensor->dtype)) {
        for (int i = 0; i < count; i++) to[i] = kiln_number_load(tensor, first + i);
        return;
    }
    float floats[BLOCK];
    kiln_convert(KILN_FLOAT32, floats, tensor->dtype, element(tensor, first), count);
    for (int i = 0; i < count; i++) to[i].real = floats[i];
}

static void store_block(kiln_tensor *tensor, int64_t first, int count, const kiln_number *from) {
    if (tensor->dtype == KILN_INT8 || tensor->dtype == KILN_UINT8) {
        uint8_t *bytes = (uint8_t *)element(tensor, first);
        for (int i = 0; i < count; i++) bytes[i] = (uint8_t)from[i].whole;
        return;
    }
    if (!goes_through_float(tensor->dtype)) {
        for (int i = 0; i < count; i++) kiln_number_store(tensor, first + i, from[i]);
        return;
    }
    float floats[BLOCK];
    for (int i = 0; i < count; i++) floats[i] = (float)from[i].real;
    if (count > 0) kiln_convert(tensor->dtype, element(tensor, first), KILN_FLOAT32, floats, count);
}

kiln_number *kiln_numbers_load(kiln_arena *arena, const kiln_tensor *tensor) {
    int64_t count = kiln_tensor_count(tensor);
    kiln_number *numbers = KILN_NEW(arena, kiln_number, count);
    for (int64_t i = 0; i < count; i += BLOCK)
        load_block(tensor, i, (int)kiln_min(BLOCK, count - i), numbers + i);
    return numbers;
}

void kiln_numbers_store(kiln_tensor *tensor, const kiln_number *numbers) {
    int64_t count = kiln_tensor_count(tensor);
    for (int64_t i = 0; i < count; i += BLOCK)
        store_block(tensor, i, (int)kiln_min(BLOCK, count - i), numbers + i);
}

int kiln_number_order(kiln_dtype dtype, kiln_number x, kiln_number y) {
    if (dtype == KILN_UINT64)
        return ((uint64_t)x.whole > (uint64_t)y.whole) - ((uint64_t)x.whole < (uint64_t)y.whole);
    if (!kiln_dtype_is_float(dtype)) return (x.whole > y.whole) - (x.whole < y.whole);
    if (isnan(x.real) || isnan(y.real)) return !isnan(y.real) - !isnan(x.real);
    return (x.real > y.real) - (x.real < y.real);
}

kiln_number kiln_numbers_combine(kiln_combine combine, kiln_dtype dtype, kiln_number x,
                                 kiln_number y) {
    bool real = kiln_dtype_is_float(dtype);
    uint64_t p = x.whole, q = y.whole;
    switch (combine) {
    case KILN_COMBINE_REPLACE: return y;
    case KILN_COMBINE_MAX: return kiln_number_order(dtype, x, y) >= 0 ? x : y;
    case KILN_COMBINE_MIN:
        if (real && (isnan(x.real) || isnan(y.real))) return (kiln_number){.real = NAN};
        return kiln_number_order(dtype, x, y) <= 0 ? x : y;
    case KILN_COMBINE_PRODUCT:
        return real ? (kiln_number){.real = x.real * y.real}
                    : (kiln_number){.whole = (int64_t)(p * q)};
    default:
        return real ? (kiln_number){.real = x.real + y.real}
                    : (kiln_number){.whole = (int64_t)(p + q)};
    }
}

kiln_number kiln_combine_start(kiln_combine combine, kiln_dtype dtype) {
    double start = combine == KILN_COMBINE_PRODUCT;
    if (combine == KILN_COMBINE_MIN) start = INFINITY;
    if (combine == KILN_COMBINE_MAX) start = dtype == KILN_BOOL ? 0 : -INFINITY;
    if (kiln_dtype_is_float(dtype)) return (kiln_number){.real = start};
    int64_t saturated = 0;
    kiln_store_float(dtype, &saturated, 0, start);
    return (kiln_number){.whole = kiln_load_int(dtype, &saturated, 0)};
}

kiln_number kiln_number_divide(kiln_dtype dtype, kiln_number sum, int64_t count) {
    if (kiln_dtype_is_float(dtype)) return (kiln_number){.real = sum.real / (double)count};
    if (!count) return (kiln_number){.whole = 0};
    return (kiln_number){.whole = dtype == KILN_UINT64 ? (int64_t)((uint64_t)sum.whole / count)
                                                       : sum.whole / count};
}

void kiln_add_multiple(kiln_dtype dtype, kiln_number *sums, kiln_number factor,
                       const kiln_number *row, int64_t count) {
    if (kiln_dtype_is_float(dtype)) {
        for (int64_t i = 0; i < count; i++) sums[i].real += factor.real * row[i].real;
        return;
    }
    for (int64_t i = 0; i < count; i++)
        sums[i].whole =
            (int64_t)((uint64_t)sums[i].whole + (uint64_t)factor.whole * (uint64_t)row[i].whole);
}

int64_t kiln_tensor_span(const kiln_tensor *tensor, int first, int end) {
    int64_t product = 1;
    for (int i = first; i < end; i++) product = kiln_checked_mul(product, tensor->shape[i]);
    return product;
}

kiln_strided kiln_strided_of(const kiln_tensor *tensor) {
    kiln_strided view = {tensor->data};
    for (int i = 0; i < tensor->rank; i++)
        view.stride[i] = tensor->shape[i] == 1 ? 0 : kiln_tensor_span(tensor, i + 1, tensor->rank);
    return view;
}

int64_t kiln_strided_at(const kiln_strided *view, const kiln_tensor *box, int64_t index) {
    int64_t offset = view->offset;
    for (int i = box->rank - 1; i >= 0; i--) {
        offset += index % box->shape[i] * view->stride[i];
        index /= box->shape[i];
    }
    return offset;
}

static int64_t *offsets_along(kiln_arena *arena, const kiln_tensor *tensor, uint32_t axes,
                              int64_t *count) {
    kiln_strided view = kiln_strided_of(tensor);
    kiln_tensor box = *tensor;
    for (int i = 0; i < box.rank; i++)
        if (!(axes >> i & 1)) box.shape[i] = 1;
    *count = kiln_tensor_count(&box);
    int64_t *offsets = KILN_NEW(arena, int64_t, *count);
    for (int64_t axis = box.rank - 1, done = 1; *count && axis >= 0; done *= box.shape[axis--])
        for (int64_t i = done; i < done * box.shape[axis]; i++)
            offsets[i] = offsets[i - done] + view.stride[axis];
    return offsets;
}

kiln_rows kiln_rows_along(kiln_arena *arena, const kiln_tensor *tensor, uint32_t axes) {
    kiln_rows rows;
    rows.starts = offsets_along(arena, tensor, ~axes, &rows.count);
    rows.steps = offsets_along(arena, tensor, axes, &rows.length);
    return rows;
}

/* Visits the innermost runs of a box in several views at once. Axis 0 is the innermost. */
typedef struct {
    int rank, view_count;
    int64_t size[KILN_MAX_RANK], index[KILN_MAX_RANK];
    kiln_strided views[MAX_VIEWS];
} walk;

/* Joins axes that are contiguous in every view, to make the runs long. */
static walk start_walk(const kiln_tensor *box, const kiln_strided *views, int count) {
    walk w = {.view_count = count, .size = {1}};
    for (int v = 0; v < count; v++) w.views[v].offset = views[v].offset;
    for (int axis = box->rank - 1; axis >= 0; axis--) {
        if (box->shape[axis] == 1) continue;
        bool joins = w.rank > 0;
        for (int v = 0; joins && v < count; v++)
            joins = views[v].stride[axis] == w.views[v].stride[w.rank - 1] * w.size[w.rank - 1];
        if (joins) {
            w.size[w.rank - 1] *= box->shape[axis];
            continue;
        }
        for (int v = 0; v < count; v++) w.views[v].stride[w.rank] = views[v].stride[axis];
        w.size[w.rank++] = box->shape[axis];
    }
    return w;
}

static bool next_run(walk *w) {
    for (int axis = 1; axis < w->rank; axis++) {
        bool wraps = ++w->index[axis] == w->size[axis];
        for (int v = 0; v < w->view_count; v++)
            w->views[v].offset += w->views[v].stride[axis] * (wraps ? 1 - w->size[axis] : 1);
        if (!wraps) return true;
        w->index[axis] = 0;
    }
    return false;
}

static void load_operand(const kiln_tensor *tensor, const kiln_strided *view, int64_t done,
                         int count, kiln_number *to) {
    if (view->stride[0]) {
        load_block(tensor, view->offset + done, count, to);
        return;
    }
    kiln_number repeated = kiln_number_load(tensor, view->offset);
    for (int i = 0; i < count; i++) to[i] = repeated;
}

void kiln_evaluate_pointwise(const kiln_evaluation *e, kiln_block_fn *block) {
    kiln_strided views[MAX_VIEWS];
    kiln_number *in[MAX_VIEWS], *out = KILN_NEW(e->arena, kiln_number, BLOCK);
    int operands = (int)e->in_count;
    for (int i = 0; i < operands; i++) {
        views[i] = kiln_strided_of(&e->in[i]);
        in[i] = KILN_NEW(e->arena, kiln_number, BLOCK);
    }
    views[operands] = kiln_strided_of(e->out);
    walk w = start_walk(e->out, views, operands + 1);
    do {
        for (int64_t done = 0; done < w.size[0]; done += BLOCK) {
            int count = (int)kiln_min(BLOCK, w.size[0] - done);
            for (int i = 0; i < operands; i++)
                load_operand(&e->in[i], &w.views[i], done, count, in[i]);
            block(e, in, out, count);
            store_block(e->out, w.views[operands].offset + done, count, out);
        }
    } while (next_run(&w));
}

/* Strides are in elements. Inlined with a constant width, each memcpy is one move. */
static inline void copy_each(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                             int64_t count, int64_t width) {
    for (int64_t i = 0; i < count; i++)
        memcpy(to + i * to_stride * width, from + i * from_stride * width, width);
}

static void copy_run(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                     int64_t count, int64_t width) {
    if (to_stride == 1 && from_stride == 1)
        memcpy(to, from, count * width);
    else if (width == 1)
        copy_each(to, to_stride, from, from_stride, count, 1);
    else if (width == 2)
        copy_each(to, to_stride, from, from_stride, count, 2);
    else if (width == 4)
        copy_each(to, to_stride, from, from_stride, count, 4);
    else
        copy_each(to, to_stride, from, from_stride, count, 8);
}

void kiln_strided_copy(const kiln_tensor *box, kiln_strided to, kiln_strided from) {
    if (!kiln_tensor_count(box)) return;
    int64_t width = (int64_t)kiln_dtype_size(box->dtype);
    walk w = start_walk(box, (kiln_strided[]){to, from}, 2);
    const kiln_strided *target = &w.views[0], *source = &w.views[1];
    /* A transpose goes in strips across the source's dense axis, which keeps its lines in cache. */
    int64_t across = 1, to_step = 0, strip = w.size[0];
    for (int axis = 1; axis < w.rank && across == 1 && source->stride[0] > 1; axis++) {
        if (source->stride[axis] != 1) continue;
        across = w.size[axis];
        to_step = target->stride[axis];
        strip = TILE;
        w.size[axis] = 1;
    }
    do {
        for (int64_t i = 0; i < w.size[0]; i += strip)
            for (int64_t j = 0; j < across; j++)
                copy_run((char *)to.data +
                             (target->offset + i * target->stride[0] + j * to_step) * width,
                         target->stride[0],
                         (char *)from.data + (source->offset + i * source->stride[0] + j) * width,
                         source->stride[0], kiln_min(strip, w.size[0] - i), width);
    } while (next_run(&w));
}
