/* The first pass: starts a job at each anchor, and grows its epilogue. */
#include "schedule/scheduler.h"

/* A longer chain of views is broken, so that no walk along one is long. */
enum { LONGEST_VIEW_CHAIN = 32, LONGEST_EPILOGUE = 48, SHORT_SOFTMAX = 32 };

/* What only this pass needs to know of a value. */
typedef struct {
    const job *after;        /* the latest anchor's or control node's job that it depends on */
    uint32_t anchors_before; /* on the longest path to it, its own among them */
    int view_depth;
    bool is_wanted_whole; /* by something other than a reduction or the pointwise work before it */
} value_path;

typedef struct anchor_search {
    value_facts *facts;
    value_path *paths;
    uint32_t position, block;
} anchor_search;

static value_facts *edit_facts(scheduler *s, const kiln_value *value) {
    return &s->search->facts[value->id];
}

static value_path *path_of(const scheduler *s, const kiln_value *value) {
    return &s->search->paths[value->id];
}

static void visit_region(scheduler *s, const kiln_region *region);

static double own_work(const kiln_node *node) {
    enum { SLOW = 8 };
    if (node->op == KILN_OP_UNARY) {
        kiln_unary_function function = node->attrs.unary.function;
        bool quick = function <= KILN_ROUND || function == KILN_RELU || function >= KILN_IS_NAN;
        return quick ? 1 : SLOW;
    }
    if (node->op == KILN_OP_BINARY) {
        kiln_binary_function function = node->attrs.binary.function;
        return function >= KILN_DIV && function <= KILN_POW ? SLOW : 1;
    }
    if (node->op == KILN_OP_GATHER) return SLOW;
    return kiln_op_is_pointwise(node->op) || !node->in_count ? 1 : 3;
}

static value_facts *introduce(scheduler *s, const kiln_region *region, kiln_value *value) {
    value_facts *facts = edit_facts(s, value);
    facts->region = region;
    facts->position = s->search->position;
    facts->block = s->search->block;
    facts->base = value;
    facts->reads = kiln_usual_elements(value);
    return facts;
}

static const job *later(const job *a, const job *b) {
    return !a || (b && b->time > a->time) ? b : a;
}

/* Notes that a node outside `except` reads the operands. Returns the latest job that they wait for.
 */
static const job *note_operands(scheduler *s, const kiln_node *node, const job *except) {
    const job *after = NULL;
    for (size_t i = 0; i < node->in_count; i++) {
        value_facts *operand = edit_facts(s, node->in[i]);
        if (node->in[i]->constant) {
            introduce(s, NULL, node->in[i]);
            operand->from_constants = true;
        }
        if (operand->member_of && operand->member_of != except) operand->member_of->is_read = true;
        after = later(after, path_of(s, node->in[i])->after);
    }
    return after;
}

static void describe_view(scheduler *s, const kiln_node *node, value_facts *facts) {
    const value_facts *operand = facts_of(s, node->in[0]);
    facts->base = operand->base;
    int depth = path_of(s, node->in[0])->view_depth;
    path_of(s, node->out[0])->view_depth = depth + 1;
    facts->has_private_base = node->in[0]->uses == 1 && node->op != KILN_OP_BROADCAST &&
                              (!depth || operand->has_private_base);
}

static void describe_loose(scheduler *s, const kiln_node *node, value_facts *facts) {
    bool is_view = kiln_op_is_view(node->op);
    if (is_view && path_of(s, node->in[0])->view_depth < LONGEST_VIEW_CHAIN)
        describe_view(s, node, facts);
    double elements = facts->reads;
    facts->work = is_view ? 0 : own_work(node);
    facts->reads = 0;
    facts->from_constants = node->in_count > 0;
    for (size_t i = 0; i < node->in_count; i++) {
        const kiln_value *in = node->in[i];
        const value_facts *operand = facts_of(s, in);
        bool inlined = is_loose(s, in) && in->uses == 1;
        double size = kiln_usual_elements(in), share = size > elements ? elements / size : 1;
        if (inlined) facts->work += operand->work;
        facts->reads += share * (inlined ? operand->reads : size);
        facts->from_constants &= operand->from_constants;
    }
}

/* A normalised value that is stored anyway is better scaled where that is added, than stored twice.
 */
static bool scales_a_residual(const kiln_node *node) {
    return node->op == KILN_OP_BINARY && node->attrs.binary.function == KILN_MUL &&
           kiln_made_by(node->in[0], KILN_OP_NORM) && node->in[0]->uses > 1 &&
           node->in[1]->constant && node->out[0]->uses == 1;
}

/* The job runs at its own time if all else that the node reads is ready by then. If nothing has
 * read the job yet, it can be put off until the node's time instead. */
static bool join(scheduler *s, job *anchor, kiln_node *node) {
    if (anchor->kind != JOB_ANCHOR || anchor->node->op == KILN_OP_BITCAST ||
        anchor->block != s->search->block || anchor->node->out_count != 1 ||
        anchor->draft.nodes.count > LONGEST_EPILOGUE || scales_a_residual(node) ||
        !kiln_shape_equal(&anchor->node->out[0]->shape, &node->out[0]->shape))
        return false;
    bool ready = true;
    for (size_t i = 0; i < node->in_count; i++) {
        const job *after = path_of(s, node->in[i])->after;
        if (facts_of(s, node->in[i])->member_of != anchor && after)
            ready &= after->time < anchor->time;
    }
    if (!ready && anchor->is_read) return false;
    if (!kiln_backend_for(s->backend, anchor->node)
             ->takes_epilogue(s->target, &anchor->draft, node))
        return false;
    if (!ready) anchor->time = s->search->position;
    KILN_PUSH(s->arena, &anchor->draft.nodes, node);
    return true;
}

/* Tries the operand at the end of the longest path first, which leaves the shorter branches free to
 * run beside that path. An operand that can be stored narrow comes last. */
static job *join_epilogue(scheduler *s, kiln_node *node) {
    for (uint64_t below = UINT64_MAX;;) {
        job *best = NULL;
        uint64_t highest = 0;
        for (size_t i = 0; i < node->in_count; i++) {
            const value_facts *operand = facts_of(s, node->in[i]);
            if (!operand->member_of) continue;
            uint64_t rank =
                (uint64_t)path_of(s, node->in[i])->anchors_before << 32 | operand->member_of->time;
            if (!widens(node->in[i])) rank |= (uint64_t)1 << 63;
            if (rank >= below || rank <= highest) continue;
            best = operand->member_of;
            highest = rank;
        }
        if (!best || join(s, best, node)) return best;
        below = highest;
    }
}

static uint32_t anchors_before(const scheduler *s, const kiln_node *node) {
    uint32_t most = 0;
    for (size_t i = 0; i < node->in_count; i++)
        if (path_of(s, node->in[i])->anchors_before > most)
            most = path_of(s, node->in[i])->anchors_before;
    return most;
}

/* Work on the way to a reduction is left to its prologue if the operand is stored in any case. */
static bool belongs_in_prologue(const scheduler *s, const kiln_node *node) {
    if (!kiln_target_has(s->target, KILN_HAS_GENERATED_KERNELS) ||
        path_of(s, node->out[0])->is_wanted_whole)
        return false;
    for (size_t i = 0; i < node->in_count; i++)
        if (facts_of(s, node->in[i])->member_of && !path_of(s, node->in[i])->is_wanted_whole)
            return false;
    return true;
}

static void visit_computed(scheduler *s, const kiln_region *region, kiln_node *node) {
    job *anchor = kiln_op_is_pointwise(node->op) && !belongs_in_prologue(s, node)
                      ? join_epilogue(s, node)
                      : NULL;
    const job *after = note_operands(s, node, anchor);
    value_facts *facts = introduce(s, region, node->out[0]);
    facts->member_of = anchor;
    path_of(s, node->out[0])->anchors_before = anchors_before(s, node);
    path_of(s, node->out[0])->after = anchor ? anchor : after;
    if (!anchor) describe_loose(s, node, facts);
}

static job *start_job(scheduler *s, const kiln_region *region, kiln_node *node, int kind) {
    note_operands(s, node, NULL);
    return kiln_add_job(s, region,
                        (job){.kind = kind,
                              .time = s->search->position,
                              .position = s->search->position,
                              .block = s->search->block,
                              .phase = PHASE_ANCHOR,
                              .node = node,
                              .origin = node->origin});
}

static void introduce_results(scheduler *s, job *maker) {
    for (size_t i = 0; i < maker->node->out_count; i++) {
        kiln_value *result = maker->node->out[i];
        introduce(s, maker->region, result)->member_of = maker;
        path_of(s, result)->after = maker;
        path_of(s, result)->anchors_before = anchors_before(s, maker->node) + 1;
    }
}

static void visit_anchor(scheduler *s, const kiln_region *region, kiln_node *node) {
    job *anchor = start_job(s, region, node, JOB_ANCHOR);
    anchor->draft.anchor = node;
    anchor->draft.is_in_place = kiln_works_in_place(s, node);
    anchor->result_layout =
        updates(anchor, 0) ? kiln_row_major(KILN_LAYOUT_DENSE) : kiln_anchor_layout(s, node, -1);
    KILN_PUSH(s->arena, &anchor->draft.nodes, node);
    introduce_results(s, anchor);
}

/* A check moves to the start of its block, ahead of any kernel that could rely on it. */
static void visit_check(scheduler *s, const kiln_region *region, kiln_node *node, uint32_t start) {
    const kiln_check_attrs *check = &node->attrs.check;
    if (region == &s->graph->body && !kiln_dim_is_late(check->a) && !kiln_dim_is_late(check->b)) {
        KILN_PUSH(s->arena, &s->out->shape_checks,
                  {.kind = KILN_STEP_CHECK, .check = *check, .origin = node->origin});
        return;
    }
    job *step = start_job(s, region, node, JOB_CONTROL);
    step->time = start;
    step->phase = PHASE_CHECK;
}

static void visit_control(scheduler *s, const kiln_region *region, kiln_node *node) {
    job *control = start_job(s, region, node, JOB_CONTROL);
    *kiln_map_slot(&s->region_jobs, (const void *)&node, sizeof(void *)) = control;
    for (int i = 0; i < 2; i++)
        if (node->regions[i]) visit_region(s, node->regions[i]);
    s->search->block++;
    s->search->position++;
    introduce_results(s, control);
}

/* The softmax over a short axis, if any, that only this reduction reads, through one pointwise node
 * at most. The reduction's prologue can compute it in registers. */
static const kiln_node *short_softmax_before(const kiln_node *reduce) {
    const kiln_node *node = reduce->in[0]->producer;
    if (!node || reduce->in[0]->uses != 1) return NULL;
    for (size_t i = 0; kiln_op_is_pointwise(node->op) && i < node->in_count; i++)
        if (kiln_made_by(node->in[i], KILN_OP_SOFTMAX)) node = node->in[i]->producer;
    if (node->op != KILN_OP_SOFTMAX || node->attrs.softmax.log || node->out[0]->uses != 1 ||
        reduce->attrs.reduce.axes != 1u << node->attrs.softmax.axis ||
        !kiln_shape_equal(&node->out[0]->shape, &reduce->in[0]->shape))
        return NULL;
    kiln_dim length = node->out[0]->shape.dim[node->attrs.softmax.axis];
    return kiln_dim_is_constant(length) && kiln_dim_usual(length) <= SHORT_SOFTMAX ? node : NULL;
}

static void find_inline_softmaxes(scheduler *s, const kiln_region *region) {
    KILN_EACH (at, &region->nodes) {
        const kiln_node *softmax = (*at)->op == KILN_OP_REDUCE ? short_softmax_before(*at) : NULL;
        if (softmax) edit_facts(s, softmax->out[0])->is_inline = true;
    }
}

static void find_values_wanted_whole(scheduler *s, const kiln_region *region) {
    KILN_EACH (result, &region->results) path_of(s, *result)->is_wanted_whole = true;
    for (size_t n = region->nodes.count; n-- > 0;) {
        const kiln_node *node = region->nodes.items[n];
        bool whole = kiln_op_is_pointwise(node->op) ? path_of(s, node->out[0])->is_wanted_whole
                                                    : node->op != KILN_OP_REDUCE;
        for (size_t i = 0; i < node->in_count; i++)
            path_of(s, node->in[i])->is_wanted_whole |= whole;
    }
}

static void visit_region(scheduler *s, const kiln_region *region) {
    uint32_t block_start = ++s->search->position;
    s->search->block++;
    if (kiln_target_has(s->target, KILN_HAS_GENERATED_KERNELS)) find_inline_softmaxes(s, region);
    find_values_wanted_whole(s, region);
    KILN_EACH (param, &region->params) introduce(s, region, *param);
    KILN_EACH (at, &region->nodes) {
        kiln_node *node = *at;
        s->search->position++;
        if (is_computed(s, node)) {
            visit_computed(s, region, node);
        } else if (node->op == KILN_OP_SEED) {
            introduce(s, region, node->out[0]);
        } else if (node->op == KILN_OP_CHECK) {
            visit_check(s, region, node, block_start);
        } else if (node->op == KILN_OP_READ_SIZES || node->regions[0]) {
            visit_control(s, region, node);
            block_start = s->search->position;
        } else {
            visit_anchor(s, region, node);
        }
    }
    KILN_EACH (result, &region->results)
        if ((*result)->constant) introduce(s, NULL, *result);
}

void kiln_find_anchors(scheduler *s) {
    anchor_search search = {KILN_NEW(s->arena, value_facts, s->graph->value_count),
                            KILN_NEW(s->arena, value_path, s->graph->value_count)};
    s->facts = search.facts;
    s->search = &search;
    visit_region(s, &s->graph->body);
    s->search = NULL;
}
