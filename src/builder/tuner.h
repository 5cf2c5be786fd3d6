/* Chooses a tactic for each group. Equal groups are one problem, and are tuned once. */
#pragma once

#include "builder/points.h"
#include "builder/timing_cache.h"
#include "builder/trial.h"

typedef struct {
    kiln_tactic tactic;
    const char *name;                /* its text */
    double estimate_us, measured_us; /* the second is 0 until it is timed */
    int packing;
    bool is_last_resort; /* it would need a copy of the weights to itself */
} kiln_candidate;
typedef KILN_LIST(kiln_candidate) kiln_candidates;

/* The choice for one problem at one point. */
typedef struct {
    const int64_t *symbols;
    int64_t sizes[KILN_SIZE_COUNT]; /* the group's, there */
    bool runnable;                  /* those shapes are valid and known */
    bool is_ceiling;                /* its winner is not to run at larger sizes */
    kiln_candidates candidates;     /* the shortlist first, and otherwise by estimate */
    size_t shortlisted;             /* how many of them are to be timed; 0 once it is settled */
    uint64_t question;              /* for the timing cache */
    kiln_candidate winner;
} kiln_selection;

/* The launches that one tactic added for one group. */
typedef struct {
    kiln_tactic tactic;
    size_t first, end;
    bool has_alternatives; /* beside it, in a program for timing */
} kiln_span;

/* A kiln_variant, as this library knows its tactic. */
typedef struct {
    kiln_tactic tactic;
    int64_t most[KILN_SIZE_COUNT];
} kiln_bounded_tactic;
typedef KILN_LIST(kiln_bounded_tactic) kiln_bounded_tactics;

typedef struct {
    const kiln_group *group; /* the first of its kind */
    kiln_origin origin;
    const char *key;
    uint32_t valid_points;
    bool is_too_large;   /* to time, at sizes that are only a guess */
    bool is_optional;    /* a fusion of other problems' groups */
    bool prefers_shared; /* as its modules do, at the usual shapes */
    size_t group_count;
    KILN_LIST(kiln_selection) selections; /* the usual shapes first */
    kiln_bounded_tactics inherited;       /* an earlier program's choice, in place of selections */
    double inherited_us;
    kiln_trial *trial;
    kiln_candidates runners_up; /* checked, and nearly as fast at the usual shapes */
    KILN_LIST(kiln_span) spans; /* in the program last assembled */
} kiln_problem;

typedef struct {
    kiln_arena *arena;
    const kiln_target *target;
    kiln_device *device; /* NULL if the target is not present */
    const kiln_backend *backend;
    const kiln_config *config;
    kiln_dims *dims;
    kiln_schedule *schedule;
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
/* Chooses again without a tactic that turned out not to work, or raises if no other is left.
 * Source that the compiler refused `is_fault` of ours, which the user hears of. */
void kiln_problem_drop(kiln_tuner *tuner, kiln_problem *problem, kiln_tactic tactic,
                       const char *reason, bool is_fault);

/* modules.c */
/* Work for the calling thread, once the first `ready` modules have code. False if it has none. */
typedef struct {
    bool (*step)(void *user, size_t ready);
    void *user;
} kiln_meanwhile;
/* Gives each module its code or its failure, compiling all that are new in one batch. */
void kiln_compile_modules(kiln_tuner *tuner, kiln_module *const *modules, size_t count,
                          kiln_meanwhile meanwhile);

/* variants.c */
/* Sets `shares_weights` in each of the schedule's groups. */
void kiln_find_shared_weights(const kiln_tuner *tuner);
/* One at the usual shapes, and one at each other point where the group's sizes are much different.
 * Until it is timed, its winner is the best by estimate. All read one packing of the weights. */
void kiln_add_selections(kiln_tuner *tuner, kiln_problem *problem);
/* The winners as they stand, each bounded half-way to the next. */
kiln_bounded_tactics kiln_problem_variants(kiln_arena *arena, const kiln_problem *problem);
/* Takes an earlier program's choice, unless this library lacks one of its tactics. */
void kiln_problem_inherit(const kiln_tuner *tuner, kiln_problem *problem, const kiln_layer *layer);
/* Non-zero at the sizes where that variant runs; NULL for always. */
kiln_dim kiln_variant_condition(kiln_dims *dims, const kiln_group *group,
                                const kiln_bounded_tactics *variants, size_t index);

/* shortlist.c */
kiln_candidate *kiln_find_candidate(const kiln_candidates *candidates, kiln_tactic tactic);
size_t kiln_weight_bytes(const kiln_group *group);
/* For all its groups together, at the usual shapes. */
double kiln_problem_estimate(const kiln_problem *problem);
/* Settles the selection from the timing cache, or says how many candidates are to be timed. */
void kiln_draw_shortlist(kiln_tuner *tuner, const kiln_problem *problem, kiln_selection *selection);
/* Lengthens a shortlist that has mostly failed to compile. False if there is no need, or no way. */
bool kiln_refill_shortlist(const kiln_problem *problem, kiln_selection *selection);
/* Every tactic, or at a low level the best few of each family that must be compiled. */
void kiln_add_for_verifying(const kiln_tuner *tuner, kiln_trial *trial,
                            const kiln_selection *selection);

/* fusions.c */
/* Both take tasks out of the schedule. After the second, none is optional. */
void kiln_drop_unlikely_fusions(kiln_tuner *tuner);
void kiln_settle_fusions(kiln_tuner *tuner);

/* benchmark.c */
typedef struct kiln_stopwatch kiln_stopwatch;
void kiln_benchmark_problem(kiln_tuner *tuner, kiln_stopwatch *watch, kiln_problem *problem);

void kiln_declare_winner(kiln_tuner *tuner, kiln_selection *selection, kiln_candidate winner);

/* assemble.c */
/* The program for the choices as they stand, in a new child of `arena`. It takes over the
 * schedule's buffers from any program assembled before. One `for_timing` has only the winners at
 * the usual shapes, each followed by its runners-up. */
kiln_program *kiln_assemble(kiln_tuner *tuner, kiln_arena *arena, bool for_timing);
void kiln_set_carveout(kiln_program *program, const kiln_span *span, bool prefers_shared);
