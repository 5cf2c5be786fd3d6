#include "base/dtype.h"
#include "base/numbers.h"
#include "cpu/chain.h"
#include "cpu/nest.h"
#include "cpu/peephole.h"
#include "cpu/plain.h"

enum { CACHE_LINE = 64 };

typedef struct {
    const kiln_view *view;
    kiln_dtype dtype;
    kiln_dim lookup_size, lookup_stride;
    const kiln_node *validate; /* if not NULL, the place is its fault's record, and has no view */
} place;

/* Until registers are given out, an instruction's arguments are other instructions. */
typedef struct kiln_nest_compiler {
    kiln_cpu_maker *m;
    kiln_arena *program_arena;
    kiln_map emitted; /* from a term to its instruction's number */
    KILN_LIST(kiln_nest_instruction) instructions;
    KILN_LIST(place) places;
    kiln_chain chain;
    int register_count;
    int64_t register_bytes;
    bool is_serial;
} compiler;

static int add_place(compiler *c, place added) {
    if (added.view) added.view = kiln_copy(c->m->arena, added.view, 1, sizeof *added.view);
    KILN_PUSH(c->m->arena, &c->places, added);
    return (int)c->places.count - 1;
}

static kiln_block_fn *vector_function(const kiln_isa *isa, const kiln_term *term) {
    kiln_dtype from = term->arguments[0]->dtype;
    if (term->kind == KILN_TERM_FUSED) return term->function;
    if (term->kind == KILN_TERM_CAST) return isa->conversion->cast(term->dtype, from);
    const kiln_attrs *attrs = &term->node->attrs;
    bool is_float = kiln_dtype_is_float(from);
    switch (term->node->op) {
    case KILN_OP_UNARY:
        return (is_float ? isa->pointwise->unary : isa->integer->unary)(attrs->unary.function,
                                                                        from);
    case KILN_OP_BINARY:
        return (is_float ? isa->pointwise->binary : isa->integer->binary)(attrs->binary.function,
                                                                          from);
    case KILN_OP_SELECT: return isa->pointwise->select(term->dtype);
    case KILN_OP_QUANTIZE:
        return from == KILN_FLOAT32 ? isa->conversion->quantize(term->dtype) : NULL;
    default: return term->dtype == KILN_FLOAT32 ? isa->conversion->dequantize(from) : NULL;
    }
}

static void choose_function(compiler *c, const kiln_term *term, kiln_nest_instruction *step) {
    step->function = vector_function(c->m->isa, term);
    step->constants = term->constants;
    step->kind = step->function                 ? KILN_NEST_VECTOR
                 : term->kind == KILN_TERM_CAST ? KILN_NEST_CONVERT
                                                : KILN_NEST_REFERENCE;
    if (step->kind != KILN_NEST_REFERENCE) return;
    step->node = kiln_cpu_keep_node(c->program_arena, term->node);
    c->is_serial = true;
}

static void place_link(compiler *c, const kiln_term *term, int at) {
    for (int i = 0; i < c->chain.count; i++)
        if (c->chain.terms[i] == term && c->chain.links[i].place == KILN_LINK_NO_PLACE) {
            c->chain.links[i].place = at;
            if (term->kind != KILN_TERM_LOAD) return;
        }
}

static void describe_load(compiler *c, const kiln_term *term, kiln_nest_instruction *step) {
    step->kind = term->lookup_count ? KILN_NEST_GATHER : KILN_NEST_LOAD;
    step->from = add_place(c, (place){&term->view, term->dtype});
    place_link(c, term, step->from);
    step->lookup_count = term->lookup_count;
    for (const kiln_lookup *l = term->lookups; l < term->lookups + term->lookup_count; l++)
        add_place(c, (place){&l->indices, KILN_INT64, l->size,
                             kiln_dim_times(l->stride, step->element_bytes)});
}

static kiln_nest_instruction instruction_for(kiln_dtype dtype) {
    return (kiln_nest_instruction){
        .to = -1, .dtype = dtype, .element_bytes = (int64_t)kiln_dtype_size(dtype)};
}

static const char *spread_number(compiler *c, const kiln_term *term) {
    size_t size = kiln_dtype_size(term->dtype);
    char *lanes = kiln_alloc(c->program_arena, KILN_MOST_LANES + 1, size * 2);
    lanes += -(uintptr_t)lanes % (KILN_MOST_LANES * size);
    for (size_t i = 0; i < KILN_MOST_LANES; i++) memcpy(lanes + i * size, term->number, size);
    return lanes;
}

static int emit(compiler *c, const kiln_term *term) {
    uintptr_t key = (uintptr_t)term;
    const int *known = kiln_map_find(&c->emitted, &key, sizeof key);
    if (known) return *known;
    term = kiln_term_fuse(c->m, term);
    kiln_nest_instruction step = instruction_for(term->dtype);
    for (; step.argument_count < term->argument_count; step.argument_count++) {
        step.arguments[step.argument_count] = emit(c, term->arguments[step.argument_count]);
        kiln_dtype dtype = term->arguments[step.argument_count]->dtype;
        step.argument_types[step.argument_count] = dtype;
        step.argument_bytes[step.argument_count] = (int64_t)kiln_dtype_size(dtype);
    }
    if (term->kind == KILN_TERM_LOAD) {
        describe_load(c, term, &step);
    } else if (term->kind == KILN_TERM_NUMBER) {
        step.kind = KILN_NEST_NUMBER;
        step.number = spread_number(c, term);

    } else if (term->kind == KILN_TERM_IOTA) {
        step.kind = KILN_NEST_IOTA;
        step.from = add_place(c, (place){&term->view, KILN_UINT8});
    } else if (term->kind == KILN_TERM_SOURCE) {
        step.kind = KILN_NEST_SOURCE;
    } else if (term->kind == KILN_TERM_NODE && term->node->op == KILN_OP_VALIDATE) {
        step.kind = KILN_NEST_VALIDATE;
        step.node = kiln_cpu_keep_node(c->program_arena, term->node);
        step.from = add_place(c, (place){.validate = term->node});
    } else {
        choose_function(c, term, &step);
    }
    int number = (int)c->instructions.count;
    KILN_PUSH(c->m->arena, &c->instructions, step);
    *kiln_map_slot(&c->emitted, &key, sizeof key) =
        kiln_copy(c->m->arena, &number, 1, sizeof number);
    return number;
}

/* Returns the output's place. */
static int emit_output(compiler *c, const kiln_nest_output *output) {
    const kiln_term *term = output->term;
    kiln_nest_instruction step = instruction_for(term->dtype);
    step.to = add_place(c, (place){&output->view, term->dtype});
    if (term->kind == KILN_TERM_LOAD && !term->lookup_count) {
        step.kind = KILN_NEST_COPY;
        step.from = add_place(c, (place){&term->view, term->dtype});
    } else {
        int number = emit(c, term);
        if (c->instructions.items[number].to < 0) {
            c->instructions.items[number].to = step.to;
            return step.to;
        }
        step.kind = KILN_NEST_STORE;
        step.arguments[step.argument_count++] = number;
    }
    KILN_PUSH(c->m->arena, &c->instructions, step);
    return step.to;
}

/* A result never shares a register with its arguments, whose elements may be narrower. */
static void give_registers(compiler *c) {
    int count = (int)c->instructions.count, free_count = 0;
    kiln_nest_instruction *steps = c->instructions.items;
    int *last_use = KILN_NEW(c->m->arena, int, (size_t)count);
    int *free_registers = KILN_NEW(c->m->arena, int, (size_t)count);
    for (int i = 0; i < count; i++)
        for (int a = 0; a < steps[i].argument_count; a++) last_use[steps[i].arguments[a]] = i;
    for (int i = 0; i < count; i++) {
        steps[i].result = free_count ? free_registers[--free_count] : c->register_count++;
        for (int a = 0; a < steps[i].argument_count; a++) {
            int maker = steps[i].arguments[a];
            steps[i].arguments[a] = steps[maker].result;
            if (last_use[maker] != i) continue;
            free_registers[free_count++] = steps[maker].result;
            last_use[maker] = -1;
        }
        /* The odd line keeps registers out of each other's cache sets. */
        int64_t bytes = steps[i].element_bytes * KILN_NEST_BLOCK + CACHE_LINE;
        c->register_bytes = kiln_max(c->register_bytes, bytes);
    }
}

kiln_nest_code kiln_nest_compile(kiln_cpu_maker *m, const kiln_nest_output *outputs, size_t count) {
    compiler *c = KILN_NEW(m->arena, compiler, 1);
    *c = (compiler){m, kiln_program_of(m->out)->arena, {.arena = m->arena}};
    c->chain = kiln_find_chain(m, outputs, count);
    for (size_t i = 0; i < count; i++) place_link(c, outputs[i].term, emit_output(c, &outputs[i]));
    give_registers(c);
    size_t each = (size_t)c->register_bytes + sizeof(kiln_block_operand);
    return (kiln_nest_code){sizeof(kiln_nest) + c->places.count * sizeof(kiln_nest_place),
                            (size_t)c->register_count * each, c->is_serial, c};
}

void kiln_nest_install(const kiln_nest_code *code, kiln_cpu_launch *launch, kiln_nest *nest,
                       const kiln_shape *shape, const int *order) {
    const compiler *c = code->compiler;
    *nest =
        (kiln_nest){.copy = c->m->isa->copy,
                    .instructions = kiln_copy(launch->arena, c->instructions.items,
                                              c->instructions.count, sizeof *nest->instructions),
                    .instruction_count = (int)c->instructions.count,
                    .place_count = (int)c->places.count,
                    .register_count = c->register_count,
                    .rank = shape->rank,
                    .register_bytes = c->register_bytes,
                    .run_chain = c->m->isa->run_chain,
                    .links = kiln_copy(launch->arena, c->chain.links, (size_t)c->chain.count,
                                       sizeof *nest->links),
                    .link_count = c->chain.count,
                    .is_serial = c->is_serial,
                    .block_columns = KILN_NEST_BLOCK};
    for (int i = 0; i < shape->rank; i++)
        kiln_cpu_set_size(launch, &nest->size[i], shape->dim[order[shape->rank - 1 - i]]);
    for (int p = 0; p < nest->place_count; p++) {
        const place *from = &c->places.items[p];
        kiln_nest_place *to = &nest->places[p];
        if (from->validate) {
            kiln_cpu_set_fault(launch, &to->record, from->validate);
            continue;
        }
        if (from->view->buffer)
            kiln_cpu_set_address(launch, &to->data, kiln_cpu_view_address(from->view, from->dtype));
        else
            kiln_cpu_set_size(launch, &to->first, from->view->offset);
        for (int i = 0; i < shape->rank; i++)
            kiln_cpu_set_size(launch, &to->stride[i],
                              kiln_dim_times(from->view->stride[order[shape->rank - 1 - i]],
                                             (int64_t)kiln_dtype_size(from->dtype)));
        if (!from->lookup_size) continue;
        kiln_cpu_set_size(launch, &to->lookup_size, from->lookup_size);
        kiln_cpu_set_size(launch, &to->lookup_stride, from->lookup_stride);
    }
}
