#include "cpu/epilogue.h"

#include "base/dtype.h"
#include "base/numbers.h"

#include <math.h>

/* A smaller tensor is probably in the cache already. */
enum { CACHED_BYTES = 128 << 10 };

/* The nodes after the anchor that kiln_finish can stand for. */
typedef struct {
    kiln_cpu_maker *m;
    int order[KILN_MAX_RANK], rank;
    const kiln_value *result; /* of the last of them */
    const kiln_operand *bias, *residual;
    bool takes_bias, clamps;
    float low, high;
} chain;

/* Whether the operand, repeated to the result's shape, is rows of contiguous columns. */
static bool forms_rows(const chain *c, const kiln_operand *operand, kiln_dim *pitch) {
    kiln_operand spread = {c->result, operand->view};
    return kiln_cpu_is_unit(&c->result->shape, &operand->view, c->order[c->rank - 1]) &&
           kiln_view_merges(&spread, c->order, c->rank - 1, pitch);
}

static bool take_addend(chain *c, const kiln_operand *addend) {
    kiln_dim pitch;
    if (c->clamps || !forms_rows(c, addend, &pitch)) return false;
    if (c->takes_bias && !c->bias && !c->residual && kiln_dim_is(pitch, 0))
        c->bias = addend;
    else if (!c->residual)
        c->residual = addend;
    else
        return false;
    return true;
}

static bool take_bound(chain *c, kiln_binary_function function, float bound) {
    if (isnan(bound) || (function == KILN_MAX && bound > c->high)) return false;
    if (function == KILN_MAX) c->low = fmaxf(c->low, bound);
    if (function == KILN_MIN) c->high = fminf(c->high, bound);
    c->clamps = true;
    return true;
}

static bool take_node(chain *c, const kiln_node *node) {
    if (node->op == KILN_OP_UNARY)
        return node->attrs.unary.function == KILN_RELU && take_bound(c, KILN_MAX, 0);
    if (node->op != KILN_OP_BINARY) return false;
    const kiln_operand *other = kiln_group_input(c->m->group, node->in[node->in[0] == c->result]);
    kiln_binary_function function = node->attrs.binary.function;
    if (!other) return false;
    if (function == KILN_ADD) return take_addend(c, other);
    if (function != KILN_MIN && function != KILN_MAX) return false;
    const kiln_term *bound = kiln_term_of(c->m, other->value);
    return bound->kind == KILN_TERM_NUMBER &&
           take_bound(c, function, (float)kiln_load_float(KILN_FLOAT32, bound->number, 0));
}

static chain follow(chain c, bool bias_only) {
    for (const kiln_node *node; (node = kiln_cpu_only_reader(c.m->group, c.result));) {
        chain longer = c;
        if (!take_node(&longer, node) || (bias_only && (longer.residual || longer.clamps))) break;
        c = longer;
        c.result = node->out[0];
    }
    return c;
}

static void set_rows(const chain *c, kiln_cpu_launch *launch, const kiln_operand *operand,
                     void *data, int64_t *pitch) {
    kiln_dtype dtype = operand->value->dtype;
    kiln_view view = kiln_resident_view(launch->out, operand, dtype);
    kiln_cpu_set_address(launch, data, kiln_cpu_view_address(&view, dtype));
    kiln_dim stride;
    if (pitch && forms_rows(c, operand, &stride)) kiln_cpu_set_size(launch, pitch, stride);
}

static kiln_nest_code compile_rest(const chain *c, kiln_dtype sum_type) {
    kiln_cpu_maker *m = c->m;
    const kiln_term *source = kiln_term_source(m, sum_type);
    kiln_term_define(m, c->result, kiln_term_cast(m, source, c->result->dtype));
    size_t count = m->group->outputs.count;
    kiln_nest_output *outputs = KILN_NEW(m->arena, kiln_nest_output, count);
    for (size_t i = 0; i < count; i++) {
        const kiln_operand *output = &m->group->outputs.items[i];
        outputs[i] = (kiln_nest_output){kiln_term_of(m, output->value), output->view};
    }
    return kiln_nest_compile(m, outputs, count);
}

void *kiln_epilogue_begin(kiln_cpu_maker *m, kiln_cpu_launch *launch,
                          const kiln_epilogue_request *request) {
    const kiln_value *sums = m->group->anchor->out[0];
    /* The sums start from the bias, and so round otherwise than if it came last. */
    bool takes_bias = request->takes_bias && sums->sensitivity == KILN_SMOOTH;
    chain bare = {.m = m,
                  .rank = sums->shape.rank,
                  .result = sums,
                  .takes_bias = takes_bias,
                  .low = -INFINITY,
                  .high = INFINITY};
    kiln_cpu_order_ending(bare.rank, request->column_axis, bare.order);
    bool is_float = sums->dtype == KILN_FLOAT32 && !request->needs_nest;
    chain c = is_float ? follow(bare, false) : bare;
    const kiln_operand *output = &m->group->outputs.items[0];
    bool is_direct = !request->needs_nest && m->group->outputs.count == 1 &&
                     output->value == c.result && sums->dtype == request->sum_type &&
                     forms_rows(&c, output, NULL);
    kiln_nest_code code = {0};
    if (!is_direct) {
        c = is_float ? follow(bare, true) : bare;
        code = compile_rest(&c, request->sum_type);
    }
    kiln_epilogue *e = kiln_cpu_begin(launch, m->out, request->parameter_bytes + code.bytes);
    e->finish = (kiln_finish){.clamps = c.clamps, .low = c.low, .high = c.high};
    e->scratch_offset = (size_t)kiln_round_up((int64_t)request->scratch_bytes, 64);
    e->is_serial = code.is_serial;
    launch->kernel->scratch_bytes = e->scratch_offset + code.scratch_bytes;
    if (c.bias) set_rows(&c, launch, c.bias, &e->finish.bias, NULL);
    if (c.residual)
        set_rows(&c, launch, c.residual, &e->finish.residual, &e->finish.residual_pitch);
    if (is_direct) {
        set_rows(&c, launch, output, &e->finish.out, &e->finish.out_pitch);
        return e;
    }
    e->nest_offset = request->parameter_bytes;
    kiln_nest_install(&code, launch, kiln_epilogue_nest(e), &sums->shape, c.order);
    return e;
}

int kiln_epilogue_prepare(kiln_epilogue *epilogue, const kiln_cpu_workers *workers) {
    if (!epilogue->nest_offset) return workers->threads;
    kiln_nest *nest = kiln_epilogue_nest(epilogue);
    nest->arena = workers->arena;
    kiln_nest_merge_axes(nest, 1);
    for (int i = 0; i < nest->place_count && nest->rank == 2; i++) {
        const int64_t *stride = nest->places[i].stride;
        bool is_streamed = stride[0] > 0 && stride[0] <= (int64_t)sizeof(float) && stride[1] &&
                           nest->size[1] * stride[1] > CACHED_BYTES;
        if (is_streamed && epilogue->streamed_count < (int)KILN_COUNT(epilogue->streamed))
            epilogue->streamed[epilogue->streamed_count++] = i;
    }
    return epilogue->is_serial ? 1 : workers->threads;
}
