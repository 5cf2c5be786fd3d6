/* Rounding errors are nearly independent, so their squares add. Each kind of layer is measured as
 * one run. Then the run that is most in doubt is cut in two, again and again; one part is measured,
 * and the other has what is left. */
#include "quantize/blame.h"

#include <math.h>

enum { TRIALS_FOR_A_DOUBLING = 7 };

/* A smaller remainder is mostly the chance of the subtraction. */
static const double least_remainder = 0.25;

typedef struct {
    size_t first, end;
    double energy;
    bool is_measured;
    double price; /* its energy over its cost */
} run;

size_t kiln_blame_trials(size_t count) {
    return (size_t)fmin((double)count, ceil(TRIALS_FOR_A_DOUBLING * log2((double)count + 1)));
}

/* The change of kind that is nearest the middle, or else the middle. */
static size_t cut_of(const kiln_blame *layers, const run *r) {
    size_t middle = (r->first + r->end) / 2;
    for (size_t away = 0; middle + away < r->end; away++) {
        size_t above = middle + away, below = middle - away;
        if (layers[above].kind != layers[above - 1].kind) return above;
        if (below > r->first && layers[below].kind != layers[below - 1].kind) return below;
    }
    return middle;
}

static double cost_of(const kiln_blame *layers, const run *r) {
    double cost = 0;
    for (size_t i = r->first; i < r->end; i++) cost += layers[i].cost;
    return cost;
}

/* The energy for its cost of the last run to be raised, if the best bargains go first. */
static double marginal_price(const run *runs, size_t count, double allowed) {
    double price = INFINITY;
    for (const run *r = runs; r < runs + count; r++) {
        double left = 0;
        for (const run *other = runs; other < runs + count; other++)
            if (other->price <= r->price) left += other->energy;
        if (left > allowed) price = fmin(price, r->price);
    }
    return price;
}

/* Knowing more of a run can at best remove its error for nothing, or save the cost of raising it.
 */
static double doubt_of(const run *r, double price) {
    size_t count = r->end - r->first;
    double stake =
        r->price > price && isfinite(r->energy) ? r->energy * price / r->price : r->energy;
    return count > 1 ? stake * (double)(count - 1) / (double)count : -1;
}

/* As many runs as there are kinds, or else `most`. Subtracting from the whole network would take as
 * few trials, but each remainder would inherit the slips of all before it. */
static size_t cut_by_kind(const kiln_blame *layers, size_t count, size_t most, run *runs) {
    size_t made = 1;
    for (runs[0] = (run){0, count}; made < most; made++) {
        run *longest = NULL;
        for (run *r = runs; r < runs + made; r++)
            if (layers[r->first].kind != layers[r->end - 1].kind &&
                (!longest || r->end - r->first > longest->end - longest->first))
                longest = r;
        if (!longest) break;
        runs[made] = (run){cut_of(layers, longest), longest->end};
        longest->end = runs[made].first;
    }
    return made;
}

void kiln_share_blame(kiln_arena *arena, kiln_blame *layers, size_t count, double allowed,
                      kiln_energy_fn *measure, void *user) {
    size_t most = kiln_blame_trials(count);
    run *runs = KILN_NEW(arena, run, count);
    for (size_t i = 0; i < count; i++) runs[i] = (run){i, i + 1};
    size_t run_count = count == most ? count : cut_by_kind(layers, count, 2 * most / 3, runs);
    for (run *r = runs; r < runs + run_count; r++)
        *r = (run){r->first, r->end, measure(user, r->first, r->end), true};

    for (size_t trials = run_count; trials + 2 <= most;) {
        for (run *r = runs; r < runs + run_count; r++) r->price = r->energy / cost_of(layers, r);
        double price = marginal_price(runs, run_count, allowed);
        run *whole = runs;
        for (run *r = runs; r < runs + run_count; r++)
            if (doubt_of(r, price) > doubt_of(whole, price)) whole = r;
        size_t cut = cut_of(layers, whole);
        run later = {cut, whole->end, measure(user, cut, whole->end), true};
        run earlier = {whole->first, cut, whole->energy - later.energy};
        earlier.is_measured =
            isinf(whole->energy) || earlier.energy < least_remainder * whole->energy;
        if (earlier.is_measured) earlier.energy = measure(user, earlier.first, cut);
        trials += 1 + (size_t)earlier.is_measured;
        *whole = earlier;
        runs[run_count++] = later;
    }
    for (const run *r = runs; r < runs + run_count; r++)
        for (size_t i = r->first; i < r->end; i++) {
            layers[i].energy = r->energy / (double)(r->end - r->first);
            layers[i].is_alone = r->is_measured && r->end - r->first == 1;
        }
}
