/* What a dimension's value can be. */
#include "base/numbers.h"
#include "graph/dim_node.h"

enum { REFINE_DEPTH = 5, REFINE_TERMS = 12 };

static kiln_wide widen(int64_t bound) { return bound == INT64_MAX ? -(kiln_wide)INT64_MIN : bound; }

static int64_t negate(int64_t bound) { return kiln_saturate(-widen(bound)); }

static kiln_interval multiply(kiln_interval a, kiln_interval b) {
    kiln_interval bounds = {INT64_MAX, INT64_MIN};
    for (int corner = 0; corner < 4; corner++) {
        int64_t x = kiln_saturate(widen(corner & 1 ? a.lowest : a.highest) *
                                  widen(corner & 2 ? b.lowest : b.highest));
        bounds = (kiln_interval){kiln_min(bounds.lowest, x), kiln_max(bounds.highest, x)};
    }
    return bounds;
}

static kiln_interval interval_of(kiln_dim dim) {
    return (kiln_interval){dim->lowest, dim->highest};
}

kiln_interval kiln_dim_product_bounds(kiln_dim a, kiln_dim b) {
    return multiply(interval_of(a), interval_of(b));
}

static kiln_interval sum_bounds(kiln_dim dim) {
    kiln_wide lowest = dim->constant, highest = dim->constant;
    bool no_floor = false, no_ceiling = false;
    for (size_t i = 0; i < dim->count; i++) {
        int64_t k = dim->terms[i].coefficient;
        kiln_interval term = multiply((kiln_interval){k, k}, interval_of(dim->terms[i].product));
        lowest += term.lowest;
        highest += term.highest;
        no_floor |= term.lowest == INT64_MIN;
        no_ceiling |= term.highest == INT64_MAX;
    }
    return (kiln_interval){no_floor ? INT64_MIN : kiln_saturate(lowest),
                           no_ceiling ? INT64_MAX : kiln_saturate(highest)};
}

static kiln_interval quotient_bounds(kiln_dim a, kiln_dim b) {
    if (b->lowest < 0) {
        int64_t most = kiln_max(a->highest, negate(a->lowest));
        return (kiln_interval){negate(most), most};
    }
    int64_t least = kiln_max(b->lowest, 1), most = kiln_max(b->highest, 1);
    kiln_interval bounds = {
        (int64_t)kiln_wide_floor_div(a->lowest, a->lowest < 0 ? least : most),
        (int64_t)kiln_wide_floor_div(a->highest, a->highest < 0 ? most : least)};
    if (a->lowest == INT64_MIN) bounds.lowest = INT64_MIN;
    if (a->highest == INT64_MAX) bounds.highest = INT64_MAX;
    if (b->lowest == 0)
        return (kiln_interval){kiln_min(bounds.lowest, 0), kiln_max(bounds.highest, 0)};
    return bounds;
}

kiln_interval kiln_dim_plain_bounds(kiln_dim dim) {
    kiln_dim a = dim->a, b = dim->b;
    switch (dim->kind) {
    case KILN_DIM_SYMBOL: {
        const kiln_symbol *symbol = kiln_symbol_at(dim->dims, dim->constant);
        return (kiln_interval){symbol->min, symbol->max};
    }
    case KILN_DIM_DIV: return quotient_bounds(a, b);
    case KILN_DIM_MIN:
        return (kiln_interval){kiln_min(a->lowest, b->lowest), kiln_min(a->highest, b->highest)};
    case KILN_DIM_MAX:
        return (kiln_interval){kiln_max(a->lowest, b->lowest), kiln_max(a->highest, b->highest)};
    case KILN_DIM_PRODUCT: return kiln_dim_product_bounds(a, b);
    default: return sum_bounds(dim);
    }
}

void kiln_dim_narrow(kiln_dim dim, kiln_interval bounds) {
    if (dim->kind == KILN_DIM_SYMBOL || !dim->count) return;
    struct kiln_dim_node *node = (struct kiln_dim_node *)dim;
    node->lowest = kiln_max(node->lowest, bounds.lowest);
    node->highest = kiln_min(node->highest, bounds.highest);
}

/* Whether the term is the lesser of its two choices, so that trying both loses nothing. */
static bool is_least_of_two(kiln_dim_term term) {
    return term.product->kind == (term.coefficient > 0 ? KILN_DIM_MIN : KILN_DIM_MAX);
}

static const kiln_dim_term *term_to_open(kiln_dim dim) {
    const kiln_dim_term *best = NULL;
    int64_t best_score = 0;
    for (size_t i = 0; i < dim->count; i++) {
        kiln_dim atom = dim->terms[i].product;
        if (!atom->a || atom->kind == KILN_DIM_PRODUCT ||
            atom->a->count + atom->b->count > REFINE_TERMS)
            continue;
        if (atom->kind == KILN_DIM_DIV && atom->b->count) continue;
        int64_t score = atom->weight + (is_least_of_two(dim->terms[i]) ? INT32_MAX : 0);
        if (score > best_score) {
            best = &dim->terms[i];
            best_score = score;
        }
    }
    return best;
}

static int64_t search_lowest(kiln_dim dim, int depth) {
    bool worth_opening = depth && dim->count > 1 && dim->count <= REFINE_TERMS;
    const kiln_dim_term *term = worth_opening ? term_to_open(dim) : NULL;
    if (!term) return dim->lowest;
    kiln_dim atom = term->product;
    int64_t k = term->coefficient;
    kiln_dim rest = kiln_dim_combine(1, dim, negate(k), atom);
    if (atom->kind == KILN_DIM_DIV) {
        /* c * (x / c) is x less a remainder below c. */
        int64_t c = atom->b->constant;
        int64_t scaled = search_lowest(kiln_dim_combine(c, rest, k, atom->a), depth - 1);
        if (scaled == INT64_MIN) return dim->lowest;
        kiln_wide least = scaled - (kiln_wide)kiln_max(k, 0) * (c - 1);
        return kiln_max(dim->lowest, kiln_saturate(-kiln_wide_floor_div(-least, c)));
    }
    int64_t first = search_lowest(kiln_dim_combine(1, rest, k, atom->a), depth - 1);
    int64_t second = search_lowest(kiln_dim_combine(1, rest, k, atom->b), depth - 1);
    return kiln_max(dim->lowest,
                    is_least_of_two(*term) ? kiln_min(first, second) : kiln_max(first, second));
}

kiln_dim kiln_dim_refine(kiln_dim dim) {
    if (dim->refined || dim->count < 2 || !term_to_open(dim)) return dim;
    ((struct kiln_dim_node *)dim)->refined = true;
    size_t saturations = dim->dims->saturations;
    int64_t lowest = search_lowest(dim, REFINE_DEPTH);
    int64_t negated = search_lowest(kiln_dim_combine(-1, dim, 0, dim), REFINE_DEPTH);
    if (dim->dims->saturations == saturations)
        kiln_dim_narrow(dim, (kiln_interval){lowest, negate(negated)});
    return dim;
}

bool kiln_dim_is_at_most(kiln_dim a, kiln_dim b) {
    if (a == b || a->highest <= b->lowest) return true;
    if (!a->count && !b->count) return false;
    size_t saturations = a->dims->saturations;
    kiln_dim gap = kiln_dim_combine(1, b, -1, a);
    return a->dims->saturations == saturations && kiln_dim_refine(gap)->lowest >= 0;
}
