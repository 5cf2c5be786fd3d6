#include "cpu/chain.h"

#include "base/dtype.h"
#include "cpu/peephole.h"

#include <math.h>

typedef struct {
    kiln_chain chain;
    const kiln_term *held; /* the running value */
    bool follows_bfloats, all_are_narrow;
} finder;

static bool add(finder *f, kiln_link link, const kiln_term *term) {
    if (f->chain.count == KILN_LONGEST_CHAIN) return false;
    link.place =
        !f->chain.count && term->kind == KILN_TERM_SOURCE ? KILN_LINK_SOURCE : KILN_LINK_NO_PLACE;
    link.element_bytes = term ? (int)kiln_dtype_size(term->dtype) : 0;
    f->chain.terms[f->chain.count] = term;
    f->chain.links[f->chain.count++] = link;
    return true;
}

/* Whether the node may be rounded otherwise. What comes from BF16 has no last bits to keep. */
static bool is_smooth(const finder *f, const kiln_term *term) {
    return f->follows_bfloats || f->chain.links[0].kind == KILN_LINK_LOAD_BFLOATS ||
           (term->node->in_count && term->node->in[0]->sensitivity == KILN_SMOOTH &&
            term->node->out[0]->sensitivity == KILN_SMOOTH);
}

/* The load that an FP32 term is, widens or dequantizes; or NULL. */
static const kiln_term *load_behind(const kiln_term *term, kiln_link *link) {
    bool dequantizes = kiln_term_is_uniform(term, KILN_OP_DEQUANTIZE, &link->number, &link->zero);
    if (dequantizes || (term->kind == KILN_TERM_CAST && term->arguments[0]->dtype == KILN_BFLOAT16))
        term = term->arguments[0];
    return term->kind == KILN_TERM_LOAD && !term->lookup_count ? term : NULL;
}

static bool begin(finder *f, const kiln_term *term) {
    static const kiln_link_kind kinds[] = {[KILN_FLOAT32] = KILN_LINK_LOAD_FLOATS,
                                           [KILN_INT32] = KILN_LINK_LOAD_WORDS,
                                           [KILN_BFLOAT16] = KILN_LINK_LOAD_BFLOATS,
                                           [KILN_INT8] = KILN_LINK_LOAD_INT8,
                                           [KILN_UINT8] = KILN_LINK_LOAD_UINT8};
    if (term->kind == KILN_TERM_CAST && term->arguments[0]->dtype == KILN_INT32)
        term = term->arguments[0];
    kiln_link link = {0};
    if (term->kind != KILN_TERM_SOURCE) term = load_behind(term, &link);
    if (!term || f->held) return false;
    link.kind = kinds[term->dtype];
    return add(f, link, term);
}

/* The link for that function of the running value and `other`, and what it loads. */
static bool link_for(kiln_binary_function function, const kiln_term *other, kiln_link *link,
                     const kiln_term **load) {
    bool adds = function == KILN_ADD, multiplies = function == KILN_MUL;
    *link = (kiln_link){.number = kiln_term_as_number(other)};
    *load = NULL;
    if (!isnan(link->number)) {
        link->kind = adds                   ? KILN_LINK_ADD_NUMBER
                     : multiplies           ? KILN_LINK_MULTIPLY_NUMBER
                     : function == KILN_MAX ? KILN_LINK_AT_LEAST
                                            : KILN_LINK_AT_MOST;
        return adds || multiplies || function == KILN_MAX || function == KILN_MIN;
    }
    *load = load_behind(other, link);
    if (!*load) return false;
    switch ((*load)->dtype) {
    case KILN_INT8: link->kind = KILN_LINK_ADD_INT8; return adds;
    case KILN_UINT8: link->kind = KILN_LINK_ADD_UINT8; return adds;
    case KILN_BFLOAT16:
        link->kind = adds ? KILN_LINK_ADD_BFLOATS : KILN_LINK_MULTIPLY_BFLOATS;
        break;
    default: link->kind = adds ? KILN_LINK_ADD_FLOATS : KILN_LINK_MULTIPLY_FLOATS;
    }
    return adds || multiplies;
}

static bool reach(finder *f, const kiln_term *term, int depth);

static bool reach_binary(finder *f, const kiln_term *term, int depth) {
    for (int side = 0; side < 2; side++) {
        kiln_link link;
        const kiln_term *load, *other = term->arguments[!side];
        if (other == f->held || !link_for(term->node->attrs.binary.function, other, &link, &load))
            continue;
        if (!reach(f, term->arguments[side], depth)) return false;
        bool fuses = link.kind == KILN_LINK_ADD_INT8 || link.kind == KILN_LINK_ADD_UINT8;
        if (fuses && !is_smooth(f, term)) return false;
        kiln_link *last = &f->chain.links[f->chain.count - 1];
        if (last->kind == KILN_LINK_MULTIPLY_FLOATS && link.kind == KILN_LINK_ADD_FLOATS &&
            is_smooth(f, term))
            last->kind = KILN_LINK_MULTIPLY_AND_ADD;
        return add(f, link, load);
    }
    return false;
}

static bool reach_unary(finder *f, const kiln_term *term, int depth) {
    if (!reach(f, term->arguments[0], depth)) return false;
    bool is_rough = is_smooth(f, term) && (f->all_are_narrow || f->follows_bfloats);
    kiln_link link = {0};
    switch (term->node->attrs.unary.function) {
    case KILN_RELU: link.kind = KILN_LINK_AT_LEAST; break;
    case KILN_SIGMOID: link.kind = KILN_LINK_SIGMOID; break;
    case KILN_SILU: link.kind = is_rough ? KILN_LINK_ROUGH_SILU : KILN_LINK_SILU; break;
    case KILN_GELU: link.kind = is_rough ? KILN_LINK_ROUGH_GELU : KILN_LINK_GELU; break;
    default: return false;
    }
    return add(f, link, NULL);
}

static bool is_narrowing(const kiln_term *term) {
    return term->kind == KILN_TERM_CAST && term->dtype == KILN_BFLOAT16 &&
           term->arguments[0]->dtype == KILN_FLOAT32;
}

/* Adds the links that take the running value on to the term. */
static bool reach(finder *f, const kiln_term *term, int depth) {
    if (term == f->held) return true;
    if (term->dtype != KILN_FLOAT32 || !depth--) return false;
    kiln_op op = term->kind == KILN_TERM_NODE ? term->node->op : KILN_OP_CAST;
    bool reached;
    if (op == KILN_OP_BINARY)
        reached = reach_binary(f, term, depth);
    else if (op == KILN_OP_UNARY)
        reached = reach_unary(f, term, depth);
    else if (term->kind == KILN_TERM_CAST && is_narrowing(term->arguments[0]))
        reached = reach(f, term->arguments[0]->arguments[0], depth) &&
                  add(f, (kiln_link){KILN_LINK_ROUND_TO_BFLOAT}, NULL);
    else
        reached = begin(f, term);
    f->held = term;
    return reached;
}

static const kiln_term *value_stored(const kiln_term *output) {
    return output->dtype == KILN_FLOAT32 || !output->argument_count ? output : output->arguments[0];
}

static bool store(finder *f, const kiln_term *output) {
    if (output->kind == KILN_TERM_LOAD || !reach(f, value_stored(output), KILN_LONGEST_CHAIN))
        return false;
    if (is_narrowing(output)) return add(f, (kiln_link){KILN_LINK_STORE_BFLOATS}, output);
    if (output->dtype == KILN_FLOAT32) return add(f, (kiln_link){KILN_LINK_STORE_FLOATS}, output);
    kiln_link link = {output->dtype == KILN_INT8 ? KILN_LINK_STORE_INT8 : KILN_LINK_STORE_UINT8};
    float scale;
    if (!kiln_term_is_uniform(output, KILN_OP_QUANTIZE, &scale, &link.zero)) return false;
    link.number = 1 / scale;
    if (scale != 1 && (!isnormal(link.number) || !is_smooth(f, output))) {
        if (!add(f, (kiln_link){KILN_LINK_DIVIDE_BY_NUMBER, .number = scale}, NULL)) return false;
        link.number = 1;
        f->held = output; /* nothing can go on from the quotient */
    }
    return add(f, link, output);
}

/* Saturation does a ReLU's work. */
static void drop_needless_floor(kiln_chain *chain) {
    int last = chain->count - 1;
    const kiln_link *link = &chain->links[last];
    if (link->kind != KILN_LINK_STORE_UINT8 || link->zero != 0 || link->number < 0 ||
        link[-1].kind != KILN_LINK_AT_LEAST || link[-1].number != 0)
        return;
    chain->links[last - 1] = *link;
    chain->terms[last - 1] = chain->terms[last];
    chain->count--;
}

kiln_chain kiln_find_chain(const kiln_cpu_maker *m, const kiln_nest_output *outputs, size_t count) {
    if (!m->isa->run_chain || count > KILN_LONGEST_CHAIN) return (kiln_chain){0};
    const kiln_node *anchor = m->group->anchor;
    kiln_dtype operands = anchor && anchor->in_count ? anchor->in[0]->dtype : KILN_FLOAT32;
    const kiln_term *ordered[KILN_LONGEST_CHAIN];
    bool all_are_narrow = true, is_narrow = kiln_dtype_size(operands) < sizeof(float);
    for (size_t i = 0; i < count; i++) {
        size_t at = i;
        int weight = value_stored(outputs[i].term)->weight;
        for (; at && value_stored(ordered[at - 1])->weight > weight; at--)
            ordered[at] = ordered[at - 1];
        ordered[at] = outputs[i].term;
        all_are_narrow &= outputs[i].term->dtype != KILN_FLOAT32;
        is_narrow |= outputs[i].term->dtype != KILN_FLOAT32;
    }
    finder f = {.follows_bfloats = operands == KILN_BFLOAT16, .all_are_narrow = all_are_narrow};
    for (size_t i = 0; i < count; i++)
        if (!is_narrow || !store(&f, ordered[i])) return (kiln_chain){0};
    drop_needless_floor(&f.chain);
    return f.chain;
}
