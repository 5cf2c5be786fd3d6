#include "runtime/faults.h"

#include "runtime/session.h"

#include <inttypes.h>

static size_t record_bytes(const kiln_context *context) {
    return context->engine->program->faults.count * sizeof(kiln_fault_record);
}

void kiln_create_fault_records(kiln_context *context) {
    kiln_device *device = context->device;
    if (!record_bytes(context)) return;
    context->frame.faults =
        device->ops->allocate_pinned(device, context->arena, record_bytes(context));
    kiln_forget_faults(context);
}

void kiln_forget_faults(kiln_context *context) {
    if (context->frame.faults) memset(context->frame.faults, 0, record_bytes(context));
}

static const kiln_fault *first_reported(const kiln_context *context) {
    const volatile kiln_fault_record *record = context->frame.faults;
    KILN_EACH (fault, &context->engine->program->faults)
        if (record++->mark) return fault;
    return NULL;
}

static const char *explain(kiln_arena *arena, const kiln_fault *fault, kiln_fault_record record) {
    float magnitude;
    memcpy(&magnitude, &record.mark, sizeof magnitude);
    if (fault->is_overflow)
        return kiln_format(arena,
                           "a value of magnitude %.0f overflows FP16, which ends at "
                           "65504; build with precision bf16 or fp32, or keep this layer and its "
                           "readers in FP32 with layer-precision (a model that is itself FP16 must "
                           "be exported in a wider type)",
                           magnitude);
    if (fault->rule == KILN_VALID_DIVISOR)
        return "an integer is divided by zero; correct the input that gives the divisor";
    return kiln_format(arena,
                       "%s of %" PRId64 " is out of range: it must be from %" PRId64 " to %" PRId64
                       "; correct the input that gives it",
                       fault->rule == KILN_VALID_INDEX ? "an index" : "a position or length",
                       record.value, fault->rule == KILN_VALID_INDEX ? -(int64_t)record.bound : 0,
                       (int64_t)record.bound - 1);
}

void kiln_raise_any_fault(kiln_context *context, bool is_earlier) {
    if (!first_reported(context)) return;
    /* Kernels that are still running would report it again, to the next run. */
    context->device->ops->wait(context->device, context->frame.stream);
    const kiln_fault *fault = first_reported(context);
    kiln_fault_record record =
        context->frame.faults[fault - context->engine->program->faults.items];
    kiln_forget_faults(context);
    if (context->session) kiln_spoil_session(context);
    kiln_arena *arena = kiln_scratch();
    kiln_raise(KILN_ERROR_DATA, "%s%s: %s", is_earlier ? "an earlier run failed: " : "",
               kiln_origin_describe(arena, fault->origin), explain(arena, fault, record));
}
