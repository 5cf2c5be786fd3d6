/* The reference interpreter. */
#include "graph/tables.h"

#include <inttypes.h>

void kiln_node_evaluate_in(kiln_arena *arena, const kiln_node *node, const int64_t *symbols,
                           const kiln_tensor *in, kiln_tensor *out) {
    void (*evaluate)(const kiln_evaluation *) = kiln_primitive_of(node->op)->evaluate;
    bool has_work = false;
    for (size_t i = 0; i < node->out_count; i++) has_work |= kiln_tensor_count(&out[i]) > 0;
    if (!has_work) return;
    if (!evaluate)
        kiln_raise(KILN_ERROR_UNSUPPORTED, "%s has no reference evaluation",
                   kiln_origin_describe(kiln_scratch(), node->origin));
    evaluate(&(kiln_evaluation){arena, &node->attrs, symbols, in, node->in_count, out});
}

void kiln_node_evaluate(const kiln_node *node, const int64_t *symbols, const kiln_tensor *in,
                        kiln_tensor *out) {
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    kiln_node_evaluate_in(arena, node, symbols, in, out);
    kiln_arena_destroy(arena);
}

typedef struct {
    const kiln_graph *graph;
    int64_t *symbols;
    kiln_tensor *values;
    kiln_watch_fn *watch;
    void *user;
} interpreter;

static void run_region(interpreter *it, kiln_arena *arena, const kiln_region *region);

static _Noreturn void fail(const kiln_node *node, const char *what, int64_t a, int64_t b) {
    kiln_raise(KILN_ERROR_ARGUMENT, "%s: %s, but they are %" PRId64 " and %" PRId64,
               kiln_origin_describe(kiln_scratch(), node->origin), what, a, b);
}

static kiln_tensor tensor_of(const interpreter *it, const kiln_value *value) {
    if (!value->constant) return it->values[value->id];
    kiln_tensor tensor = kiln_tensor_of(value->dtype, &value->shape, NULL);
    tensor.data = (void *)value->constant->data;
    return tensor;
}

static kiln_tensor copy_of(kiln_arena *arena, kiln_tensor tensor) {
    tensor.data = kiln_copy(arena, tensor.data, kiln_tensor_bytes(&tensor), 1);
    return tensor;
}

static bool is_true(const interpreter *it, const kiln_value *value) {
    return kiln_load_int(KILN_BOOL, tensor_of(it, value).data, 0);
}

/* Gives a value its tensor, and the late symbols in its shape their sizes. */
static void bind(interpreter *it, const kiln_value *value, kiln_tensor tensor) {
    for (int i = 0; i < tensor.rank; i++) {
        int symbol = kiln_dim_symbol_index(value->shape.dim[i]);
        if (symbol >= 0) it->symbols[symbol] = tensor.shape[i];
    }
    it->values[value->id] = tensor;
    if (it->watch) it->watch(it->user, value, &tensor);
}

static void run_check(const interpreter *it, const kiln_node *node) {
    const kiln_check_attrs *check = &node->attrs.check;
    int64_t a = kiln_dim_eval(check->a, it->symbols), b = kiln_dim_eval(check->b, it->symbols);
    if (check->relation == KILN_CHECK_EQUAL ? a != b : a > b) fail(node, check->what, a, b);
}

static void run_read_sizes(interpreter *it, const kiln_node *node) {
    kiln_dim_span symbols = node->attrs.read_sizes.symbols;
    for (size_t i = 0; i < symbols.count; i++) {
        kiln_dim symbol = symbols.items[i];
        int64_t size = kiln_load_int(KILN_INT64, tensor_of(it, node->in[0]).data, (int64_t)i);
        int64_t nearest =
            kiln_min(kiln_max(size, kiln_dim_lowest(symbol)), kiln_dim_highest(symbol));
        if (size != nearest)
            fail(node, "a size in the data must be within its limit", size, nearest);
        it->symbols[kiln_dim_symbol_index(symbol)] = size;
    }
}

static void run_if(interpreter *it, kiln_arena *arena, const kiln_node *node) {
    const kiln_region *branch = node->regions[!is_true(it, node->in[0])];
    run_region(it, arena, branch);
    for (size_t i = 0; i < node->out_count; i++)
        bind(it, node->out[i], tensor_of(it, branch->results.items[i]));
}

static void stack_turn(const kiln_node *node, kiln_tensor *stack, kiln_text *bytes,
                       kiln_tensor turn) {
    for (int i = 0; i < turn.rank; i++) {
        if (stack->shape[0] && stack->shape[1 + i] != turn.shape[i])
            fail(node, "a stacked result's sizes must be equal on every turn", stack->shape[1 + i],
                 turn.shape[i]);
        stack->shape[1 + i] = turn.shape[i];
    }
    stack->shape[0]++;
    kiln_append_bytes(bytes, turn.data, kiln_tensor_bytes(&turn));
    stack->data = bytes->data;
}

static void run_loop(interpreter *it, kiln_arena *arena, const kiln_node *node) {
    const kiln_region *body = node->regions[0];
    size_t carried = body->params.count;
    kiln_tensor *state = KILN_NEW(arena, kiln_tensor, node->out_count);
    kiln_text *stacks = KILN_NEW(arena, kiln_text, node->out_count);
    for (size_t i = 0; i < carried; i++) state[i] = tensor_of(it, node->in[1 + i]);
    for (size_t i = carried; i < node->out_count; i++) {
        state[i] = kiln_tensor_of(node->out[i]->dtype, &node->out[i]->shape, it->symbols);
        state[i].shape[0] = 0;
        state[i].data = stacks[i].arena = arena;
    }
    kiln_arena *earlier = NULL;
    bool going = is_true(it, node->in[0]);
    for (int64_t turn = 0; going && turn < kiln_dim_eval(node->attrs.loop.trip_limit, it->symbols);
         turn++) {
        kiln_arena *own = kiln_arena_create(arena);
        it->symbols[kiln_dim_symbol_index(node->attrs.loop.iteration)] = turn;
        for (size_t i = 0; i < carried; i++) bind(it, body->params.items[i], state[i]);
        run_region(it, own, body);
        going = is_true(it, body->results.items[0]);
        for (size_t i = 0; i < node->out_count; i++) {
            kiln_tensor result = tensor_of(it, body->results.items[1 + i]);
            if (i < carried)
                state[i] = copy_of(own, result);
            else
                stack_turn(node, &state[i], &stacks[i], result);
        }
        kiln_arena_destroy(earlier);
        earlier = own;
    }
    for (size_t i = 0; i < node->out_count; i++) bind(it, node->out[i], state[i]);
}

static void run_primitive(interpreter *it, kiln_arena *arena, const kiln_node *node) {
    kiln_tensor *in = KILN_NEW(arena, kiln_tensor, node->in_count), out[KILN_MAX_RESULTS];
    for (size_t i = 0; i < node->in_count; i++) in[i] = tensor_of(it, node->in[i]);
    for (size_t i = 0; i < node->out_count; i++) {
        out[i] = kiln_tensor_of(node->out[i]->dtype, &node->out[i]->shape, it->symbols);
        out[i].data = kiln_alloc(arena, kiln_tensor_bytes(&out[i]), 1);
    }
    if (node->op != KILN_OP_SEED) kiln_node_evaluate(node, it->symbols, in, out);
    for (size_t i = 0; i < node->out_count; i++) bind(it, node->out[i], out[i]);
}

static void run_region(interpreter *it, kiln_arena *arena, const kiln_region *region) {
    KILN_EACH (node, &region->nodes) {
        switch ((*node)->op) {
        case KILN_OP_CHECK: run_check(it, *node); break;
        case KILN_OP_READ_SIZES: run_read_sizes(it, *node); break;
        case KILN_OP_IF: run_if(it, arena, *node); break;
        case KILN_OP_LOOP: run_loop(it, arena, *node); break;
        default: run_primitive(it, arena, *node);
        }
    }
}

static void demand_fit(const interpreter *it, size_t index, const kiln_tensor *input, bool bound) {
    const kiln_value *param = it->graph->body.params.items[index];
    bool fits = input->dtype == param->dtype && input->rank == param->shape.rank;
    for (int i = 0; fits && i < input->rank; i++) {
        kiln_dim size = param->shape.dim[i];
        fits = input->shape[i] >= kiln_dim_lowest(size) &&
               input->shape[i] <= kiln_dim_highest(size) &&
               (!bound || input->shape[i] == kiln_dim_eval(size, it->symbols));
    }
    if (!fits)
        kiln_raise(KILN_ERROR_ARGUMENT, "input \"%s\" must be %s%s",
                   index < it->graph->inputs.count ? it->graph->inputs.items[index].name : "",
                   kiln_dtype_name(param->dtype), kiln_shape_text(&param->shape));
}

void kiln_graph_evaluate(kiln_arena *arena, const kiln_graph *graph, const kiln_tensor *inputs,
                         kiln_tensor *outputs, kiln_watch_fn *watch, void *user) {
    kiln_arena *work = kiln_arena_create(kiln_scratch());
    interpreter it = {graph, KILN_NEW(work, int64_t, kiln_symbol_count(graph->dims)),
                      KILN_NEW(work, kiln_tensor, graph->value_count), watch, user};
    const kiln_region *body = &graph->body;
    for (size_t i = 0; i < body->params.count; i++) {
        kiln_dim present = i < graph->inputs.count ? graph->inputs.items[i].present : NULL;
        if (present) it.symbols[kiln_dim_symbol_index(present)] = inputs[i].dtype != 0;
        if (present && !inputs[i].dtype) continue;
        demand_fit(&it, i, &inputs[i], false);
        bind(&it, body->params.items[i], inputs[i]);
    }
    for (size_t i = 0; i < body->params.count; i++)
        if (inputs[i].dtype) demand_fit(&it, i, &inputs[i], true);
    run_region(&it, work, body);
    for (size_t i = 0; i < body->results.count; i++)
        outputs[i] = copy_of(arena, tensor_of(&it, body->results.items[i]));
    kiln_arena_destroy(work);
}
