#include "base/paths.h"

#include "base/ascii.h"
#include "base/text.h"
#include "base/windows/system.h"

#include <stdlib.h>
#include <string.h>
#include <wchar.h>

const char kiln_path_separators[] = "/\\", kiln_path_list_separator = ';';

static bool is_separator(char c) { return c == '/' || c == '\\'; }

size_t kiln_drive_length(const char *path) {
    return kiln_is_letter(path[0]) && path[1] == ':' ? 2 : 0;
}

bool kiln_path_is_absolute(const char *path) { return is_separator(path[kiln_drive_length(path)]); }

/* In any folder, and whatever its extension. */
static bool is_device(const char *name, size_t length) {
    static const char *const devices[] = {"con", "prn", "aux", "nul", "conin$", "conout$"};
    static const char *const raised_digits[] = {"\xC2\xB9", "\xC2\xB2", "\xC2\xB3"};
    char stem[8] = "";
    const char *dot = memchr(name, '.', length);
    if (dot) length = (size_t)(dot - name);
    while (length && name[length - 1] == ' ') length--;
    if (length >= sizeof stem) return false;
    memcpy(stem, name, length);
    for (size_t i = 0; i < KILN_COUNT(devices); i++)
        if (kiln_is_same_word(stem, devices[i])) return true;
    if (!kiln_begins_with_word(stem, "com") && !kiln_begins_with_word(stem, "lpt")) return false;
    for (size_t i = 0; i < KILN_COUNT(raised_digits); i++)
        if (!strcmp(stem + 3, raised_digits[i])) return true;
    return length == 4 && stem[3] >= '0' && stem[3] <= '9';
}

/* A colon brings a drive or a stream, and the system drops dots and spaces from a name's end. */
bool kiln_name_is_special(const char *name, size_t length) {
    return memchr(name, ':', length) || is_device(name, length) ||
           (length > 1 && strspn(name, ". ") >= length);
}

static const wchar_t long_drive[] = L"\\\\?\\", long_server[] = L"\\\\?\\UNC\\";

static bool begins(const wchar_t *text, const wchar_t *start) {
    return !wcsncmp(text, start, wcslen(start));
}

/* The prefix turns off all parsing, so the path is made regular first. */
wchar_t *kiln_system_path(const char *path) {
    enum { ROOM = KILN_COUNT(long_server), LONGEST_BARE = MAX_PATH - 13 /* that of a folder */ };
    wchar_t *given = kiln_to_utf16(path);
    for (wchar_t *slash = given; slash && (slash = wcschr(slash, '/'));) *slash = '\\';
    DWORD size = given ? GetFullPathNameW(given, 0, NULL, NULL) : 0;
    wchar_t *full = size ? calloc(size + ROOM, sizeof *full) : NULL;
    DWORD length = full ? GetFullPathNameW(given, size, full, NULL) : 0;
    free(given);
    if (length <= LONGEST_BARE || length >= size || begins(full, long_drive) ||
        begins(full, L"\\\\.\\"))
        return full;
    size_t dropped = begins(full, L"\\\\") ? 2 : 0;
    const wchar_t *prefix = dropped ? long_server : long_drive;
    wmemmove(full + wcslen(prefix), full + dropped, length + 1 - dropped);
    for (size_t i = 0; prefix[i]; i++) full[i] = prefix[i];
    return full;
}

const char *kiln_plain_path(kiln_arena *arena, const wchar_t *path) {
    if (!path) return NULL;
    size_t slashes = begins(path, long_server) ? 2 : 0;
    if (slashes)
        path += wcslen(long_server);
    else if (begins(path, long_drive) && path[4] && path[5] == ':')
        path += wcslen(long_drive);
    int size = WideCharToMultiByte(CP_UTF8, 0, path, -1, NULL, 0, NULL, NULL);
    char *plain = memset(kiln_alloc(arena, slashes + (size_t)size, 1), '/', slashes);
    WideCharToMultiByte(CP_UTF8, 0, path, -1, plain + slashes, size, NULL, NULL);
    for (char *at = plain; (at = strchr(at, '\\'));) *at = '/';
    return plain;
}

static bool has_links(kiln_arena *arena, const char *absolute) {
    char *path = kiln_format(arena, "%s/", absolute);
    for (char *slash; (slash = strrchr(path, '/'));) {
        *slash = '\0';
        if (!strncmp(path, "//", 2) && !strchr(path + 2, '/')) break; /* a server is no file */
        wchar_t *name = kiln_system_path(path);
        DWORD attributes = name ? GetFileAttributesW(name) : FILE_ATTRIBUTE_REPARSE_POINT;
        free(name);
        if (attributes != INVALID_FILE_ATTRIBUTES && attributes & FILE_ATTRIBUTE_REPARSE_POINT)
            return true;
    }
    return false;
}

const char *kiln_real_path(kiln_arena *arena, const char *path) {
    kiln_arena *work = kiln_arena_create(kiln_scratch());
    wchar_t *real = KILN_NEW(work, wchar_t, KILN_LONGEST_PATH);
    HANDLE file = kiln_open_handle(path, 0, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS);
    const char *plain = NULL;
    if (file != INVALID_HANDLE_VALUE) {
        DWORD length = GetFinalPathNameByHandleW(file, real, KILN_LONGEST_PATH, VOLUME_NAME_DOS);
        CloseHandle(file);
        /* Some volumes, such as RAM disks, cannot say. A path with no link in it is its own. */
        plain = length ? kiln_plain_path(arena, real) : kiln_absolute_path(arena, path);
        if (!length && has_links(work, plain)) plain = NULL;
    }
    kiln_arena_destroy(work);
    return plain;
}

const char *kiln_absolute_path(kiln_arena *arena, const char *path) {
    wchar_t *full = kiln_system_path(path);
    if (!full) return kiln_format(arena, "%s", path);
    kiln_arena_defer(kiln_scratch(), free, full);
    return kiln_plain_path(arena, full);
}
