#include "base/dtype.h"
#include "cpu/matrix.h"
#include "cpu/plain.h"

#include <math.h>

/* What the plain tactic takes for one element of one node, and for one term of a sum. */
static const double PLAIN_ELEMENT_US = 0.01, PLAIN_TERM_US = 0.0005;
static const double PLAIN_SLOWDOWN = 10; /* at the least */

static bool runs_whole(const kiln_target *target, const kiln_node *attention) {
    (void)target;
    return kiln_cpu_tiles_attention(attention);
}

/* The kernels take any strides, copying for themselves where they must, so these are preferences.
 */
static kiln_layout layout(const kiln_target *target, const kiln_node *anchor, int operand) {
    (void)target;
    int rank = (operand < 0 ? anchor->out[0] : anchor->in[operand])->shape.rank, inner = rank - 1;
    kiln_layout wanted = {.need = KILN_LAYOUT_ANY, .prefers = true};
    switch (anchor->op) {
    case KILN_OP_CONV:
    case KILN_OP_POOL: inner = 1; break;
    case KILN_OP_SOFTMAX: inner = anchor->attrs.softmax.axis; break;
    case KILN_OP_REDUCE:
    case KILN_OP_NORM: wanted.prefers = false; break;
    default: break;
    }
    kiln_cpu_order_ending(rank, inner, wanted.order);
    return wanted;
}

static bool is_product(const kiln_node *node) {
    return node->op == KILN_OP_CONV || node->op == KILN_OP_MATMUL;
}

/* Packing widens narrow weights, and BF16 may be multiplied as it is. */
static bool takes_prologue(const kiln_target *target, const kiln_node *anchor, int operand,
                           const kiln_node *producer) {
    if (!operand && kiln_matrix_takes_cast(target->isa, anchor, producer)) return true;
    if (!is_product(anchor) && anchor->op != KILN_OP_RECURRENT) return false;
    if (producer->op != KILN_OP_CAST || producer->out[0]->dtype != KILN_FLOAT32) return false;
    const kiln_value *narrow = producer->in[0];
    return operand == 1 && narrow->constant && kiln_cpu_fits_float(narrow->dtype);
}

static bool takes_epilogue(const kiln_target *target, const kiln_group *group,
                           const kiln_node *node) {
    (void)target, (void)node;
    kiln_op op = group->anchor->op;
    if (op == KILN_OP_PACKED_MATMUL) return true;
    return is_product(group->anchor) || op == KILN_OP_POOL || op == KILN_OP_NORM;
}

static kiln_cpu_survey survey_of(const kiln_target *target, const kiln_group *group,
                                 const int64_t *symbols, kiln_arena *arena) {
    static void (*const families[])(kiln_cpu_survey *) = {
        kiln_cpu_offer_nest,      kiln_cpu_offer_window,      kiln_cpu_offer_packed,
        kiln_cpu_offer_product,   kiln_cpu_offer_rows,        kiln_cpu_offer_attention,
        kiln_cpu_offer_recurrent, kiln_cpu_offer_scatter,     kiln_cpu_offer_arg_reduce,
        kiln_cpu_offer_top_k,     kiln_cpu_offer_running_sum, kiln_cpu_offer_fft,
        kiln_cpu_offer_paged,     kiln_cpu_offer_rare};
    kiln_cpu_survey survey = {target->isa, group, symbols, arena};
    for (size_t i = 0; i < KILN_COUNT(families) && !survey.offers.count; i++) families[i](&survey);
    kiln_cpu_offer_winograd(&survey);
    kiln_cpu_offer_thin_product(&survey);
    return survey;
}

static kiln_tactic tactic_of(const kiln_cpu_offer *offer) {
    return kiln_tactic_of(&kiln_cpu_forms[offer->form], offer);
}

static double plain_us(const kiln_target *target, const kiln_cpu_survey *survey) {
    double us = 0;
    KILN_EACH (node, &survey->group->nodes) {
        double results = kiln_cpu_count_of(survey, (*node)->out[0]);
        us += 2 * target->costs.launch_us + results * PLAIN_ELEMENT_US;
        if (is_product(*node))
            us += results * kiln_cpu_size_of(survey, kiln_cpu_product_depth(*node)) * PLAIN_TERM_US;
    }
    return us;
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    kiln_cpu_survey survey = survey_of(target, group, symbols, arena);
    double slowest = 0;
    KILN_EACH (offer, &survey.offers) {
        double us = target->costs.launch_us + offer->cycles / target->costs.cycles_per_us;
        KILN_PUSH(arena, offers, (kiln_offer){tactic_of(offer), us, offer->packing});
        slowest = fmax(slowest, us);
    }
    KILN_PUSH(
        arena, offers,
        (kiln_offer){KILN_PLAIN_TACTIC, fmax(plain_us(target, &survey), PLAIN_SLOWDOWN * slowest)});
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    if (kiln_is_plain(tactic)) {
        kiln_cpu_make_plain(group, out);
        return true;
    }
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    kiln_cpu_survey survey = survey_of(target, group, NULL, arena);
    kiln_cpu_maker maker = {survey.isa, group, out, arena, {.arena = arena}, {.arena = arena}};
    bool found = false;
    KILN_EACH (offer, &survey.offers) {
        if (!kiln_tactic_equal(tactic_of(offer), tactic)) continue;
        offer->make(&maker, offer);
        found = true;
    }
    kiln_arena_destroy(arena);
    return found;
}

static const kiln_tactic_form *form(size_t index) {
    return index < KILN_CPU_FORM_COUNT ? &kiln_cpu_forms[index] : NULL;
}

const kiln_backend kiln_cpu_backend = {.runs_whole = runs_whole,
                                       .layout = layout,
                                       .takes_prologue = takes_prologue,
                                       .takes_padding = kiln_cpu_takes_padding,
                                       .takes_epilogue = takes_epilogue,
                                       .list = list,
                                       .make = make,
                                       .form = form};
