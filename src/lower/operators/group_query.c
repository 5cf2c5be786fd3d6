/* ONNX Runtime's GroupQueryAttention, in which each row of a batch has a past of its own length. */
#include "base/numbers.h"
#include "graph/primitive.h"
#include "lower/operators/operators.h"

enum {
    QUERY,
    KEY,
    VALUE,
    PAST_KEY,
    PAST_VALUE,
    LAST_KEYS,
    TOTAL,
    COSINES,
    SINES,
    POSITIONS,
    BIAS,
    SINKS
};

/* [B,H,S,D] for each of the query, the key and the value, which may all come in the first. */
static void find_heads(kiln_call *c, kiln_value **heads) {
    int64_t queries = kiln_count_attribute(c, "num_heads", 0);
    int64_t keys = kiln_count_attribute(c, "kv_num_heads", 0);
    int64_t counts[] = {queries, keys, keys}, starts[] = {0, queries, queries + keys};
    kiln_value *packed =
        kiln_optional_input(c, KEY)
            ? NULL
            : kiln_split_heads(c->b, kiln_input_of_rank(c, QUERY, 3, 3), queries + 2 * keys);
    for (size_t i = QUERY; i <= VALUE; i++)
        heads[i] = packed ? slice_k(c->b, packed, 1, starts[i], counts[i])
                          : kiln_split_heads(c->b, kiln_input_of_rank(c, i, 3, 3), counts[i]);
}

/* The past, then the new entries from `start`[B,1,1,1] on, then zeros. */
static kiln_value *present(kiln_call *c, kiln_value *past, kiln_value *fresh, kiln_value *start,
                           kiln_dim length) {
    kiln_builder *b = c->b;
    kiln_value *place = sub(b, kiln_iota_along(b, KILN_INT64, length, 2, 4), start);
    kiln_value *source =
        kiln_broadcast(b, kiln_clamp_inside(b, place, size_of(fresh, 2)),
                       SHAPE(size_of(fresh, 0), size_of(fresh, 1), length, size_of(fresh, 3)));
    kiln_value *is_fresh = kiln_is_inside(b, place, size_of(fresh, 2));
    kiln_value *result = select_k(b, is_fresh, kiln_take_along(b, fresh, source, 2), 0);
    if (!past) return result;
    past = kiln_pad_axis(b, past, 2, kiln_size(b, 0), length, 0);
    return kiln_select(b, less_k(b, place, 0), past, result);
}

/* For queries at `positions`[B,1,S,1]. */
static kiln_value *bias_of(kiln_call *c, kiln_value *positions, kiln_dim length, kiln_dtype dtype) {
    kiln_builder *b = c->b;
    kiln_value *age = sub(b, positions, kiln_iota_along(b, KILN_INT64, length, 3, 4));
    kiln_value *visible = negation(b, less_k(b, age, 0));
    int64_t window = kiln_int_attribute(c, "local_window_size", -1);
    if (window >= 0) visible = both(b, visible, less_k(b, age, (double)window));
    kiln_value *bias =
        kiln_optional_input(c, BIAS)
            ? kiln_pad_axis(b, kiln_input_of_rank(c, BIAS, 4, 4), 3, kiln_size(b, 0), length, 0)
            : kiln_scalar(b, dtype, 0);
    return select_k(b, visible, bias, -INFINITY);
}

static void refuse_variants(kiln_call *c) {
    bool is_unusual = kiln_int_attribute(c, "smooth_softmax", 0) > 0 ||
                      kiln_int_attribute(c, "sliding_window_cache", 0) ||
                      kiln_output_is_wanted(c, 3);
    for (size_t i = SINKS; i < c->in_count; i++) is_unusual |= kiln_optional_input(c, i) != NULL;
    if (is_unusual || !kiln_int_attribute(c, "causal", 1))
        kiln_unsupported(
            c,
            "only causal attention is supported, with no sinks, smoothing, norms, quantised or sliding cache, or output of scores");
}

/* int32 [B]: the position of each row's first query. A first prompt may be padded on the right, and
 * then has fewer keys than queries. */
static kiln_value *first_positions(kiln_call *c, kiln_dim count) {
    kiln_builder *b = c->b;
    kiln_value *last = flatten(b, kiln_cast(b, kiln_input(c, LAST_KEYS), KILN_INT32));
    return maximum_k(b, kiln_with_size(b, KILN_SUB, last, kiln_dim_plus(count, -1)), 0);
}

static bool keeps_its_cache(kiln_call *c, kiln_value *const *heads) {
    for (size_t i = PAST_KEY; i <= PAST_VALUE; i++) {
        const kiln_value *past = kiln_optional_input(c, i);
        if (!past || past->shape.rank != 4 || !kiln_state_behind(c, past) ||
            past->dtype != heads[QUERY]->dtype)
            return false;
    }
    return !kiln_optional_input(c, BIAS) && heads[QUERY]->dtype != KILN_FLOAT64 &&
           kiln_int_attribute(c, "local_window_size", -1) &&
           kiln_dim_is_constant(size_of(heads[QUERY], 3));
}

/* [B,H,S,D] as [B*S,H,D] */
static kiln_value *as_tokens(kiln_builder *b, kiln_value *x) {
    x = kiln_swap_axes(b, x, 1, 2);
    return kiln_reshape(b, x, SHAPE(size_between(b, x, 0, 2), size_of(x, 2), size_of(x, 3)));
}

/* The past's size is a capacity, and each row's cache is one page. Equal nodes are made once, so
 * all layers share the tables. */
static kiln_value *attend_over_state(kiln_call *c, kiln_value *const *heads, kiln_value *first) {
    kiln_builder *b = c->b;
    kiln_dim rows = size_of(heads[QUERY], 0), count = size_of(heads[QUERY], 2);
    kiln_value *in[KILN_PAGED_OPERANDS], *out[3];
    for (size_t i = QUERY; i <= VALUE; i++) in[KILN_PAGED_QUERY + i] = as_tokens(b, heads[i]);
    kiln_value *keys = in[KILN_PAGED_KEYS] = kiln_input(c, PAST_KEY);
    in[KILN_PAGED_VALUES] = kiln_input(c, PAST_VALUE);
    kiln_require_equal(b, size_of(keys, 0), rows, "the cache must have a row for each sequence");
    kiln_require_at_most(b, kiln_size(b, 1), size_of(keys, 2),
                         "a cache that is state must have room for the new keys");
    KILN_EACH (other, &b->graph->states) {
        if (other->kind != KILN_STATE_FILLED) continue;
        kiln_require_equal(b, size_of(keys, 2),
                           size_of(b->graph->body.params.items[other->input], 2),
                           "the layers' caches must have one capacity");
        break;
    }
    kiln_value *last = kiln_with_size(b, KILN_ADD, first, kiln_dim_plus(count, -1));
    last = kiln_validated(b, KILN_VALID_POSITION, last, size_of(keys, 2));
    in[KILN_PAGED_LENGTHS] = kiln_conform(b, add_k(b, kiln_cast(b, last, KILN_INT32), 1),
                                          SHAPE(rows), "there must be a length for each sequence");
    in[KILN_PAGED_PAGES] = kiln_unsqueeze(b, kiln_iota(b, KILN_INT32, rows), 1);
    in[KILN_PAGED_STARTS] =
        kiln_with_size(b, KILN_MUL, kiln_iota(b, KILN_INT32, kiln_dim_plus(rows, 1)), count);
    kiln_attrs attrs = {
        .paged_attention = {kiln_attention_scale(c, heads[QUERY]),
                            fmax(kiln_float_attribute(c, "softcap", 0), 0), 1,
                            kiln_max(kiln_int_attribute(c, "local_window_size", -1), 0)}};
    kiln_add_node(b, KILN_OP_PAGED_ATTENTION, &attrs, in, KILN_PAGED_OPERANDS, out);
    for (size_t i = KEY; i <= VALUE; i++) {
        kiln_value *past = kiln_input(c, PAST_KEY + i - KEY);
        kiln_state *state = kiln_state_behind(c, past);
        *state = (kiln_state){state->input, state->output, KILN_STATE_FILLED, 2, {count}};
        c->out[i].tensor = kiln_reshape(b, out[i], &past->shape);
    }
    return kiln_reshape(b, out[0], SHAPE(rows, count, size_between(b, out[0], 1, 3)));
}

static kiln_value *lower_group_query_attention(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *heads[3];
    refuse_variants(c);
    find_heads(c, heads);
    kiln_dim count = size_of(heads[QUERY], 2);
    kiln_value *first = first_positions(c, count);
    kiln_value *start = kiln_along(b, kiln_cast(b, first, KILN_INT64), 0, 4);
    kiln_value *positions = add(b, start, kiln_iota_along(b, KILN_INT64, count, 2, 4));
    for (size_t i = QUERY; i <= KEY && kiln_int_attribute(c, "do_rotary", 0); i++) {
        kiln_value *places = kiln_optional_input(c, POSITIONS)
                                 ? kiln_input_of_rank(c, POSITIONS, 2, 2)
                                 : kiln_drop_axes(b, positions, 1U << 1 | 1U << 3);
        heads[i] = kiln_rotate_heads(c, heads[i], COSINES, places, "rotary_interleaved");
    }
    if (keeps_its_cache(c, heads)) return attend_over_state(c, heads, first);
    kiln_dim length = kiln_size_in(c, kiln_input(c, TOTAL), 0);
    bool has_past = kiln_optional_input(c, PAST_KEY);
    if (has_past) length = kiln_dim_max(length, size_of(kiln_input_of_rank(c, PAST_KEY, 4, 4), 2));
    for (size_t i = KEY; i <= VALUE; i++) {
        kiln_value *past = has_past ? kiln_input_of_rank(c, PAST_KEY + i - KEY, 4, 4) : NULL;
        c->out[i].tensor = heads[i] = present(c, past, heads[i], start, length);
    }
    kiln_value *bias = bias_of(c, positions, length, heads[QUERY]->dtype);
    kiln_attention_attrs attrs = {kiln_attention_scale(c, heads[QUERY]),
                                  .causal_offset = kiln_size(b, 0)};
    return kiln_merge_heads(
        b, kiln_float_attribute(c, "softcap", 0) > 0
               ? kiln_attend_in_steps(c, heads[QUERY], heads[KEY], heads[VALUE], bias)
               : kiln_attend(b, heads[QUERY], heads[KEY], heads[VALUE], bias, &attrs));
}

const kiln_operator kiln_group_query_operators[] = {
    {"com.microsoft.GroupQueryAttention", lower_group_query_attention},
    {0},
};
