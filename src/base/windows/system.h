/* Between this folder's own files. Only the wide functions are called, as the others follow the
 * host program's code page. */
#pragma once

#include "base/files.h"

#include <windows.h>

/* These never raise. Text is from malloc, and a failure gives NULL and sets the last error. */
wchar_t *kiln_to_utf16(const char *text);
char *kiln_to_utf8(const wchar_t *text);
/* Absolute, and in the form that the system takes at any length. */
wchar_t *kiln_system_path(const char *path);

/* A path from the system, with slashes and without the prefix for long ones; NULL for NULL. */
const char *kiln_plain_path(kiln_arena *arena, const wchar_t *path);

/* What the last error means. It lasts until the thread asks again. */
const char *kiln_system_reason(void);

/* CreateFile, leaving others free to read, write, rename and delete. */
HANDLE kiln_open_handle(const char *path, DWORD access, DWORD disposition, DWORD flags);

typedef struct {
    enum { KILN_NO_FILE, KILN_REGULAR_FILE, KILN_FOLDER, KILN_DEVICE_FILE } kind;
    uint64_t volume, number; /* which tell it from every other */
    int64_t size;
    FILE_BASIC_INFO times;
} kiln_file_status;

/* Follows links. */
kiln_file_status kiln_status_of(const char *path);

/* Opens a regular file for reading, until the arena dies. */
HANDLE kiln_open_regular(kiln_arena *arena, const char *path, kiln_file_status *status);
_Noreturn void kiln_cannot_read(const char *path, const char *reason);

enum { KILN_LONGEST_PATH = 32768 };
