/* The graph's outputs. A sequence becomes a tensor for each item, or else the two of a stack. */
#include "lower/formula.h"
#include "lower/lowering.h"
#include "lower/operators/stack.h"

typedef struct {
    kiln_builder b;
    const kiln_declaration *declared;
    kiln_lowered made;
    kiln_map names;
} output;

/* Spelled out, since a quantize node would mark the model as having scales of its own. */
static kiln_value *quantized(kiln_builder *b, kiln_value *x, float scale) {
    return clamp_k(b, kiln_unary(b, KILN_ROUND, divide_k(b, widened(b, x), scale)), INT8_MIN,
                   INT8_MAX);
}

static void add_port(output *out, const char *name, uint32_t flags, kiln_value *x) {
    kiln_builder *b = &out->b;
    const kiln_declaration *declared = out->declared;
    if (kiln_map_get(&out->names, name))
        kiln_raise(KILN_ERROR_UNSUPPORTED,
                   "an output and a part of a sequence are both named \"%s\"; rename one", name);
    kiln_map_put(&out->names, name, out);
    if (x->producer) b->origin = x->producer->origin;
    if (declared->outer_dtype && flags != KILN_PORT_SEQUENCE_SIZES)
        x = kiln_cast(b, declared->scale ? quantized(b, x, declared->scale) : x,
                      declared->outer_dtype);
    KILN_PUSH(b->graph->arena, &b->graph->outputs,
              {name, .flags = flags, .present = out->made.present, .rank = out->made.rank});
    KILN_PUSH(b->graph->arena, &b->graph->body.results, x);
}

static kiln_value *nothing(output *out) {
    kiln_dtype dtype = kiln_dtype_size(out->declared->dtype) ? out->declared->dtype : KILN_FLOAT32;
    return filled(&out->b, dtype, SHAPE(kiln_size(&out->b, 0)), 0);
}

static void add_output(output *out) {
    kiln_arena *arena = out->b.graph->arena;
    const char *name = out->declared->name;
    const kiln_values *items = out->made.sequence;
    const kiln_stack *stack = out->made.stack;
    if (out->declared->container)
        kiln_raise(
            KILN_ERROR_UNSUPPORTED,
            "output \"%s\" is %s, which Kiln cannot give; export the model with tensors in its place",
            name, out->declared->container);
    if (out->made.tensor) {
        add_port(out, name, 0, out->made.tensor);
    } else if (items && items->count) {
        for (size_t i = 0; i < items->count; i++)
            add_port(out, kiln_format(arena, "%s.%zu", name, i), KILN_PORT_SEQUENCE_ITEM,
                     items->items[i]);
    } else if (items || stack) {
        add_port(out, name, KILN_PORT_SEQUENCE, stack ? stack->items : nothing(out));
        if (stack && stack->ragged)
            add_port(out, kiln_format(arena, "%s.sizes", name), KILN_PORT_SEQUENCE_SIZES,
                     stack->sizes);
    } else if (out->declared->is_optional) {
        out->made.present = kiln_size(&out->b, 0);
        add_port(out, name, 0, nothing(out));
    } else {
        kiln_raise(KILN_ERROR_MODEL, "nothing in the model makes the output \"%s\"", name);
    }
}

void kiln_lower_outputs(kiln_lowering *lowering, kiln_builder *b, const kiln_lowered *made) {
    kiln_map listed = {.arena = lowering->arena};
    output out = {*b, .names.arena = lowering->arena};
    KILN_EACH (declared, &lowering->network->body.outputs) {
        out.declared = declared;
        out.made = *made++;
        if (!kiln_map_get(&listed, declared->name)) add_output(&out);
        kiln_map_put(&listed, declared->name, declared);
    }
}
