/* A target section. The reader refuses any index or extent that is out of range. */
#include "base/numbers.h"
#include "plan/codec.h"

#include <stdlib.h>
#include <string.h>

static const uint64_t any_uint32 = (uint64_t)UINT32_MAX + 1;

typedef struct {
    kiln_codec *c;
    const kiln_graph *graph;
    kiln_program *program;
    uint32_t version;
    kiln_map module_places; /* a writer's: a module -> its slot in the program's list */
} coder;

/* Version 1 holds a choice as text: "a up to 4096; b". */
static void migrate_choice(kiln_codec *c, kiln_choice *choice) {
    static const char up_to[] = " up to ";
    char *text = kiln_format(c->arena, "%s", kiln_code_string(c, NULL));
    for (char *end; choice->count + 1 < KILN_MOST_VARIANTS && (end = strstr(text, up_to));) {
        kiln_variant variant = kiln_unbounded_variant(text);
        *end = '\0';
        variant.most[KILN_SIZE_WORK] = kiln_max(0, strtoll(end + strlen(up_to), &text, 10));
        text += strspn(text, "; ");
        KILN_PUSH(c->arena, choice, variant);
    }
    KILN_PUSH(c->arena, choice, kiln_unbounded_variant(text));
}

static void code_choice(kiln_codec *c, kiln_choice *choice) {
    bool is_bounded = false;
    KILN_CODE_EACH (c, variant, choice) {
        KILN_CODE(c, string, variant->tactic);
        is_bounded = false;
        for (int i = 0; i < KILN_SIZE_COUNT; i++) {
            int64_t most = variant->most[i] == INT64_MAX ? 0 : variant->most[i] + 1;
            KILN_CODE(c, below, most, (uint64_t)INT64_MAX + 1);
            if (c->reading) variant->most[i] = most ? most - 1 : INT64_MAX;
            is_bounded |= most != 0;
        }
    }
    KILN_VALID(!is_bounded && choice->count <= KILN_MOST_VARIANTS, "a group's choice of tactics");
}

static void code_layer(kiln_codec *c, kiln_layer *layer, size_t index, uint32_t version) {
    kiln_code_origin(c, &layer->origin);
    KILN_CODE(c, string, layer->operations);
    KILN_CODE(c, string, layer->key);
    (version == 1 ? migrate_choice : code_choice)(c, &layer->choice);
    if (c->reading) layer->tactic = kiln_choice_describe(c->arena, &layer->choice);
    KILN_CODE(c, maybe_dtype, layer->precision);
    KILN_CODE(c, dim, layer->flops);
    KILN_CODE(c, dim, layer->bytes);
    KILN_CODE(c, real, layer->tuned_us);
    KILN_CODE_EACH (c, earlier, &layer->reads_from) KILN_CODE(c, below, *earlier, index + 1);
}

/* Each element begins a run whose last lies `reach` further on. */
static bool stays_within(const kiln_pack *pack, int64_t offset, const int64_t *strides,
                         __int128 reach, kiln_dtype dtype, int64_t bytes) {
    __int128 lowest = offset, highest = offset, count = 1;
    *(reach < 0 ? &lowest : &highest) += reach;
    for (int i = 0; i < pack->rank; i++) {
        count *= pack->size[i];
        if (!count) return true;
        if (count > INT64_MAX >> 16) return false;
        *(strides[i] < 0 ? &lowest : &highest) += (__int128)strides[i] * (pack->size[i] - 1);
    }
    return lowest >= 0 && highest < bytes / (int64_t)kiln_dtype_size(dtype);
}

static void code_pack(kiln_codec *c, kiln_pack *pack, int64_t bytes, uint32_t version) {
    KILN_CODE(c, blob, pack->source);
    KILN_CODE(c, dtype, pack->from_type);
    KILN_CODE(c, dtype, pack->to_type);
    KILN_CODE(c, bool, pack->round_to_tf32);
    KILN_CODE(c, int, pack->from_offset);
    KILN_CODE(c, int, pack->to_offset);
    KILN_CODE(c, below, pack->rank, KILN_MAX_RANK + 1);
    for (int i = 0; i < pack->rank; i++) {
        KILN_CODE(c, below, pack->size[i], INT64_MAX >> 16);
        KILN_CODE(c, int, pack->from_stride[i]);
        KILN_CODE(c, int, pack->to_stride[i]);
    }
    if (version >= 3) KILN_CODE(c, below, pack->part, KILN_PACK_PLACES + 1);
    if (pack->part != KILN_PACK_WHOLE) {
        KILN_CODE(c, int, pack->depth_stride);
        KILN_VALID(pack->from_type == pack->to_type && kiln_dtype_size(pack->to_type) <= 2,
                   "the type of a sparse weight");
    }
    __int128 reach = (__int128)pack->depth_stride * (pack->part == KILN_PACK_KEPT ? 3 : 15);
    KILN_VALID(stays_within(pack, pack->from_offset, pack->from_stride, reach, pack->from_type,
                            (int64_t)pack->source->size) &&
                   stays_within(pack, pack->to_offset, pack->to_stride, kiln_pack_yield(pack) - 1,
                                pack->to_type, bytes),
               "the packing of a weight");
}

static void code_buffer(coder *p, kiln_buffer *buffer) {
    kiln_codec *c = p->c;
    KILN_CODE(c, below, buffer->kind, KILN_BUFFER_SEED + 1);
    KILN_CODE(c, dim, buffer->bytes);
    switch (buffer->kind) {
    case KILN_BUFFER_INPUT: KILN_CODE(c, below, buffer->port, p->graph->inputs.count); break;
    case KILN_BUFFER_OUTPUT: KILN_CODE(c, below, buffer->port, p->graph->outputs.count); break;
    case KILN_BUFFER_WEIGHT:
        KILN_VALID(kiln_dim_is_constant(buffer->bytes) && kiln_dim_lowest(buffer->bytes) >= 0,
                   "a weight's size");
        KILN_CODE_EACH (c, pack, &buffer->packs)
            code_pack(c, pack, kiln_dim_lowest(buffer->bytes), p->version);
        break;
    case KILN_BUFFER_ARENA:
        KILN_CODE(c, below, buffer->first_launch, any_uint32);
        KILN_CODE(c, below, buffer->last_launch, any_uint32);
        break;
    case KILN_BUFFER_LATE:
    case KILN_BUFFER_SEED: break;
    }
}

static void code_module(kiln_codec *c, kiln_module *module) {
    kiln_bytes code = kiln_code_bytes(c, module->code);
    /* The driver wants its code aligned. */
    if (c->reading)
        module->code = (kiln_bytes){
            memcpy(kiln_alloc(c->arena, code.size + 1, 1), code.data, code.size), code.size};
}

static void code_address(coder *p, kiln_address *address) {
    kiln_codec *c = p->c;
    size_t number = kiln_code_below(c, address->buffer ? address->buffer->id + 1 : 0,
                                    p->program->buffers.count + 1);
    if (c->reading && number) address->buffer = p->program->buffers.items[number - 1];
    KILN_CODE(c, maybe_dim, address->offset);
}

static void code_tensor_map(kiln_codec *c, kiln_tensor_map *map) {
    KILN_CODE(c, dtype, map->dtype);
    KILN_CODE(c, bool, map->im2col);
    KILN_CODE(c, bool, map->round_to_tf32);
    KILN_CODE(c, below, map->swizzle_bytes, 129);
    KILN_CODE(c, below, map->rank, KILN_COUNT(map->size) + 1);
    KILN_VALID(map->rank >= (map->im2col ? 3 : 1), "a tensor map's rank");
    for (int i = 0; i < map->rank; i++) {
        KILN_CODE(c, maybe_dim, map->size[i]);
        if (i) KILN_CODE(c, maybe_dim, map->stride_bytes[i]);
        KILN_CODE(c, below, map->box[i], INT32_MAX);
        KILN_CODE(c, below, map->element_stride[i], INT32_MAX);
    }
    for (int i = 0; map->im2col && i < map->rank - 2; i++) {
        KILN_CODE(c, maybe_dim, map->lower_corner[i]);
        KILN_CODE(c, maybe_dim, map->upper_corner[i]);
    }
}

static void code_argument(coder *p, kiln_argument *argument) {
    kiln_codec *c = p->c;
    KILN_CODE(c, below, argument->kind, KILN_ARGUMENT_FAULT + 1);
    if (argument->kind == KILN_ARGUMENT_FAULT) {
        int64_t number = c->reading ? 0 : kiln_dim_usual(argument->size);
        KILN_CODE(c, below, number, p->program->faults.count);
        if (c->reading) argument->size = kiln_dim_constant(c->dims, number);
        return;
    }
    if (argument->kind == KILN_ARGUMENT_INT32 || argument->kind == KILN_ARGUMENT_INT64) {
        KILN_CODE(c, dim, argument->size);
        return;
    }
    code_address(p, &argument->address);
    if (argument->kind == KILN_ARGUMENT_PREFETCH) KILN_CODE(c, maybe_dim, argument->size);
    if (argument->kind != KILN_ARGUMENT_TENSOR_MAP) return;
    KILN_VALID(argument->address.buffer, "a tensor map's address");
    if (c->reading) argument->map = KILN_NEW(c->arena, kiln_tensor_map, 1);
    code_tensor_map(c, (kiln_tensor_map *)argument->map);
}

static void code_kernel(coder *p, kiln_launch *launch) {
    kiln_codec *c = p->c;
    kiln_module **modules = p->program->modules.items;
    kiln_module **place = kiln_map_find(&p->module_places, &launch->module, sizeof(kiln_module *));
    KILN_ASSERT(c->reading || place);
    size_t index = kiln_code_below(c, place ? place - modules : 0, p->program->modules.count);
    if (c->reading) launch->module = modules[index];
    for (int i = 0; i < 3; i++) KILN_CODE(c, maybe_dim, launch->grid[i]);
    KILN_CODE(c, below, launch->block, INT32_MAX);
    KILN_CODE(c, below, launch->cluster, INT32_MAX);
    KILN_CODE(c, below, launch->shared_bytes, INT32_MAX);
    enum { IN_TURN, EARLY, COOPERATIVE, EARLY_WITH_SHARED_MEMORY, STARTS };
    int start = launch->is_cooperative           ? COOPERATIVE
                : !launch->overlaps              ? IN_TURN
                : launch->module->prefers_shared ? EARLY_WITH_SHARED_MEMORY
                                                 : EARLY;
    KILN_CODE(c, below, start, STARTS);
    if (!c->reading) return;
    launch->overlaps = start == EARLY || start == EARLY_WITH_SHARED_MEMORY;
    launch->is_cooperative = start == COOPERATIVE;
    launch->module->prefers_shared = start == EARLY_WITH_SHARED_MEMORY;
}

static void code_launch(coder *p, kiln_launch *launch) {
    kiln_codec *c = p->c;
    KILN_CODE(c, maybe_dim, launch->when);
    KILN_CODE(c, below, launch->layer, p->program->layers.count);
    KILN_CODE(c, below, launch->stream, UINT16_MAX);
    KILN_CODE_EACH (c, earlier, &launch->waits_for)
        KILN_CODE(c, below, *earlier, launch - p->program->launches.items);
    KILN_CODE_EACH (c, argument, &launch->arguments) code_argument(p, argument);
    KILN_CODE(c, maybe_string, launch->plugin);
    if (launch->plugin)
        KILN_CODE(c, string, launch->plugin_fields);
    else
        code_kernel(p, launch);
}

static void code_fault(kiln_codec *c, kiln_fault *fault) {
    KILN_CODE(c, bool, fault->is_overflow);
    KILN_CODE(c, below, fault->rule, KILN_VALID_DIVISOR + 1);
    kiln_code_origin(c, &fault->origin);
}

static void code_check(kiln_codec *c, kiln_step *step) {
    kiln_code_origin(c, &step->origin);
    KILN_CODE(c, dim, step->check.a);
    KILN_CODE(c, below, step->check.relation, KILN_CHECK_AT_MOST + 1);
    KILN_CODE(c, dim, step->check.b);
    KILN_CODE(c, string, step->check.what);
}

static void code_step(coder *p, kiln_step *step) {
    kiln_codec *c = p->c;
    KILN_CODE(c, below, step->kind, KILN_STEP_RESERVE + 1);
    switch (step->kind) {
    case KILN_STEP_SEGMENT:
        KILN_CODE(c, below, step->segment.first_launch, p->program->launches.count + 1);
        KILN_CODE(c, below, step->segment.count,
                  p->program->launches.count - step->segment.first_launch + 1);
        return;
    case KILN_STEP_CHECK: code_check(c, step); return;
    case KILN_STEP_READ:
        KILN_CODE(c, below, step->read.count, INT32_MAX);
        KILN_CODE(c, symbol, step->read.first_symbol, step->read.count);
        KILN_CODE(c, dtype, step->read.dtype);
        code_address(p, &step->read.from);
        KILN_VALID(step->read.from.buffer, "a step's address");
        break;
    case KILN_STEP_SET:
        KILN_CODE(c, symbol, step->set.symbol, 1);
        KILN_CODE(c, dim, step->set.value);
        break;
    case KILN_STEP_JUMP:
        KILN_CODE(c, below, step->jump.to_step, any_uint32);
        KILN_CODE(c, dim, step->jump.unless);
        break;
    case KILN_STEP_RESERVE:
        KILN_CODE(c, bool, step->reserve.keeps_contents);
        KILN_CODE(c, maybe_dim, step->reserve.bytes);
        code_address(p, &step->reserve.at);
        KILN_VALID(step->reserve.at.buffer, "a step's address");
        break;
    }
    kiln_code_origin(c, &step->origin);
}

void kiln_code_program(kiln_codec *c, const kiln_graph *graph, kiln_program *program,
                       uint32_t version) {
    coder p = {c, graph, program, version, {.arena = c->work}};
    KILN_CODE(c, string, program->target);
    KILN_CODE(c, below, program->cuda_version, INT32_MAX);
    KILN_CODE_EACH (c, layer, &program->layers)
        code_layer(c, layer, layer - program->layers.items, version);
    if (!strcmp(program->target, "cpu")) return;
    KILN_CODE_EACH (c, buffer, &program->buffers) {
        if (c->reading)
            *buffer = kiln_copy(c->arena, &(kiln_buffer){buffer - program->buffers.items}, 1,
                                sizeof **buffer);
        code_buffer(&p, *buffer);
    }
    KILN_CODE_EACH (c, module, &program->modules) {
        if (c->reading)
            *module = KILN_NEW(c->arena, kiln_module, 1);
        else
            *kiln_map_slot(&p.module_places, module, sizeof(kiln_module *)) = module;
        code_module(c, *module);
    }
    if (version >= 2)
        KILN_CODE_EACH (c, fault, &program->faults) code_fault(c, fault);
    KILN_CODE_EACH (c, launch, &program->launches) code_launch(&p, launch);
    KILN_CODE_EACH (c, step, &program->shape_checks) {
        if (c->reading) step->kind = KILN_STEP_CHECK;
        code_check(c, step);
    }
    KILN_CODE_EACH (c, step, &program->steps) code_step(&p, step);
}
