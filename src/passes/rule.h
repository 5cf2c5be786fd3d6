/* Named rewrite rules, and the driver that runs them to a fixed point. */
#pragma once

#include "config/config.h"
#include "graph/build.h"

/* A rule may move the last bits of a smooth result. It may not change a comparison, a rounding or
 * which outputs are finite, except that a result may be right where a step of the model's own
 * overflowed. So each says how near it comes, and is tried only where that cannot show. */
typedef enum {
    KILN_RULE_EXACT,      /* the same bits, from the same arithmetic; tried everywhere */
    KILN_RULE_RECOGNISES, /* a primitive for a formula that was inexact; not on decisive values */
    KILN_RULE_REGROUPS    /* other arithmetic, equal for real numbers; only on smooth values */
} kiln_fidelity;

/* `apply` sees a node of that primitive over operands that are already rewritten. It returns an
 * equal value, or one that broadcasts to it, or NULL to leave the node alone. Counts of uses may
 * lag by a round, so they decide only whether a rewrite pays, never whether it is right. */
typedef struct {
    const char *name;
    kiln_op op;
    kiln_value *(*apply)(kiln_builder *b, const kiln_node *node);
    kiln_fidelity fidelity;
} kiln_rule;

/* Each table ends with a NULL name. */
extern const kiln_rule kiln_view_rules[], kiln_broadcast_rules[], kiln_algebra_rules[],
    kiln_cast_rules[], kiln_index_rules[], kiln_window_rules[], kiln_activation_rules[],
    kiln_norm_rules[], kiln_attention_rules[], kiln_mask_rules[], kiln_scale_rules[],
    kiln_hoist_rules[], kiln_slice_rules[], kiln_shortcut_rules[], kiln_bit_rules[],
    kiln_gate_rules[], kiln_token_rules[], kiln_modulation_rules[], kiln_concat_rules[],
    kiln_upsampling_rules[], kiln_image_norm_rules[];

/* Applies rules until none fires, or warns that some still do. `tables` ends with NULL, and the
 * first rule that applies to a node wins. `config` has each rule's count of hits logged, and may
 * stop them early; it is NULL for rules that a later step relies on. */
void kiln_apply_rules(kiln_graph *graph, const kiln_rule *const *tables, const kiln_config *config);

/* For "stop-after-rewrite", under which a build numbers and logs its rewrites. */
bool kiln_may_rewrite(const kiln_graph *graph, const kiln_config *config);
void kiln_count_rewrite(kiln_graph *graph, const kiln_config *config, const char *rule,
                        kiln_origin origin);

/* Adds a node like `node`, with its origin, over other operands or with other attributes. */
kiln_value *kiln_redo(kiln_builder *b, const kiln_node *node, kiln_value *const *in);
kiln_value *kiln_redo_as(kiln_builder *b, const kiln_node *node, const kiln_attrs *attrs,
                         kiln_value *const *in);
/* The same with only the first operand changed. */
kiln_value *kiln_redo_over(kiln_builder *b, const kiln_node *node, kiln_value *x);
