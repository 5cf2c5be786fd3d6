/* Chooses a tactic for each group. Equal groups are one problem, and are tuned once. */
#pragma once

#include "builder/points.h"
#include "builder/timing_cache.h"
#include "builder/trial.h"

typedef struct {
    const char *tactic;
    double estimate_us, measured_us; /* the second is 0 until it is timed */
} kiln_entrant;

/* The choice for one problem at one point. */
typedef struct {
    const int64_t *symbols;
    int64_t size;                     /* the group's, there */
    bool runnable;                    /* those shapes are valid and known */
    KILN_LIST(kiln_entrant) entrants; /* the shortlist first, and otherwise by estimate */
    size_t shortlisted;               /* how many of them are to be timed; 0 once it is settled */
    uint64_t question;                /* for the timing cache */
    kiln_entrant winner;
} kiln_contest;

/* The launches that one tactic added for one group. */
typedef struct {
    const char *tactic;
    size_t first, end;
    bool has_rivals; /* beside it in a rehearsal */
} kiln_span;

typedef struct {
    const kiln_group *group; /* the first of its kind */
    kiln_origin origin;
    const char *key;
    uint32_t valid_points;
    bool is_too_large; /* to time, at sizes that are only a guess */
    size_t group_count;
    KILN_LIST(kiln_contest) contests; /* the usual shapes first */
    const char *inherited;            /* an earlier program's choice, in place of contests */
    double inherited_us;
    kiln_trial *trial;
    KILN_LIST(kiln_entrant) rivals; /* checked, and nearly as fast at the usual shapes */
    KILN_LIST(kiln_span) spans;     /* in the program last assembled */
} kiln_problem;

typedef struct {
    kiln_arena *arena;
    const kiln_target *target;
    kiln_device *device; /* NULL if the target is not present */
    const kiln_backend *backend;
    const kiln_config *config;
    kiln_dims *dims;
    const kiln_schedule *schedule;
    const kiln_program *earlier;
    kiln_points points;
    kiln_timing_cache *cache; /* NULL if nothing may be timed */

    KILN_LIST(kiln_problem *) problems;
    double estimate_us;        /* for the whole network */
    kiln_problem **problem_of; /* by task */
    const char **key_of;
    kiln_map compiled; /* modules, by source */
    int cuda_version;
} kiln_tuner;

/* tuner.c */
/* Needs the fields up to `earlier`. Enters the device, if it times anything. */
void kiln_tune(kiln_tuner *tuner, const kiln_graph *graph);
/* Timing is optional, and takes more memory than the engine will. False if `step` ran out. */
bool kiln_if_memory_allows(void (*step)(void *user), void *user);
/* The problem's choice as a layer keeps it: "a", or "a up to 4096; b" by the group's size. */
const char *kiln_problem_choice(kiln_arena *arena, const kiln_problem *problem);
/* Chooses again without a tactic that turned out not to work, or raises if no other is left.
 * Source that the compiler refused `is_fault` of ours, which the user hears of. */
void kiln_problem_drop(kiln_tuner *tuner, kiln_problem *problem, const char *tactic,
                       const char *reason, bool is_fault);
/* Gives each module its code or its failure, compiling all that are new in one batch. */
void kiln_compile_modules(kiln_tuner *tuner, kiln_module *const *modules, size_t count);

/* shortlist.c */
/* One at the usual shapes, and one at each other point where the group's size is much different.
 * Until it is held, its winner is the best by estimate. */
void kiln_add_contests(kiln_tuner *tuner, kiln_problem *problem);
/* For all its groups together, at the usual shapes. */
double kiln_problem_estimate(const kiln_problem *problem);
/* Settles the contest from the timing cache, or says how many entrants are to be timed. */
void kiln_draw_shortlist(kiln_tuner *tuner, const kiln_problem *problem, kiln_contest *contest);
/* Lengthens a shortlist that has mostly failed to compile. False if there is no need, or no way. */
bool kiln_refill_shortlist(const kiln_problem *problem, kiln_contest *contest);
/* Every tactic, or at a low level the best few of each family. */
void kiln_add_for_verifying(const kiln_tuner *tuner, kiln_trial *trial,
                            const kiln_contest *contest);

/* contest.c */
typedef struct kiln_stopwatch kiln_stopwatch;
void kiln_hold_contests(kiln_tuner *tuner, kiln_stopwatch *watch, kiln_problem *problem);

void kiln_declare_winner(kiln_tuner *tuner, kiln_contest *contest, kiln_entrant winner);

/* assemble.c */
/* The program for the choices as they stand, in a new child of `arena`. It takes over the
 * schedule's buffers from any program assembled before. One for a `rehearsal` has only the winners
 * at the usual shapes, each followed by its rivals. */
kiln_program *kiln_assemble(kiln_tuner *tuner, kiln_arena *arena, bool rehearsal);
