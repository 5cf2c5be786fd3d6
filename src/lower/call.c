#include "lower/call.h"

#include "base/dtype.h"
#include "lower/formula.h"

kiln_value *kiln_optional_input(kiln_call *c, size_t index) {
    if (index >= c->in_count) return NULL;
    if (kiln_is_sequence(c->in[index]))
        kiln_invalid(c, "input %zu is a sequence, not a tensor", index);
    return c->in[index].tensor;
}

kiln_value *kiln_input(kiln_call *c, size_t index) {
    kiln_value *x = kiln_optional_input(c, index);
    if (!x) kiln_invalid(c, "input %zu is missing", index);
    return x;
}

kiln_value *kiln_input_of_rank(kiln_call *c, size_t index, int lowest, int highest) {
    kiln_value *x = kiln_input(c, index);
    int rank = x->shape.rank;
    if (rank >= lowest && rank <= highest) return x;
    const char *bound = lowest == highest ? "" : rank < lowest ? "at least " : "at most ";
    kiln_invalid(c, "input %zu (\"%s\") has %d axes, but must have %s%d", index,
                 c->layer->inputs[index], rank, bound, rank < lowest ? lowest : highest);
}

kiln_value *kiln_scalar_input(kiln_call *c, size_t index, kiln_dtype dtype, double fallback) {
    kiln_value *x = kiln_optional_input(c, index);
    if (!x || kiln_dim_is(kiln_element_count(c->b, x), 0))
        return kiln_scalar(c->b, dtype, fallback);
    return kiln_cast(c->b, as_scalar(c->b, x), dtype);
}

bool kiln_output_is_wanted(const kiln_call *c, size_t index) {
    return index < c->out_count && *c->layer->outputs[index];
}

static const kiln_attribute *find_attribute(const kiln_call *c, const char *name) {
    for (size_t i = 0; i < c->layer->attribute_count; i++)
        if (!strcmp(c->layer->attributes[i].name, name)) return &c->layer->attributes[i];
    return NULL;
}

bool kiln_has_attribute(kiln_call *c, const char *name) { return find_attribute(c, name); }

const kiln_attribute *kiln_attribute_of(kiln_call *c, const char *name, kiln_attribute_kind kind) {
    const kiln_attribute *found = find_attribute(c, name);
    if (found && found->kind != kind) kiln_invalid(c, "attribute \"%s\" has the wrong type", name);
    return found;
}

static const void *single_value(kiln_call *c, const char *name, kiln_attribute_kind kind) {
    const kiln_attribute *found = kiln_attribute_of(c, name, kind);
    if (found && found->count != 1) kiln_invalid(c, "attribute \"%s\" must be one number", name);
    return found ? found->values : NULL;
}

int64_t kiln_int_attribute(kiln_call *c, const char *name, int64_t fallback) {
    const int64_t *value = single_value(c, name, KILN_ATTRIBUTE_INTS);
    return value ? *value : fallback;
}

double kiln_float_attribute(kiln_call *c, const char *name, double fallback) {
    const kiln_attribute *found = find_attribute(c, name);
    if (found && found->kind == KILN_ATTRIBUTE_INTS) return (double)kiln_int_attribute(c, name, 0);
    const float *value = single_value(c, name, KILN_ATTRIBUTE_FLOATS);
    return value ? *value : fallback;
}

const char *kiln_string_attribute(kiln_call *c, const char *name, const char *fallback) {
    const kiln_attribute *found = kiln_attribute_of(c, name, KILN_ATTRIBUTE_STRING);
    return found ? found->values : fallback;
}

kiln_ints kiln_ints_attribute(kiln_call *c, const char *name) {
    const kiln_attribute *found = kiln_attribute_of(c, name, KILN_ATTRIBUTE_INTS);
    return found ? (kiln_ints){found->count, found->values} : (kiln_ints){0};
}

int64_t kiln_count_attribute(kiln_call *c, const char *name, int64_t fallback) {
    int64_t count = kiln_int_attribute(c, name, fallback);
    if (count < 1 || count > KILN_LARGEST_SIZE)
        kiln_invalid(c, "attribute \"%s\" must be given as a number from 1 to 2^31 - 1", name);
    return count;
}

int kiln_choice_attribute(kiln_call *c, const char *name, const char *choices) {
    const char *value = kiln_string_attribute(c, name, "");
    if (!*value) return 0;
    int place = 0;
    for (const char *choice = choices; *choice; place++) {
        size_t length = strcspn(choice, "|");
        if (length == strlen(value) && !strncmp(choice, value, length)) return place;
        choice += length + (choice[length] == '|');
    }
    kiln_unsupported(c, "attribute \"%s\" is \"%s\", but must be one of %s", name, value, choices);
}

kiln_dtype kiln_checked_dtype(kiln_call *c, int64_t dtype) {
    if (dtype != (kiln_dtype)dtype || !kiln_dtype_size((kiln_dtype)dtype))
        kiln_unsupported(c, "%s", kiln_describe_missing_dtype(c->arena, dtype));
    return (kiln_dtype)dtype;
}

kiln_dtype kiln_dtype_attribute(kiln_call *c, const char *name, kiln_dtype fallback) {
    int64_t dtype = kiln_int_attribute(c, name, 0);
    return kiln_checked_dtype(c, dtype ? dtype : fallback);
}

int kiln_checked_axis(kiln_call *c, int64_t axis, int rank) {
    if (axis < -rank || axis >= rank)
        kiln_invalid(c, "there is no axis %lld in a tensor of %d axes", (long long)axis, rank);
    return (int)(axis < 0 ? axis + rank : axis);
}

int kiln_axis_attribute(kiln_call *c, int64_t fallback, int rank) {
    return kiln_checked_axis(c, kiln_int_attribute(c, "axis", fallback), rank);
}

int kiln_checked_rank(kiln_call *c, int64_t rank) {
    if (rank > KILN_MAX_RANK)
        kiln_unsupported(c, "it needs a tensor of %lld axes, and the limit is %d", (long long)rank,
                         KILN_MAX_RANK);
    return (int)rank;
}

kiln_value *kiln_attribute_or_input(kiln_call *c, const char *name, size_t index) {
    const kiln_attribute *found = find_attribute(c, name);
    if (!found) return kiln_optional_input(c, index);
    if (found->kind != KILN_ATTRIBUTE_FLOATS)
        found = kiln_attribute_of(c, name, KILN_ATTRIBUTE_INTS);
    kiln_dtype dtype = found->kind == KILN_ATTRIBUTE_INTS ? KILN_INT64 : KILN_FLOAT32;
    return kiln_list(c->b, dtype, found->values, found->count);
}

int64_t kiln_fixed_size(kiln_call *c, kiln_dim size, const char *what) {
    if (kiln_dim_is_constant(size)) return kiln_dim_usual(size);
    kiln_text text = {.arena = c->arena};
    kiln_dim_print(&text, size);
    kiln_unsupported(
        c,
        "%s must be known when the engine is built, but is %s; give the inputs one shape with --shape",
        what, kiln_text_string(&text));
}

/* Appends a flag for each of the graph's inputs whose elements `x` depends on. */
static void append_inputs_to_fix(kiln_call *c, kiln_text *text, kiln_value *x) {
    const kiln_graph *graph = c->b->graph;
    bool *reached = KILN_NEW(c->arena, bool, graph->value_count);
    kiln_values pending = {0};
    KILN_PUSH(c->arena, &pending, x);
    while (pending.count) {
        const kiln_value *value = pending.items[--pending.count];
        if (reached[value->id]) continue;
        reached[value->id] = true;
        for (size_t i = 0; value->producer && i < value->producer->in_count; i++)
            KILN_PUSH(c->arena, &pending, value->producer->in[i]);
    }
    for (size_t i = 0; i < graph->inputs.count; i++)
        if (reached[graph->body.params.items[i]->id])
            kiln_append(text, " --fix-input %s=VALUES", graph->inputs.items[i].name);
}

static _Noreturn void refuse_unknown(kiln_call *c, kiln_value *x) {
    kiln_text flags = {.arena = c->arena};
    append_inputs_to_fix(c, &flags, x);
    kiln_unsupported(
        c, "\"%s\" decides a rank or an axis, so it must be known when the engine is built; %s%s",
        x->name ? x->name : "an input",
        flags.length ? "build with" : "give the inputs one shape with --shape",
        kiln_text_string(&flags));
}

static size_t list_length(kiln_call *c, const kiln_value *x) {
    enum { LONGEST_LIST = 1 << 16 };
    int64_t length =
        kiln_fixed_size(c, kiln_element_count(c->b, x), "the length of a list of sizes or axes");
    if (length > LONGEST_LIST)
        kiln_invalid(c, "a list of sizes or axes has %lld elements", (long long)length);
    return (size_t)length;
}

kiln_ints kiln_fixed_ints(kiln_call *c, kiln_value *x) {
    size_t count = x ? list_length(c, x) : 0;
    if (!count) return (kiln_ints){0};
    int64_t *items = KILN_NEW(c->arena, int64_t, count);
    const kiln_dim *known = x->constant ? NULL : kiln_known_sizes(c->b, x);
    for (size_t i = 0; i < count; i++) {
        if (!x->constant && (!known || !kiln_dim_is_constant(known[i]))) refuse_unknown(c, x);
        items[i] = known ? kiln_dim_usual(known[i])
                         : kiln_load_int(x->dtype, x->constant->data, (int64_t)i);
    }
    return (kiln_ints){count, items};
}

int64_t kiln_fixed_int(kiln_call *c, kiln_value *x) {
    kiln_ints values = kiln_fixed_ints(c, x);
    if (values.count != 1)
        kiln_invalid(c, "one number is wanted where %zu are given", values.count);
    return values.items[0];
}

kiln_axes kiln_fixed_axes(kiln_call *c, kiln_value *list, int rank) {
    kiln_ints given = kiln_fixed_ints(c, list);
    kiln_axes axes = {0};
    for (size_t i = 0; i < (given.count ? given.count : (size_t)rank); i++) {
        int axis = given.count ? kiln_checked_axis(c, given.items[i], rank) : (int)i;
        if (axes.mask >> axis & 1) continue;
        axes.mask |= 1U << axis;
        axes.items[axes.count++] = axis;
    }
    return axes;
}

kiln_dim_span kiln_sizes_in(kiln_call *c, kiln_value *x, int64_t lowest) {
    size_t count = list_length(c, x);
    if (!count) return (kiln_dim_span){0};
    x = kiln_cast(c->b, x, KILN_INT64);
    return (kiln_dim_span){count, kiln_read_sizes(c->b, x, lowest, KILN_LARGEST_SIZE)};
}

kiln_dim kiln_size_in(kiln_call *c, kiln_value *x, int64_t lowest) {
    kiln_dim_span sizes = kiln_sizes_in(c, x, lowest);
    if (sizes.count != 1) kiln_invalid(c, "one number is wanted where %zu are given", sizes.count);
    kiln_require_at_most(c->b, kiln_size(c->b, lowest), sizes.items[0], "a size is too small");
    return sizes.items[0];
}

kiln_shape kiln_shape_in(kiln_call *c, kiln_value *x, int64_t lowest) {
    kiln_dim_span sizes = kiln_sizes_in(c, x, lowest);
    kiln_shape shape = {kiln_checked_rank(c, (int64_t)sizes.count)};
    for (int axis = 0; axis < shape.rank; axis++) {
        shape.dim[axis] = sizes.items[axis];
        kiln_require_at_most(c->b, kiln_size(c->b, lowest), shape.dim[axis], "a size is too small");
    }
    return shape;
}
