#include "runtime/stop.h"

static const double seconds_between_calls = 0.1;

static bool callback_says_stop(kiln_context *context) {
    if (!context->should_stop) return false;
    double now = kiln_seconds();
    if (now < context->next_stop_call) return false;
    bool is_first = context->next_stop_call == 0;
    context->next_stop_call = now + seconds_between_calls;
    return !is_first && context->should_stop(context->should_stop_user);
}

void kiln_stop_if_asked(kiln_context *context) {
    if ((context->is_cancelled && atomic_exchange(&context->is_cancelled, false)) ||
        callback_says_stop(context))
        kiln_raise(KILN_ERROR_CANCELLED, "the run was cancelled");
}

void kiln_context_cancel(kiln_context *context) {
    if (context) context->is_cancelled = true;
}

void kiln_context_set_stop(kiln_context *context, kiln_stop_fn *should_stop, void *user) {
    if (!context) return;
    context->should_stop = should_stop;
    context->should_stop_user = user;
}
