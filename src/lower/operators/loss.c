/* Losses, which some models give as a score. */
#include "lower/operators/operators.h"

static kiln_value *total(kiln_builder *b, kiln_value *x) {
    return as_scalar(b, kiln_reduce(b, KILN_COMBINE_SUM, flatten(b, x), 1));
}

static kiln_value *negative_log_likelihood(kiln_call *c, kiln_value *logs) {
    enum { MEAN, SUM, NONE };
    kiln_builder *b = c->b;
    int rank = logs->shape.rank - 1;
    kiln_value *target = kiln_input_of_rank(c, 1, rank, rank), *weights = kiln_optional_input(c, 2);
    kiln_value *counts = NULL;
    if (kiln_has_attribute(c, "ignore_index")) {
        counts = negation(b, equal_k(b, target, (double)kiln_int_attribute(c, "ignore_index", 0)));
        target = select_k(b, counts, target, 0);
    }
    target = kiln_validated(b, KILN_VALID_INDEX, target, size_of(logs, 1));
    kiln_value *picked =
        kiln_squeeze(b, kiln_take_along(b, logs, kiln_unsqueeze(b, target, 1), 1), 1);
    weights =
        weights ? kiln_look_up(b, weights, target, 0) : filled(b, logs->dtype, &target->shape, 1);
    if (counts) {
        weights = select_k(b, counts, weights, 0);
        picked = select_k(b, counts, picked, 0);
    }
    kiln_value *losses = kiln_unary(b, KILN_NEG, mul(b, picked, weights));
    int reduction = kiln_choice_attribute(c, "reduction", "mean|sum|none");
    if (reduction == NONE) return losses;
    kiln_value *sum = total(b, losses);
    return reduction == SUM ? sum : divide(b, sum, total(b, weights));
}

static kiln_value *lower_likelihood(kiln_call *c) {
    return negative_log_likelihood(c, kiln_input_of_rank(c, 0, 2, KILN_MAX_RANK));
}

static kiln_value *lower_cross_entropy(kiln_call *c) {
    c->out[1].tensor = kiln_softmax(c->b, kiln_input_of_rank(c, 0, 2, KILN_MAX_RANK), 1, true);
    return negative_log_likelihood(c, c->out[1].tensor);
}

const kiln_operator kiln_loss_operators[] = {
    {"NegativeLogLikelihoodLoss", lower_likelihood},
    {"SoftmaxCrossEntropyLoss", lower_cross_entropy},
    {0},
};
