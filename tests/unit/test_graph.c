#include "graphs.h"

static bool fails_with(void (*body)(void), const char *message) {
    kiln_error error;
    return attempt(body, &error) != KILN_OK && strstr(error.message, message);
}

static void a_shape_chain_folds_away(void) {
    kiln_builder b = start();
    kiln_shape shape = {3, {open_size(&b, "b"), open_size(&b, "s"), kiln_size(&b, 768)}};
    kiln_value *sizes = kiln_sizes(&b, KILN_INT64, SHAPE(&b, 3), shape.dim);
    kiln_value *front = kiln_gather(&b, sizes, INTS(&b, SHAPE(&b, 2), 0, -2), 0);
    kiln_value *rows = kiln_reduce(&b, KILN_COMBINE_PRODUCT, front, 1);
    kiln_value *all = kiln_reduce(&b, KILN_COMBINE_PRODUCT, sizes, 1);
    kiln_value *width = kiln_binary(&b, KILN_DIV, all, rows);
    EXPECT(HOLDS(width, 768));
    kiln_value *joined = kiln_concat(&b, (kiln_value *[]){rows, width}, 2, 0);
    kiln_value *is_open = kiln_binary_scalar(&b, KILN_EQUAL, joined, -1);
    EXPECT(HOLDS(is_open, 0, 0));
    kiln_value *chosen = kiln_select(&b, is_open, kiln_scalar(&b, KILN_INT64, 1), joined);
    const kiln_dim *known = kiln_known_sizes(&b, kiln_cast(&b, chosen, KILN_INT32));
    EXPECT(known && known[0] == kiln_dim_mul(shape.dim[0], shape.dim[1]) &&
           kiln_dim_is(known[1], 768));
}

static void sizes_scaled_as_floats_fold_only_if_exact(void) {
    kiln_builder b = start();
    kiln_dim h = open_size(&b, "h");
    kiln_value *size =
        kiln_cast(&b, kiln_sizes(&b, KILN_INT64, &(kiln_shape){0}, &h), KILN_FLOAT32);
    kiln_value *windows = kiln_unary(&b, KILN_CEIL, kiln_binary_scalar(&b, KILN_DIV, size, 7));
    const kiln_dim *known = kiln_known_sizes(&b, kiln_cast(&b, windows, KILN_INT64));
    EXPECT(known && *known == kiln_dim_ceil_div(h, 7));
    EXPECT(!kiln_known_sizes(
        &b, kiln_cast(&b, kiln_binary_scalar(&b, KILN_MUL, size, 0.7), KILN_INT64)));
}

static void weights_fold_without_growing(void) {
    kiln_builder b = start();
    kiln_value *w = FLOATS(&b, SHAPE(&b, 70, 90), 1, 2, 3, 4, 5, 6, 7);
    EXPECT(kiln_reshape(&b, w, SHAPE(&b, 6300))->constant == w->constant);
    kiln_value *turned = kiln_swap_axes(&b, w, 0, 1);
    for (int i = 0; i < 6300; i++)
        EXPECT(kiln_load_float(KILN_FLOAT32, turned->constant->data, i % 90 * 70 + i / 90) ==
               i % 7 + 1);
    EXPECT(kiln_swap_axes(&b, w, 0, 1) == turned);
    kiln_value *one = kiln_scalar(&b, KILN_FLOAT32, 1), *zero = kiln_scalar(&b, KILN_INT8, 0);
    EXPECT(one == kiln_scalar(&b, KILN_FLOAT32, 1));
    EXPECT(!kiln_broadcast(&b, one, &w->shape)->constant);
    kiln_value *q = kiln_quantize(&b, w, one, zero);
    EXPECT(q->constant && !kiln_dequantize(&b, q, one, zero, KILN_FLOAT32)->constant);
    kiln_value *column = FLOATS(&b, SHAPE(&b, 4096, 1), 1, 2);
    EXPECT(!kiln_binary(&b, KILN_MUL, column, kiln_swap_axes(&b, column, 0, 1))->constant);
    b.graph->fold_limit = 1024;
    EXPECT(!kiln_cast(&b, w, KILN_FLOAT16)->constant);

    give(&b, turned);
    kiln_graph_prune(b.graph);
    EXPECT(turned->constant->data && !w->constant->data && !b.graph->body.nodes.count);
}

static void equal_nodes_merge_within_their_scope(void) {
    kiln_builder b = start();
    kiln_value *x = input(&b, "x", KILN_FLOAT32, SHAPE(&b, 4)),
               *outer = kiln_unary(&b, KILN_EXP, x);
    kiln_builder first = nested(&b), second = nested(&b);
    EXPECT(kiln_unary(&first, KILN_EXP, x) == outer);
    kiln_value *inner = kiln_unary(&first, KILN_LOG, x);
    EXPECT(kiln_unary(&first, KILN_LOG, x) == inner);
    EXPECT(kiln_unary(&second, KILN_LOG, x) != inner && kiln_unary(&b, KILN_LOG, x) != inner);
}

static int64_t left_count, right_count;

static void add_open_vectors(void) {
    kiln_builder b = start();
    b.origin = (kiln_origin){1, (const kiln_source *[]){&(kiln_source){"skip", "Add"}}};
    kiln_value *x = input(&b, "x", KILN_FLOAT32, &(kiln_shape){1, {open_size(&b, "m")}});
    kiln_value *y = input(&b, "y", KILN_FLOAT32, &(kiln_shape){1, {open_size(&b, "n")}});
    give(&b, kiln_binary(&b, KILN_ADD, x, y));
    float data[] = {1, 2, 3};
    kiln_tensor in[] = {{KILN_FLOAT32, 1, {left_count}, data},
                        {KILN_FLOAT32, 1, {right_count}, data}},
                out;
    kiln_graph_evaluate(kiln_scratch(), b.graph, in, &out, NULL, NULL);
    EXPECT(out.shape[0] == (left_count == 1 ? right_count : left_count));
    for (int64_t i = 0; i < out.shape[0]; i++)
        EXPECT(((float *)out.data)[i] == data[i % left_count] + data[i % right_count]);
}

static void open_sizes_broadcast_as_in_numpy(void) {
    for (left_count = 0; left_count <= 3; left_count++) {
        for (right_count = 0; right_count <= 3; right_count++) {
            if (left_count == right_count || left_count == 1 || right_count == 1)
                add_open_vectors();
            else
                EXPECT(fails_with(add_open_vectors, "node \"skip\" (Add): sizes that broadcast"));
        }
    }
}

static void a_clipped_size_does_not_spread(void) {
    kiln_builder b = start();
    kiln_dim s = open_size(&b, "s");
    kiln_shape clipped = {1, {kiln_dim_min(s, kiln_size(&b, 512))}};
    EXPECT(kiln_broadcast_shapes(&b, &clipped, &(kiln_shape){1, {s}}).dim[0] == s);
}

static void multiply_misfits(void) {
    kiln_builder b = start();
    kiln_value *x = input(&b, "x", KILN_FLOAT32, SHAPE(&b, 2, 3));
    kiln_matmul(&b, x, x);
}

static void slice_past_the_end(void) {
    kiln_builder b = start();
    kiln_slice(&b, input(&b, "x", KILN_FLOAT32, SHAPE(&b, 5)), 0, kiln_size(&b, 1),
               kiln_size(&b, 3), 2);
}

static void make_a_vast_tensor(void) {
    kiln_builder b = start();
    kiln_broadcast(&b, kiln_scalar(&b, KILN_FLOAT32, 0),
                   SHAPE(&b, INT32_MAX, INT32_MAX, INT32_MAX));
}

static void use_a_branch_value_outside(void) {
    kiln_graph *graph = control_flow_graph();
    KILN_EACH (node, &graph->body.nodes)
        if ((*node)->op == KILN_OP_IF)
            graph->body.results.items[0] = (*node)->regions[0]->results.items[0];
    kiln_graph_verify(graph);
}

static void bad_graphs_are_refused(void) {
    EXPECT(fails_with(multiply_misfits, "the inner sizes must be equal, but they are 3 and 2"));
    EXPECT(fails_with(slice_past_the_end, "a slice's end"));
    EXPECT(fails_with(make_a_vast_tensor, "limit of 2^31 - 1"));
    EXPECT(fails_with(use_a_branch_value_outside, "used where it is not set"));
}

static bool negate_in_half_precision(void *user, kiln_builder *b, const kiln_node *node,
                                     kiln_value *const *in, kiln_value **out) {
    (void)user;
    if (node->op != KILN_OP_UNARY) return false;
    *out = kiln_binary_scalar(b, KILN_MUL, kiln_cast(b, in[0], KILN_FLOAT16), -1);
    return true;
}

static void a_clone_is_rewritten_apart(void) {
    kiln_graph *graph = control_flow_graph(), *clone = kiln_graph_clone(kiln_scratch(), graph);
    const char *before = text_of(graph);
    EXPECT(kiln_graph_rewrite(clone, NULL, NULL) == 0 && !strcmp(text_of(clone), before));
    EXPECT(kiln_graph_rewrite(clone, negate_in_half_precision, NULL) == 1);
    EXPECT(!strcmp(text_of(graph), before) && !strstr(text_of(clone), "neg"));
    expect_control_flow_results(graph);
    expect_control_flow_results(clone);
}

static void integers_are_exact(void) {
    kiln_builder b = start();
    kiln_value *x = INTS(&b, SHAPE(&b, 4), -7, 7, -7, 7), *y = INTS(&b, SHAPE(&b, 4), 2, -2, -1, 0);
    EXPECT(HOLDS(kiln_binary(&b, KILN_DIV, x, y), -3, -3, 7, 0));
    EXPECT(HOLDS(kiln_binary(&b, KILN_MOD, x, y), 1, -1, 0, 0));
    EXPECT(HOLDS(kiln_binary(&b, KILN_REM, x, y), -1, 1, 0, 0));
    EXPECT(HOLDS(kiln_binary(&b, KILN_SHIFT_RIGHT, x, y), -2, 0, -1, 7));
    kiln_value *big =
        kiln_constant(&b, &(kiln_tensor){KILN_INT64, 1, {2}, (int64_t[]){INT64_MAX - 2, 1}});
    EXPECT(kiln_load_int(KILN_INT64, kiln_reduce(&b, KILN_COMBINE_SUM, big, 1)->constant->data,
                         0) == INT64_MAX - 1);
}

static void windows_follow_their_formula(void) {
    kiln_builder b = start();
    kiln_value *x = FLOATS(&b, SHAPE(&b, 1, 2, 4), 1, 2, 3, 4, 5, 6, 7, 8);
    kiln_window window = {1, {3}, {2}, {1}, {kiln_size(&b, 1)}, {kiln_size(&b, 2)}};
    kiln_value *w = FLOATS(&b, SHAPE(&b, 2, 1, 3), 1, 10, 100, -1, 0, 1);
    EXPECT(HOLDS(kiln_conv(&b, x, w, &(kiln_conv_attrs){window, 2}), 210, 432, 6, 2));
    EXPECT(HOLDS(kiln_pool(&b, x, &(kiln_pool_attrs){window, KILN_COMBINE_MEAN}), 1.5, 3, 5.5, 7));
    EXPECT(HOLDS(kiln_pool(&b, x, &(kiln_pool_attrs){window, KILN_COMBINE_MEAN, {window.pad[0]}}),
                 1, 3, 11. / 3, 7));
    kiln_dim before[] = {kiln_size(&b, 0), kiln_size(&b, -1), kiln_size(&b, 1)};
    kiln_dim after[] = {before[0], before[0], kiln_size(&b, -2)};
    EXPECT(HOLDS(kiln_pad(&b, x, before, after, kiln_scalar(&b, KILN_FLOAT32, 9)), 9, 5, 6));
}

static void attention_is_its_parts(void) {
    kiln_builder b = start();
    kiln_value *q = FLOATS(&b, SHAPE(&b, 1, 2, 1, 2), 1, -2, 0.5, 3),
               *k = FLOATS(&b, SHAPE(&b, 1, 1, 3, 2), 1, 0, 2, 1, -1);
    kiln_value *v = FLOATS(&b, SHAPE(&b, 1, 1, 3, 1), 4, 5, 6), *whole;
    kiln_value *mask = FLOATS(&b, SHAPE(&b, 3), 0, 0, -INFINITY);
    kiln_value *scores =
        kiln_binary(&b, KILN_ADD, kiln_matmul(&b, q, kiln_swap_axes(&b, k, 2, 3)), mask);
    const float *parts = kiln_matmul(&b, kiln_softmax(&b, scores, 3, false), v)->constant->data;
    kiln_add_node(&b, KILN_OP_ATTENTION,
                  &(kiln_attrs){.attention = {1, true, false, kiln_size(&b, 1)}},
                  (kiln_value *[]){q, k, v}, 3, &whole);
    EXPECT(HOLDS(whole, parts[0], parts[1]));
    kiln_add_node(&b, KILN_OP_ATTENTION,
                  &(kiln_attrs){.attention = {1, true, true, kiln_size(&b, -1)}},
                  (kiln_value *[]){q, k, v}, 3, &whole);
    EXPECT(HOLDS(whole, 0, 0));
}

static void rankings_are_stable(void) {
    kiln_builder b = start();
    kiln_value *x = FLOATS(&b, SHAPE(&b, 1, 4), 2, 7, 2, 7), *out[2];
    kiln_add_node(&b, KILN_OP_TOP_K, &(kiln_attrs){.top_k = {kiln_size(&b, 3), true}}, &x, 1, out);
    EXPECT(HOLDS(out[0], 7, 7, 2) && HOLDS(out[1], 1, 3, 0));
    kiln_value *in[] = {FLOATS(&b, SHAPE(&b, 1, 3, 4), 0, 0, 2, 2, 2, 2, 0, 0.5, 5, 5, 6, 6), NULL,
                        NULL, NULL};
    in[1] = FLOATS(&b, SHAPE(&b, 1, 1, 3), 0.8, 0.9, 0.7);
    in[2] = in[3] = kiln_scalar(&b, KILN_FLOAT32, 0.5);
    kiln_add_node(&b, KILN_OP_NMS, &(kiln_attrs){.nms = {kiln_size(&b, 3)}}, in, 4, out);
    EXPECT(HOLDS(out[0], 1, 2, -1));
}

int main(void) {
    return RUN(a_shape_chain_folds_away) + RUN(sizes_scaled_as_floats_fold_only_if_exact) +
           RUN(weights_fold_without_growing) + RUN(equal_nodes_merge_within_their_scope) +
           RUN(open_sizes_broadcast_as_in_numpy) + RUN(a_clipped_size_does_not_spread) +
           RUN(bad_graphs_are_refused) + RUN(a_clone_is_rewritten_apart) + RUN(integers_are_exact) +
           RUN(windows_follow_their_formula) + RUN(attention_is_its_parts) +
           RUN(rankings_are_stable);
}
