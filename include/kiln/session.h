/* State: outputs that are the next values of inputs, as the build option "state" pairs them.
 *
 * Any context updates a state in place if its input and output are bound to one device address.
 * A session is a context that owns the state: set only the other inputs and outputs, and run, wait
 * for and release it as any context. */
#ifndef KILN_SESSION_H
#define KILN_SESSION_H

#include "kiln/engine.h"

/* The input's name for state `index`, or NULL past the last. Fills `output` if it is not NULL. */
KILN_API const char *kiln_engine_state(const kiln_engine *engine, size_t index,
                                       const char **output);

/* The state starts empty, or as zeros. The first run settles its open sizes, such as the batch. A
 * run that would overfill it, or that has other sizes, is refused and changes nothing. */
KILN_API kiln_status kiln_session_create(kiln_engine *engine, kiln_context **session,
                                         kiln_error *error);

/* Waits for the session's runs, and starts its state again. */
KILN_API kiln_status kiln_session_reset(kiln_context *session, kiln_error *error);

/* Copies a value into the state of that input. With NULL data the state starts again, with the
 * tensor's shape as its capacity. */
KILN_API kiln_status kiln_session_set_state(kiln_context *session, const char *input,
                                            const kiln_tensor *tensor, kiln_error *error);

/* A copy in host memory, which lasts until this is called again. Before the first run, a size that
 * is not yet settled is 0. */
KILN_API kiln_status kiln_session_get_state(kiln_context *session, const char *input,
                                            kiln_tensor *tensor, kiln_error *error);

/* How many positions the session's caches hold; 0 if it has none. */
KILN_API int64_t kiln_session_length(const kiln_context *session);

/* Keeps only the first `length` positions. It is refused unless every state is such a cache. */
KILN_API kiln_status kiln_session_truncate(kiln_context *session, int64_t length,
                                           kiln_error *error);

#endif
