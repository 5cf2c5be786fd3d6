#include "cuda/emit/emit.h"

typedef struct {
    const kiln_emit_scope *scope;
    const void *fact;
} known_fact;

static kiln_memory_use *uses_of(kiln_arena *arena, const kiln_operand *operands, size_t count) {
    kiln_memory_use *uses = KILN_NEW(arena, kiln_memory_use, count);
    for (size_t i = 0; i < count; i++) uses[i].operand = &operands[i];
    return uses;
}

kiln_emitter *kiln_emitter_create(kiln_kernel *kernel) {
    const kiln_group *group = kernel->group;
    kiln_arena *arena = kiln_arena_create(kernel->arena);
    kiln_emitter *e = KILN_NEW(arena, kiln_emitter, 1);
    *e = (kiln_emitter){.kernel = kernel,
                        .arena = arena,
                        .dims = kiln_group_dims(group),
                        .may_approximate = kiln_cuda_may_approximate(group),
                        .inputs = uses_of(arena, group->inputs.items, group->inputs.count),
                        .outputs = uses_of(arena, group->outputs.items, group->outputs.count),
                        .scope = KILN_NEW(arena, kiln_emit_scope, 1),
                        .sums.arena = arena,
                        .known.arena = arena};
    return e;
}

void kiln_emit_line(kiln_emitter *e, const char *format, ...) {
    kiln_text *code = &e->kernel->code;
    kiln_append(code, "%*s", 2 * e->scope->depth, "");
    va_list arguments;
    va_start(arguments, format);
    kiln_append_va(code, format, arguments);
    va_end(arguments);
    kiln_append_bytes(code, "\n", 1);
}

void kiln_open_block(kiln_emitter *e, const char *head) {
    kiln_emit_line(e, "%s {", head);
    kiln_emit_scope *inner = KILN_NEW(e->arena, kiln_emit_scope, 1);
    *inner = (kiln_emit_scope){.outer = e->scope, .depth = e->scope->depth + 1};
    e->scope = inner;
}

void kiln_close_block(kiln_emitter *e) {
    e->scope->closed = true;
    e->scope = e->scope->outer;
    kiln_emit_line(e, "}");
}

const void *kiln_recall(kiln_emitter *e, const void *key, size_t size) {
    const known_fact *known = kiln_map_find(&e->known, key, size);
    return known && !known->scope->closed ? known->fact : NULL;
}

void kiln_remember(kiln_emitter *e, const void *key, size_t size, const void *fact) {
    known_fact known = {e->scope, fact};
    *kiln_map_slot(&e->known, key, size) = kiln_copy(e->arena, &known, 1, sizeof known);
}

const char *kiln_fresh_name(kiln_emitter *e) {
    return kiln_format(e->arena, "t%u", ++e->variable_count);
}

const char *kiln_let(kiln_emitter *e, const char *type, const char *expression) {
    const char *key = kiln_format(e->arena, "%s=%s", type, expression);
    const char *name = kiln_recall(e, key, strlen(key));
    if (name) return name;
    name = kiln_fresh_name(e);
    kiln_emit_line(e, "const %s %s = %s;", type, name, expression);
    kiln_remember(e, key, strlen(key), name);
    return name;
}
