#include "builder/trial.h"

#include "base/dtype.h"
#include "builder/summary.h"

#include <inttypes.h>
#include <math.h>

static kiln_operand *detach(kiln_program_builder *out, const kiln_operand *originals,
                            size_t count) {
    kiln_arena *arena = out->program->arena;
    kiln_operand *operands = kiln_copy(arena, originals, count, sizeof *originals);
    for (size_t i = 0; i < count; i++) {
        const kiln_buffer *original = originals[i].view.buffer;
        if (!original) continue;
        size_t first = 0;
        while (originals[first].view.buffer != original) first++;
        operands[i].view.buffer = first < i ? operands[first].view.buffer
                                            : kiln_copy(arena, original, 1, sizeof *original);
        kiln_use_buffer(out, operands[i].view.buffer);
    }
    return operands;
}

kiln_trial *kiln_trial_create(kiln_arena *arena, const kiln_target *target, kiln_device *device,
                              const kiln_backend *backend, kiln_dims *dims, const kiln_group *group,
                              kiln_origin origin) {
    kiln_trial *trial = KILN_NEW(arena, kiln_trial, 1);
    *trial = (kiln_trial){target, device, backend, *group, kiln_program_begin(arena, dims, target)};
    trial->group.inputs.items = detach(trial->builder, group->inputs.items, group->inputs.count);
    trial->group.outputs.items = detach(trial->builder, group->outputs.items, group->outputs.count);
    KILN_EACH (output, &trial->group.outputs) {
        const kiln_operand *old = kiln_update_of(&trial->group, output);
        if (old) output->view = old->view;
    }
    KILN_PUSH(arena, &trial->builder->program->layers,
              {origin, kiln_group_operations(arena, group), "", ""});
    return trial;
}

kiln_instance *kiln_trial_instance(kiln_trial *trial, kiln_tactic tactic) {
    KILN_EACH (known, &trial->instances)
        if (kiln_tactic_equal((*known)->tactic, tactic)) return *known;
    kiln_program *program = trial->builder->program;
    kiln_instance *instance = KILN_NEW(program->arena, kiln_instance, 1);
    instance->tactic = tactic;
    instance->name = kiln_tactic_text(program->arena, tactic);
    if (!trial->backend->make(trial->target, &trial->group, tactic, trial->builder))
        instance->failure = "it is listed, but cannot be made";
    instance->program = *program;
    program->launches = (__typeof__(program->launches)){0};
    KILN_PUSH(program->arena, &trial->instances, instance);
    return instance;
}

const char *kiln_instance_failure(const kiln_instance *instance) {
    KILN_EACH (launch, &instance->program.launches)
        if (launch->module && launch->module->failure) return launch->module->failure;
    return instance->failure;
}

static kiln_status attempt(kiln_trial *trial, kiln_instance *instance, kiln_arena *arena,
                           kiln_frame frame, int repeats, double *microseconds, kiln_error *error) {
    KILN_GUARD(error);
    const kiln_device_ops *ops = trial->device->ops;
    if (!instance->queue)
        instance->queue = ops->open_queue(ops->load(trial->device, arena, &instance->program),
                                          arena, &instance->stream);
    frame.stream = instance->stream;
    uint32_t count = (uint32_t)instance->program.launches.count;
    if (repeats)
        *microseconds = ops->time(instance->queue, &frame, 0, count, repeats);
    else
        ops->run(instance->queue, &frame, 0, count);
    ops->wait(trial->device, frame.stream);
    return kiln_guard_leave();
}

static bool device_survives(kiln_device *device, void *stream) {
    kiln_guard guard;
    kiln_guard_enter(&guard, NULL);
    if (setjmp(guard.landing)) return false;
    device->ops->wait(device, stream);
    kiln_guard_leave();
    return true;
}

double kiln_instance_run(kiln_trial *trial, kiln_instance *instance, kiln_arena *arena,
                         const kiln_frame *frame, int repeats) {
    kiln_error error;
    double microseconds = 0;
    if (attempt(trial, instance, arena, *frame, repeats, &microseconds, &error) == KILN_OK)
        return microseconds;
    if (error.code == KILN_ERROR_MEMORY) kiln_raise(error.code, "%s", error.message);
    if (!device_survives(trial->device, instance->stream))
        kiln_raise(error.code, "%s: the kernel \"%s\" for %s failed: %s",
                   kiln_origin_describe(arena, instance->program.layers.items[0].origin),
                   instance->name, kiln_group_describe(arena, &trial->group, frame->symbols),
                   error.message);
    instance->failure = kiln_format(instance->program.arena, "%s", error.message);
    return 0;
}

void kiln_trial_unload(kiln_trial *trial) {
    KILN_EACH (instance, &trial->instances) (*instance)->queue = (*instance)->stream = NULL;
}

void kiln_fill_random(kiln_dtype dtype, void *data, int64_t count, uint64_t seed) {
    uint64_t state = kiln_hash(&seed, sizeof seed, 0);
    for (int64_t i = 0; i < count; i++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        double unit = (double)(state >> 40) / (1 << 24);
        if (kiln_dtype_is_float(dtype)) {
            kiln_store_float(dtype, data, i, 3 * unit - 1.5);
            continue;
        }
        double low = 0, high = 7;
        if (kiln_dtype_size(dtype) == 1)
            low = kiln_dtype_lowest(dtype), high = kiln_dtype_highest(dtype);
        kiln_store_int(dtype, data, i, (int64_t)floor(low + unit * (high - low + 1)));
    }
}

int kiln_poison_byte(kiln_dtype dtype) { return kiln_dtype_is_float(dtype) ? 0xFF : 0x5B; }

kiln_places kiln_places_of(const kiln_operand *operand, const int64_t *symbols) {
    kiln_places places = {operand->value->shape.rank, 1,
                          kiln_dim_eval(operand->view.offset, symbols)};
    for (int i = 0; i < places.rank; i++) {
        places.size[i] = kiln_dim_eval(operand->value->shape.dim[i], symbols);
        places.stride[i] = kiln_dim_eval(operand->view.stride[i], symbols);
        places.count *= places.size[i];
    }
    return places;
}

int64_t kiln_places_at(const kiln_places *places, int64_t index) {
    int64_t at = places->offset;
    for (int i = places->rank - 1; i >= 0; i--) {
        at += index % places->size[i] * places->stride[i];
        index /= places->size[i];
    }
    return at;
}

/* Comparing */

static double tolerance_of(kiln_dtype dtype) {
    switch (dtype) {
    case KILN_FLOAT64: return 1e-9;
    case KILN_FLOAT32: return 1e-4;
    case KILN_FLOAT16: return 5e-3;
    case KILN_BFLOAT16: return 4e-2;
    default: return kiln_dtype_is_float(dtype) ? 0.13 : 0;
    }
}

static double node_tolerance(const kiln_node *node) {
    /* Tensor cores may add FP8 products with 13 bits of mantissa, whatever the result's type. */
    if (node->op == KILN_OP_MATMUL && node->in[0]->dtype == KILN_FLOAT8_E4M3)
        return fmax(tolerance_of(KILN_BFLOAT16), tolerance_of(node->out[0]->dtype));
    if (kiln_may_round_to_fp8(node)) return tolerance_of(KILN_FLOAT8_E4M3);
    if (node->op == KILN_OP_PACKED_MATMUL && node->attrs.packed_matmul.rounds_input)
        return tolerance_of(KILN_BFLOAT16);
    bool tf32 = (node->op == KILN_OP_MATMUL && node->attrs.matmul.tf32) ||
                (node->op == KILN_OP_CONV && node->attrs.conv.tf32);
    return tolerance_of(tf32 && node->in[0]->dtype == KILN_FLOAT32 ? KILN_FLOAT16
                                                                   : node->out[0]->dtype);
}

/* Whether the least change in a computed float can move the node's result a long way. */
static bool is_abrupt(const kiln_group *group, const kiln_node *node) {
    if (kiln_may_round_to_fp8(node)) return true;
    if (node->op == KILN_OP_STATISTIC) return true;
    if (node->op == KILN_OP_ATTENTION && group->fusion == KILN_FUSION_PROJECTED) return true;
    bool reads_computed_float = false;
    for (size_t i = 0; i < node->in_count; i++)
        reads_computed_float |=
            kiln_dtype_is_float(node->in[i]->dtype) &&
            (node->op == KILN_OP_QUANTIZE || !kiln_group_input(group, node->in[i]));
    if (!reads_computed_float) return false;
    if (!kiln_dtype_is_float(node->out[node->out_count - 1]->dtype)) return true;
    if (node->op == KILN_OP_UNARY) {
        kiln_unary_function function = node->attrs.unary.function;
        return (function >= KILN_SIGN && function <= KILN_SQRT) || function == KILN_LOG ||
               function == KILN_TAN;
    }
    return node->op == KILN_OP_BINARY && node->attrs.binary.function >= KILN_DIV &&
           node->attrs.binary.function <= KILN_POW;
}

static double root_mean_square(const double *values, int64_t count) {
    double sum = 0, finite = 0;
    for (int64_t i = 0; i < count; i++)
        if (fabs(values[i]) < 1e4) sum += values[i] * values[i], finite++;
    return finite > 0 ? sqrt(sum / finite) : 0;
}

const char *kiln_compare_results(kiln_arena *arena, const kiln_group *group, kiln_dtype dtype,
                                 const double *got, const double *wanted, int64_t count) {
    double tolerance = 0, step = 0;
    bool abrupt = false;
    KILN_EACH (node, &group->nodes) {
        tolerance = fmax(tolerance, node_tolerance(*node));
        abrupt |= is_abrupt(group, *node);
        if ((*node)->op == KILN_OP_QUANTIZE && !kiln_dtype_is_float(dtype)) step = 1;
    }
    /* The softmax magnifies the rounding of q and k, which are no longer given. */
    if (group->fusion == KILN_FUSION_PROJECTED) tolerance *= 4;
    if (!kiln_dtype_is_float(dtype) && step == 0) tolerance = 0;
    double scale = root_mean_square(wanted, count);
    int64_t wrong = 0, first = 0;
    for (int64_t i = count - 1; i >= 0; i--) {
        if (got[i] == wanted[i] || (isnan(got[i]) && isnan(wanted[i]))) continue;
        if (isfinite(wanted[i]) &&
            fabs(got[i] - wanted[i]) <= step + tolerance * (fabs(wanted[i]) + scale))
            continue;
        wrong++;
        first = i;
    }
    if (wrong <= (abrupt ? (count + 99) / 100 : 0)) return NULL;
    return kiln_format(
        arena, "%" PRId64 " of %" PRId64 " elements are wrong; element %" PRId64 " is %g, not %g",
        wrong, count, first, got[first], wanted[first]);
}
