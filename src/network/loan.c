#include "network/loan.h"

#include <stdatomic.h>

struct kiln_loan {
    kiln_arena *arena;
    atomic_long references;
};

static void let_go(void *loan) { kiln_loan_release(loan); }

kiln_loan *kiln_loan_create(kiln_arena *holder) {
    kiln_arena *arena = kiln_arena_create(holder);
    kiln_loan *loan = KILN_NEW(arena, kiln_loan, 1);
    loan->arena = arena;
    atomic_init(&loan->references, 1);
    kiln_arena_adopt(NULL, arena);
    kiln_arena_defer(holder, let_go, loan);
    return loan;
}

void kiln_loan_retain(kiln_loan *loan) { atomic_fetch_add(&loan->references, 1); }

void kiln_loan_release(kiln_loan *loan) {
    if (loan && atomic_fetch_sub(&loan->references, 1) == 1) kiln_arena_destroy(loan->arena);
}

void kiln_loan_hold(kiln_arena *holder, kiln_loan *loan) {
    if (!loan) return;
    kiln_loan_retain(loan);
    kiln_arena_defer(holder, let_go, loan);
}

kiln_arena *kiln_loan_arena(const kiln_loan *loan) { return loan->arena; }
