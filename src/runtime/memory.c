#include "runtime/memory.h"

#include "base/numbers.h"
#include "runtime/context.h"
#include "runtime/layout.h"

void kiln_retire(kiln_context *context, kiln_dynamic_buffer *buffer) {
    if (buffer->arena && context->graphs) {
        if (!context->retired) context->retired = kiln_arena_create(context->arena);
        kiln_arena_adopt(context->retired, buffer->arena);
    } else {
        kiln_arena_destroy(buffer->arena);
    }
    *buffer = (kiln_dynamic_buffer){0};
}

void kiln_free_retired(kiln_context *context) {
    if (!context->retired || context->graphs) return;
    kiln_arena_destroy(context->retired);
    context->retired = NULL;
}

typedef void *allocator(kiln_device *device, kiln_arena *arena, size_t size);

/* Growing by half at least keeps rising shapes from reallocating on every run. */
static char *grow(kiln_context *context, kiln_dynamic_buffer *buffer, size_t size,
                  allocator *allocate, bool keep) {
    if (buffer->data && size <= buffer->capacity) return buffer->data;
    kiln_device *device = context->device;
    size_t slack = (size_t)kiln_min((int64_t)buffer->capacity / 2, 256 << 20);
    size_t capacity = (size_t)kiln_padded_size(
        kiln_max(kiln_min((int64_t)size, INT64_MAX / 2), (int64_t)(buffer->capacity + slack)));
    if (!keep) kiln_retire(context, buffer);
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    char *data = allocate(device, arena, capacity);
    if (buffer->data) {
        device->ops->copy(device, KILN_COPY_ON_DEVICE, data, buffer->data, buffer->capacity,
                          context->frame.stream);
        if (!context->frame.is_captured) device->ops->wait(device, context->frame.stream);
        kiln_retire(context, buffer);
    }
    kiln_arena_adopt(context->arena, arena);
    *buffer = (kiln_dynamic_buffer){arena, data, capacity};
    return data;
}

char *kiln_reserve(kiln_context *context, kiln_dynamic_buffer *buffer, size_t size, bool keep) {
    return grow(context, buffer, size, context->device->ops->allocate, keep);
}

char *kiln_reserve_pinned(kiln_context *context, kiln_dynamic_buffer *buffer, size_t size) {
    return grow(context, buffer, size, context->device->ops->allocate_pinned, false);
}
