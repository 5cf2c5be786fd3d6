/* Files and folders. */
#include "windows/wide.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

wchar_t *cli_widen(const char *text) {
    int count = MultiByteToWideChar(CP_UTF8, 0, text, -1, NULL, 0);
    wchar_t *wide = cli_alloc((size_t)count, sizeof *wide);
    MultiByteToWideChar(CP_UTF8, 0, text, -1, wide, count);
    return wide;
}

char *cli_narrow(const wchar_t *text) {
    int size = WideCharToMultiByte(CP_UTF8, 0, text, -1, NULL, 0, NULL, NULL);
    char *narrow = cli_alloc((size_t)size, 1);
    WideCharToMultiByte(CP_UTF8, 0, text, -1, narrow, size, NULL, NULL);
    return narrow;
}

wchar_t *cli_system_path(const char *path) {
    enum { LONGEST_BARE = MAX_PATH - 13 }; /* that of a folder */
    wchar_t *given = cli_widen(path);
    for (wchar_t *slash = given; (slash = wcschr(slash, '/'));) *slash = '\\';
    wchar_t *full = *path ? _wfullpath(NULL, given, 0) : NULL;
    if (!full) return given;
    free(given);
    bool is_remote = !wcsncmp(full, L"\\\\", 2);
    if (wcslen(full) <= LONGEST_BARE || (is_remote && wcschr(L"?.", full[2]) && full[3] == '\\'))
        return full;
    return cli_widen(
        cli_format("\\\\?\\%s%s", is_remote ? "UNC" : "", cli_narrow(full + is_remote)));
}

const char *cli_plain_path(const wchar_t *path) {
    if (!wcsncmp(path, L"\\\\?\\UNC\\", 8)) return cli_format("\\%s", cli_narrow(path + 7));
    return cli_narrow(!wcsncmp(path, L"\\\\?\\", 4) && path[4] && path[5] == ':' ? path + 4 : path);
}

/* Passes on a call's verdict, with errno set from the last error. */
static bool noted(bool succeeded) {
    if (succeeded) return true;
    switch (GetLastError()) {
    case ERROR_FILE_NOT_FOUND:
    case ERROR_PATH_NOT_FOUND:
    case ERROR_BAD_NETPATH: errno = ENOENT; break;
    case ERROR_DIRECTORY: errno = ENOTDIR; break;
    case ERROR_ALREADY_EXISTS:
    case ERROR_FILE_EXISTS: errno = EEXIST; break;
    case ERROR_DISK_FULL: errno = ENOSPC; break;
    case ERROR_INVALID_NAME: errno = EINVAL; break;
    case ERROR_SHARING_VIOLATION: errno = EBUSY; break;
    default: errno = EACCES;
    }
    return false;
}

static HANDLE open_existing(const char *path, DWORD access, DWORD flags) {
    HANDLE file = CreateFileW(cli_system_path(path), access,
                              FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, NULL,
                              OPEN_EXISTING, flags, NULL);
    return noted(file != INVALID_HANDLE_VALUE) ? file : NULL;
}

cli_file_status cli_stat(const char *path) {
    HANDLE file = open_existing(path, FILE_READ_ATTRIBUTES, FILE_FLAG_BACKUP_SEMANTICS);
    if (!file) return (cli_file_status){CLI_NO_FILE};
    BY_HANDLE_FILE_INFORMATION info;
    bool is_on_disk =
        GetFileType(file) == FILE_TYPE_DISK && GetFileInformationByHandle(file, &info);
    CloseHandle(file);
    if (!is_on_disk) return (cli_file_status){CLI_SPECIAL_FILE};
    return (cli_file_status){
        info.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY ? CLI_FOLDER : CLI_REGULAR_FILE,
        info.dwVolumeSerialNumber, (uint64_t)info.nFileIndexHigh << 32 | info.nFileIndexLow,
        (int64_t)info.nFileSizeHigh << 32 | info.nFileSizeLow};
}

FILE *cli_open(const char *path, const char *mode) {
    FILE *file = _wfopen(cli_system_path(path), cli_widen(mode));
    int reason = errno;
    if (!file) errno = cli_stat(path).kind == CLI_FOLDER ? EISDIR : reason;
    return file;
}

static wchar_t longest_path[32768];

const char *cli_real_path(const char *path) {
    HANDLE file = open_existing(path, 0, FILE_FLAG_BACKUP_SEMANTICS);
    if (!file) return NULL;
    bool is_known = noted(
        GetFinalPathNameByHandleW(file, longest_path, CLI_COUNT(longest_path), VOLUME_NAME_DOS));
    CloseHandle(file);
    return is_known ? cli_plain_path(longest_path) : NULL;
}

static const char *past_drive(const char *path) {
    return isalpha((unsigned char)*path) && path[1] == ':' ? path + 2 : path;
}

const char *cli_file_name(const char *path) {
    path = past_drive(path);
    for (const char *separator; (separator = strpbrk(path, "/\\"));) path = separator + 1;
    return path;
}

bool cli_is_same_name(const char *name, const char *other) {
    return CompareStringOrdinal(cli_widen(name), -1, cli_widen(other), -1, TRUE) == CSTR_EQUAL;
}

bool cli_is_absolute(const char *path) { return strspn(past_drive(path), "/\\") > 0; }

char *cli_as_file_name(const char *text) {
    char *name = cli_format("%s", text);
    for (char *at = name; *at; at++)
        if (strchr("/\\:*?\"<>|", *at) || (unsigned char)*at < ' ') *at = '_';
    /* A device's name counts whatever follows its dot. */
    const char *stem = cli_format("%.*s", (int)strcspn(name, "."), name);
    bool is_device = *stem && !wcsncmp(cli_system_path(stem), L"\\\\.\\", 4);
    return is_device ? cli_format("_%s", name) : name;
}

char **cli_list_folder(const char *path) {
    WIN32_FIND_DATAW entry;
    HANDLE listing = FindFirstFileW(cli_system_path(cli_format("%s/*", path)), &entry);
    if (!noted(listing != INVALID_HANDLE_VALUE)) return NULL;
    char **names = NULL;
    for (size_t count = 0; !count || names[count - 1]; count++) {
        names = cli_grow((void *)names, count, sizeof *names);
        names[count] =
            !count || FindNextFileW(listing, &entry) ? cli_narrow(entry.cFileName) : NULL;
    }
    FindClose(listing);
    return names;
}

/* A drive or a share cannot be made, so only the last answer counts. */
bool cli_make_folders(const char *path) {
    char *prefix = cli_format("%s/", path);
    for (char *slash = prefix; (slash = strpbrk(slash + 1, "/\\")); *slash = '/') {
        *slash = '\0';
        noted(CreateDirectoryW(cli_system_path(prefix), NULL));
    }
    int reason = errno;
    bool exists = cli_stat(path).kind == CLI_FOLDER;
    errno = reason;
    return exists;
}

/* Unlike DeleteFile, this takes a mapped file, which goes with its last user. */
bool cli_remove_file(const char *path) {
    HANDLE file =
        open_existing(path, DELETE, FILE_FLAG_DELETE_ON_CLOSE | FILE_FLAG_OPEN_REPARSE_POINT);
    return file && CloseHandle(file);
}

static bool move(const char *from, const char *to, DWORD flags) {
    return noted(MoveFileExW(cli_system_path(from), cli_system_path(to), flags));
}

/* A file that is in use cannot be replaced, but it can be moved away. */
bool cli_replace_file(const char *from, const char *to) {
    if (move(from, to, MOVEFILE_REPLACE_EXISTING)) return true;
    const char *aside = cli_format("%s.%d.old", to, cli_process_id());
    if (cli_stat(to).kind != CLI_REGULAR_FILE || !move(to, aside, 0)) return false;
    if (!move(from, to, 0)) {
        move(aside, to, 0);
        return false;
    }
    cli_remove_file(aside);
    return true;
}

/* Symbolic links need a privilege, and hard ones a single volume. */
bool cli_link_file(const char *target, const char *path) {
    return noted(CopyFileW(cli_system_path(target), cli_system_path(path), FALSE));
}

bool cli_stands_for(const char *path, const char *target) {
    size_t size;
    cli_file_status copy = cli_stat(path);
    return copy.kind == CLI_REGULAR_FILE && copy.size == cli_stat(target).size &&
           !memcmp(cli_read_file(path, &size), cli_read_file(target, &size), (size_t)copy.size);
}

const char *cli_module_file(HMODULE module) {
    return noted(GetModuleFileNameW(module, longest_path, CLI_COUNT(longest_path)))
               ? cli_plain_path(longest_path)
               : NULL;
}

const char *cli_library_file(void) { return cli_module_file(GetModuleHandleW(L"kiln.dll")); }
const char *cli_command_file(void) { return cli_module_file(NULL); }
const char *cli_data_folder(void) { return cli_environment("LOCALAPPDATA"); }
