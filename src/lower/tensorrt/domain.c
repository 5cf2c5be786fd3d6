/* What TensorRT's layers share. */
#include "lower/tensorrt/domain.h"

#include "lower/lowering.h"

int kiln_trt_batch_axes(kiln_call *c) { return kiln_int_attribute(c, "implicit_batch", 0) != 0; }

void kiln_trt_demand_explicit_batch(kiln_call *c) {
    if (kiln_trt_batch_axes(c))
        kiln_unsupported(c, "it needs a network that was created with an explicit batch");
}

int kiln_trt_axis(kiln_call *c, const char *name, int fallback, int rank) {
    int batch = kiln_trt_batch_axes(c), visible = rank - batch;
    if (fallback == KILN_TRT_CHANNELS) fallback = visible > 3 ? visible - 3 : 0;
    return batch + kiln_checked_axis(c, kiln_int_attribute(c, name, fallback), visible);
}

uint32_t kiln_trt_axes(kiln_call *c, int rank) {
    int batch = kiln_trt_batch_axes(c);
    int64_t mask = kiln_int_attribute(c, "axes", 0);
    if (mask <= 0 || rank < batch || mask >> (rank - batch))
        kiln_invalid(c, "axes must have a bit set, and only among the lowest %d, but is %#llx",
                     rank - batch, (long long)mask);
    return (uint32_t)mask << batch;
}

int kiln_trt_one_axis(kiln_call *c, int rank) {
    uint32_t mask = kiln_trt_axes(c, rank);
    if (mask & (mask - 1)) kiln_invalid(c, "axes must have exactly one bit set");
    return __builtin_ctz(mask);
}

int kiln_trt_enum(kiln_call *c, const char *name, int fallback, size_t count) {
    int64_t value = kiln_int_attribute(c, name, fallback);
    if (value < 0 || value >= (int64_t)count)
        kiln_unsupported(c, "its %s cannot be %lld", name, (long long)value);
    return (int)value;
}

kiln_value *kiln_trt_setting(kiln_call *c, size_t index, const char *name) {
    kiln_value *given = kiln_optional_input(c, index);
    return given ? given : kiln_attribute_or_input(c, name, index);
}

kiln_value *kiln_trt_weights(kiln_call *c, size_t index, const kiln_value *x) {
    kiln_value *weights = kiln_optional_input(c, index);
    if (!weights || kiln_dim_is(kiln_element_count(c->b, weights), 0)) return NULL;
    return kiln_cast(c->b, weights, x->dtype);
}

void kiln_trt_agree(kiln_builder *b, kiln_value **values, size_t count) {
    kiln_dtype common = values[0]->dtype;
    for (size_t i = 1; i < count; i++) {
        kiln_dtype dtype = values[i]->dtype;
        if (dtype == common) continue;
        bool is_index = (dtype == KILN_INT32 && common == KILN_INT64) ||
                        (dtype == KILN_INT64 && common == KILN_INT32);
        if (!is_index && !(kiln_dtype_is_float(dtype) && kiln_dtype_is_float(common))) return;
        common = is_index ? KILN_INT64 : KILN_FLOAT32;
    }
    for (size_t i = 0; i < count; i++) values[i] = kiln_cast(b, values[i], common);
}

const kiln_lowered *kiln_trt_lower_as(kiln_call *c, const char *type, kiln_operand_list in,
                                      const kiln_attribute *attributes) {
    kiln_attribute_list list = {0, attributes};
    while (attributes[list.count].name) list.count++;
    return kiln_lower_as(c, type, in, list, 1);
}

kiln_network *kiln_trt_view(kiln_arena *arena, const kiln_network *network) {
    kiln_network *view = kiln_network_new(kiln_scratch());
    kiln_arena *own = view->arena;
    kiln_network_retain(own, network);
    memcpy(view, network, sizeof *view);
    view->arena = own;
    view->index = NULL;
    atomic_init(&view->references, 0);
    kiln_network_retain(arena, view);
    kiln_arena_adopt(NULL, own);
    return view;
}

const kiln_network *kiln_trt_prepare(kiln_arena *arena, const kiln_network *network) {
    return kiln_trt_apply_formats(arena, kiln_trt_nest_control_flow(arena, network));
}
