#include "passes/passes.h"

#include "passes/rule.h"

#define SIMPLIFYING_RULES                                                                          \
    kiln_bit_rules, kiln_view_rules, kiln_broadcast_rules, kiln_algebra_rules, kiln_cast_rules,    \
        kiln_index_rules, kiln_window_rules
#define RECOGNISING_RULES                                                                          \
    kiln_activation_rules, kiln_norm_rules, kiln_attention_rules, kiln_mask_rules

void kiln_simplify(kiln_graph *graph, const kiln_config *config) {
    /* Folding waits its turn, since it scatters the constants by which a pattern is known. */
    static const kiln_rule *const recognise[] = {SIMPLIFYING_RULES, RECOGNISING_RULES, NULL};
    static const kiln_rule *const fold[] = {SIMPLIFYING_RULES, RECOGNISING_RULES, kiln_scale_rules,
                                            kiln_hoist_rules,  kiln_slice_rules,  NULL};
    kiln_take_images_as_bytes(graph, config);
    kiln_graph_prune(graph);
    kiln_keep_weights_packed(graph);
    kiln_apply_rules(graph, recognise, config);
    kiln_apply_rules(graph, fold, config);
    kiln_merge_siblings(graph, config);
}

static bool has_narrow_layers(const kiln_graph *graph, const kiln_config *config) {
    KILN_EACH (node, &graph->body.nodes)
        if ((*node)->op == KILN_OP_MATMUL && kiln_dtype_size((*node)->in[1]->dtype) == 2)
            return true;
    return config->float_type != KILN_FLOAT32;
}

void kiln_optimize(kiln_graph *graph, const kiln_config *config) {
    kiln_simplify(graph, config);
    /* For tensor cores, but here so that a plan holds each weight once. Pins keep layers apart. */
    if (has_narrow_layers(graph, config) && !config->layer_precisions.count) {
        kiln_apply_rules(graph, (const kiln_rule *const[]){kiln_gate_rules, kiln_token_rules, NULL},
                         config);
        kiln_fold_norm_weights(graph, config);
    }
    kiln_lower_precision(graph, config);
}
