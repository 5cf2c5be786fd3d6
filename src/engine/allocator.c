/* Device memory from the caller's allocator. */
#include "engine/allocator.h"

enum { ALIGNMENT = 256 };

typedef struct {
    kiln_device_ops ops; /* first, so that `allocate` can find the rest */
    kiln_allocator allocator;
} lent_ops;

typedef struct {
    kiln_device *device;
    kiln_allocator allocator;
    void *data;
} loan;

/* Kernels may still be using it, and the caller's pool would hand it on at once. */
static kiln_status wait_for_device(kiln_device *device) {
    KILN_GUARD(NULL);
    device->ops->enter(device, kiln_scratch());
    device->ops->allocate_pinned(device, kiln_scratch(), 1); /* freeing that waits for all work */
    return kiln_guard_leave();
}

static void give_back(void *resource) {
    const loan *lent = resource;
    if (!lent->data) return;
    wait_for_device(lent->device);
    lent->allocator.release(lent->allocator.user, lent->data);
}

static void *allocate(kiln_device *device, kiln_arena *arena, size_t size) {
    loan *lent = KILN_NEW(arena, loan, 1);
    *lent = (loan){device, ((const lent_ops *)device->ops)->allocator};
    kiln_arena_defer(arena, give_back, lent);
    lent->data = lent->allocator.allocate(lent->allocator.user, size ? size : 1, ALIGNMENT);
    if (!lent->data || (uintptr_t)lent->data % ALIGNMENT)
        kiln_raise(KILN_ERROR_MEMORY,
                   "the program's allocator did not give %zu bytes aligned to %d", size, ALIGNMENT);
    return lent->data;
}

kiln_device *kiln_use_allocator(kiln_arena *arena, kiln_device *device, const kiln_config *config) {
    if (!config->allocator.allocate) return device;
    lent_ops *lent = KILN_NEW(arena, lent_ops, 1);
    *lent = (lent_ops){*device->ops, config->allocator};
    lent->ops.allocate = allocate;
    device->ops = &lent->ops;
    return device;
}
