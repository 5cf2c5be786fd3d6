/* From the inputs' shapes to symbols, checks and the arena's layout. */
#include "base/dtype.h"
#include "base/numbers.h"
#include "runtime/context.h"
#include "runtime/layout.h"
#include "runtime/session.h"

#include <inttypes.h>

const char *kiln_sizes_text(const int64_t *sizes, int rank) {
    kiln_text text = {.arena = kiln_scratch()};
    for (int axis = 0; axis < rank; axis++)
        kiln_append(&text, "%s%" PRId64, axis ? "x" : "", sizes[axis]);
    return rank ? text.data : "() (a scalar)";
}

static const char *input_text(const kiln_input *input) {
    return kiln_format(kiln_scratch(), "\"%s\" of shape %s", input->port->name,
                       kiln_sizes_text(input->tensor.shape, input->tensor.rank));
}

static int symbol_of(const kiln_input *input, int axis) {
    return kiln_dim_symbol_index(input->value->shape.dim[axis]);
}

static _Noreturn void refuse_disagreement(const kiln_context *context, const kiln_input *input,
                                          int axis) {
    int symbol = symbol_of(input, axis);
    KILN_EACH (other, &context->inputs)
        for (int at = 0; at < other->tensor.rank; at++)
            if (symbol_of(other, at) == symbol &&
                other->tensor.shape[at] != input->tensor.shape[axis])
                kiln_raise(
                    KILN_ERROR_ARGUMENT,
                    "axis %d of input %s must equal axis %d of input %s: both are \"%s\". If the model allows other sizes, build with a different range for each",
                    axis, input_text(input), at, input_text(other),
                    kiln_symbol_at(context->engine->program->dims, (size_t)symbol)->name);
    KILN_ASSERT(false);
}

/* The sizes of an absent input are of no matter, but must be in range. */
static void bind_optional(kiln_context *context, const kiln_input *input) {
    context->symbols[kiln_dim_symbol_index(input->port->present)] = input->tensor.dtype != 0;
    for (int axis = 0; axis < input->value->shape.rank; axis++)
        if (symbol_of(input, axis) >= 0)
            context->symbols[symbol_of(input, axis)] =
                kiln_dim_usual(input->value->shape.dim[axis]);
}

static bool is_missing(const kiln_context *context, const kiln_input *input) {
    if (input->tensor.dtype) return false;
    KILN_EACH (other, &context->inputs) /* a sequence and its sizes go together */
        if (other->port->present == input->port->present && other->tensor.dtype) return true;
    return !input->port->present;
}

static void bind_symbols(kiln_context *context) {
    memset(context->symbols, 0, context->symbol_count * sizeof *context->symbols);
    KILN_EACH (input, &context->inputs)
        if (input->port->present) bind_optional(context, input);
    KILN_EACH (input, &context->inputs) {
        if (is_missing(context, input))
            kiln_raise(KILN_ERROR_ARGUMENT, "input \"%s\" has not been given", input->port->name);
        for (int axis = 0; axis < input->tensor.rank; axis++)
            if (symbol_of(input, axis) >= 0)
                context->symbols[symbol_of(input, axis)] = input->tensor.shape[axis];
    }
    KILN_EACH (input, &context->inputs)
        for (int axis = 0; axis < input->tensor.rank; axis++)
            if (symbol_of(input, axis) >= 0 &&
                context->symbols[symbol_of(input, axis)] != input->tensor.shape[axis])
                refuse_disagreement(context, input, axis);
}

/* The first input that lies outside the profile, or NULL. */
static const kiln_input *outside_profile(const kiln_context *context, size_t profile) {
    KILN_EACH (input, &context->inputs) {
        const kiln_range *range = kiln_port_range(input->port, profile);
        for (int axis = 0; range && axis < input->tensor.rank; axis++)
            if (input->tensor.shape[axis] < range->min[axis] ||
                input->tensor.shape[axis] > range->max[axis])
                return input;
    }
    return NULL;
}

static void check_profiles(const kiln_context *context) {
    size_t count = kiln_profile_count(context->engine->plan.graph);
    for (size_t profile = 0; profile < count; profile++)
        if (!outside_profile(context, profile)) return;
    kiln_text text = {.arena = kiln_scratch()};
    for (size_t profile = 0; profile < count; profile++) {
        const kiln_input *input = outside_profile(context, profile);
        const kiln_range *range = kiln_port_range(input->port, profile);
        if (count > 1) kiln_append(&text, "in profile %zu, ", profile);
        kiln_append(&text, "input %s is outside the range %s to %s; ", input_text(input),
                    kiln_sizes_text(range->min, input->tensor.rank),
                    kiln_sizes_text(range->max, input->tensor.rank));
    }
    kiln_raise(KILN_ERROR_ARGUMENT, "%sbuild again with a wider shape range", text.data);
}

/* A build may assume that batches with no range are not empty, if they can only be so together and
 * then give nothing. */
static bool is_assumed_batch(const kiln_input *input, int axis) {
    return !axis && !input->port->ranges.count && symbol_of(input, 0) >= 0 &&
           kiln_dim_lowest(input->value->shape.dim[0]) == 1;
}

static bool is_empty(const kiln_context *context, const kiln_output *output) {
    const kiln_shape *shape = &output->value->shape;
    for (int axis = 0; !output->is_late && axis < shape->rank; axis++)
        if (!kiln_dim_eval(shape->dim[axis], context->symbols)) return true;
    return false;
}

static bool may_be_skipped(const kiln_context *context) {
    bool has_empty_batch = false;
    KILN_EACH (input, &context->inputs) {
        if (!input->tensor.rank || !is_assumed_batch(input, 0)) continue;
        if (input->tensor.shape[0]) return false;
        has_empty_batch = true;
    }
    KILN_EACH (output, &context->outputs)
        if (!has_empty_batch || !is_empty(context, output)) return false;
    return has_empty_batch;
}

static void check_symbol_bounds(const kiln_context *context, bool is_skipped) {
    KILN_EACH (input, &context->inputs)
        for (int axis = 0; axis < input->tensor.rank; axis++) {
            if (symbol_of(input, axis) < 0 || (is_skipped && is_assumed_batch(input, axis)))
                continue;
            const kiln_symbol *symbol =
                kiln_symbol_at(context->engine->program->dims, (size_t)symbol_of(input, axis));
            if (input->tensor.shape[axis] < symbol->min || input->tensor.shape[axis] > symbol->max)
                kiln_raise(KILN_ERROR_ARGUMENT,
                           "axis %d of input %s is outside the range %" PRId64 " to %" PRId64
                           "; build again with a shape range that holds it",
                           axis, input_text(input), symbol->min, symbol->max);
        }
}

void kiln_test_check(const kiln_context *context, const kiln_step *step) {
    int64_t a = kiln_dim_eval(step->check.a, context->symbols);
    int64_t b = kiln_dim_eval(step->check.b, context->symbols);
    if (step->check.relation == KILN_CHECK_EQUAL ? a == b : a <= b) return;
    kiln_text text = {.arena = kiln_scratch()};
    kiln_append(&text, "%s: %s", kiln_origin_describe(kiln_scratch(), step->origin),
                step->check.what);
    int constants = kiln_dim_is_constant(step->check.a) + kiln_dim_is_constant(step->check.b);
    bool is_truth = constants == 1 && (a | b) == 1; /* a condition's 1 and 0 tell nothing */
    if (constants < 2 && !is_truth) kiln_append(&text, " (%" PRId64 " and %" PRId64 ")", a, b);
    const char *lead = ", with input";
    KILN_EACH (input, &context->inputs) {
        if (!input->tensor.dtype || kiln_shape_is_constant(&input->value->shape)) continue;
        kiln_append(&text, "%s %s", lead, input_text(input));
        lead = ",";
    }
    kiln_raise(KILN_ERROR_ARGUMENT, "%s", text.data);
}

/* Whether one pass over the kernels may take a millisecond. */
static bool is_long(const kiln_context *context) {
    double work = 0;
    KILN_EACH (layer, &context->engine->program->layers) {
        if (kiln_dim_is_late(layer->flops) || kiln_dim_is_late(layer->bytes)) return true;
        work += (double)kiln_dim_eval(layer->flops, context->symbols) +
                4 * (double)kiln_dim_eval(layer->bytes, context->symbols);
        if (work > 5e7) return true;
    }
    return context->plugins;
}

/* A size that grows with each token leaves most runs' buffers as they were. */
static bool has_same_arena(const kiln_context *context, const kiln_placement *other) {
    if (!other->last_use || other->is_skipped) return false;
    KILN_EACH (size, &context->arena_sizes)
        if (kiln_padded_size(kiln_dim_eval(*size, context->symbols)) !=
            kiln_padded_size(kiln_dim_eval(*size, other->symbols)))
            return false;
    return true;
}

static size_t lay_out(const kiln_context *context, int64_t *offsets, const kiln_placement *latest) {
    const kiln_program *program = context->engine->program;
    if (!has_same_arena(context, latest))
        return (size_t)kiln_lay_out_arena(program, context->symbols, offsets);
    memcpy(offsets, latest->offsets, program->buffers.count * sizeof *offsets);
    return latest->size;
}

static void fill_placement(kiln_context *context, kiln_placement *placement,
                           const kiln_placement *latest) {
    const kiln_program *program = context->engine->program;
    check_profiles(context);
    bool is_skipped = may_be_skipped(context);
    check_symbol_bounds(context, is_skipped);
    KILN_EACH (step, &program->shape_checks)
        if (!is_skipped) kiln_test_check(context, step);
    placement->last_use = 0;
    if (!placement->offsets) {
        placement->symbols = KILN_NEW(context->arena, int64_t, context->symbol_count);
        placement->offsets = KILN_NEW(context->arena, int64_t, program->buffers.count);
    }
    memcpy(placement->symbols, context->symbols, context->symbol_count * sizeof(int64_t));
    placement->is_skipped = is_skipped;
    placement->size = is_skipped ? 0 : lay_out(context, placement->offsets, latest);
    placement->is_long = !context->ended && is_long(context);
}

static kiln_placement *find_placement(kiln_context *context) {
    kiln_placement *stalest = context->placements, *latest = stalest;
    for (size_t i = 0; i < KILN_COUNT(context->placements); i++) {
        kiln_placement *entry = &context->placements[i];
        if (entry->last_use &&
            !memcmp(entry->symbols, context->symbols, context->symbol_count * sizeof(int64_t)))
            return entry;
        if (entry->last_use < stalest->last_use) stalest = entry;
        if (entry->last_use > latest->last_use) latest = entry;
    }
    fill_placement(context, stalest, latest);
    return stalest;
}

static void shape_output(const kiln_context *context, kiln_output *output) {
    for (int axis = 0; axis < output->tensor.rank; axis++) {
        kiln_dim dim = output->value->shape.dim[axis];
        bool is_late = output->is_late && kiln_dim_is_late(dim);
        output->tensor.shape[axis] = is_late ? -1 : kiln_dim_eval(dim, context->symbols);
        if (!is_late && output->tensor.shape[axis] < 0)
            kiln_raise(KILN_ERROR_ARGUMENT, "the inputs are too small to give output \"%s\"",
                       output->port->name);
    }
    output->tensor.data = output->destination;
    output->bytes = output->is_late ? 0 : kiln_tensor_bytes(&output->tensor);
}

bool kiln_form_is_late(const kiln_port *port) {
    return (port->rank && kiln_dim_is_late(port->rank)) ||
           (port->present && kiln_dim_is_late(port->present));
}

kiln_tensor kiln_as_given(const kiln_context *context, const kiln_output *output) {
    const kiln_port *port = output->port;
    kiln_tensor tensor = output->tensor;
    if (kiln_form_is_late(port) && !context->has_late_sizes) {
        tensor.rank += !tensor.rank;
        tensor.shape[0] = -1;
        return tensor;
    }
    if (port->present && !kiln_dim_eval(port->present, context->symbols)) return (kiln_tensor){0};
    int64_t rank = port->rank ? kiln_dim_eval(port->rank, context->symbols) : tensor.rank;
    for (; tensor.rank > kiln_max(rank, 0) && tensor.shape[0] == 1; tensor.shape[--tensor.rank] = 0)
        memmove(tensor.shape, tensor.shape + 1, (size_t)(tensor.rank - 1) * sizeof *tensor.shape);
    return tensor;
}

void kiln_accept_shapes(kiln_context *context) {
    if (context->placement) return;
    if (context->session) kiln_shape_states(context);
    bind_symbols(context);
    if (context->session) kiln_bind_capacities(context);
    kiln_placement *placement = find_placement(context);
    placement->last_use = ++context->clock;
    KILN_EACH (output, &context->outputs) shape_output(context, output);
    context->has_late_sizes = false;
    context->placed_at = NULL;
    context->placement = placement;
}
