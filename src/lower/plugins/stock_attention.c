/* Stock plugins for transformers. */
#include "lower/operators/bilinear.h"
#include "lower/plugins/stock.h"

/* Each query sums a few samples from each level of a pyramid. The samples have the axes
 * [batch, query, head, level, point]. */
static kiln_value *deformable_attention(kiln_call *c) {
    enum { VALUES, SIZES, STARTS, PLACES, WEIGHTS };
    enum { HEAD = 2, LEVEL, POINT, RANK };
    kiln_builder *b = c->b;
    kiln_value *values = kiln_swap_axes(b, kiln_input_of_rank(c, VALUES, 4, 4), 1, 2);
    kiln_value *sizes = kiln_cast(b, kiln_input_of_rank(c, SIZES, 2, 2), KILN_INT32);
    kiln_value *starts = kiln_cast(b, kiln_input_of_rank(c, STARTS, 1, 1), KILN_INT32);
    kiln_value *places = widened(b, kiln_input_of_rank(c, PLACES, RANK + 1, RANK + 1)), *at[2];
    kiln_dim batch = size_of(values, 0), heads = size_of(values, 1), one = kiln_size(b, 1);
    kiln_require_equal(b, size_of(places, HEAD), heads, "there must be locations for each head");
    kiln_require_equal(b, size_of(places, LEVEL), size_of(sizes, 0),
                       "there must be a size for each level");
    kiln_planes planes = {
        kiln_reshape(b, values, SHAPE(size_between(b, values, 0, 3), size_of(values, 3)))};
    for (int i = 0; i < 2; i++) {
        planes.size[i] = kiln_along(b, pick(b, sizes, 1, i), LEVEL, RANK);
        at[i] = pick(b, places, RANK, 1 - i);
        at[i] = sub_k(b, mul(b, at[i], kiln_cast(b, planes.size[i], places->dtype)), 0.5);
    }
    starts = kiln_along(b, starts, LEVEL, RANK);
    kiln_value *area = mul(b, planes.size[0], planes.size[1]);
    kiln_value *last = kiln_validated(b, KILN_VALID_POSITION, sub_k(b, add(b, starts, area), 1),
                                      size_of(values, 2));
    starts = add_k(b, sub(b, kiln_cast(b, last, KILN_INT32), area), 1);
    kiln_value *plane = kiln_reshape(b, kiln_iota(b, KILN_INT32, kiln_dim_mul(batch, heads)),
                                     SHAPE(batch, one, heads, one, one));
    planes.first = add(b, kiln_with_size(b, KILN_MUL, plane, size_of(values, 2)), starts);
    kiln_value *weights = kiln_cast(b, kiln_input(c, WEIGHTS), places->dtype);
    weights = kiln_reshape(b, weights, &at[0]->shape);
    kiln_value *samples = kiln_sample_bilinear(b, &planes, at, KILN_BORDER_ZEROS, weights);
    uint32_t axes = axes_between(LEVEL, RANK);
    return kiln_drop_axes(b, kiln_reduce(b, KILN_COMBINE_SUM, samples, axes), axes);
}

/* DeBERTa's bucket for each pair of a query and a key: exact when near, and logarithmic when far.
 */
static kiln_value *relative_buckets(kiln_builder *b, kiln_dim length, int64_t span, int64_t width) {
    double near = floor((double)span / 2);
    kiln_value *queries = kiln_iota_along(b, KILN_FLOAT32, length, 1, 3);
    kiln_value *apart = sub(b, queries, kiln_iota_along(b, KILN_FLOAT32, length, 2, 3));
    kiln_value *distance = kiln_unary(b, KILN_ABS, apart);
    kiln_value *far = kiln_unary(b, KILN_LOG, divide_k(b, maximum_k(b, distance, near), near));
    far = mul_k(b, far, (near - 1) / log((double)(width - 1) / near) * (1 - 1e-7));
    far = add_k(b, kiln_unary(b, KILN_CEIL, far), near);
    far = mul(b, far, kiln_unary(b, KILN_SIGN, apart));
    kiln_value *bucket = kiln_select(b, at_most_k(b, distance, near), apart, far);
    bucket = clamp_k(b, add_k(b, bucket, (double)span), 0, 2 * (double)span - 1);
    return kiln_cast(b, bucket, KILN_INT32);
}

static kiln_value *disentangled_attention(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *sum = kiln_input_of_rank(c, 0, 3, 3);
    int64_t span = kiln_count_attribute(c, "span", 0);
    if (span < 2) kiln_invalid(c, "its span must be at least 2");
    kiln_value *buckets = relative_buckets(b, size_of(sum, 1), span, 2 * span);
    for (int i = 1; i <= 2; i++) {
        kiln_value *scores = kiln_input_of_rank(c, (size_t)i, 3, 3);
        kiln_dim rows = size_of(scores, 1), width = size_of(scores, 2);
        kiln_require_equal(b, width, kiln_size(b, 2 * span),
                           "there must be scores for twice the span");
        kiln_require_equal(b, rows, size_of(sum, i), "there must be scores for every token");
        kiln_value *place =
            kiln_with_size(b, KILN_MUL, kiln_iota_along(b, KILN_INT32, rows, i, 3), width);
        place = kiln_squeeze(b, add(b, place, buckets), 0);
        scores = kiln_reshape(b, scores, SHAPE(size_of(scores, 0), kiln_dim_mul(rows, width)));
        sum = add(b, sum, kiln_gather(b, scores, place, 1));
    }
    return mul_k(b, sum, kiln_float_attribute(c, "factor", 1));
}

/* mmdeploy's, over [batch * heads, tokens, width]; its second output is the weights. */
static kiln_value *dot_product_attention(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *q = kiln_input_of_rank(c, 0, 3, 3), *mask = kiln_optional_input(c, 3);
    kiln_value *scores = kiln_matmul(b, q, kiln_swap_axes(b, kiln_input_of_rank(c, 1, 3, 3), 1, 2));
    scores = mul_k(b, scores, kiln_attention_scale(c, q));
    if (mask) scores = add(b, scores, kiln_cast(b, mask, scores->dtype));
    c->out[1].tensor = kiln_softmax(b, scores, scores->shape.rank - 1, false);
    return kiln_matmul(b, c->out[1].tensor, kiln_input(c, 2));
}

/* TensorRT's BERT plugins work on [tokens, batch, width, 1, 1]. */
static kiln_value *bert_input(kiln_call *c, size_t index) {
    kiln_value *x = kiln_input_of_rank(c, index, 3, 5);
    if (x->shape.rank == 4 || kiln_int_attribute(c, "var_seqlen", 0))
        kiln_unsupported(c, "packed sequences are not supported; pad them to one length");
    return kiln_reshape(c->b, x, SHAPE(size_of(x, 0), size_of(x, 1), size_of(x, 2)));
}

static kiln_value *bert_output(kiln_builder *b, kiln_value *y, int rank) {
    while (y->shape.rank < rank) y = kiln_unsqueeze(b, y, y->shape.rank);
    return y;
}

static kiln_value *bert_norm(kiln_call *c, kiln_value *x, const char *scale_name,
                             const char *bias_name) {
    kiln_value *scale = kiln_weights_field(c, scale_name, x->dtype, true);
    return kiln_layer_norm(c->b, x, 2, 1e-12, true, scale,
                           kiln_weights_field(c, bias_name, x->dtype, true));
}

static kiln_value *plus_bias(kiln_call *c, kiln_value *x) {
    kiln_value *bias = kiln_weights_field(c, "bias", x->dtype, false);
    return bias ? add(c->b, x, bias) : x;
}

static kiln_value *bert_skip_norm(kiln_call *c) {
    kiln_value *x = plus_bias(c, bert_input(c, 0));
    x = bert_norm(c, add(c->b, x, bert_input(c, 1)), "gamma", "beta");
    return bert_output(c->b, x, kiln_input(c, 0)->shape.rank);
}

static kiln_value *bert_gelu(kiln_call *c) {
    kiln_value *x = kiln_unary(c->b, KILN_GELU_TANH, plus_bias(c, bert_input(c, 0)));
    return bert_output(c->b, x, kiln_input(c, 0)->shape.rank);
}

static kiln_value *table_field(kiln_call *c, const char *name, kiln_dtype dtype, kiln_dim width) {
    kiln_value *table = kiln_weights_field(c, name, dtype, true);
    return kiln_reshape(c->b, table, SHAPE(kiln_dim_div(size_of(table, 0), width), width));
}

static kiln_value *bert_dense(kiln_call *c) {
    kiln_value *x = bert_input(c, 0);
    kiln_dim width = kiln_size(c->b, kiln_count_attribute(c, "out_dims", 0));
    return bert_output(c->b, kiln_matmul(c->b, x, table_field(c, "W", x->dtype, width)), 5);
}

/* The second output is each row's count of tokens. */
static kiln_value *bert_embeddings(kiln_call *c) {
    static const char scale[] = "bert_embeddings_layernorm_gamma";
    kiln_builder *b = c->b;
    if (c->in_count > 3)
        kiln_unsupported(c, "packed sequences are not supported; pad them to one length");
    kiln_dtype dtype = kiln_int_attribute(c, "output_fp16", 0) ? KILN_FLOAT16 : KILN_FLOAT32;
    kiln_dim width = size_of(kiln_weights_field(c, scale, dtype, true), 0);
    kiln_value *sum = table_field(c, "bert_embeddings_position_embeddings", dtype, width);
    sum = kiln_slice(b, sum, 0, kiln_size(b, 0), size_of(kiln_input_of_rank(c, 0, 2, 2), 0), 1);
    sum = kiln_unsqueeze(b, sum, 1);
    for (size_t i = 0; i < 2; i++) {
        const char *name =
            i ? "bert_embeddings_token_type_embeddings" : "bert_embeddings_word_embeddings";
        sum = add(
            b, sum,
            kiln_look_up(b, table_field(c, name, dtype, width), kiln_input_of_rank(c, i, 2, 2), 0));
    }
    c->out[1].tensor =
        flatten(b, kiln_reduce(b, KILN_COMBINE_SUM, kiln_input_of_rank(c, 2, 2, 2), 1));
    return bert_output(b, bert_norm(c, sum, scale, "bert_embeddings_layernorm_beta"), 5);
}

/* Each head's query, key and value lie side by side. */
static kiln_value *bert_attention(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_swap_axes(b, bert_input(c, 0), 0, 1);
    int64_t heads = kiln_count_attribute(c, "num_heads", 0);
    x = kiln_reshape(b, x,
                     SHAPE(size_of(x, 0), size_of(x, 1), kiln_size(b, heads), kiln_size(b, 3),
                           kiln_dim_floor_div(size_of(x, 2), 3 * heads)));
    kiln_value *counts = kiln_int_attribute(c, "has_mask", 0) ? flatten(b, kiln_input(c, 1)) : NULL;
    x = kiln_delegate(c, "com.microsoft.MultiHeadAttention", OPERANDS(x, NULL, NULL, NULL, counts),
                      NO_ATTRIBUTES);
    return bert_output(b, kiln_swap_axes(b, x, 0, 1), kiln_input(c, 0)->shape.rank);
}

const kiln_operator kiln_stock_attention[] = {
    {"CustomEmbLayerNormPluginDynamic", bert_embeddings},
    {"CustomFCPluginDynamic", bert_dense},
    {"CustomGeluPluginDynamic", bert_gelu},
    {"CustomQKVToContextPluginDynamic", bert_attention},
    {"CustomSkipLayerNormPluginDynamic", bert_skip_norm},
    {"DisentangledAttention_TRT", disentangled_attention},
    {"MMCVMultiScaleDeformableAttention", deformable_attention},
    {"MultiscaleDeformableAttnPlugin_TRT", deformable_attention},
    {"ScaledDotProductAttentionTRT", dot_product_attention},
    {0},
};
