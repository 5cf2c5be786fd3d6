/* Writing, replacing and removing files, which others may have open or mapped. */
#include "base/numbers.h"
#include "base/text.h"
#include "base/windows/system.h"

#include <stdatomic.h>
#include <stdlib.h>

static const char *spare_name(kiln_arena *arena, const char *folder) {
    static atomic_uint serial;
    const char *name;
    do name = kiln_format(arena, "%s/.kiln-%lu-%u.tmp", folder, GetCurrentProcessId(), serial++);
    while (kiln_file_exists(name));
    return name;
}

/* Flags of FileRenameInfoEx. With the second, those who have the old file open keep it. */
enum { RENAME_INFO_EX = 22, REPLACES = 1, AS_POSIX = 2 };

static bool rename_file(const char *from, const char *to, DWORD flags) {
    wchar_t *name = kiln_system_path(to);
    size_t bytes = name ? wcslen(name) * sizeof *name : 0;
    FILE_RENAME_INFO *info = name ? calloc(1, sizeof *info + bytes) : NULL;
    HANDLE file = info ? kiln_open_handle(from, DELETE, OPEN_EXISTING, FILE_FLAG_OPEN_REPARSE_POINT)
                       : INVALID_HANDLE_VALUE;
    bool is_renamed = false;
    if (info && file != INVALID_HANDLE_VALUE) {
        memcpy(info, &flags, sizeof flags);
        info->FileNameLength = (DWORD)bytes;
        memcpy((char *)info + offsetof(FILE_RENAME_INFO, FileName), name, bytes + sizeof *name);
        is_renamed = SetFileInformationByHandle(
            file, flags & AS_POSIX ? (FILE_INFO_BY_HANDLE_CLASS)RENAME_INFO_EX : FileRenameInfo,
            info, (DWORD)(sizeof *info + bytes));
    }
    DWORD failure = GetLastError();
    if (file != INVALID_HANDLE_VALUE) CloseHandle(file);
    free(info);
    free(name);
    SetLastError(failure);
    return is_renamed;
}

/* Unlike DeleteFile, this takes a mapped file, which goes with its last user. */
static bool delete_when_unused(const char *path) {
    HANDLE file = kiln_open_handle(path, DELETE, OPEN_EXISTING,
                                   FILE_FLAG_DELETE_ON_CLOSE | FILE_FLAG_OPEN_REPARSE_POINT);
    return file != INVALID_HANDLE_VALUE && CloseHandle(file);
}

/* It is moved first, as a file in use would keep its name. */
bool kiln_file_remove(const char *path) {
    const char *aside = spare_name(kiln_scratch(), kiln_folder_of(kiln_scratch(), path));
    if (!rename_file(path, aside, 0)) return false;
    if (delete_when_unused(aside)) return true;
    rename_file(aside, path, 0);
    return false;
}

/* NTFS replaces a file that is in use in one step. FAT and shares cannot, but let it move away. */
static bool replace_file(kiln_arena *arena, const char *from, const char *to) {
    if (rename_file(from, to, REPLACES | AS_POSIX) || rename_file(from, to, REPLACES)) return true;
    const char *aside = spare_name(arena, kiln_folder_of(arena, to));
    if (!rename_file(to, aside, 0)) return false;
    if (rename_file(from, to, 0)) {
        delete_when_unused(aside);
        return true;
    }
    DWORD failure = GetLastError();
    rename_file(aside, to, 0);
    SetLastError(failure);
    return false;
}

struct kiln_draft {
    kiln_arena *arena;
    HANDLE file;
    const char *path, *target; /* as it was given, and behind its links */
    const char *temporary;     /* NULL for such as NUL, which must not be replaced */
};

static void discard_draft(void *resource) {
    kiln_draft *draft = resource;
    if (draft->file != INVALID_HANDLE_VALUE) CloseHandle(draft->file);
    if (draft->temporary) delete_when_unused(draft->temporary);
}

static _Noreturn void cannot_write(const kiln_draft *draft, const char *reason) {
    kiln_raise(KILN_ERROR_FILE, "cannot write %s: %s", draft->path, reason);
}

kiln_draft *kiln_draft_open(kiln_arena *arena, const char *path) {
    kiln_draft *draft = KILN_NEW(arena, kiln_draft, 1);
    *draft = (kiln_draft){arena, INVALID_HANDLE_VALUE, path, path};
    kiln_arena_defer(arena, discard_draft, draft);
    kiln_file_status old = kiln_status_of(path);
    if (old.kind == KILN_FOLDER) cannot_write(draft, "it is a folder");
    if (old.times.FileAttributes & FILE_ATTRIBUTE_READONLY) cannot_write(draft, "it is read-only");
    if (old.kind == KILN_DEVICE_FILE) {
        draft->file = kiln_open_handle(path, GENERIC_WRITE, OPEN_EXISTING, 0);
    } else if (old.kind == KILN_NO_FILE || (draft->target = kiln_real_path(arena, path))) {
        const char *name = spare_name(arena, kiln_folder_of(arena, draft->target));
        draft->file = kiln_open_handle(name, GENERIC_WRITE, CREATE_NEW, FILE_ATTRIBUTE_NORMAL);
        if (draft->file != INVALID_HANDLE_VALUE) draft->temporary = name;
    }
    if (draft->file == INVALID_HANDLE_VALUE) cannot_write(draft, kiln_system_reason());
    return draft;
}

void kiln_draft_write(kiln_draft *draft, const void *data, size_t size) {
    DWORD written;
    for (size_t done = 0; done < size; done += written)
        if (!WriteFile(draft->file, (const char *)data + done,
                       (DWORD)kiln_min((int64_t)(size - done), 1 << 24), &written, NULL))
            cannot_write(draft, kiln_system_reason());
}

void kiln_draft_commit(kiln_draft *draft, bool durable) {
    HANDLE file = draft->file;
    if (durable && draft->temporary && !FlushFileBuffers(file))
        cannot_write(draft, kiln_system_reason());
    draft->file = INVALID_HANDLE_VALUE;
    if (!CloseHandle(file) ||
        (draft->temporary && !replace_file(draft->arena, draft->temporary, draft->target)))
        cannot_write(draft, kiln_system_reason());
    draft->temporary = NULL;
}

static void unmap(void *view) { UnmapViewOfFile(view); }

void *kiln_file_pages(kiln_arena *arena, const char *folder, size_t size) {
    HANDLE file =
        kiln_open_handle(spare_name(arena, folder), GENERIC_READ | GENERIC_WRITE, CREATE_NEW,
                         FILE_ATTRIBUTE_TEMPORARY | FILE_FLAG_DELETE_ON_CLOSE);
    if (file == INVALID_HANDLE_VALUE) return NULL;
    HANDLE section =
        CreateFileMappingW(file, NULL, PAGE_READWRITE, (DWORD)(size >> 32), (DWORD)size, NULL);
    void *pages = section ? MapViewOfFile(section, FILE_MAP_WRITE, 0, 0, size) : NULL;
    if (section) CloseHandle(section);
    CloseHandle(file);
    if (pages) kiln_arena_defer(arena, unmap, pages);
    return pages;
}
