#include "schedule/program_builder.h"

#include "base/numbers.h"

kiln_program_builder *kiln_program_begin(kiln_arena *arena, kiln_dims *dims,
                                         const kiln_target *target) {
    kiln_program_builder *out = KILN_NEW(arena, kiln_program_builder, 1);
    out->program = KILN_NEW(arena, kiln_program, 1);
    out->program->arena = out->modules.arena = out->weights.arena = arena;
    out->program->dims = dims;
    out->program->target = kiln_format(arena, "%s", target->name);
    return out;
}

kiln_program *kiln_program_of(kiln_program_builder *out) { return out->program; }

bool kiln_program_has(const kiln_program *program, const kiln_buffer *buffer) {
    return buffer->id < program->buffers.count && program->buffers.items[buffer->id] == buffer;
}

void kiln_use_buffer(kiln_program_builder *out, kiln_buffer *buffer) {
    kiln_program *program = out->program;
    buffer->last_launch = (uint32_t)program->launches.count;
    if (kiln_program_has(program, buffer)) return;
    buffer->first_launch = buffer->last_launch;
    buffer->id = (uint32_t)program->buffers.count;
    KILN_PUSH(program->arena, &program->buffers, buffer);
}

void kiln_add_launch(kiln_program_builder *out, const kiln_launch *launch) {
    kiln_arena *arena = out->program->arena;
    kiln_launch added = *launch;
    added.layer = out->layer;
    if (out->when) added.when = added.when ? kiln_dim_mul(added.when, out->when) : out->when;
    added.arguments.capacity = added.arguments.count;
    added.arguments.items =
        kiln_copy(arena, launch->arguments.items, launch->arguments.count, sizeof(kiln_argument));
    KILN_EACH (argument, &added.arguments)
        if (argument->address.buffer) kiln_use_buffer(out, argument->address.buffer);
    KILN_PUSH(arena, &out->program->launches, added);
}

kiln_module *kiln_add_module(kiln_program_builder *out, const char *source) {
    kiln_module *module = kiln_map_get(&out->modules, source);
    if (module) return module;
    kiln_arena *arena = out->program->arena;
    module = KILN_NEW(arena, kiln_module, 1);
    module->source = kiln_string(arena, source, strlen(source));
    kiln_map_put(&out->modules, source, module);
    KILN_PUSH(arena, &out->program->modules, module);
    return module;
}

static uint64_t hash_pack(const kiln_pack *pack, uint64_t hash) {
    int64_t fields[] = {(intptr_t)pack->source, pack->from_type,   pack->to_type,
                        pack->round_to_tf32,    pack->from_offset, pack->to_offset,
                        pack->squeezed_stride,  pack->part,        pack->depth_stride};
    size_t axes = (size_t)pack->rank * sizeof(int64_t);
    hash = kiln_hash(fields, sizeof fields, hash);
    hash = kiln_hash(pack->size, axes, hash);
    hash = kiln_hash(pack->from_stride, axes, hash);
    return kiln_hash(pack->to_stride, axes, hash);
}

kiln_buffer *kiln_add_weights(kiln_program_builder *out, int64_t bytes, const kiln_pack *packs,
                              size_t count) {
    uint64_t key[3] = {(uint64_t)bytes, 1, 2};
    for (size_t i = 0; i < count; i++) {
        key[1] = hash_pack(&packs[i], key[1]);
        key[2] = hash_pack(&packs[i], key[2]);
    }
    kiln_buffer *buffer = kiln_map_find(&out->weights, key, sizeof key);
    if (buffer) return buffer;
    kiln_arena *arena = out->program->arena;
    buffer = KILN_NEW(arena, kiln_buffer, 1);
    buffer->kind = KILN_BUFFER_WEIGHT;
    buffer->bytes = kiln_dim_constant(out->program->dims, bytes);
    buffer->packs.items = kiln_copy(arena, packs, count, sizeof *packs);
    buffer->packs.count = buffer->packs.capacity = count;
    *kiln_map_slot(&out->weights, key, sizeof key) = buffer;
    kiln_use_buffer(out, buffer);
    return buffer;
}

kiln_argument kiln_add_fault(kiln_program_builder *out, kiln_fault fault) {
    kiln_program *program = out->program;
    kiln_dim number = kiln_dim_constant(program->dims, (int64_t)program->faults.count);
    KILN_PUSH(program->arena, &program->faults, fault);
    return (kiln_argument){.kind = KILN_ARGUMENT_FAULT, .size = number};
}

kiln_buffer *kiln_temporary_buffer(kiln_arena *arena, kiln_dim bytes) {
    kiln_buffer *buffer = KILN_NEW(arena, kiln_buffer, 1);
    /* The sizes in a branch that is not taken may be nonsense. */
    buffer->bytes = kiln_dim_max(bytes, kiln_dim_constant(kiln_dims_of(bytes), 0));
    buffer->kind = kiln_dim_is_late(buffer->bytes) ? KILN_BUFFER_LATE : KILN_BUFFER_ARENA;
    return buffer;
}

kiln_buffer *kiln_add_workspace(kiln_program_builder *out, kiln_dim bytes) {
    if (out->when) bytes = kiln_dim_mul(bytes, out->when);
    kiln_buffer *buffer = kiln_temporary_buffer(out->program->arena, bytes);
    kiln_use_buffer(out, buffer);
    return buffer;
}

kiln_pack kiln_pack_whole(const kiln_blob *blob, kiln_dtype from_type, kiln_dtype to_type) {
    return (kiln_pack){.source = blob,
                       .from_type = from_type,
                       .to_type = to_type,
                       .rank = 1,
                       .size = {(int64_t)(blob->size / kiln_dtype_size(from_type))},
                       .from_stride = {1},
                       .to_stride = {1}};
}

kiln_view kiln_resident_view(kiln_program_builder *out, const kiln_operand *operand,
                             kiln_dtype dtype) {
    kiln_view view = operand->view;
    if (view.buffer) return view;
    kiln_pack pack = kiln_pack_whole(view.constant, operand->value->dtype, dtype);
    int64_t bytes = kiln_checked_mul(pack.size[0], (int64_t)kiln_dtype_size(dtype));
    view.buffer = kiln_add_weights(out, bytes, &pack, 1);
    view.constant = NULL;
    return view;
}
