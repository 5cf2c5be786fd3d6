/* The graph's inputs: their symbols, ranges and fixed values. */
#include "lower/lowering.h"

#include "base/ascii.h"
#include "base/numbers.h"
#include "lower/formula.h"
#include "lower/operators/stack.h"

#include <errno.h>
#include <stdlib.h>

typedef struct {
    const kiln_declaration *declared;
    kiln_port port;
    kiln_shape shape;
    kiln_dtype dtype; /* as the engine takes it */
    const char *fixed_elements;
    kiln_tensor fixed;
    uint32_t ragged; /* of a sequence: the axes on which its items may differ */
} input;

typedef struct {
    kiln_lowering *lowering;
    kiln_builder *b;
    size_t count, profile_count;
    input *inputs;
    kiln_map by_name, tied_sizes;
} signature;

/* The axis that first used a size's name. */
typedef struct {
    const input *owner;
    int axis;
} first_use;

static input *input_named(signature *s, const char *name, const char *option) {
    input *found = kiln_map_get(&s->by_name, name);
    if (found) return found;
    kiln_text names = {.arena = s->lowering->arena};
    for (size_t i = 0; i < s->count; i++)
        kiln_append(&names, "%s\"%s\"", i ? ", " : "", s->inputs[i].port.name);
    kiln_raise(KILN_ERROR_ARGUMENT, "%s: the model has no input \"%s\"; its inputs are %s", option,
               name, kiln_text_string(&names));
}

/* Whether the shape would suit the input if its axis `from` were moved to `to`. */
static bool fits_if_moved(const kiln_declaration *declared, const kiln_range *range, int from,
                          int to) {
    for (int axis = 0, next = 0; axis < declared->rank; axis++) {
        next += next == from;
        int source = axis == to ? from : next++;
        int64_t size = declared->shape[axis];
        if (size >= 0 && (range->min[source] != size || range->max[source] != size)) return false;
    }
    return true;
}

static const char *remedy_for_fixed_size(const kiln_declaration *declared,
                                         const kiln_range *range) {
    int last = declared->rank - 1, channels = last == 2 ? 0 : 1;
    if (last >= 2 && declared->shape[channels] > 0 &&
        fits_if_moved(declared, range, last, channels))
        return "the order of axes differs: the model has its channels first, as in NCHW, and the shape has them last";
    if (last >= 2 && declared->shape[last] > 0 && fits_if_moved(declared, range, channels, last))
        return "the order of axes differs: the model has its channels last, as in NHWC, and the shape has them first";
    return "export the model with that axis dynamic";
}

static void add_range(signature *s, const kiln_shape_option *option) {
    input *in = input_named(s, option->input, "--shape");
    const kiln_range *range = &option->range;
    if (in->shape.rank >= 0 && in->shape.rank != option->rank)
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "input \"%s\" has %d axes, but the shape given for it has %d%s", option->input,
                   in->shape.rank, option->rank,
                   in->shape.rank == 1 && option->rank == 3
                       ? "; a range is MIN,OPT,MAX, with MIN <= OPT <= MAX"
                   : in->shape.rank == 3 && option->rank == 1 ? "; put x between its sizes"
                   : in->shape.rank == option->rank + 1       ? "; is the batch axis missing?"
                                                              : "");
    in->shape.rank = option->rank;
    for (int axis = 0; !in->declared->resizable && axis < in->declared->rank; axis++) {
        int64_t size = in->declared->shape[axis];
        if (size >= 0 && (range->min[axis] != size || range->max[axis] != size))
            kiln_raise(
                KILN_ERROR_ARGUMENT,
                "the model fixes axis %d of input \"%s\" at %lld, but the shape given has %lld; %s",
                axis, option->input, (long long)size,
                (long long)(range->min[axis] != size ? range->min[axis] : range->max[axis]),
                remedy_for_fixed_size(in->declared, range));
    }
    KILN_PUSH(s->b->graph->arena, &in->port.ranges, *range);
    if (in->port.ranges.count > s->profile_count) s->profile_count = in->port.ranges.count;
}

/* An input that was given one shape has it in every profile. */
static void fill_profiles(signature *s, input *in) {
    size_t given = in->port.ranges.count;
    if (given > 1 && given < s->profile_count)
        kiln_raise(
            KILN_ERROR_ARGUMENT,
            "input \"%s\" has %zu shapes, but there are %zu profiles; give it one shape, or one for each",
            in->port.name, given, s->profile_count);
    while (given && in->port.ranges.count < s->profile_count)
        KILN_PUSH(s->b->graph->arena, &in->port.ranges, in->port.ranges.items[0]);
}

static bool same_ranges(const input *x, int x_axis, const input *y, int y_axis) {
    for (size_t i = 0; i < y->port.ranges.count; i++) {
        const kiln_range *first = &x->port.ranges.items[i], *second = &y->port.ranges.items[i];
        if (first->min[x_axis] != second->min[y_axis] || first->max[x_axis] != second->max[y_axis])
            return false;
    }
    return true;
}

static bool is_bound(const input *in, int axis) { return in->declared->bound_sizes >> axis & 1; }

/* Exporters write "?", "-1" or "None" for sizes that have nothing to do with each other. */
static const char *meaningful_name(const input *in, int axis) {
    static const char *const placeholders[] = {"none", "unk", "unknown", "dynamic", "dyn"};
    const char *name = in->declared->size_names[axis];
    if (is_bound(in, axis)) return name;
    if (!name || !kiln_is_letter(*name)) return NULL;
    for (size_t i = 0; i < KILN_COUNT(placeholders); i++)
        if (kiln_is_same_word(name, placeholders[i])) return NULL;
    return name;
}

/* One of a batch, an image of ordinary size, or a sentence. */
static int64_t guess_usual_size(const input *in, int axis) {
    int rank = in->shape.rank;
    if (in->declared->is_sequence) {
        if (!axis--) return 2;
        rank--;
    }
    if (axis == 0 && rank > 1) return 1;
    if (rank == 4) return axis == 1 ? 3 : 224;
    return rank > 4 ? 16 : 128;
}

static bool is_listed(const kiln_names *names, const char *name) {
    KILN_EACH (each, names)
        if (!strcmp(*each, name)) return true;
    return false;
}

static kiln_dim new_size(signature *s, const input *in, int axis) {
    kiln_graph *graph = s->b->graph;
    kiln_lowering *lowering = s->lowering;
    kiln_symbol symbol = {meaningful_name(in, axis), KILN_LARGEST_SIZE, 0};
    if (!symbol.name) symbol.name = kiln_format(graph->arena, "%s[%d]", in->port.name, axis);
    KILN_EACH (range, &in->port.ranges) {
        symbol.min = kiln_min(symbol.min, range->min[axis]);
        symbol.max = kiln_max(symbol.max, range->max[axis]);
    }
    const kiln_range *named = NULL;
    KILN_EACH (size, &lowering->config->sizes) {
        if (in->port.ranges.count || !in->declared->size_names[axis] ||
            strcmp(size->input, in->declared->size_names[axis]) != 0)
            continue;
        if (!named) named = &size->range;
        symbol.min = kiln_min(symbol.min, size->range.min[0]);
        symbol.max = kiln_max(symbol.max, size->range.max[0]);
    }
    if (symbol.min == symbol.max) return kiln_size(s->b, symbol.min);

    if (in->port.ranges.count) {
        symbol.usual = in->port.ranges.items[0].opt[axis];
    } else if (named) {
        symbol.usual = named->opt[0];
    } else {
        bool may_be_assumed = axis || !lowering->keeps_empty_batches;
        symbol.min = may_be_assumed && is_listed(&lowering->not_empty, symbol.name);
        if (may_be_assumed && !symbol.min)
            KILN_PUSH(lowering->arena, &lowering->may_be_empty, kiln_symbol_count(graph->dims));
        symbol.max = KILN_LARGEST_SIZE;
        symbol.usual = in->declared->fallback ? kiln_max(in->declared->fallback->shape[axis], 1)
                                              : guess_usual_size(in, axis);
    }
    return kiln_dim_new_symbol(graph->dims, symbol);
}

/* A size of its own, with the range of another. */
static kiln_dim size_like(signature *s, kiln_dim other) {
    if (kiln_dim_is_constant(other)) return other;
    kiln_dims *dims = s->b->graph->dims;
    size_t index = (size_t)kiln_dim_symbol_index(other);
    bool may_be_empty = false;
    KILN_EACH (each, &s->lowering->may_be_empty) may_be_empty |= *each == index;
    if (may_be_empty)
        KILN_PUSH(s->lowering->arena, &s->lowering->may_be_empty, kiln_symbol_count(dims));
    return kiln_dim_new_symbol(dims, *kiln_symbol_at(dims, index));
}

/* An exporter's name gives its sizes one range, and one symbol to those that are tied. */
static kiln_dim labelled_size(signature *s, const input *in, int axis, const char *name,
                              kiln_dim first) {
    kiln_lowering *lowering = s->lowering;
    if (!lowering->ties) return first ? first : new_size(s, in, axis);
    size_t place = (size_t)(in - s->inputs);
    const char *key =
        kiln_format(lowering->arena, "%zu %s", kiln_tie_of(lowering, place, axis), name);
    kiln_dim size = kiln_map_get(&s->tied_sizes, key);
    if (!size) size = first ? size_like(s, first) : new_size(s, in, axis);
    kiln_map_put(&s->tied_sizes, key, (void *)size);
    if (!kiln_dim_is_constant(size))
        KILN_PUSH(lowering->arena, &lowering->labelled,
                  {place, axis, (size_t)kiln_dim_symbol_index(size)});
    return size;
}

/* The caller's names are promises. An exporter's do not hold within one input or over other ranges.
 */
static kiln_dim size_of_axis(signature *s, const input *in, int axis) {
    bool resized = in->declared->resizable && in->port.ranges.count;
    if (!resized && in->declared->rank >= 0 && in->declared->shape[axis] >= 0)
        return kiln_size(s->b, in->declared->shape[axis]);
    const int64_t *settled = kiln_settled_size(s->lowering, in->port.name, axis);
    if (settled) return kiln_size(s->b, *settled);
    kiln_map *shared = &s->lowering->shared_sizes;
    const char *name = meaningful_name(in, axis);
    if (!name) return new_size(s, in, axis);
    const first_use *first = kiln_map_get(shared, name);
    if (!first) {
        kiln_dim size = labelled_size(s, in, axis, name, NULL);
        kiln_map_put(shared, name,
                     kiln_copy(shared->arena, &(first_use){in, axis}, 1, sizeof *first));
        return size;
    }
    kiln_dim named = first->owner->shape.dim[first->axis];
    bool agrees = same_ranges(first->owner, first->axis, in, axis);
    if (!is_bound(in, axis))
        return agrees && first->owner != in ? labelled_size(s, in, axis, name, named)
                                            : new_size(s, in, axis);
    if (!agrees)
        kiln_raise(
            KILN_ERROR_ARGUMENT,
            "axis %d of input \"%s\" and axis %d of \"%s\" are both the size \"%s\", so they need the same range",
            first->axis, first->owner->port.name, axis, in->port.name, name);
    return named;
}

static size_t count_elements(const char *text) {
    size_t count = *text != '\0';
    for (; *text; text++) count += *text == ',';
    return count;
}

/* A fixed input's shape is the model's, where the count of elements settles the one open size. */
static void shape_fixed_input(signature *s, input *in) {
    int64_t count = (int64_t)count_elements(in->fixed_elements);
    if (in->shape.rank < 0) in->shape.rank = count != 1;
    int64_t sizes[KILN_MAX_RANK], known = 1;
    int open = -1;
    for (int axis = 0; axis < in->shape.rank; axis++) {
        sizes[axis] = in->declared->rank < 0 ? -1 : in->declared->shape[axis];
        if (in->port.ranges.count) sizes[axis] = in->port.ranges.items[0].opt[axis];
        if (sizes[axis] < 0) sizes[open = axis] = 1;
        known = kiln_checked_mul(known, sizes[axis]);
    }
    if (open >= 0 && known && count % known == 0)
        sizes[open] = count / known;
    else if (count != known)
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "--fix-input: input \"%s\" has %lld elements, but %lld are given", in->port.name,
                   (long long)known, (long long)count);
    in->shape = kiln_shape_of_ints(s->b, in->shape.rank, sizes);
}

/* Returns the text after the element, or NULL if there is no element of that type. */
static const char *parse_element(const char *text, kiln_tensor *tensor, int64_t index) {
    kiln_dtype dtype = tensor->dtype;
    char *end = NULL;
    errno = 0;
    if (kiln_dtype_is_float(dtype)) {
        kiln_store_float(dtype, tensor->data, index, kiln_parse_real(text, &end));
    } else if (dtype == KILN_BOOL &&
               (kiln_begins_with_word(text, "true") || kiln_begins_with_word(text, "false"))) {
        bool truth = kiln_small_letter(*text) == 't';
        kiln_store_int(dtype, tensor->data, index, truth);
        return text + (truth ? 4 : 5);
    } else {
        int64_t number = strtoll(text, &end, 10);
        kiln_store_int(dtype, tensor->data, index, number);
        if (errno || kiln_load_int(dtype, tensor->data, index) != number) return NULL;
    }
    return end == text ? NULL : end;
}

static kiln_value *fixed_value(signature *s, input *in) {
    kiln_arena *arena = s->b->graph->arena;
    kiln_tensor tensor = {in->dtype, in->shape.rank};
    for (int axis = 0; axis < tensor.rank; axis++)
        tensor.shape[axis] = kiln_dim_usual(in->shape.dim[axis]);
    tensor.data = kiln_alloc(arena, kiln_tensor_bytes(&tensor), 1);
    const char *text = in->fixed_elements;
    for (int64_t i = 0; i < kiln_tensor_count(&tensor); i++) {
        text = parse_element(text + strspn(text, " "), &tensor, i);
        if (text) text += strspn(text, " ");
        if (!text || (*text && *text != ','))
            kiln_raise(KILN_ERROR_ARGUMENT,
                       "--fix-input: \"%s\" is not a list of %s values, as input \"%s\" needs",
                       in->fixed_elements, kiln_dtype_name(tensor.dtype), in->port.name);
        text++;
    }
    in->port.fixed = kiln_copy(arena, &(kiln_blob){tensor.data, kiln_tensor_bytes(&tensor)}, 1,
                               sizeof(kiln_blob));
    in->fixed = tensor;
    return kiln_constant(s->b, &tensor);
}

/* The items lie along a new first axis. They may differ on any open one, whatever its name. */
static const kiln_declaration *stacked(kiln_arena *arena, const kiln_declaration *items) {
    if (items->rank == KILN_MAX_RANK)
        kiln_raise(KILN_ERROR_UNSUPPORTED,
                   "the items of input \"%s\" have more than the limit of %d axes", items->name,
                   KILN_MAX_RANK - 1);
    kiln_declaration *stack = kiln_copy(arena, items, 1, sizeof *items);
    memset(stack->size_names, 0, sizeof stack->size_names);
    if (items->rank < 0) return stack;
    memcpy(stack->shape + 1, items->shape, (size_t)stack->rank++ * sizeof *items->shape);
    stack->shape[0] = -1;
    return stack;
}

static void declare(signature *s, input *in, const kiln_declaration *declared) {
    if (declared->container)
        kiln_raise(
            KILN_ERROR_UNSUPPORTED,
            "input \"%s\" is %s, which Kiln cannot take; export the model with tensors in its place",
            declared->name, declared->container);
    if (!kiln_dtype_size(declared->dtype))
        kiln_raise(KILN_ERROR_UNSUPPORTED, "input \"%s\": %s", declared->name,
                   kiln_describe_missing_dtype(s->lowering->arena, declared->dtype));
    if (kiln_map_get(&s->by_name, declared->name))
        kiln_raise(KILN_ERROR_MODEL, "two inputs are named \"%s\"", declared->name);
    if (declared->is_sequence) declared = stacked(s->lowering->arena, declared);
    *in = (input){declared,
                  {declared->name, .flags = declared->is_sequence ? KILN_PORT_SEQUENCE : 0},
                  {declared->rank},
                  declared->outer_dtype ? declared->outer_dtype : declared->dtype};
    kiln_map_put(&s->by_name, declared->name, in);
}

static void choose_shape(signature *s, input *in) {
    fill_profiles(s, in);
    if (in->declared->is_sequence && (in->fixed_elements || in->shape.rank < 1))
        kiln_raise(
            KILN_ERROR_ARGUMENT,
            "input \"%s\" is a sequence, so it needs a shape whose first axis is its length, as in --shape %s=1x3x8,2x3x224,4x3x512",
            in->port.name, in->port.name);
    if (in->fixed_elements) {
        shape_fixed_input(s, in);
        return;
    }
    if (in->shape.rank < 0)
        kiln_raise(
            KILN_ERROR_ARGUMENT,
            "the model does not say how many axes input \"%s\" has; give its shape, as in --shape %s=1x3x224x224",
            in->port.name, in->port.name);
    for (int axis = 0; axis < in->shape.rank; axis++)
        in->shape.dim[axis] = size_of_axis(s, in, axis);
    for (int axis = 1; in->declared->is_sequence && axis < in->shape.rank; axis++)
        in->ragged |=
            (uint32_t)(kiln_dim_lowest(in->shape.dim[axis]) < kiln_dim_highest(in->shape.dim[axis]))
            << axis;
}

/* Each run may read it, and no run may depend on the model's file. */
static const kiln_tensor *kept_default(kiln_arena *arena, const kiln_tensor *value) {
    kiln_tensor *kept = kiln_copy(arena, value, 1, sizeof *value);
    kept->data = kiln_copy(arena, value->data, kiln_tensor_bytes(value), 1);
    return kept;
}

static kiln_value *add_port(kiln_builder *b, kiln_port port, kiln_dtype dtype,
                            const kiln_shape *shape) {
    kiln_value *parameter = kiln_parameter(b, dtype, shape);
    parameter->name = port.name;
    KILN_PUSH(b->graph->arena, &b->graph->inputs, port);
    return parameter;
}

static kiln_stack sequence_of(signature *s, const input *in, kiln_value *items) {
    kiln_builder *b = s->b;
    if (!in->ragged) return kiln_stack_of_rows(b, items);
    kiln_port port = {kiln_format(b->graph->arena, "%s.sizes", in->port.name),
                      .flags = KILN_PORT_SEQUENCE_SIZES, .present = in->port.present};
    if (kiln_map_get(&s->by_name, port.name))
        kiln_raise(KILN_ERROR_UNSUPPORTED,
                   "an input and a part of a sequence are both named \"%s\"; rename one",
                   port.name);
    kiln_dim rank = kiln_size(b, in->shape.rank);
    return (kiln_stack){items, add_port(b, port, KILN_INT64, SHAPE(in->shape.dim[0], rank)),
                        in->ragged};
}

static kiln_lowered add_input(signature *s, input *in) {
    kiln_builder *b = s->b;
    const kiln_declaration *declared = in->declared;
    kiln_value *fixed = in->fixed_elements ? fixed_value(s, in) : NULL;
    if (declared->fallback)
        in->port.fallback = kept_default(b->graph->arena, fixed ? &in->fixed : declared->fallback);
    if (declared->is_optional && !fixed)
        in->port.present = kiln_dim_new_symbol(
            b->graph->dims,
            (kiln_symbol){kiln_format(b->graph->arena, "%s is given", declared->name), 0, 1, 1});
    kiln_value *x = add_port(b, in->port, in->dtype, &in->shape);
    if (fixed) x = fixed;
    if (declared->scale) x = mul_k(b, widened(b, x), declared->scale);
    x = kiln_cast(b, x, declared->dtype);
    if (!declared->is_sequence) return (kiln_lowered){x, .present = in->port.present};
    kiln_stack stack = sequence_of(s, in, x);
    return (kiln_lowered){.stack = kiln_copy(s->lowering->arena, &stack, 1, sizeof stack),
                          .present = in->port.present};
}

kiln_lowered *kiln_lower_inputs(kiln_lowering *lowering, kiln_builder *b) {
    kiln_arena *arena = lowering->arena;
    const kiln_block *body = &lowering->network->body;
    signature s = {lowering, b, body->inputs.count, .by_name.arena = arena,
                   .tied_sizes.arena = arena};
    s.inputs = KILN_NEW(arena, input, s.count);
    for (size_t i = 0; i < s.count; i++) declare(&s, &s.inputs[i], &body->inputs.items[i]);
    KILN_EACH (option, &lowering->config->shapes) add_range(&s, option);
    KILN_EACH (option, &lowering->config->fixed_inputs)
        input_named(&s, option->input, "--fix-input")->fixed_elements = option->elements;

    /* Inputs with ranges go first, so that the others take a range with a size's name. */
    for (size_t i = 0; i < s.count; i++)
        if (s.inputs[i].port.ranges.count) choose_shape(&s, &s.inputs[i]);
    for (size_t i = 0; i < s.count; i++)
        if (!s.inputs[i].port.ranges.count) choose_shape(&s, &s.inputs[i]);

    kiln_lowered *operands = KILN_NEW(arena, kiln_lowered, s.count);
    for (size_t i = 0; i < s.count; i++) operands[i] = add_input(&s, &s.inputs[i]);
    return operands;
}

void kiln_assume_not_empty(kiln_call *c, kiln_dim size) {
    kiln_lowering *lowering = c->scope->lowering;
    if (kiln_dim_is_constant(size) || kiln_dim_lowest(size) > 0 || kiln_dim_is_late(size)) return;
    const kiln_dims *dims = c->b->graph->dims;
    int64_t *values = KILN_NEW(c->arena, int64_t, kiln_symbol_count(dims));
    for (size_t i = 0; i < kiln_symbol_count(dims); i++) values[i] = kiln_symbol_at(dims, i)->usual;
    if (kiln_dim_eval(size, values) <= 0) return;
    KILN_EACH (index, &lowering->may_be_empty) {
        const kiln_symbol *symbol = kiln_symbol_at(dims, *index);
        values[*index] = 0;
        if (kiln_dim_eval(size, values) <= 0) {
            KILN_PUSH(lowering->arena, &lowering->not_empty,
                      kiln_string(lowering->arena, symbol->name, strlen(symbol->name)));
            lowering->start_again = true;
        }
        values[*index] = symbol->usual;
    }
}

bool kiln_usual_sizes_are_given(const kiln_call *c) {
    const kiln_config *config = c->scope->lowering->config;
    return config->shapes.count || config->sizes.count;
}
