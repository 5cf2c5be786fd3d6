/* Einsum, as transposes, sums and matrix products from left to right. */
#include "lower/operators/operators.h"

/* Labels in their implicit order: the axes of an ellipsis, then A-Z, then a-z. */
enum { FIRST_LETTER = KILN_MAX_RANK, LABEL_COUNT = FIRST_LETTER + 52 };
typedef uint64_t label_set;
#define ELLIPSIS_LABELS (((label_set)1 << FIRST_LETTER) - 1)

typedef struct {
    kiln_value *value;
    int rank, labels[KILN_MAX_RANK];
} term;

static label_set only(int label) { return (label_set)1 << label; }

static label_set labels_of(const term *t) {
    label_set set = 0;
    for (int axis = 0; axis < t->rank; axis++) set |= only(t->labels[axis]);
    return set;
}

static int axis_of(const term *t, int label) {
    int axis = 0;
    while (t->labels[axis] != label) axis++;
    return axis;
}

static void append_label(kiln_call *c, term *t, int label) {
    kiln_checked_rank(c, t->rank + 1);
    t->labels[t->rank++] = label;
}

static int letter_label(char letter) {
    if (letter >= 'A' && letter <= 'Z') return FIRST_LETTER + letter - 'A';
    return letter >= 'a' && letter <= 'z' ? FIRST_LETTER + 26 + letter - 'a' : -1;
}

static term parse_term(kiln_call *c, const char *text, size_t length, int ellipsis_rank) {
    term t = {0};
    for (size_t i = 0; i < length; i++) {
        if (letter_label(text[i]) >= 0) {
            append_label(c, &t, letter_label(text[i]));
        } else if (!strncmp(text + i, "...", 3)) {
            for (int left = ellipsis_rank; left > 0; left--)
                append_label(c, &t, FIRST_LETTER - left);
            i += 2;
        } else if (text[i] != ' ') {
            kiln_invalid(c, "its equation cannot hold '%c'", text[i]);
        }
    }
    return t;
}

static term parse_operand(kiln_call *c, const char *text, size_t length, kiln_value *value) {
    term t = parse_term(c, text, length, value->shape.rank - parse_term(c, text, length, 0).rank);
    if (t.rank != value->shape.rank)
        kiln_invalid(c, "its equation does not fit an operand of %d axes", value->shape.rank);
    t.value = value;
    return t;
}

/* Sums over the axes whose labels are not in `kept`, and takes the diagonal of repeated ones. */
static term keep_only(kiln_builder *b, term t, label_set kept) {
    term result = {t.value};
    uint32_t summed = 0;
    for (int axis = 0; axis < t.rank; axis++) {
        int first = axis_of(&t, t.labels[axis]);
        if (first != axis) {
            kiln_value *index =
                kiln_iota_along(b, KILN_INT32, size_of(t.value, axis), axis, t.rank);
            kiln_value *diagonal = equal(
                b, index, kiln_iota_along(b, KILN_INT32, size_of(t.value, first), first, t.rank));
            result.value = select_k(b, diagonal, result.value, 0);
        }
        if (first == axis && kept & only(t.labels[axis]))
            result.labels[result.rank++] = t.labels[axis];
        else
            summed |= 1U << axis;
    }
    if (summed)
        result.value =
            kiln_drop_axes(b, kiln_reduce(b, KILN_COMBINE_SUM, result.value, summed), summed);
    return result;
}

/* Adds to `to` the labels of `from` that are in the set, in their order. */
static void append_labels(kiln_call *c, term *to, const term *from, label_set set) {
    for (int axis = 0; axis < from->rank; axis++)
        if (set & only(from->labels[axis])) append_label(c, to, from->labels[axis]);
}

static kiln_value *arranged_as(kiln_builder *b, const term *t, const term *wanted) {
    int order[KILN_MAX_RANK] = {0};
    for (int axis = 0; axis < wanted->rank; axis++) order[axis] = axis_of(t, wanted->labels[axis]);
    return kiln_transpose(b, t->value, order);
}

/* `t` as matrices: the batch axes, then the labels of `rows` as one axis, then those of `columns`.
 */
static kiln_value *as_matrices(kiln_call *c, const term *t, const term *batch, const term *rows,
                               const term *columns) {
    term wanted = *batch;
    append_labels(c, &wanted, rows, ~(label_set)0);
    append_labels(c, &wanted, columns, ~(label_set)0);
    kiln_value *x = arranged_as(c->b, t, &wanted);
    kiln_shape shape = x->shape;
    shape.rank = kiln_checked_rank(c, batch->rank + 2);
    shape.dim[batch->rank] = size_between(c->b, x, batch->rank, batch->rank + rows->rank);
    shape.dim[batch->rank + 1] = size_between(c->b, x, batch->rank + rows->rank, wanted.rank);
    return kiln_reshape(c->b, x, &shape);
}

/* A summed label that one operand only broadcasts is that operand's to drop. */
static label_set broadcast_labels(const term *t) {
    label_set set = 0;
    for (int axis = 0; axis < t->rank; axis++)
        if (kiln_dim_is(size_of(t->value, axis), 1)) set |= only(t->labels[axis]);
    return set;
}

static term contract(kiln_call *c, term x, term y, label_set kept) {
    kiln_builder *b = c->b;
    label_set shared =
        labels_of(&x) & labels_of(&y) & ~(broadcast_labels(&x) | broadcast_labels(&y));
    x = keep_only(b, x, kept | shared);
    y = keep_only(b, y, kept | shared);
    term batch = {0}, inner = {0}, rows = {0}, columns = {0};
    append_labels(c, &batch, &x, labels_of(&y) & kept);
    append_labels(c, &inner, &x, ~kept);
    append_labels(c, &rows, &x, ~labels_of(&y));
    append_labels(c, &columns, &y, ~labels_of(&x));
    kiln_value *left = as_matrices(c, &x, &batch, &rows, &inner),
               *right = as_matrices(c, &y, &batch, &inner, &columns);
    kiln_value *product = inner.rank ? kiln_matmul(b, left, right) : mul(b, left, right);

    term result = batch;
    append_labels(c, &result, &rows, kept);
    append_labels(c, &result, &columns, kept);
    kiln_shape shape = product->shape;
    shape.rank = result.rank;
    for (int axis = batch.rank; axis < result.rank; axis++) {
        const term *owner = axis < batch.rank + rows.rank ? &x : &y;
        shape.dim[axis] = size_of(owner->value, axis_of(owner, result.labels[axis]));
    }
    result.value = kiln_reshape(b, product, &shape);
    return result;
}

/* With no arrow, the output has the ellipsis and then the letters that appear once. */
static term parse_output(kiln_call *c, const char *arrow, const term *terms) {
    label_set seen = 0, repeated = 0;
    for (const term *t = terms; t < terms + c->in_count; t++)
        for (int axis = 0; axis < t->rank; axis++) {
            repeated |= seen & only(t->labels[axis]) & ~ELLIPSIS_LABELS;
            seen |= only(t->labels[axis]);
        }
    term output = {0};
    if (arrow)
        output = parse_term(c, arrow + 2, strlen(arrow + 2),
                            __builtin_popcountll(seen & ELLIPSIS_LABELS));
    for (int label = 0; !arrow && label < LABEL_COUNT; label++)
        if (seen & ~repeated & only(label)) append_label(c, &output, label);
    if (labels_of(&output) & ~seen || __builtin_popcountll(labels_of(&output)) != output.rank)
        kiln_invalid(c, "each label of its output must be an input's, and appear once");
    return output;
}

static kiln_value *lower_einsum(kiln_call *c) {
    const char *text = kiln_string_attribute(c, "equation", ""), *arrow = strstr(text, "->");
    term *terms = KILN_NEW(c->arena, term, c->in_count);
    if (!c->in_count) kiln_invalid(c, "input 0 is missing");
    for (size_t i = 0; i < c->in_count; i++) {
        size_t length = strcspn(text, ",-");
        if ((text[length] == ',') != (i + 1 < c->in_count))
            kiln_invalid(c, "its equation does not have %zu operands", c->in_count);
        terms[i] = parse_operand(c, text, length, kiln_input(c, i));
        text += length + 1;
    }
    term output = parse_output(c, arrow, terms), result = terms[0];
    label_set *needed_after = KILN_NEW(c->arena, label_set, c->in_count);
    needed_after[c->in_count - 1] = labels_of(&output);
    for (size_t i = c->in_count - 1; i > 0; i--)
        needed_after[i - 1] = needed_after[i] | labels_of(&terms[i]);
    for (size_t i = 1; i < c->in_count; i++)
        result = contract(c, result, terms[i], needed_after[i]);
    result = keep_only(c->b, result, labels_of(&output));
    return arranged_as(c->b, &result, &output);
}

const kiln_operator kiln_einsum_operators[] = {
    {"Einsum", lower_einsum},
    {0},
};
