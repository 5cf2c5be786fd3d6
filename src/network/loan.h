/* A constant's memory, shared by a network and the graphs made from it. The last to let go gives
 * it back. */
#pragma once

#include "base/arena.h"

typedef struct kiln_loan kiln_loan;

/* `holder` holds it until that arena dies. */
kiln_loan *kiln_loan_create(kiln_arena *holder);

void kiln_loan_retain(kiln_loan *loan);
void kiln_loan_release(kiln_loan *loan); /* takes NULL */
/* Retains it for as long as the arena lives. Takes NULL. */
void kiln_loan_hold(kiln_arena *holder, kiln_loan *loan);

/* Dies with the loan: it holds a copy of the data, or the call that gives it back. */
kiln_arena *kiln_loan_arena(const kiln_loan *loan);
