#include "runtime/capture.h"

static kiln_context *_Atomic abandoned;

static _Noreturn void refuse(const char *why, const char *name) {
    kiln_raise(KILN_ERROR_ARGUMENT, "the run cannot be captured into a CUDA graph: %s \"%s\"", why,
               name);
}

static void demand_capturable(const kiln_context *context) {
    KILN_EACH (input, &context->inputs) {
        bool is_on_host = input->tensor.memory == KILN_MEMORY_HOST;
        if (input->port->fixed && !is_on_host)
            refuse("no replay could verify a fixed value; leave out input", input->port->name);
        if (!input->port->fixed && input->is_read && input->bytes && is_on_host)
            refuse("a replay does not read the host's memory; give GPU memory for input",
                   input->port->name);
    }
    KILN_EACH (output, &context->outputs)
        if (output->tensor.memory == KILN_MEMORY_HOST)
            refuse("a replay does not write the host's memory; give GPU memory for output",
                   output->port->name);
}

static void let_go(void *context) { ((kiln_context *)context)->graphs--; }

void kiln_join_capture(kiln_context *context, uint64_t capture) {
    demand_capturable(context);
    context->frame.is_captured = true;
    if (capture == context->last_capture) return;
    context->graphs++;
    context->device->ops->call_after_graph(context->device, context->frame.stream, let_go, context);
    context->last_capture = capture;
}

void kiln_abandon_context(kiln_context *context) {
    if (context->graphs) {
        context->next_abandoned = abandoned;
        while (!atomic_compare_exchange_weak(&abandoned, &context->next_abandoned, context)) {
        }
        return;
    }
    kiln_engine *engine = context->engine;
    kiln_arena_destroy(context->arena);
    kiln_engine_release(engine);
}

void kiln_collect_contexts(void) {
    if (!abandoned) return;
    for (kiln_context *context = atomic_exchange(&abandoned, NULL), *next; context;
         context = next) {
        next = context->next_abandoned;
        kiln_abandon_context(context);
    }
}
