/* Compares what each kernel stores with the unoptimised network's value of the same name. */
#include "base/dtype.h"
#include "builder/trial.h"
#include "inspect/layers.h"
#include "kiln/inspect.h"
#include "lower/lower.h"
#include "network/network.h"
#include "passes/passes.h"
#include "runtime/faults.h"
#include "runtime/seed.h"

#include <math.h>

/* What the reference says of one of the model's layers. */
typedef struct {
    size_t order;
    double peak; /* the largest magnitude that it computes */
} layer_facts;

typedef struct {
    kiln_comparison shown;
    const kiln_layer *kernel; /* NULL for an output */
    const kiln_source *source;
    kiln_dtype dtype;
    bool is_widened;                /* the plan says FP16, but this device keeps it wider */
    int64_t count, lost, undefined; /* elements; not finite only here; NaN in the reference too */
} finding;

typedef struct {
    kiln_arena *arena;
    kiln_context *context;
    const kiln_program *program;
    kiln_map wanted, references, makers, layers; /* by the names of tensors, and of layers */
    kiln_map half_tensors, half_layers;          /* those that the plan computes in FP16 */
    kiln_map seen;
    const kiln_layer **writers; /* by buffer */
    KILN_LIST(finding) findings;
} checker;

/* Magnitudes from here on stand for infinity, as in an attention mask. */
static const double mask_magnitude = 1e30;

/* The reference */

static void want(checker *c, const char *name) {
    if (name) kiln_map_put(&c->wanted, name, c);
}

static void note_wanted_names(checker *c) {
    KILN_EACH (layer, &c->program->layers) {
        if (!layer->group)
            kiln_raise(
                KILN_ERROR_ARGUMENT,
                "an engine that was loaded from a plan cannot be checked; build it from the model");
        KILN_EACH (input, &layer->group->inputs) want(c, input->value->name);
        KILN_EACH (output, &layer->group->outputs) want(c, output->value->name);
    }
}

static const kiln_source *maker_of(const kiln_value *value) {
    return value->producer && value->producer->origin.count ? value->producer->origin.items[0]
                                                            : NULL;
}

static void note_peak(checker *c, const kiln_source *source, const kiln_tensor *tensor) {
    layer_facts *facts = kiln_map_get(&c->layers, source->name);
    if (!facts) {
        facts = kiln_copy(c->arena, &(layer_facts){c->layers.count}, 1, sizeof *facts);
        kiln_map_put(&c->layers, source->name, facts);
    }
    int64_t count = kiln_dtype_is_float(tensor->dtype) ? kiln_tensor_count(tensor) : 0;
    for (int64_t i = 0; i < count; i++) {
        double magnitude = fabs(kiln_load_float(tensor->dtype, tensor->data, i));
        if (magnitude > facts->peak && magnitude < mask_magnitude) facts->peak = magnitude;
    }
}

static void note_reference(void *user, const kiln_value *value, const kiln_tensor *tensor) {
    checker *c = user;
    const kiln_source *source = maker_of(value);
    if (source) note_peak(c, source, tensor);
    if (!value->name || !kiln_map_get(&c->wanted, value->name)) return;
    if (source) kiln_map_put(&c->makers, value->name, (void *)source);
    if (kiln_map_get(&c->references, value->name)) return;
    kiln_tensor *kept = kiln_copy(c->arena, tensor, 1, sizeof *tensor);
    kept->data = kiln_copy(c->arena, tensor->data, kiln_tensor_bytes(tensor), 1);
    kiln_map_put(&c->references, value->name, kept);
}

static void *fetch(const checker *c, kiln_arena *arena, const void *data, size_t size) {
    kiln_device *device = c->context->device;
    void *host = kiln_alloc(arena, size, 1);
    device->ops->copy(device, KILN_COPY_TO_HOST, host, data, size, c->context->frame.stream);
    device->ops->wait(device, c->context->frame.stream);
    return host;
}

static kiln_tensor on_host(const checker *c, kiln_tensor tensor) {
    if (tensor.memory == KILN_MEMORY_DEVICE)
        tensor.data = fetch(c, c->arena, tensor.data, kiln_tensor_bytes(&tensor));
    tensor.memory = KILN_MEMORY_HOST;
    return tensor;
}

static void evaluate_reference(checker *c, const kiln_graph *graph) {
    kiln_tensor *inputs = KILN_NEW(c->arena, kiln_tensor, graph->inputs.count);
    kiln_tensor *outputs = KILN_NEW(c->arena, kiln_tensor, graph->outputs.count);
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const kiln_value *param = graph->body.params.items[i];
        const kiln_port *port = &graph->inputs.items[i];
        inputs[i] = on_host(c, c->context->inputs.items[i].tensor);
        if (!inputs[i].dtype && port->present) continue;
        if (!inputs[i].dtype)
            inputs[i] = kiln_signature(param),
            inputs[i].data = port->fixed ? (void *)port->fixed->data : NULL;
        if (inputs[i].dtype == param->dtype) continue;
        int64_t count = kiln_tensor_count(&inputs[i]);
        void *converted = kiln_alloc(c->arena, (size_t)count, kiln_dtype_size(param->dtype));
        kiln_convert(param->dtype, converted, inputs[i].dtype, inputs[i].data, count);
        inputs[i].dtype = param->dtype;
        inputs[i].data = converted;
    }
    kiln_graph_evaluate(c->arena, graph, inputs, outputs, note_reference, c);
    for (size_t i = 0; i < graph->outputs.count; i++)
        kiln_map_put(&c->references, graph->outputs.items[i].name, &outputs[i]);
}

static void adopt_reference(checker *c, const kiln_graph *graph,
                            const kiln_check_options *options) {
    KILN_REQUIRE(options->reference_names);
    KILN_REQUIRE(options->references);
    for (size_t i = 0; i < options->reference_count; i++)
        kiln_map_put(&c->references, options->reference_names[i], (void *)&options->references[i]);
    KILN_EACH (node, &graph->body.nodes)
        for (size_t i = 0; i < (*node)->out_count; i++) {
            const kiln_value *value = (*node)->out[i];
            const kiln_tensor *given =
                value->name ? kiln_map_get(&c->references, value->name) : NULL;
            if (given) note_reference(c, value, given);
        }
}

/* The engine */

/* The CPU widens FP16, but a check made there should still find what would overflow on a GPU. */
static void note_half_values(checker *c, const kiln_region *region) {
    KILN_EACH (at, &region->nodes) {
        const kiln_node *node = *at;
        for (int i = 0; i < 2; i++)
            if (node->regions[i]) note_half_values(c, node->regions[i]);
        if (!node->out_count || node->out[0]->dtype != KILN_FLOAT16) continue;
        if (node->out[0]->name) kiln_map_put(&c->half_tensors, node->out[0]->name, c);
        if (node->origin.count && node->op != KILN_OP_CAST)
            kiln_map_put(&c->half_layers, node->origin.items[0]->name, c);
    }
}

static bool is_widened(const checker *c, const kiln_value *value) {
    if (value->dtype != KILN_FLOAT32 || kiln_device_has(c->context->device, KILN_HAS_NARROW_FLOATS))
        return false;
    if (value->name) return kiln_map_get(&c->half_tensors, value->name);
    return maker_of(value) && kiln_map_get(&c->half_layers, maker_of(value)->name);
}

static void compare(finding *f, const void *data, const kiln_places *places,
                    const kiln_tensor *reference) {
    double difference = 0, norm = 0;
    f->count = places->count;
    for (int64_t i = 0; i < places->count; i++) {
        double got = kiln_load_float(f->dtype, data, kiln_places_at(places, i));
        double wanted = reference ? kiln_load_float(reference->dtype, reference->data, i) : got;
        if (isnan(wanted) && isnan(got))
            ++*(reference ? &f->undefined : &f->lost);
        else if (fabs(wanted) >= mask_magnitude && got * wanted > 0 && fabs(got) >= 1e4)
            continue;
        else if (!isfinite(got) || (f->is_widened && fabs(got) > kiln_dtype_highest(KILN_FLOAT16)))
            f->lost++;
        else
            difference += (got - wanted) * (got - wanted), norm += wanted * wanted;
    }
    double error = sqrt(difference / (norm > 0 ? norm : 1));
    f->shown.error = f->lost || isnan(error) ? INFINITY : reference ? error : -1;
}

static void inspect(checker *c, const kiln_layer *kernel, const kiln_operand *operand) {
    const kiln_value *value = operand->value;
    void **seen = kiln_map_slot(&c->seen, (const void *)&value, sizeof(void *));
    if (*seen) return;
    *seen = c;
    kiln_places places = kiln_places_of(operand, c->context->symbols);
    const kiln_tensor *reference = value->name ? kiln_map_get(&c->references, value->name) : NULL;
    /* A quantised tensor is on another scale. */
    if (reference && (kiln_tensor_count(reference) != places.count ||
                      (reference->dtype != value->dtype && kiln_dtype_size(value->dtype) == 1)))
        reference = NULL;
    if (!places.count || (!reference && !kiln_dtype_is_float(value->dtype))) return;
    finding f = {
        {reference ? value->name : NULL}, kernel, NULL, value->dtype, is_widened(c, value)};
    f.source = reference ? kiln_map_get(&c->makers, value->name) : NULL;
    if (!f.source && kernel->origin.count) f.source = kernel->origin.items[0];
    int64_t last = places.offset;
    for (int i = 0; i < places.rank; i++)
        last += places.stride[i] > 0 ? places.stride[i] * (places.size[i] - 1) : 0;
    kiln_arena *arena = kiln_arena_create(c->arena);
    size_t size = (size_t)(last + 1) * kiln_dtype_size(value->dtype);
    compare(&f, fetch(c, arena, c->context->buffers[operand->view.buffer->id], size), &places,
            reference);
    kiln_arena_destroy(arena);
    KILN_PUSH(c->arena, &c->findings, f);
}

/* Siblings that were merged have no name together, but the views that are read of them have. */
static void inspect_named_views(checker *c, const kiln_group *group) {
    KILN_EACH (input, &group->inputs) {
        const kiln_layer *writer =
            input->view.buffer && kiln_program_has(c->program, input->view.buffer)
                ? c->writers[input->view.buffer->id]
                : NULL;
        if (writer && input->value->name) inspect(c, writer, input);
    }
}

static void run_and_inspect(void *user, kiln_context *context, uint32_t first, uint32_t count) {
    checker *c = user;
    for (uint32_t at = first, taken; at < first + count; at += taken) {
        const kiln_layer *kernel = &c->program->layers.items[c->program->launches.items[at].layer];
        taken = kiln_launches_in_layer(c->program, at, first + count);
        if (kernel->group->when && !kiln_dim_eval(kernel->group->when, context->symbols)) continue;
        inspect_named_views(c, kernel->group);
        kiln_run_launches(context, at, taken);
        KILN_EACH (output, &kernel->group->outputs) {
            c->writers[output->view.buffer->id] = kernel;
            inspect(c, kernel, output);
        }
    }
}

static void unhook(void *context) { ((kiln_context *)context)->run_segment = NULL; }

static void run_engine(checker *c) {
    kiln_context *context = c->context;
    kiln_arena_defer(c->arena, unhook, context);
    context->run_segment = run_and_inspect;
    context->run_segment_user = c;
    kiln_run_steps(context);
    kiln_fetch_outputs(context);
    kiln_deliver_outputs(context);
    kiln_forget_faults(context); /* the findings show where an overflow begins */
}

static void inspect_outputs(checker *c, const kiln_graph *graph) {
    for (size_t i = 0; i < c->context->outputs.count; i++) {
        const kiln_output *output = &c->context->outputs.items[i];
        const kiln_tensor *reference = kiln_map_get(&c->references, output->port->name);
        kiln_tensor got = on_host(c, output->tensor);
        finding f = {{output->port->name, .error = INFINITY, .is_output = true},
                     .dtype = got.dtype};
        f.source = i < graph->body.results.count ? maker_of(graph->body.results.items[i]) : NULL;
        int64_t count = kiln_tensor_count(&got);
        if (!reference || kiln_tensor_count(reference) == count)
            compare(&f, got.data, &(kiln_places){1, count, 0, {count}, {1}}, reference);
        KILN_PUSH(c->arena, &c->findings, f);
    }
}

/* The verdict */

static double usual_max_error(const checker *c) {
    const kiln_engine *engine = c->context->engine;
    const char *precision = engine->plan.precision;
    double most = strstr(precision, "8")      ? 0.15
                  : strstr(precision, "bf16") ? 5e-2
                  : strcmp(precision, "fp32") ? 1e-2
                                              : 1e-4;
    if (c->half_layers.count) most = fmax(most, 1e-2);
    KILN_EACH (layer, &engine->program->layers) {
        kiln_dtype dtype = layer->precision;
        if (dtype == KILN_FLOAT16) most = fmax(most, 1e-2);
        if (dtype == KILN_BFLOAT16) most = fmax(most, 5e-2);
        if (dtype == KILN_INT8 || dtype == KILN_UINT8 || dtype == KILN_FLOAT8_E4M3)
            most = fmax(most, 0.15);
    }
    return most;
}

/* An error on the way is a fault only if it reaches an output; an overflow always is. */
static finding *first_fault(const checker *c, double max_error) {
    bool inexact = false, undefined = false;
    KILN_EACH (f, &c->findings) {
        inexact |= f->shown.is_output && f->shown.error > max_error;
        undefined |= f->shown.is_output && f->undefined;
    }
    KILN_EACH (f, &c->findings)
        if (f->lost || (inexact && f->shown.error > max_error) || (undefined && f->undefined))
            return f;
    return NULL;
}

/* Rounding may pass the limit long before the layer that spoils the outputs. That is the first to
 * come near their error, if it gets there in one leap. Sets `before` to the worst error until then.
 */
static finding *find_leap(const checker *c, const finding *first, double *before) {
    enum { NEAR = 10, LEAP = 10 };
    double worst = 0;
    KILN_EACH (f, &c->findings)
        if (f->shown.is_output) worst = fmax(worst, f->shown.error);
    *before = 0;
    if (first->lost || first->undefined || !isfinite(worst)) return NULL;
    KILN_EACH (f, &c->findings) {
        if (f->shown.error >= worst / NEAR)
            return f > first && !f->lost && f->shown.error >= LEAP * *before ? f : NULL;
        *before = fmax(*before, f->shown.error);
    }
    return NULL;
}

static const char *layer_of(const checker *c, finding *f) {
    return kiln_origin_describe(c->arena, (kiln_origin){f->source != NULL, &f->source});
}

static const char *kernel_of(const checker *c, const finding *f) {
    return f->kernel ? kiln_format(c->arena, " (kernel %s, tactic %s)", f->kernel->operations,
                                   f->kernel->tactic)
                     : "";
}

/* The first of the kernel's layers whose values are too large for the stored type. */
static const layer_facts *find_overflow(const checker *c, finding *f, double limit) {
    const layer_facts *first = NULL;
    for (size_t i = 0; f->kernel && i < f->kernel->origin.count; i++) {
        const kiln_source *source = f->kernel->origin.items[i];
        const layer_facts *facts = kiln_map_get(&c->layers, source->name);
        if (!facts || facts->peak <= limit || (first && first->order < facts->order)) continue;
        first = facts;
        f->source = source;
    }
    return first;
}

static const char *explain(const checker *c, finding *f, double max_error) {
    kiln_dtype narrowest = f->dtype;
    if (f->is_widened || (f->kernel && f->kernel->precision == KILN_FLOAT16))
        narrowest = KILN_FLOAT16;
    const layer_facts *overflow = f->lost && kiln_dtype_is_float(narrowest)
                                      ? find_overflow(c, f, kiln_dtype_highest(narrowest))
                                      : NULL;
    kiln_text text = {.arena = c->arena};
    kiln_append(&text, "%s ", layer_of(c, f));
    if (overflow)
        kiln_append(
            &text,
            "overflows %s: its values reach %g, and the largest is %g. Keep it wider with the option layer-precision",
            kiln_dtype_name(narrowest), overflow->peak, kiln_dtype_highest(narrowest));
    else if (f->lost && f->is_widened)
        kiln_append(&text, "leaves the range of float16, in %lld of %lld elements",
                    (long long)f->lost, (long long)f->count);
    else if (f->lost)
        kiln_append(&text, "stops being finite, in %lld of %lld elements", (long long)f->lost,
                    (long long)f->count);
    else if (f->shown.error <= max_error)
        kiln_append(&text,
                    "gives NaN, as it does in the reference; look at the model and the inputs");
    else
        kiln_append(&text, "is the first to differ by more than %g: its error is %.2g", max_error,
                    f->shown.error);
    kiln_append(&text, "%s", kernel_of(c, f));
    return text.data;
}

static void blame(const checker *c, double max_error) {
    double before;
    finding *first = first_fault(c, max_error), *leap = first ? find_leap(c, first, &before) : NULL;
    if (leap)
        leap->shown.fault =
            kiln_format(c->arena, "%s is where the error jumps, from %.2g to %.2g%s. Before it, %s",
                        layer_of(c, leap), before, leap->shown.error, kernel_of(c, leap),
                        explain(c, first, max_error));
    else if (first)
        first->shown.fault = explain(c, first, max_error);
}

kiln_status kiln_context_check(kiln_context *context, const kiln_network *network,
                               const kiln_config *config, const kiln_check_options *options,
                               kiln_comparison_fn *report, void *user, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(context);
    KILN_REQUIRE(network);
    KILN_REQUIRE(report);
    kiln_check_options given = {0};
    if (options)
        memcpy(&given, options,
               options->struct_size < sizeof given ? options->struct_size : sizeof given);
    kiln_arena *arena = kiln_scratch();
    checker c = {
        arena,   context, context->engine->program, {arena}, {arena}, {arena}, {arena}, {arena},
        {arena}, {arena}};
    c.writers = KILN_NEW(arena, const kiln_layer *, c.program->buffers.count);
    note_wanted_names(&c);
    note_half_values(&c, &context->engine->plan.graph->body);
    context->device->ops->enter(context->device, arena);
    context->frame.stream = context->own_stream;
    kiln_begin_run(context);
    kiln_clear_seed(context);

    config = kiln_config_or_defaults(config);
    kiln_graph *graph = kiln_lower(arena, network, config);
    kiln_take_images_as_bytes(graph, config);
    if (graph->inputs.count != context->inputs.count)
        kiln_raise(KILN_ERROR_ARGUMENT, "the engine was not built from this network");
    if (given.reference_count)
        adopt_reference(&c, graph, &given);
    else
        evaluate_reference(&c, graph);
    kiln_verify_files(&network->files);
    run_engine(&c);
    inspect_outputs(&c, graph);

    blame(&c, given.max_error > 0 ? given.max_error : usual_max_error(&c));
    KILN_EACH (f, &c.findings) {
        f->shown.layer = f->source ? f->source->name : "";
        report(user, &f->shown);
    }
    return kiln_guard_leave();
}
