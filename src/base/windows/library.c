/* Libraries load by full path or from the system's folder, and so do those that they need. The
 * working folder may hold anybody's files, and is never searched. */
#include "base/library.h"

#include "base/machine.h"
#include "base/windows/system.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TOOLKIT "{bin/x64,bin}"
#define WHEEL "nvidia/{cuda_nvrtc/bin,cu13/bin/x86_64}"
#define PYTHON_WHEEL "Lib/site-packages/" WHEEL

const kiln_library_names kiln_libraries = {
    .loader_variable = "PATH",
    .cuda_driver = "nvcuda.dll",
    .nvrtc =
        (const char *const[]){"nvrtc64_130_0.dll", "nvrtc64_120_0.dll", "nvrtc64_112_0.dll", NULL},
    .nvtx = (const char *const[]){"nvtx3interop.dll", "nvToolsExt64_1.dll", NULL},
    .nvrtc_builtins = "nvrtc-builtins64_%d%d.dll",
    .toolkit_folders = TOOLKIT,
    .wheel_folders = WHEEL,
    .beside_python = "{.,..}/" PYTHON_WHEEL,
    .active_places = (const kiln_library_place[]){{"VIRTUAL_ENV", PYTHON_WHEEL},
                                                  {"CONDA_PREFIX", "{Library/" TOOLKIT "," TOOLKIT
                                                                   "," PYTHON_WHEEL "}"},
                                                  {"CUDA_HOME", TOOLKIT},
                                                  {"CUDA_PATH", TOOLKIT},
                                                  {NULL}},
    .usual_places =
        (const kiln_library_place[]){
            {"APPDATA", "Python/Python3*/site-packages/" WHEEL},
            {"ProgramFiles", "NVIDIA GPU Computing Toolkit/CUDA/v*/" TOOLKIT},
            {NULL}},
};

static HMODULE load(wchar_t *name, DWORD search) {
    HMODULE library = name ? LoadLibraryExW(name, NULL, search) : NULL;
    DWORD failure = GetLastError();
    free(name);
    SetLastError(failure);
    return library;
}

static HMODULE load_file(const char *path) {
    return load(kiln_system_path(path),
                LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR | LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
}

static HMODULE load_along_path(const char *name) {
    HMODULE library = load(kiln_to_utf16(name), LOAD_LIBRARY_SEARCH_SYSTEM32);
    DWORD failure = GetLastError();
    const char *list = kiln_environment("PATH");
    size_t size = list ? strlen(list) + strlen(name) + 2 : 0;
    char *path = size ? malloc(size) : NULL;
    for (; !library && path && *list; list += strspn(list, ";")) {
        int length = (int)strcspn(list, ";"), quotes = length > 1 && *list == '"';
        snprintf(path, size, "%.*s/%s", length - 2 * quotes, list + quotes, name);
        if (length > 2 * quotes && kiln_path_is_absolute(list + quotes)) library = load_file(path);
        list += length;
    }
    free(path);
    SetLastError(failure);
    return library;
}

kiln_library *kiln_library_open(const char *name, kiln_error *why_not) {
    DWORD mode;
    bool is_bare = kiln_file_name(name) == name;
    SetThreadErrorMode(SEM_FAILCRITICALERRORS, &mode); /* or a bad file would open a dialog */
    HMODULE library = is_bare ? load_along_path(name) : load_file(name);
    if (!library && why_not) {
        bool is_missing = GetLastError() == ERROR_MOD_NOT_FOUND;
        const char *reason = kiln_system_reason();
        if (is_missing && !is_bare && kiln_file_exists(name))
            reason = "a DLL that it needs is missing; put that beside it";
        why_not->code = KILN_ERROR_FILE;
        snprintf(why_not->message, sizeof why_not->message, "%s: %s", name, reason);
    }
    SetThreadErrorMode(mode, NULL);
    return (kiln_library *)library;
}

void kiln_library_close(kiln_library *library) { FreeLibrary((HMODULE)library); }

/* Windows loads only from a disk, where a copy could not be deleted while it is in use. */
kiln_library *kiln_library_copy(kiln_library *library, size_t index) {
    (void)library, (void)index;
    return NULL;
}

bool kiln_library_find(kiln_library *library, const char *name, void *slot) {
    FARPROC address = GetProcAddress((HMODULE)library, name);
    memcpy(slot, (const void *)&address, sizeof address);
    return address;
}

const char *kiln_library_path(kiln_arena *arena, kiln_library *library) {
    HMODULE module = (HMODULE)library;
    if (!module && !GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS |
                                           GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
                                       (const wchar_t *)&kiln_libraries, &module))
        return NULL;
    wchar_t *path = KILN_NEW(kiln_scratch(), wchar_t, KILN_LONGEST_PATH);
    return kiln_plain_path(arena,
                           GetModuleFileNameW(module, path, KILN_LONGEST_PATH) ? path : NULL);
}
