/* The table of dimensions: interning, evaluation and printing. */
#include "base/numbers.h"
#include "graph/dim_node.h"

#include <inttypes.h>
#include <stdlib.h>

enum { MAX_TERMS = 1024, MAX_DEGREE = 32, MAX_DEPTH = 1000, LIGHT = 256 };

kiln_dims *kiln_dims_create(kiln_arena *arena) {
    kiln_dims *dims = KILN_NEW(arena, kiln_dims, 1);
    dims->arena = dims->interned.arena = arena;
    return dims;
}

kiln_dims *kiln_dims_of(kiln_dim dim) { return dim->dims; }
size_t kiln_symbol_count(const kiln_dims *dims) { return dims->symbols.count; }

const kiln_symbol *kiln_symbol_at(const kiln_dims *dims, size_t index) {
    KILN_ASSERT(index < dims->symbols.count);
    return &dims->symbols.items[index];
}

typedef struct {
    int64_t value;
    bool known;
} memo;

/* With no symbols, a node's parts have their usual values. */
typedef struct {
    const int64_t *symbols;
    memo *memos;
} valuation;

static int64_t compute(kiln_dim dim, const valuation *with);

static int64_t value_of(kiln_dim dim, const valuation *with) {
    if (!with->symbols) return dim->usual;
    if (dim->kind == KILN_DIM_SYMBOL) return with->symbols[dim->constant];
    if (!with->memos) return compute(dim, with);
    memo *entry = &with->memos[dim->id];
    if (!entry->known) *entry = (memo){compute(dim, with), true};
    return entry->value;
}

static int64_t compute_sum(kiln_dim dim, const valuation *with) {
    kiln_wide sum = dim->constant;
    for (size_t i = 0; i < dim->count; i++) {
        kiln_wide term =
            (kiln_wide)dim->terms[i].coefficient * value_of(dim->terms[i].product, with);
        if (__builtin_add_overflow(sum, term, &sum)) return term > 0 ? INT64_MAX : INT64_MIN;
    }
    return kiln_saturate(sum);
}

static int64_t compute(kiln_dim dim, const valuation *with) {
    if (dim->kind == KILN_DIM_SUM) return compute_sum(dim, with);
    int64_t a = value_of(dim->a, with), b = value_of(dim->b, with);
    switch (dim->kind) {
    case KILN_DIM_DIV: return kiln_saturate(kiln_wide_floor_div(a, b));
    case KILN_DIM_MIN: return kiln_min(a, b);
    case KILN_DIM_MAX: return kiln_max(a, b);
    default: return kiln_saturate((kiln_wide)a * b);
    }
}

int64_t kiln_dim_eval(kiln_dim dim, const int64_t *symbols) {
    if (!dim->count) return dim->constant;
    /* Shared parts can make the tree exponentially larger than the table. */
    valuation with = {symbols, dim->weight > LIGHT ? calloc(dim->id + 1, sizeof(memo)) : NULL};
    int64_t value = value_of(dim, &with);
    free(with.memos);
    return value;
}

static void absorb_part(struct kiln_dim_node *node, int64_t coefficient, kiln_dim part) {
    node->hash = kiln_hash((uint64_t[]){coefficient, part->hash}, 2 * sizeof(uint64_t), node->hash);
    node->weight = kiln_min(node->weight + part->weight, INT32_MAX);
    node->depth = (int)kiln_max(node->depth, part->depth + 1);
    node->late |= part->late;
}

static void summarize(struct kiln_dim_node *node) {
    node->hash = kiln_hash(&node->constant, sizeof node->constant, node->kind);
    node->weight = 1;
    node->degree = node->kind == KILN_DIM_PRODUCT ? node->b->degree + 1 : 1;
    for (size_t i = 0; i < node->count; i++)
        absorb_part(node, node->terms[i].coefficient, node->terms[i].product);
    if (node->a) {
        absorb_part(node, 0, node->a);
        absorb_part(node, 0, node->b);
    }
    if (node->count > MAX_TERMS || node->degree > MAX_DEGREE || node->depth > MAX_DEPTH)
        kiln_raise(
            KILN_ERROR_UNSUPPORTED,
            "a size depends on the open sizes in too complex a way (the limits are %d terms, degree %d and depth %d); give the inputs fixed shapes",
            MAX_TERMS, MAX_DEGREE, MAX_DEPTH);
    if (node->kind == KILN_DIM_SYMBOL) {
        const kiln_symbol *symbol = kiln_symbol_at(node->dims, node->constant);
        node->usual = symbol->usual;
        node->late = symbol->late;
    } else {
        node->usual = compute(node, &(valuation){0});
    }
    kiln_interval bounds = kiln_dim_plain_bounds(node);
    node->lowest = bounds.lowest;
    node->highest = bounds.highest;
}

kiln_dim kiln_dim_intern(kiln_dims *dims, struct kiln_dim_node form) {
    dims->key.count = 0;
    KILN_PUSH(dims->arena, &dims->key, (kiln_dim_term){form.kind, form.a});
    KILN_PUSH(dims->arena, &dims->key, (kiln_dim_term){form.constant, form.b});
    for (size_t i = 0; i < form.count; i++) KILN_PUSH(dims->arena, &dims->key, form.terms[i]);
    void **slot =
        kiln_map_slot(&dims->interned, dims->key.items, dims->key.count * sizeof(kiln_dim_term));
    if (*slot) return *slot;

    form.dims = dims;
    form.id = dims->count++;
    summarize(&form);
    struct kiln_dim_node *node = kiln_copy(dims->arena, &form, 1, sizeof form);
    kiln_dim_term itself = {1, node};
    bool is_sum = form.kind == KILN_DIM_SUM;
    if (!is_sum) node->count = 1;
    node->terms = kiln_copy(dims->arena, is_sum ? form.terms : &itself, node->count, sizeof itself);
    return *slot = node;
}

kiln_dim kiln_dim_constant(kiln_dims *dims, int64_t value) {
    return kiln_dim_intern(dims, (struct kiln_dim_node){.kind = KILN_DIM_SUM, .constant = value});
}

kiln_dim kiln_dim_symbol(kiln_dims *dims, size_t index) {
    KILN_ASSERT(index < dims->symbols.count);
    return kiln_dim_intern(
        dims, (struct kiln_dim_node){.kind = KILN_DIM_SYMBOL, .constant = (int64_t)index});
}

kiln_dim kiln_dim_new_symbol(kiln_dims *dims, kiln_symbol symbol) {
    KILN_ASSERT(symbol.min <= symbol.max);
    symbol.name = symbol.name ? kiln_format(dims->arena, "%s", symbol.name)
                              : kiln_format(dims->arena, "n%zu", dims->symbols.count);
    symbol.usual = kiln_min(kiln_max(symbol.usual, symbol.min), symbol.max);
    KILN_PUSH(dims->arena, &dims->symbols, symbol);
    return kiln_dim_symbol(dims, dims->symbols.count - 1);
}

bool kiln_dim_is_constant(kiln_dim dim) { return !dim->count; }
bool kiln_dim_is(kiln_dim dim, int64_t value) { return !dim->count && dim->constant == value; }
int kiln_dim_symbol_index(kiln_dim dim) {
    return dim->kind == KILN_DIM_SYMBOL ? (int)dim->constant : -1;
}
bool kiln_dim_is_late(kiln_dim dim) { return dim->late; }
int64_t kiln_dim_lowest(kiln_dim dim) { return dim->lowest; }
int64_t kiln_dim_highest(kiln_dim dim) { return dim->highest; }
int64_t kiln_dim_usual(kiln_dim dim) { return dim->usual; }

bool kiln_dim_is_multiple_of(kiln_dim dim, int64_t factor) {
    if (!factor) return kiln_dim_is(dim, 0);
    if ((kiln_wide)kiln_dim_offset(dim) % factor) return false;
    for (size_t i = 0; i < dim->count; i++) {
        kiln_dim part = dim->terms[i].product;
        if ((kiln_wide)dim->terms[i].coefficient % factor == 0) continue;
        bool is_choice = part->kind == KILN_DIM_MIN || part->kind == KILN_DIM_MAX;
        if (!is_choice || part->weight > LIGHT || !kiln_dim_is_multiple_of(part->a, factor) ||
            !kiln_dim_is_multiple_of(part->b, factor))
            return false;
    }
    return true;
}

static void print(kiln_text *text, kiln_dim dim, bool exact);

static void print_operand(kiln_text *text, kiln_dim dim, bool exact) {
    bool bare = !dim->count || dim->kind == KILN_DIM_SYMBOL || dim->kind == KILN_DIM_MIN ||
                dim->kind == KILN_DIM_MAX;
    if (!bare) kiln_append(text, "(");
    print(text, dim, exact);
    if (!bare) kiln_append(text, ")");
}

static void print_factors(kiln_text *text, kiln_dim product, bool exact) {
    for (; product->kind == KILN_DIM_PRODUCT; product = product->b) {
        print_operand(text, product->a, exact);
        kiln_append(text, "*");
    }
    print_operand(text, product, exact);
}

static void print_sum(kiln_text *text, kiln_dim dim, bool exact) {
    for (size_t i = 0; i < dim->count; i++) {
        int64_t coefficient = dim->terms[i].coefficient;
        if (i && coefficient > 0) kiln_append(text, "+");
        if (coefficient == -1)
            kiln_append(text, "-");
        else if (coefficient != 1)
            kiln_append(text, "%" PRId64 "*", coefficient);
        print_factors(text, dim->terms[i].product, exact);
    }
    if (!dim->count)
        kiln_append(text, "%" PRId64, dim->constant);
    else if (dim->constant)
        kiln_append(text, "%+" PRId64, dim->constant);
}

static void print(kiln_text *text, kiln_dim dim, bool exact) {
    if (dim->weight > LIGHT) {
        kiln_append(text, "size_%016" PRIx64, dim->hash);
        return;
    }
    switch (dim->kind) {
    case KILN_DIM_SYMBOL:
        if (exact)
            kiln_append(text, "$%" PRId64, dim->constant);
        else
            kiln_append(text, "%s", kiln_symbol_at(dim->dims, dim->constant)->name);
        break;
    case KILN_DIM_DIV:
        print_operand(text, dim->a, exact);
        kiln_append(text, "/");
        print_operand(text, dim->b, exact);
        break;
    case KILN_DIM_MIN:
    case KILN_DIM_MAX:
        kiln_append(text, dim->kind == KILN_DIM_MIN ? "min(" : "max(");
        print(text, dim->a, exact);
        kiln_append(text, ",");
        print(text, dim->b, exact);
        kiln_append(text, ")");
        break;
    case KILN_DIM_PRODUCT: print_factors(text, dim, exact); break;
    case KILN_DIM_SUM: print_sum(text, dim, exact); break;
    }
}

void kiln_dim_print(kiln_text *text, kiln_dim dim) { print(text, dim, false); }
void kiln_dim_print_exact(kiln_text *text, kiln_dim dim) { print(text, dim, true); }

bool kiln_shape_equal(const kiln_shape *a, const kiln_shape *b) {
    return a->rank == b->rank && !memcmp(a->dim, b->dim, a->rank * sizeof(kiln_dim));
}

bool kiln_shape_is_constant(const kiln_shape *shape) {
    for (int i = 0; i < shape->rank; i++)
        if (!kiln_dim_is_constant(shape->dim[i])) return false;
    return true;
}

kiln_dim kiln_shape_product(kiln_dims *dims, const kiln_shape *shape, int first, int end) {
    kiln_dim product = kiln_dim_constant(dims, 1);
    for (int i = first; i < end; i++) product = kiln_dim_mul(product, shape->dim[i]);
    return product;
}

void kiln_shape_print(kiln_text *text, const kiln_shape *shape) {
    kiln_append(text, "[");
    for (int i = 0; i < shape->rank; i++) {
        if (i) kiln_append(text, ", ");
        kiln_dim_print(text, shape->dim[i]);
    }
    kiln_append(text, "]");
}
