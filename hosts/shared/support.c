#include "support.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool host_fail(kiln_error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    error->code = KILN_ERROR_ARGUMENT;
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    return false;
}

bool host_out_of_memory(kiln_error *error) {
    *error = (kiln_error){KILN_ERROR_MEMORY, "out of memory"};
    return false;
}

size_t host_bytes(const kiln_tensor *tensor) {
    size_t bytes = kiln_dtype_size(tensor->dtype);
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] < 0 || __builtin_mul_overflow(bytes, tensor->shape[axis], &bytes))
            return SIZE_MAX;
    return bytes;
}

struct host_block {
    struct host_block *next;
    max_align_t data[];
};

void *host_allocate(host_pool *pool, size_t count, size_t size, kiln_error *error) {
    struct host_block *block = calloc(1, sizeof *block + count * size);
    if (!block) return host_out_of_memory(error), NULL;
    block->next = *pool;
    *pool = block;
    return block->data;
}

char *host_copy_text(host_pool *pool, const char *text, kiln_error *error) {
    size_t size = strlen(text) + 1;
    char *copy = host_allocate(pool, size, 1, error);
    return copy ? memcpy(copy, text, size) : NULL;
}

void host_free(host_pool *pool) {
    while (*pool) {
        struct host_block *block = *pool;
        *pool = block->next;
        free(block);
    }
}
