/* Attention, linear attention and rotary embeddings. */
#include "lower/operators/operators.h"

kiln_value *kiln_split_heads(kiln_builder *b, kiln_value *x, int64_t heads) {
    kiln_dim width = kiln_dim_floor_div(size_of(x, 2), heads);
    return kiln_swap_axes(
        b, kiln_reshape(b, x, SHAPE(size_of(x, 0), size_of(x, 1), kiln_size(b, heads), width)), 1,
        2);
}

kiln_value *kiln_merge_heads(kiln_builder *b, kiln_value *x) {
    x = kiln_swap_axes(b, x, 1, 2);
    return kiln_reshape(b, x, SHAPE(size_of(x, 0), size_of(x, 1), size_between(b, x, 2, 4)));
}

double kiln_attention_scale(kiln_call *c, const kiln_value *q) {
    double scale = kiln_float_attribute(c, "scale", 0);
    return scale != 0 ? scale
                      : 1 / sqrt((double)kiln_fixed_size(c, size_of(q, -1), "the size of a head"));
}

kiln_value *kiln_attend(kiln_builder *b, kiln_value *q, kiln_value *k, kiln_value *v,
                        kiln_value *bias, const kiln_attention_attrs *attrs) {
    if (bias) {
        kiln_shape shape = {4, {size_of(q, 0), size_of(q, 1), size_of(q, 2), size_of(k, 2)}};
        for (int axis = -4; axis < 0; axis++)
            if (axis < -bias->shape.rank || kiln_dim_is(size_of(bias, axis), 1))
                shape.dim[4 + axis] = kiln_size(b, 1);
        bias = kiln_broadcast(b, bias, &shape);
    }
    return kiln_apply(b, KILN_OP_ATTENTION, &(kiln_attrs){.attention = *attrs},
                      (kiln_value *[]){q, k, v, bias}, bias ? 4 : 3);
}

enum { QUERY, KEY, VALUE, MASK, PAST_KEY, PAST_VALUE, KEY_COUNTS };

static kiln_value *heads_of(kiln_call *c, size_t index, const char *count) {
    kiln_value *x = kiln_input_of_rank(c, index, 3, 4);
    return x->shape.rank == 4 ? x : kiln_split_heads(c->b, x, kiln_count_attribute(c, count, 0));
}

static kiln_value *with_past(kiln_call *c, size_t index, size_t past_index) {
    kiln_value *now = heads_of(c, index, "kv_num_heads"),
               *past = kiln_optional_input(c, past_index);
    return past ? kiln_join(c->b, past, now, 2) : now;
}

static kiln_value *only_where(kiln_builder *b, kiln_value *allowed, kiln_value *bias,
                              kiln_dtype dtype) {
    return select_k(b, allowed, bias ? bias : kiln_scalar(b, dtype, 0), -INFINITY);
}

/* The mask, the windows, the counts of keys and, if asked, causality, as one bias; or NULL. */
static kiln_value *bias_of(kiln_call *c, const kiln_value *q, kiln_dim keys, kiln_dim past,
                           bool causal) {
    kiln_builder *b = c->b;
    kiln_value *bias = kiln_optional_input(c, MASK), *counts = kiln_optional_input(c, KEY_COUNTS);
    if (bias) {
        bias = kiln_input_of_rank(c, MASK, 1, 4);
        bias = bias->dtype == KILN_BOOL ? only_where(b, bias, NULL, q->dtype)
                                        : kiln_cast(b, bias, q->dtype);
        kiln_require_at_most(b, size_of(bias, -1), keys,
                             "the mask must not be longer than the keys");
        bias = kiln_pad_axis(b, bias, bias->shape.rank - 1, kiln_size(b, 0), keys, -INFINITY);
    }
    kiln_value *key = kiln_iota_along(b, KILN_INT64, keys, 3, 4),
               *query = kiln_iota_along(b, KILN_INT64, size_of(q, 2), 2, 4);
    if (counts) {
        counts = kiln_along(b, counts, 0, 4);
        bias = only_where(b, less(b, key, counts), bias, q->dtype);
        query = add(b, query, kiln_with_size(b, KILN_SUB, counts, size_of(q, 2)));
    }
    query = kiln_with_size(b, KILN_ADD, query, past);
    int64_t left = kiln_int_attribute(c, "left_window_size", -1);
    int64_t right = causal ? 0 : kiln_int_attribute(c, "right_window_size", -1);
    if (left >= 0)
        bias = only_where(b, at_most_k(b, sub(b, query, key), (double)left), bias, q->dtype);
    if (right >= 0)
        bias = only_where(b, at_most_k(b, sub(b, key, query), (double)right), bias, q->dtype);
    return bias;
}

static kiln_value *repeat_heads(kiln_builder *b, kiln_value *x, kiln_dim heads) {
    kiln_dim times = kiln_dim_div(heads, size_of(x, 1));
    kiln_value *copies =
        kiln_broadcast(b, kiln_unsqueeze(b, x, 2),
                       SHAPE(size_of(x, 0), size_of(x, 1), times, size_of(x, 2), size_of(x, 3)));
    return kiln_reshape(b, copies, SHAPE(size_of(x, 0), heads, size_of(x, 2), size_of(x, 3)));
}

kiln_value *kiln_attend_in_steps(kiln_call *c, kiln_value *q, kiln_value *k, kiln_value *v,
                                 kiln_value *bias) {
    enum { PRODUCTS, CAPPED, BIASED, WEIGHTS, STAGES };
    kiln_builder *b = c->b;
    kiln_value *stages[STAGES],
        *keys = kiln_swap_axes(b, widened(b, repeat_heads(b, k, size_of(q, 1))), 2, 3);
    double cap = kiln_float_attribute(c, "softcap", 0);
    kiln_value *scores = stages[PRODUCTS] =
        mul_k(b, kiln_matmul(b, widened(b, q), keys), kiln_attention_scale(c, q));
    if (cap > 0) scores = mul_k(b, kiln_unary(b, KILN_TANH, divide_k(b, scores, cap)), cap);
    stages[CAPPED] = scores;
    stages[BIASED] = bias ? add(b, scores, widened(b, bias)) : scores;
    kiln_value *weights = kiln_softmax(b, stages[BIASED], 3, false);
    if (bias) {
        kiln_value *best = kiln_reduce(b, KILN_COMBINE_MAX, bias, 1U << (bias->shape.rank - 1));
        weights = select_k(b, negation(b, equal_k(b, best, -INFINITY)), weights, 0);
    }
    stages[WEIGHTS] = weights;
    int64_t shown = kiln_int_attribute(c, "qk_matmul_output_mode", 0);
    if (shown < 0 || shown >= STAGES) kiln_invalid(c, "qk_matmul_output_mode must be from 0 to 3");
    c->out[3].tensor = kiln_cast(b, stages[shown], q->dtype);
    v = kiln_cast(b, repeat_heads(b, v, size_of(q, 1)), weights->dtype);
    return kiln_cast(b, kiln_matmul(b, weights, v), q->dtype);
}

static kiln_value *lower_attention(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *q = heads_of(c, QUERY, "q_num_heads");
    kiln_value *k = c->out[1].tensor = with_past(c, KEY, PAST_KEY);
    kiln_value *v = c->out[2].tensor = with_past(c, VALUE, PAST_VALUE);
    kiln_dim past =
        kiln_optional_input(c, PAST_KEY) ? size_of(kiln_input(c, PAST_KEY), 2) : kiln_size(b, 0);
    bool causal = kiln_int_attribute(c, "is_causal", 0);
    bool whole = q->dtype != KILN_FLOAT64 && v->dtype == q->dtype && !kiln_output_is_wanted(c, 3) &&
                 kiln_float_attribute(c, "softcap", 0) <= 0;
    bool causal_inside = causal && whole && !kiln_optional_input(c, KEY_COUNTS);
    kiln_value *bias = bias_of(c, q, size_of(k, 2), past, causal && !causal_inside);
    kiln_attention_attrs attrs = {kiln_attention_scale(c, q), causal_inside, bias != NULL,
                                  causal_inside ? past : kiln_size(b, 0)};
    kiln_value *y =
        whole ? kiln_attend(b, q, k, v, bias, &attrs) : kiln_attend_in_steps(c, q, k, v, bias);
    return kiln_input(c, QUERY)->shape.rank == 3 ? kiln_merge_heads(b, y) : y;
}

/* Each is [B,T,H,rows,columns], with one row or column. */
typedef struct {
    kiln_value *query, *key, *value, *decay, *rate;
    bool keeps_states;
} linear_attention;

static kiln_value *linear_attention_turn(void *user, kiln_builder *b, kiln_value *time,
                                         kiln_value *const *carried, kiln_value **next) {
    const linear_attention *steps = user;
    kiln_value *state = carried[0], *key = kiln_gather(b, steps->key, time, 1),
               *value = kiln_gather(b, steps->value, time, 1);
    if (steps->decay)
        state = mul(b, state, kiln_unary(b, KILN_EXP, kiln_gather(b, steps->decay, time, 1)));
    if (steps->rate) {
        kiln_value *error =
            sub(b, value, kiln_reduce(b, KILN_COMBINE_SUM, mul(b, state, key), 1U << 2));
        value = mul(b, kiln_gather(b, steps->rate, time, 1), error);
    }
    next[0] = add(b, state, mul(b, key, value));
    next[1] = kiln_matmul(b, kiln_gather(b, steps->query, time, 1), next[0]);
    if (steps->keeps_states) next[2] = next[0];
    return NULL;
}

static kiln_value *per_head(kiln_call *c, size_t index, kiln_dim heads, kiln_dim columns) {
    kiln_value *x = widened(c->b, kiln_input_of_rank(c, index, 3, 3));
    if (kiln_dim_is(size_of(x, 2), 1)) heads = size_of(x, 2);
    kiln_dim rows = kiln_dim_div(size_of(x, 2), kiln_dim_mul(heads, columns));
    return kiln_reshape(c->b, x, SHAPE(size_of(x, 0), size_of(x, 1), heads, rows, columns));
}

/* Gives each head of x[B,T,H,rows,columns] to several neighbours, to make `heads`. */
static kiln_value *shared_among(kiln_builder *b, kiln_value *x, kiln_dim heads) {
    x = kiln_unsqueeze(b, x, 3);
    kiln_shape shape = x->shape;
    shape.dim[3] = kiln_dim_div(heads, size_of(x, 2));
    return kiln_reshape(b, kiln_broadcast(b, x, &shape),
                        SHAPE(size_of(x, 0), size_of(x, 1), heads, size_of(x, 4), size_of(x, 5)));
}

static kiln_value *lower_linear_attention(kiln_call *c) {
    enum { GATED_DELTA, GATED, DELTA, PLAIN };
    kiln_builder *b = c->b;
    int rule = kiln_choice_attribute(c, "update_rule", "gated_delta|gated|delta|linear");
    kiln_dim heads = kiln_size(b, kiln_count_attribute(c, "kv_num_heads", 0)),
             one = kiln_size(b, 1);
    linear_attention steps = {.key = per_head(c, KEY, heads, one)};
    steps.query = per_head(c, QUERY, heads, size_of(steps.key, 3));
    steps.keeps_states = kiln_output_is_wanted(c, 2);
    if (kiln_int_attribute(c, "v_num_heads", 0)) {
        heads = kiln_size(b, kiln_count_attribute(c, "v_num_heads", 0));
        steps.query = shared_among(b, steps.query, heads);
        steps.key = shared_among(b, steps.key, heads);
    }
    steps.value = kiln_swap_axes(b, per_head(c, VALUE, heads, one), 3, 4);
    if (rule == GATED_DELTA || rule == GATED) steps.decay = per_head(c, 4, heads, one);
    if (rule == GATED_DELTA || rule == DELTA) steps.rate = per_head(c, 5, heads, one);
    kiln_value *past = kiln_optional_input(c, 3), *query = kiln_input(c, QUERY);
    kiln_value *state = past ? widened(b, past)
                             : filled(b, steps.key->dtype,
                                      SHAPE(size_of(query, 0), heads, size_of(steps.key, 3),
                                            size_of(steps.value, 4)),
                                      0);
    kiln_value **results =
        kiln_repeat(c,
                    &(kiln_loop_body){linear_attention_turn, &steps, size_of(query, 1), NULL, 1,
                                      1 + steps.keeps_states},
                    &state);
    c->out[1].tensor = kiln_cast(b, results[0], past ? past->dtype : query->dtype);
    if (steps.keeps_states)
        c->out[2].tensor =
            kiln_cast(b, kiln_swap_axes(b, results[2], 0, 1), c->out[1].tensor->dtype);
    kiln_value *y =
        mul_k(b, kiln_swap_axes(b, results[1], 0, 1), kiln_attention_scale(c, steps.query));
    return kiln_cast(
        b,
        kiln_reshape(b, y, SHAPE(size_of(query, 0), size_of(query, 1), size_between(b, y, 2, 5))),
        query->dtype);
}

/* Turns the first P pairs of each row of x[B,H,S,D]; the tables are [B,S,P]. */
static kiln_value *rotate(kiln_builder *b, kiln_value *x, kiln_value *cosine, kiln_value *sine,
                          bool interleaved) {
    kiln_dim half = size_of(cosine, -1), width = kiln_dim_times(half, 2);
    cosine = kiln_unsqueeze(b, cosine, 1);
    sine = kiln_unsqueeze(b, sine, 1);
    kiln_value *real = kiln_slice(b, x, 3, kiln_size(b, 0), half, 1 + interleaved);
    kiln_value *imaginary =
        kiln_slice(b, x, 3, interleaved ? kiln_size(b, 1) : half, half, 1 + interleaved);
    kiln_value *real_cosine = mul(b, real, cosine), *real_sine = mul(b, real, sine);
    kiln_value *first = sub(b, real_cosine, mul(b, imaginary, sine)),
               *second = add(b, real_sine, mul(b, imaginary, cosine));
    if (interleaved) {
        first = kiln_unsqueeze(b, first, 4);
        second = kiln_unsqueeze(b, second, 4);
    }
    kiln_value *y = kiln_reshape(b, kiln_join(b, first, second, 3 + interleaved),
                                 SHAPE(size_of(x, 0), size_of(x, 1), size_of(x, 2), width));
    return kiln_join(b, y, kiln_slice(b, x, 3, width, kiln_dim_sub(size_of(x, 3), width), 1), 3);
}

kiln_value *kiln_rotate_heads(kiln_call *c, kiln_value *x, size_t tables, kiln_value *positions,
                              const char *interleaved) {
    kiln_value *table[2];
    int64_t width = kiln_int_attribute(c, "rotary_embedding_dim", 0);
    for (size_t i = 0; i < 2; i++) {
        table[i] = positions
                       ? kiln_look_up(c->b, kiln_input_of_rank(c, tables + i, 2, 2), positions, 0)
                       : kiln_input_of_rank(c, tables + i, 3, 3);
        if (width) table[i] = slice_k(c->b, table[i], 2, 0, width / 2);
    }
    return rotate(c->b, x, table[0], table[1], kiln_int_attribute(c, interleaved, 0));
}

static kiln_value *lower_rotary_embedding(kiln_call *c) {
    kiln_value *positions = kiln_optional_input(c, 3) ? kiln_input_of_rank(c, 3, 2, 2) : NULL;
    kiln_value *y = kiln_rotate_heads(c, heads_of(c, 0, "num_heads"), 1, positions, "interleaved");
    return kiln_input(c, 0)->shape.rank == 3 ? kiln_merge_heads(c->b, y) : y;
}

/* ONNX Runtime's form may give only the first position, and may leave the heads to the tables. */
static kiln_value *lower_vendor_rotary_embedding(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 3, 4), *positions = kiln_input_of_rank(c, 1, 0, 2);
    bool merged = x->shape.rank == 3;
    if (merged) {
        kiln_dim heads = kiln_dim_div(
            size_of(x, 2), kiln_dim_times(size_of(kiln_input_of_rank(c, 2, 2, 2), 1), 2));
        int64_t given = kiln_int_attribute(c, "num_heads", 0);
        x = kiln_split_heads(b, x, given ? given : kiln_fixed_size(c, heads, "the count of heads"));
    }
    if (positions->shape.rank < 2)
        positions = add(b, positions, kiln_iota_along(b, positions->dtype, size_of(x, 2), 1, 2));
    x = kiln_rotate_heads(c, x, 2, positions, "interleaved");
    return merged ? kiln_merge_heads(b, x) : x;
}

const kiln_operator kiln_attention_operators[] = {
    {"Attention", lower_attention},
    {"LinearAttention", lower_linear_attention},
    {"RotaryEmbedding", lower_rotary_embedding},
    {"com.microsoft.RotaryEmbedding", lower_vendor_rotary_embedding},
    {0},
};
