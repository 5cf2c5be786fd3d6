/* Indices as sums of variables times sizes. Division and comparison round the constant down to
 * what the terms can tell apart, which is how neighbouring lanes come to share their results. */
#include "base/numbers.h"
#include "cuda/emit/emit.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

typedef KILN_LIST(kiln_index_term) term_list;

static size_t term_count(kiln_index a) { return a.sum ? a.sum->count : 0; }

static void push_term(kiln_emitter *e, term_list *list, int64_t *constant, kiln_index_term term) {
    if (!term.variable && kiln_dim_is_constant(term.factor))
        *constant += kiln_dim_usual(term.factor);
    else if (!kiln_dim_is(term.factor, 0))
        KILN_PUSH(e->arena, list, term);
}

static kiln_index intern(kiln_emitter *e, const term_list *list, int64_t constant) {
    if (!list->count) return (kiln_index){NULL, constant};
    void **slot = kiln_map_slot(&e->sums, list->items, list->count * sizeof(kiln_index_term));
    if (!*slot)
        *slot = kiln_copy(e->arena, &(kiln_sum){list->count, list->items}, 1, sizeof(kiln_sum));
    return (kiln_index){*slot, constant};
}

static kiln_index of_term(kiln_emitter *e, kiln_index_term term) {
    term_list list = {0};
    int64_t constant = 0;
    push_term(e, &list, &constant, term);
    return intern(e, &list, constant);
}

kiln_index kiln_index_of_size(kiln_emitter *e, kiln_dim size) {
    return of_term(e, (kiln_index_term){NULL, size});
}

kiln_index kiln_index_of_text(kiln_emitter *e, const char *expression, double high) {
    if (high < 1) return (kiln_index){0};
    const char *name = kiln_let(e, "int", expression);
    const kiln_variable *variable = kiln_recall(e, name, strlen(name));
    if (!variable) {
        kiln_variable made = {name, ++e->variable_count, high};
        variable = kiln_copy(e->arena, &made, 1, sizeof made);
        kiln_remember(e, name, strlen(name), variable);
    }
    return of_term(e, (kiln_index_term){variable, kiln_dim_constant(e->dims, 1)});
}

static uint32_t rank_of(kiln_index a, size_t i) {
    if (i == term_count(a)) return UINT32_MAX;
    return a.sum->terms[i].variable ? a.sum->terms[i].variable->id : 0;
}

kiln_index kiln_index_add(kiln_emitter *e, kiln_index a, kiln_index b) {
    int64_t constant = a.constant + b.constant;
    if (!a.sum || !b.sum) return (kiln_index){a.sum ? a.sum : b.sum, constant};
    term_list list = {0};
    for (size_t i = 0, j = 0; i < a.sum->count || j < b.sum->count;) {
        uint32_t left = rank_of(a, i), right = rank_of(b, j);
        kiln_index_term term = left <= right ? a.sum->terms[i++] : b.sum->terms[j++];
        if (left == right) term.factor = kiln_dim_add(term.factor, b.sum->terms[j++].factor);
        push_term(e, &list, &constant, term);
    }
    return intern(e, &list, constant);
}

kiln_index kiln_index_minus(kiln_emitter *e, kiln_index a, kiln_dim b) {
    return kiln_index_add(e, a, kiln_index_of_size(e, kiln_dim_times(b, -1)));
}

kiln_index kiln_index_scale(kiln_emitter *e, kiln_index a, kiln_dim factor) {
    if (kiln_dim_is(factor, 1)) return a;
    term_list list = {0};
    int64_t constant = 0;
    for (size_t i = 0; i < term_count(a); i++) {
        kiln_index_term term = a.sum->terms[i];
        push_term(e, &list, &constant,
                  (kiln_index_term){term.variable, kiln_dim_mul(term.factor, factor)});
    }
    kiln_index terms = intern(e, &list, constant);
    return kiln_index_add(e, terms, kiln_index_of_size(e, kiln_dim_times(factor, a.constant)));
}

typedef struct {
    double low, high;
} interval;

static interval range_of(kiln_index a) {
    interval range = {(double)a.constant, (double)a.constant};
    for (size_t i = 0; i < term_count(a); i++) {
        const kiln_index_term *term = &a.sum->terms[i];
        double low = (double)kiln_dim_lowest(term->factor);
        double high = (double)kiln_dim_highest(term->factor);
        const kiln_variable *v = term->variable;
        range.low += v ? fmin(0, low * v->high) : low;
        range.high += v ? fmax(0, high * v->high) : high;
    }
    return range;
}

static int64_t gcd(int64_t a, int64_t b) { return b ? gcd(b, a % b) : llabs(a); }

static int64_t round_down(int64_t a, int64_t step) { return a - (a % step + step) % step; }

/* Of an open size, only powers of two up to the most lanes are looked for. */
static int64_t known_factor(kiln_dim size) {
    if (kiln_dim_is_constant(size)) return llabs(kiln_dim_usual(size));
    int64_t factor = KILN_MAX_LANES;
    while (factor > 1 && !kiln_dim_is_multiple_of(size, factor)) factor /= 2;
    return factor;
}

/* 0 if there are no terms. */
static int64_t common_factor(kiln_index a) {
    int64_t factor = 0;
    for (size_t i = 0; i < term_count(a); i++)
        factor = gcd(factor, known_factor(a.sum->terms[i].factor));
    return factor;
}

bool kiln_index_steps_by(kiln_index a, int64_t factor) { return common_factor(a) % factor == 0; }

/* NULL unless it is provably exact. */
static kiln_dim exact_quotient(kiln_dim a, kiln_dim b) {
    if (a == b) return kiln_dim_constant(kiln_dims_of(a), 1);
    if (kiln_dim_is_constant(b))
        return kiln_dim_is_multiple_of(a, kiln_dim_usual(b)) ? kiln_dim_div(a, b) : NULL;
    if (kiln_dim_is_constant(a)) return NULL;
    kiln_dim quotient = kiln_dim_div(a, b);
    return kiln_dim_mul(quotient, b) == a ? quotient : NULL;
}

/* a = whole * divisor + rest */
static void split(kiln_emitter *e, kiln_index a, kiln_dim divisor, kiln_index *whole,
                  kiln_index *rest) {
    term_list wholes = {0}, rests = {0};
    int64_t size = kiln_dim_is_constant(divisor) ? kiln_dim_usual(divisor) : 0;
    int64_t quotient = size ? round_down(a.constant, size) / size : 0;
    int64_t remainder = a.constant - quotient * size;
    for (size_t i = 0; i < term_count(a); i++) {
        kiln_index_term term = a.sum->terms[i];
        kiln_dim factor = exact_quotient(term.factor, divisor);
        if (factor)
            push_term(e, &wholes, &quotient, (kiln_index_term){term.variable, factor});
        else
            push_term(e, &rests, &remainder, term);
    }
    *whole = intern(e, &wholes, quotient);
    *rest = intern(e, &rests, remainder);
}

static kiln_index divide_at_run_time(kiln_emitter *e, kiln_index a, kiln_dim divisor) {
    int64_t factor = gcd(common_factor(a), known_factor(divisor));
    if (factor > 1) {
        kiln_index dropped;
        split(e, a, kiln_dim_constant(e->dims, factor), &a, &dropped);
        KILN_ASSERT(!dropped.sum);
        divisor = kiln_dim_floor_div(divisor, factor);
    }
    if (kiln_dim_is(divisor, 1)) return a;

    double least = fmax((double)kiln_dim_lowest(divisor), 1);
    double high = floor(fmin(range_of(a).high, INT32_MAX) / least);
    if (high < 1) return (kiln_index){0};
    const char *x = kiln_index_text(e, a), *by = kiln_kernel_size(e->kernel, divisor);
    if (kiln_dim_is_constant(divisor))
        return kiln_index_of_text(e, kiln_format(e->arena, "(u32)%s / %s", x, by), high);
    kiln_dim inverse = kiln_dim_div(kiln_dim_constant(e->dims, INT32_MAX), divisor);
    const char *text =
        kiln_format(e->arena, "divide(%s, %s, %s)", x, by, kiln_kernel_size(e->kernel, inverse));
    return kiln_index_of_text(e, text, high);
}

kiln_index kiln_index_divide(kiln_emitter *e, kiln_index a, kiln_dim divisor) {
    if (kiln_dim_is(divisor, 1) || kiln_dim_is(divisor, 0)) return a;
    kiln_index whole, rest;
    split(e, a, divisor, &whole, &rest);
    if (range_of(rest).low < 0) return divide_at_run_time(e, a, divisor);
    return kiln_index_add(e, whole, divide_at_run_time(e, rest, divisor));
}

/* Sums wrap, so only the low 32 bits of a factor matter. */
static const char *factor_text(kiln_emitter *e, kiln_dim factor) {
    if (!kiln_dim_is_constant(factor)) return kiln_kernel_size(e->kernel, factor);
    return kiln_format(e->arena, "%" PRId32, (int32_t)kiln_dim_usual(factor));
}

const char *kiln_index_text(kiln_emitter *e, kiln_index a) {
    if (!a.sum) return kiln_format(e->arena, "(%" PRId32 ")", (int32_t)a.constant);
    kiln_text sum = {.arena = e->arena};
    for (size_t i = 0; i < a.sum->count; i++) {
        const kiln_index_term *term = &a.sum->terms[i];
        kiln_append(&sum, "%s%s", i ? " + " : "", term->variable ? term->variable->name : "");
        if (!kiln_dim_is(term->factor, 1))
            kiln_append(&sum, "%s%s", term->variable ? " * " : "", factor_text(e, term->factor));
    }
    const char *name = strchr(sum.data, ' ') ? kiln_let(e, "int", sum.data) : sum.data;
    if (!a.constant) return name;
    return kiln_format(e->arena, "(%s + %" PRId32 ")", name, (int32_t)a.constant);
}

const char *kiln_index_wide_text(kiln_emitter *e, kiln_index a) {
    kiln_text sum = {.arena = e->arena};
    for (size_t i = 0; i < term_count(a); i++) {
        const kiln_index_term *term = &a.sum->terms[i];
        kiln_append(&sum, "%s%s%s%s", i ? " + " : "", term->variable ? term->variable->name : "",
                    term->variable ? " * " : "", kiln_kernel_wide_size(e->kernel, term->factor));
    }
    return kiln_format(e->arena, "%s + %" PRId64 "ll", a.sum ? kiln_let(e, "i64", sum.data) : "0",
                       a.constant);
}

const char *kiln_index_below(kiln_emitter *e, kiln_index a, kiln_dim bound) {
    kiln_index excess = kiln_index_minus(e, a, bound);
    interval range = range_of(excess);
    if (range.high < 0) return "true";
    if (range.low >= 0) return "false";
    excess.constant = round_down(excess.constant, kiln_max(common_factor(excess), 1));
    return kiln_format(e->arena, "%s < 0", kiln_index_text(e, excess));
}

void kiln_unflatten(kiln_emitter *e, kiln_index flat, const kiln_shape *shape, const int *axes,
                    int count, kiln_position *position) {
    int outermost = 0;
    while (outermost < count && kiln_dim_is(shape->dim[axes[outermost]], 1)) outermost++;
    for (int i = count - 1; i > outermost; i--) {
        kiln_dim size = shape->dim[axes[i]];
        kiln_index outer = kiln_index_divide(e, flat, size);
        kiln_index taken = kiln_index_scale(e, outer, kiln_dim_times(size, -1));
        position->axis[axes[i]] = kiln_index_add(e, flat, taken);
        flat = outer;
    }
    if (outermost < count) position->axis[axes[outermost]] = flat;
}
