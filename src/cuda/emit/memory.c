/* Loads and stores for a set of lanes, each as wide as their addresses allow. */
#include "cuda/emit/emit.h"
#include "schedule/limits.h"

#define WIDEST_ACCESS 16

typedef struct {
    kiln_memory_use *use;
    int lanes;
    kiln_index offset[KILN_MAX_LANES];
} addresses;

/* Aligned elements from `start` on, each of which some lane wants. */
typedef struct {
    kiln_index start;
    int width, lane[WIDEST_ACCESS];
} chunk;

static void locate(kiln_emitter *e, addresses *a, const kiln_position *at) {
    kiln_memory_use *use = a->use;
    const kiln_value *value = use->operand->value;
    if (!use->pointer) {
        kiln_program_builder *out = e->kernel->out;
        use->view = out ? kiln_resident_view(out, use->operand, value->dtype) : use->operand->view;
        use->pointer = kiln_kernel_pointer(e->kernel, &use->view, value->dtype);
    }
    for (int l = 0; l < a->lanes; l++) {
        kiln_index offset = {0};
        for (int i = 0; i < value->shape.rank; i++)
            if (!kiln_dim_is(value->shape.dim[i], 1))
                offset = kiln_index_add(e, offset,
                                        kiln_index_scale(e, at[l].axis[i], use->view.stride[i]));
        a->offset[l] = offset;
        if (use->seen < 2) use->first_offsets[use->seen++] = offset;
    }
}

static int lane_at(const addresses *a, const kiln_sum *sum, int64_t constant) {
    for (int l = 0; l < a->lanes; l++)
        if (a->offset[l].sum == sum && a->offset[l].constant == constant) return l;
    return -1;
}

static chunk chunk_around(const addresses *a, int lane) {
    kiln_index offset = a->offset[lane];
    int width = WIDEST_ACCESS / (int)kiln_dtype_size(a->use->operand->value->dtype);
    for (; width > 1; width /= 2) {
        if (!kiln_index_steps_by(offset, width)) continue;
        if (!kiln_dim_is_multiple_of(a->use->view.offset, width)) continue;
        chunk c = {{offset.sum, offset.constant & -(int64_t)width}};
        while (c.width < width &&
               (c.lane[c.width] = lane_at(a, offset.sum, c.start.constant + c.width)) >= 0)
            c.width++;
        if (c.width == width) return c;
    }
    return (chunk){offset, 1, {lane}};
}

/* -1 if the offset lies outside the chunk. */
static int place_in(const chunk *c, kiln_index offset) {
    int64_t place = offset.constant - c->start.constant;
    return offset.sum == c->start.sum && place >= 0 && place < c->width ? (int)place : -1;
}

/* A small constant is added to the pointer, where it becomes part of the instruction. */
static const char *offset_text(kiln_emitter *e, const addresses *a, kiln_index offset) {
    if (kiln_operand_is_long(e->kernel->group, a->use->operand))
        return kiln_index_wide_text(e, offset);
    if (!offset.sum || offset.constant <= 0 || offset.constant > INT16_MAX)
        return kiln_index_text(e, offset);
    return kiln_format(e->arena, "%s + %d", kiln_index_text(e, (kiln_index){offset.sum}),
                       (int)offset.constant);
}

void kiln_emit_loads(kiln_emitter *e, const kiln_operand *input, const kiln_position *at, int lanes,
                     const char **values) {
    addresses a = {&e->inputs[input - e->kernel->group->inputs.items], lanes};
    locate(e, &a, at);
    const kiln_buffer *buffer = a.use->view.buffer;
    bool is_weight = !buffer || buffer->kind == KILN_BUFFER_WEIGHT;
    memset((void *)values, 0, (size_t)lanes * sizeof *values);
    for (int l = 0; l < lanes; l++) {
        if (values[l]) continue;
        chunk c = chunk_around(&a, l);
        const char *start = offset_text(e, &a, c.start), *name = kiln_fresh_name(e);
        kiln_emit_line(e, "%s %s[%d]; load_lanes<%d, %s>(%s + %s, %s);",
                       kiln_cuda_value_type(input->value->dtype), name, c.width, c.width,
                       is_weight ? "true" : "false", a.use->pointer, start, name);
        a.use->accesses++;
        for (int other = l; other < lanes; other++) {
            int place = place_in(&c, a.offset[other]);
            if (place >= 0) values[other] = kiln_format(e->arena, "%s[%d]", name, place);
        }
    }
}

void kiln_emit_stores(kiln_emitter *e, const kiln_operand *output, const kiln_position *at,
                      int lanes, const char *const *values) {
    addresses a = {&e->outputs[output - e->kernel->group->outputs.items], lanes};
    locate(e, &a, at);
    const char *type = kiln_cuda_value_type(output->value->dtype), *codes[KILN_MAX_LANES];
    kiln_final_rounding rounding;
    if (kiln_find_final_rounding(e->kernel->group, output->value, &rounding)) {
        kiln_evaluate(e, rounding.operand, at, lanes, codes);
        for (int l = 0; l < lanes; l++)
            codes[l] = kiln_unrounded_code(e->kernel, &rounding, codes[l]);
        type = "float", values = codes;
    }
    bool stored[KILN_MAX_LANES] = {0};
    for (int l = 0; l < lanes; l++) {
        if (stored[l]) continue;
        chunk c = chunk_around(&a, l);
        kiln_text elements = {.arena = e->arena};
        for (int i = 0; i < c.width; i++) {
            kiln_append(&elements, "%s%s", i ? ", " : "", values[c.lane[i]]);
            stored[c.lane[i]] = true;
        }
        const char *start = offset_text(e, &a, c.start), *name = kiln_fresh_name(e);
        kiln_emit_line(e, "const %s %s[] = {%s}; store_lanes<%d>(%s + %s, %s);", type, name,
                       elements.data, c.width, a.use->pointer, start, name);
        a.use->accesses++;
    }
    /* After the stores, which need not wait for it. */
    if (!kiln_is_rounded_early(e->kernel->group, output->value))
        kiln_emit_overflow_check(e, output->value, at, values, lanes);
}
