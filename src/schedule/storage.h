/* The second pass, which alone writes the table of storage. */
#pragma once

#include "schedule/scheduler.h"

static inline value_storage *edit_storage(scheduler *s, const kiln_value *value) {
    return &s->storage[value->id];
}

/* storage.c */
void kiln_decide_storage(scheduler *s, const kiln_region *region);
void kiln_add_demand(scheduler *s, const job *by, const kiln_value *value, kiln_layout layout);
void kiln_add_reader(scheduler *s, const kiln_value *value, reader read);

/* placement.c */
/* Has the value written at `destination`, by its producer or else by a copy, before `by` runs. */
void kiln_deliver(scheduler *s, const job *by, kiln_value *value, const kiln_view *destination);
/* Delivers the parts into one buffer, unless one nest would do better. */
bool kiln_elide_concat(scheduler *s, const kiln_node *concat, const job *by, bool needed);
/* Whether some strides for the base of the demand's value would meet it. */
bool kiln_demand_reaches_base(const scheduler *s, const demand *wanted);

/* boundaries.c */
void kiln_bind_ports(scheduler *s);
void kiln_bind_seed(scheduler *s, const kiln_value *seed);
void kiln_prepare_control(scheduler *s, const job *control);
