/* Between this folder's own files. */
#pragma once

#include "base/files.h"

#include <locale.h>
#include <sys/stat.h>

/* "C", for freelocale. The C library has it ready, so asking for it neither allocates nor fails. */
locale_t kiln_plain_locale(void);

/* Opens a regular file for reading, until the arena dies. */
int kiln_open_regular(kiln_arena *arena, const char *path, struct stat *status);
_Noreturn void kiln_cannot_read(const char *path, const char *reason);

/* For kiln_arena_defer, with a kiln_bytes. */
void kiln_unmap(void *resource);
