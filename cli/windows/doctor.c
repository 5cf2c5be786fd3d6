/* Where Windows keeps CUDA, and how its libraries are tried. */
#include "doctor/platform.h"
#include "windows/toolkits.h"
#include "windows/wide.h"

#include <fcntl.h>
#include <io.h>
#include <setupapi.h>
#include <stdlib.h>
#include <string.h>

const cli_platform_names cli_platform = {
    .loader_variable = "PATH",
    .home_variable = "CUDA_PATH",
    .driver = "nvcuda.dll",
    .family_files = {"cudart64_*.dll", "nvrtc64_*_0.dll", "cudnn64_*.dll", "nvinfer{,_1?}.dll"},
    .signs = {"{bin/nvcc.exe,version.json,version.txt,bin{,/x64}/{cudart,nvrtc}64_*.dll}",
              "{lib,bin}/nvinfer{,_1?}.dll"},
    .shell = CLI_POWERSHELL,
    .install_driver = "Start-Process https://www.nvidia.com/drivers",
    .restart = "Restart-Computer -Confirm",
    .revive_driver = "devmgmt.msc",
    .why_no_driver = "The card may be disabled, or show an error, in Device Manager.",
    .list_needs = "dumpbin /dependents",
};

static void match_parts(cli_paths *paths, const char *folder, const char *pattern) {
    size_t length = strcspn(pattern, "/");
    WIN32_FIND_DATAW entry;
    const char *wanted = cli_format("%s\\%.*s", folder, (int)length, pattern);
    HANDLE listing = FindFirstFileW(cli_system_path(wanted), &entry);
    if (listing == INVALID_HANDLE_VALUE) return;
    do {
        if (entry.cFileName[0] == '.') continue;
        const char *path = cli_joined(folder, cli_narrow(entry.cFileName));
        if (pattern[length])
            match_parts(paths, path, pattern + length + 1);
        else
            CLI_PUSH(paths, path);
    } while (FindNextFileW(listing, &entry));
    FindClose(listing);
}

/* The system knows * and ?, but not braces, of which an innermost pair is taken first. */
void cli_add_matches(cli_paths *paths, const char *folder, const char *pattern) {
    const char *close = strchr(pattern, '}'), *open = close;
    if (!folder) return;
    if (!close) {
        match_parts(paths, folder, pattern);
        return;
    }
    while (*open != '{') open--;
    for (const char *at = open, *end; at != close; at = end) {
        end = at + 1 + strcspn(at + 1, ",}");
        cli_add_matches(paths, folder,
                        cli_format("%.*s%.*s%s", (int)(open - pattern), pattern,
                                   (int)(end - at - 1), at + 1, close + 1));
    }
}

cli_paths cli_versioned_toolkits(void) {
    cli_paths names = {0};
    wchar_t *block = GetEnvironmentStringsW();
    for (const wchar_t *at = block; at && *at; at += wcslen(at) + 1)
        if (!_wcsnicmp(at, L"CUDA_PATH_V", 11)) CLI_PUSH(&names, strtok(cli_narrow(at), "="));
    FreeEnvironmentStringsW(block);
    return names;
}

void cli_add_usual_folders(cli_paths *folders, cli_product product, const char *root) {
    const char *programs =
        *root ? cli_joined(root, "Program Files") : cli_environment("ProgramFiles");
    if (product == CLI_CUDA) {
        cli_paths variables = cli_versioned_toolkits();
        cli_add_matches(folders, programs, "NVIDIA GPU Computing Toolkit/CUDA/v*");
        CLI_EACH (name, &variables) CLI_PUSH(folders, cli_environment(*name));
        return;
    }
    cli_add_matches(folders, programs, "{,NVIDIA/,NVIDIA GPU Computing Toolkit/}TensorRT*");
    cli_add_matches(folders, *root ? root : cli_environment("SystemDrive"), "TensorRT*");
    cli_add_matches(folders, cli_environment("USERPROFILE"), "{,Downloads/}TensorRT*");
}

/* CUDA 13 moved its DLLs to bin/x64, and later TensorRTs moved theirs from lib to bin. */
const char *cli_library_folder(const char *installation) {
    cli_paths files = {0};
    cli_add_matches(&files, installation, "{bin/x64,bin,lib}/*.dll");
    return files.count ? cli_folder_of(*files.items) : cli_joined(installation, "bin");
}

bool cli_is_searched(const char *entry) { return cli_is_absolute(entry); }

void cli_add_loader_folders(cli_paths *folders, const char *root) {
    cli_add_matches(folders, *root ? cli_joined(root, "Windows") : cli_environment("SystemRoot"),
                    "System32");
}

void cli_add_other_folders(cli_paths *folders, const char *root) {
    cli_add_matches(folders, cli_environment("CONDA_PREFIX"), "{Library/,}bin");
    cli_add_matches(folders,
                    *root ? cli_joined(root, "Program Files") : cli_environment("ProgramFiles"),
                    "NVIDIA/CUDNN/v*/bin/1?.*{,/x64}");
}

bool cli_has_nvidia_card(const char *root) {
    if (*root) return false;
    HDEVINFO devices = SetupDiGetClassDevsW(NULL, L"PCI", NULL, DIGCF_PRESENT | DIGCF_ALLCLASSES);
    SP_DEVINFO_DATA device = {.cbSize = sizeof device};
    bool is_found = false;
    for (DWORD i = 0; !is_found && SetupDiEnumDeviceInfo(devices, i, &device); i++) {
        wchar_t names[1024] = {0};
        SetupDiGetDeviceRegistryPropertyW(devices, &device, SPDRP_COMPATIBLEIDS, NULL,
                                          (BYTE *)names, sizeof names - 2 * sizeof *names, NULL);
        for (const wchar_t *name = names; *name; name += wcslen(name) + 1)
            is_found |= wcsstr(name, L"VEN_10DE&CC_03") != NULL;
    }
    SetupDiDestroyDeviceInfoList(devices);
    return is_found;
}

/* The file version 32.0.15.6094 is that of driver 560.94. */
const char *cli_driver_release(const char *path) {
    const wchar_t *file = cli_system_path(path);
    DWORD size = GetFileVersionInfoSizeW(file, NULL);
    void *block = cli_alloc(size, 1);
    VS_FIXEDFILEINFO *info;
    UINT length;
    if (!size || !GetFileVersionInfoW(file, 0, size, block) ||
        !VerQueryValueW(block, L"\\", (void **)&info, &length))
        return NULL;
    int digits = HIWORD(info->dwFileVersionLS) % 10 * 10000 + LOWORD(info->dwFileVersionLS);
    return cli_format("%d.%02d", digits / 100, digits % 100);
}

const char *cli_install_cudnn(cli_version cuda) {
    return cli_format("python -m pip install nvidia-cudnn-cu%d", cli_major(cuda));
}

/* A parent may be pip's launcher, so its name would tell nothing. */
cli_shell cli_calling_shell(void) { return CLI_POWERSHELL; }

const char *cli_for_cmd(const char *text) {
    UINT page = cli_console_code_page();
    if (page == CP_UTF8) return text;
    BOOL is_lossy = FALSE;
    size_t size = 2 * strlen(text) + 1;
    char *bytes = cli_alloc(size, 1);
    WideCharToMultiByte(page, WC_NO_BEST_FIT_CHARS, cli_widen(text), -1, bytes, (int)size, NULL,
                        &is_lossy);
    return is_lossy ? NULL : bytes;
}

/* As an ordinary program would find it, but from a working folder that can be trusted. */
void *cli_load_library(const char *name, const char **path, const char **error) {
    wchar_t *file = cli_system_path(name), system[MAX_PATH];
    if (!GetSystemDirectoryW(system, MAX_PATH) || !SetCurrentDirectoryW(system)) {
        *error = "cannot enter the system's folder";
        return NULL;
    }
    HMODULE library = cli_file_name(name) == name
                          ? LoadLibraryW(cli_widen(name))
                          : LoadLibraryExW(file, NULL, LOAD_WITH_ALTERED_SEARCH_PATH);
    DWORD failure = GetLastError();
    if (library)
        *path = cli_module_file(library);
    else if (failure == ERROR_MOD_NOT_FOUND)
        *error = cli_format("%s, or a DLL that it needs, was not found", name);
    else if (failure == ERROR_BAD_EXE_FORMAT)
        *error = cli_format("%s is not a 64-bit DLL", name);
    else
        *error = cli_format("%s: Windows error %lu", name, failure);
    return library;
}

cli_function *cli_find_function(void *library, const char *name) {
    return (cli_function *)GetProcAddress(library, name);
}

FILE *cli_take_output(void) {
    FILE *output = cli_allocated(_fdopen(_dup(_fileno(stdout)), "wb"));
    _dup2(_fileno(stderr), _fileno(stdout));
    return output;
}

/* A file rather than a pipe, which the child's own children could hold open for ever. */
FILE *cli_run_apart(const char *const *words, int seconds, const char **failure) {
    wchar_t folder[MAX_PATH + 1], name[MAX_PATH];
    SECURITY_ATTRIBUTES inherited = {sizeof inherited, NULL, TRUE};
    if (!GetTempPathW(CLI_COUNT(folder), folder) || !GetTempFileNameW(folder, L"kln", 0, name))
        cli_fail("cannot make a temporary file; check the variable TMP");
    HANDLE output = CreateFileW(name, GENERIC_READ | GENERIC_WRITE, 0, NULL, CREATE_ALWAYS,
                                FILE_ATTRIBUTE_TEMPORARY | FILE_FLAG_DELETE_ON_CLOSE, NULL);
    HANDLE nothing =
        CreateFileW(L"NUL", GENERIC_READ | GENERIC_WRITE, FILE_SHARE_READ | FILE_SHARE_WRITE,
                    &inherited, OPEN_EXISTING, 0, NULL);
    SetErrorMode(SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX); /* the child opens no dialogs */
    HANDLE child = cli_start_program(words, nothing, output, nothing);
    DWORD status = 0;
    if (!child) {
        *failure = "it cannot be started";
    } else if (WaitForSingleObject(child, (DWORD)seconds * 1000) == WAIT_TIMEOUT) {
        TerminateProcess(child, 1);
        *failure = cli_format("it hung for %d s", seconds);
    } else if (GetExitCodeProcess(child, &status) && status) {
        *failure = cli_format(status >> 31 ? "it crashed (0x%08lX)" : "it exited with %lu", status);
    }
    if (child) CloseHandle(child);
    CloseHandle(nothing);
    return cli_allocated(_fdopen(_open_osfhandle((intptr_t)output, _O_RDONLY), "rb"));
}
