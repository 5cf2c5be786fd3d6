/* What the hosts' libraries share. A function that gives false or NULL has filled `error`. */
#ifndef KILN_HOSTS_SUPPORT_H
#define KILN_HOSTS_SUPPORT_H

#include <stdbool.h>

#include "kiln/kiln.h"

__attribute__((format(printf, 2, 3))) bool host_fail(kiln_error *error, const char *format, ...);
bool host_out_of_memory(kiln_error *error);

/* SIZE_MAX if a size is open or the product overflows. */
size_t host_bytes(const kiln_tensor *tensor);

/* Zeroed memory that is freed all together. A pool starts as NULL. */
typedef struct host_block *host_pool;
void *host_allocate(host_pool *pool, size_t count, size_t size, kiln_error *error);
char *host_copy_text(host_pool *pool, const char *text, kiln_error *error);
void host_free(host_pool *pool);

#endif
