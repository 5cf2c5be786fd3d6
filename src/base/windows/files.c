/* Files that are read whole, and folders. */
#include "base/numbers.h"
#include "base/text.h"
#include "base/windows/system.h"

#include <stdlib.h>
#include <string.h>

HANDLE kiln_open_handle(const char *path, DWORD access, DWORD disposition, DWORD flags) {
    wchar_t *name = kiln_system_path(path);
    if (!name) return INVALID_HANDLE_VALUE;
    HANDLE file = CreateFileW(name, access, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE,
                              NULL, disposition, flags, NULL);
    DWORD failure = GetLastError();
    free(name);
    SetLastError(failure);
    return file;
}

static kiln_file_status status_of_handle(HANDLE file) {
    BY_HANDLE_FILE_INFORMATION info;
    if (GetFileType(file) != FILE_TYPE_DISK || !GetFileInformationByHandle(file, &info))
        return (kiln_file_status){KILN_DEVICE_FILE};
    kiln_file_status status = {
        info.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY ? KILN_FOLDER : KILN_REGULAR_FILE,
        info.dwVolumeSerialNumber, (uint64_t)info.nFileIndexHigh << 32 | info.nFileIndexLow,
        (int64_t)info.nFileSizeHigh << 32 | info.nFileSizeLow};
    GetFileInformationByHandleEx(file, FileBasicInfo, &status.times, sizeof status.times);
    return status;
}

kiln_file_status kiln_status_of(const char *path) {
    HANDLE file =
        kiln_open_handle(path, FILE_READ_ATTRIBUTES, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS);
    if (file == INVALID_HANDLE_VALUE) return (kiln_file_status){KILN_NO_FILE};
    kiln_file_status status = status_of_handle(file);
    CloseHandle(file);
    return status;
}

void kiln_cannot_read(const char *path, const char *reason) {
    kiln_raise(KILN_ERROR_FILE, "cannot read %s: %s", path, reason);
}

static void close_file(void *file) { CloseHandle(file); }

HANDLE kiln_open_regular(kiln_arena *arena, const char *path, kiln_file_status *status) {
    HANDLE file = kiln_open_handle(path, GENERIC_READ, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS);
    if (file == INVALID_HANDLE_VALUE) kiln_cannot_read(path, kiln_system_reason());
    kiln_arena_defer(arena, close_file, file);
    *status = status_of_handle(file);
    if (status->kind == KILN_FOLDER) kiln_cannot_read(path, "it is a folder");
    if (status->kind != KILN_REGULAR_FILE) kiln_cannot_read(path, "it is not a regular file");
    return file;
}

kiln_bytes kiln_file_read(kiln_arena *arena, const char *path) {
    kiln_arena *work = kiln_arena_create(kiln_scratch());
    kiln_file_status status;
    HANDLE file = kiln_open_regular(work, path, &status);
    char *data = kiln_alloc(arena, (size_t)status.size + 1, 1);
    int64_t done = 0;
    for (DWORD got = 1; got && done < status.size; done += got)
        if (!ReadFile(file, data + done, (DWORD)kiln_min(status.size - done, 1 << 24), &got, NULL))
            kiln_cannot_read(path, kiln_system_reason());
    kiln_arena_destroy(work);
    return (kiln_bytes){data, (size_t)done};
}

bool kiln_file_exists(const char *path) { return kiln_status_of(path).kind != KILN_NO_FILE; }

bool kiln_is_same_file(const char *path, const char *other_path) {
    kiln_file_status file = kiln_status_of(path), other = kiln_status_of(other_path);
    return file.kind == KILN_REGULAR_FILE && other.kind == KILN_REGULAR_FILE &&
           file.volume == other.volume && file.number == other.number;
}

static int64_t seconds_of(FILETIME time) {
    const int64_t ticks_per_second = 10000000, seconds_to_1970 = 11644473600;
    return ((int64_t)time.dwHighDateTime << 32 | time.dwLowDateTime) / ticks_per_second -
           seconds_to_1970;
}

/* It opens nothing, since that may count as a use. */
bool kiln_file_stat(const char *path, kiln_file_info *info) {
    WIN32_FILE_ATTRIBUTE_DATA file;
    wchar_t *name = kiln_system_path(path);
    bool exists = name && GetFileAttributesExW(name, GetFileExInfoStandard, &file);
    free(name);
    if (!exists || file.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) return false;
    *info = (kiln_file_info){
        (int64_t)file.nFileSizeHigh << 32 | file.nFileSizeLow,
        kiln_max(seconds_of(file.ftLastAccessTime), seconds_of(file.ftLastWriteTime))};
    return true;
}

static void close_folder(void *listing) { FindClose(listing); }

kiln_paths kiln_folder_list(kiln_arena *arena, const char *folder) {
    kiln_arena *work = kiln_arena_create(kiln_scratch());
    kiln_paths names = {0};
    WIN32_FIND_DATAW entry;
    wchar_t *pattern = kiln_system_path(kiln_format(work, "%s/*", folder));
    HANDLE listing = pattern ? FindFirstFileW(pattern, &entry) : INVALID_HANDLE_VALUE;
    free(pattern);
    bool has_entry = listing != INVALID_HANDLE_VALUE;
    if (has_entry) kiln_arena_defer(work, close_folder, listing);
    for (; has_entry; has_entry = FindNextFileW(listing, &entry))
        if (wcscmp(entry.cFileName, L".") != 0 && wcscmp(entry.cFileName, L"..") != 0)
            KILN_PUSH(arena, &names, kiln_plain_path(arena, entry.cFileName));
    kiln_arena_destroy(work);
    return names;
}

static bool takes_files(const char *path) {
    HANDLE folder =
        kiln_open_handle(path, FILE_ADD_FILE, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS);
    if (folder == INVALID_HANDLE_VALUE) return false;
    bool is_folder = status_of_handle(folder).kind == KILN_FOLDER;
    CloseHandle(folder);
    return is_folder;
}

/* A folder inherits its permissions, and those in the user's profile are private. */
bool kiln_folder_make(const char *path, bool is_private) {
    (void)is_private;
    if (takes_files(path)) return true;
    char *prefix = kiln_format(kiln_scratch(), "%s/", path);
    for (char *slash = prefix; (slash = strpbrk(slash + 1, kiln_path_separators)); *slash = '/') {
        *slash = '\0';
        wchar_t *name = kiln_system_path(prefix);
        if (name) CreateDirectoryW(name, NULL);
        free(name);
    }
    return takes_files(path);
}
